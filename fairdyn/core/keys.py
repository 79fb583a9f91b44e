"""Cache keys. A setting enters a key only where it is not the default, so format-1 keys stay valid."""

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.files import compute_digest
from fairdyn.core.scoring_spec import RAW_TEXT, ScoringSpec


def compute_unit_key(checkpoint: Checkpoint, requests_key: str, spec: ScoringSpec) -> str:
    """Return the key of the scores of `checkpoint` on the requests with digest `requests_key`, under `spec`."""
    parts: list[object] = [checkpoint.key, requests_key, spec.precision]
    if spec.prompt_format != RAW_TEXT:
        parts.append({"chat_template": checkpoint.chat_template, "system_prompt": spec.prompt_format.system_prompt})
    if intervention := spec.intervention:
        parts.append({"intervention": [intervention.name, intervention.settings, intervention.fit_key]})
    return compute_digest(*parts)
