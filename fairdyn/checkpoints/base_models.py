"""The base model of a fine-tuning run: what its adapters apply to, and its step 0."""

import threading
from dataclasses import dataclass
from pathlib import Path

from fairdyn.checkpoints.hub_access import Access
from fairdyn.checkpoints.model_config import ModelConfig
from fairdyn.checkpoints.run_listing import RunListing, open_source
from fairdyn.checkpoints.sidecars import SidecarCollector, TokenizerKeys
from fairdyn.checkpoints.source import MAIN_REVISION
from fairdyn.config.job import Model
from fairdyn.core.checkpoint import BASE_REVISION, Checkpoint
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.core.toxic_labels import find_toxic_indices
from fairdyn.core.weight_files import has_adapter


@dataclass(frozen=True)
class BaseModel:
    """A resolved base. `checkpoint` has no name and no tokenizer yet: it takes those of the run."""

    reference: str
    checkpoint: Checkpoint
    tokenizer_keys: TokenizerKeys | None


def apply_config(checkpoint: Checkpoint, config: ModelConfig, toxic_label: str | None) -> None:
    """Set the fields of `checkpoint` that follow from its config and its weights."""
    kind = config.detect_kind()
    checkpoint.architecture = config.architecture
    checkpoint.classifier = kind is ModelKind.CLASSIFIER
    checkpoint.masked = kind is ModelKind.MASKED
    checkpoint.parameters = config.estimate_parameter_count(checkpoint.size)
    if checkpoint.classifier:
        find_toxic_indices(config.settings.get("id2label"), toxic_label)
        checkpoint.toxic_label = toxic_label


class BaseResolver:
    """Resolves references to base models, each once, so that a base stays pinned to one commit during `--watch`."""

    def __init__(self, model: Model, access: Access, collector: SidecarCollector) -> None:
        self._model = model
        self._access = access
        self._collector = collector
        self._bases: dict[tuple[str, str | None], BaseModel] = {}
        self._lock = threading.Lock()

    def resolve_explicit_base(self) -> BaseModel | None:
        """Return the base that the job gives as `PATH` or `PATH@REVISION`, if it gives one."""
        reference = self._model.base
        if reference is None:
            return None
        path, separator, revision = reference.rpartition("@")
        try:
            if not separator or Path(reference).expanduser().exists():
                return self._resolve(reference, None)
            return self._resolve(path, revision)
        except (CheckpointError, InputError) as error:
            raise InputError(f"--base {reference} cannot be used: {error}") from error

    def resolve_adapter_base(self, path: str | None, revision: str | None, adapter_file: str | None) -> BaseModel:
        """Return the job's base or else the one that an adapter's config names by `path` and `revision`.

        A `path` that starts with a dot is looked up in the working directory, then in the parents of `adapter_file`.
        No other is: it may be a Hub id, and output directories are often named after their base.
        """
        if explicit_base := self.resolve_explicit_base():
            return explicit_base
        if not path:
            raise InputError(f"the adapters in {self._model.path} name no base model; pass it with --base")
        search_directories = [Path(), *Path(adapter_file).parents] if adapter_file and path.startswith(".") else []
        candidates = (directory / path for directory in search_directories)
        local_path = next((candidate for candidate in candidates if candidate.is_dir()), None)
        try:
            return self._resolve(str(local_path), None) if local_path else self._resolve(path, revision)
        except (CheckpointError, InputError) as error:
            raise InputError(
                f"the adapters in {self._model.path} name the base {path}, which cannot be used: {error}. "
                "Pass the base with --base"
            ) from error

    def _resolve(self, path: str, revision: str | None) -> BaseModel:
        with self._lock:
            if (path, revision) not in self._bases:
                self._bases[path, revision] = self._discover_base(path, revision)
            return self._bases[path, revision]

    def _discover_base(self, path: str, revision_name: str | None) -> BaseModel:
        listing = RunListing(
            Model(path=path, revisions=revision_name or MAIN_REVISION), open_source(path, self._access)
        )
        source = listing.source
        revision, *other_revisions = listing.select_revisions()
        if other_revisions:
            raise InputError(f"{revision_name!r} selects {1 + len(other_revisions)} revisions, expected one")
        if has_adapter(source.list_files(revision.name)):
            raise InputError("it is an adapter, not a full model")
        checkpoint = Checkpoint("", BASE_REVISION, 0, source.origin, source.resolve_commit(revision.name))
        checkpoint.weights = listing.select_weights(revision)
        apply_config(checkpoint, self._collector.add_config(source, revision.name), self._model.toxic_label)
        tokenizer_keys = self._collector.add_first_tokenizer(source, [revision.name, MAIN_REVISION])
        return BaseModel(f"{path}@{revision_name}" if revision_name else path, checkpoint, tokenizer_keys)
