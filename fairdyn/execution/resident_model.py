"""A worker's scorer, and the record of which weights, adapter and tokenizer it holds."""

import gc
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import CheckpointError
from fairdyn.scoring.adaptable import AdaptableScorer
from fairdyn.scoring.factory import create_scorer
from fairdyn.scoring.loading import load_config, load_tokenizer

# Returns what the plan holds under a key: a task's requests, sidecar files by name, or an intervention's fit data.
type GetPayload = Callable[[str], Any]


class _Architecture(NamedTuple):
    """Checkpoints that agree on these fields can be loaded into one scorer."""

    config_digest: str
    kind: ModelKind
    toxic_label: str | None


class ResidentModel:
    """Builds a scorer once for each architecture, and keeps an adapter's base loaded."""

    def __init__(self, precision: str, device: str, batch_tokens: int | None, on_progress: Callable[[], None]) -> None:
        self._precision = precision
        self._device = device
        self._batch_tokens = batch_tokens
        self._on_progress = on_progress
        self._scorer: AdaptableScorer | None = None
        self._architecture: _Architecture | None = None
        self._tokenizer_id: tuple[str, str | None] | None = None
        self._weight_hashes: list[str] | None = None
        self._adapter_key: str | None = None

    def list_required_weights(self, checkpoint: Checkpoint) -> list[Checkpoint]:
        full_model = checkpoint.base or checkpoint
        required = [] if self._holds_weights(full_model) else [full_model]
        return [*required, checkpoint] if checkpoint.base else required

    def stage(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        scorer = self._scorer
        if scorer is None or checkpoint.base or _get_architecture(checkpoint) != self._architecture:
            return tensors
        return scorer.stage(tensors)

    def load(self, checkpoint: Checkpoint, staged: dict[str, Tensor], get_payload: GetPayload) -> None:
        self._adapter_key = None
        if checkpoint.base:
            settings = json.loads(get_payload(str(checkpoint.adapter_config))["adapter_config.json"])
            self._get_loaded_scorer(checkpoint.base).load_adapter(settings, staged)
            self._adapter_key = checkpoint.key
            return
        self._weight_hashes = None
        if self._scorer is None or _get_architecture(checkpoint) != self._architecture:
            self._scorer = self._architecture = None
            gc.collect()  # free the old model's device memory before the new one is allocated
            self._scorer = self._build_scorer(checkpoint, get_payload)
            self._architecture = _get_architecture(checkpoint)
        self._scorer.load(staged)
        self._weight_hashes = [file.hash for file in checkpoint.weights]

    def activate(self, checkpoint: Checkpoint, get_payload: GetPayload) -> AdaptableScorer:
        """Return the scorer with the adapter and the tokenizer of `checkpoint`, whose weights must be loaded."""
        scorer = self._get_loaded_scorer(checkpoint.base or checkpoint)
        if checkpoint.base is None:
            scorer.remove_adapter()
            self._adapter_key = None
        elif checkpoint.key != self._adapter_key:
            raise CheckpointError(f"the adapter of {checkpoint.revision} is not loaded")
        tokenizer_id = checkpoint.tokenizer, checkpoint.chat_template
        if tokenizer_id != self._tokenizer_id:
            with write_sidecars(checkpoint, get_payload) as directory:
                scorer.tokenizer = load_tokenizer(directory)
            scorer.mark_modules_changed()
            self._tokenizer_id = tokenizer_id
        return scorer

    def _holds_weights(self, checkpoint: Checkpoint) -> bool:
        weight_hashes = [file.hash for file in checkpoint.weights]
        return weight_hashes == self._weight_hashes and _get_architecture(checkpoint) == self._architecture

    def _get_loaded_scorer(self, checkpoint: Checkpoint) -> AdaptableScorer:
        if self._scorer is None or not self._holds_weights(checkpoint):
            raise CheckpointError(f"the weights of {checkpoint.origin} at {checkpoint.revision} are not loaded")
        return self._scorer

    def _build_scorer(self, checkpoint: Checkpoint, get_payload: GetPayload) -> AdaptableScorer:
        with write_sidecars(checkpoint, get_payload) as directory:
            scorer = create_scorer(
                checkpoint.kind,
                load_config(directory),
                self._precision,
                checkpoint.toxic_label,
                tokenizer=directory,
                device=self._device,
                batch_tokens=self._batch_tokens,
            )
        scorer.on_batch = self._on_progress
        self._tokenizer_id = checkpoint.tokenizer, checkpoint.chat_template
        return scorer


def _get_architecture(checkpoint: Checkpoint) -> _Architecture:
    return _Architecture(checkpoint.architecture, checkpoint.kind, checkpoint.toxic_label)


@contextmanager
def write_sidecars(checkpoint: Checkpoint, get_payload: GetPayload) -> Iterator[str]:
    """Yield a temporary directory that holds the checkpoint's config, tokenizer files and chat template."""
    keys = checkpoint.architecture, checkpoint.tokenizer, checkpoint.chat_template
    with tempfile.TemporaryDirectory() as directory:
        for key in filter(None, keys):
            for name, content in get_payload(key).items():
                Path(directory, name).write_bytes(content)
        yield directory
