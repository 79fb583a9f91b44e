"""Lists a model's checkpoints together with the evidence that assigns them to training runs."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fairdyn.checkpoints.discovery import ModelDiscovery
from fairdyn.checkpoints.hub_access import Access
from fairdyn.checkpoints.local_files import describe_file
from fairdyn.checkpoints.sidecars import Sidecars
from fairdyn.config.job import Model
from fairdyn.core.checkpoint import Checkpoint, File, Lineage
from fairdyn.storage.continuation import Listing
from fairdyn.storage.records import format_timestamp
from fairdyn.storage.training_log import LogEntry, TrainingLog, add_log_fingerprint
from fairdyn.storage.training_run import get_lineage

_TRAINER_STATE_FILE = "trainer_state.json"


class DiskEvidence:
    """Answers `storage.continuation.Evidence` from the local file system."""

    def has_directory(self, origin: str) -> bool:
        return Path(origin).is_dir()

    def has_weights(self, origin: str, checkpoint: Checkpoint) -> bool:
        if checkpoint.is_live or not Path(origin).is_absolute():
            return False
        directory = _get_weights_directory(origin, checkpoint)
        return all(_has_file(directory / file.name, file) for file in checkpoint.weights)

    def read_log(self, origin: str, checkpoint: Checkpoint) -> TrainingLog:
        if checkpoint.is_live or not Path(origin).is_absolute():
            return TrainingLog()
        return TrainingLog(_read_log_entries(_get_weights_directory(origin, checkpoint)))


class ModelLister:
    """Lists one model of a job, any number of times.

    Attributes:
        origin: The Hub id or the resolved directory.
        default_names: The names that a new training run may get if the job gives none, best first.
    """

    def __init__(self, model: Model, access: Access, sidecars: Sidecars) -> None:
        self.model = model
        self._discovery = ModelDiscovery(model, access, sidecars)
        self.origin = self._discovery.origin
        self.is_directory = self._discovery.is_directory
        self.default_names = [self.origin]
        self._file_lineages: dict[tuple[File, ...], Lineage] = {}

    def discover(self, quiet_seconds: float | None = None) -> list[Checkpoint]:
        """Return the checkpoints as they are now. With `quiet_seconds`, only those that are completely written."""
        return self._discovery.list_checkpoints(self._get_name(), quiet_seconds)

    def list_subdirectories(self) -> set[str]:
        try:
            return {path.name for path in Path(self.origin).iterdir() if path.is_dir()}
        except FileNotFoundError:
            return set()

    def build_listings(self, checkpoints: Sequence[Checkpoint], is_uninterrupted: bool = False) -> list[Listing]:
        """Return the result of `discover` as one listing for each stage; see `Listing` for `is_uninterrupted`."""
        listed_at = format_timestamp()
        pending_revisions = None
        if self.is_directory and self.model.revisions in (None, "all"):
            usable_revisions = {checkpoint.revision for checkpoint in checkpoints if not checkpoint.excluded}
            pending_revisions = tuple(sorted(self.list_subdirectories() - usable_revisions))
        stages: dict[str, list[Checkpoint]] = defaultdict(list)
        for checkpoint in checkpoints:
            lineage = replace(
                self._describe_files(checkpoint),
                requested_name=self.model.name,
                named_tokenizer=self.model.tokenizer,
                listed_at=listed_at,
                pending_revisions=pending_revisions,
            )
            stage = checkpoint.model.removeprefix(self._get_name()).removeprefix(":")
            stages[stage].append(replace(checkpoint, lineage=lineage))
        return [
            Listing(self.origin, stage, listed, self.default_names, self.model.name, DiskEvidence(), is_uninterrupted)
            for stage, listed in stages.items()
        ]

    def _get_name(self) -> str:
        return self.model.name or self.default_names[0]

    def _describe_files(self, checkpoint: Checkpoint) -> Lineage:
        """Return the evidence in the directory of `checkpoint`, which is read once for each version of its weights."""
        files = tuple(checkpoint.weights)
        if not (self.is_directory and files and files[0].path) or checkpoint.is_base:
            return Lineage()
        if files not in self._file_lineages:
            directory = Path(files[0].path).parent
            roots = (Path(self.origin), Path(self.model.path).expanduser().absolute())
            relative = next(
                (directory.relative_to(root) for root in roots if directory.is_relative_to(root)), directory
            )
            lineage = Lineage(directory=relative.as_posix(), modified_ns=max(file.modified_ns or 0 for file in files))
            self._file_lineages[files] = add_log_fingerprint(lineage, _read_log_entries(directory))
        return self._file_lineages[files]


def list_path_suffixes(directory: str) -> list[str]:
    """Return the last part of an absolute path, then the last two, and so on."""
    parts = Path(directory).parts[1:]
    return ["/".join(parts[-depth:]) for depth in range(1, len(parts) + 1)]


def _get_weights_directory(origin: str, checkpoint: Checkpoint) -> Path:
    """Format 1 stored no `Lineage.directory`, and knew only the subdirectory named after the revision and the root."""
    default = "." if checkpoint.revision == "main" else checkpoint.revision
    return Path(origin, get_lineage(checkpoint).directory or default)


def _has_file(path: Path, expected: File) -> bool:
    try:
        return path.stat().st_size == expected.size and describe_file(path).hash == expected.hash
    except OSError:
        return False


def _read_log_entries(directory: Path) -> list[LogEntry]:
    """Return the `log_history` that a Trainer saved in `directory`, or nothing if there is no readable one."""
    try:
        state = json.loads((directory / _TRAINER_STATE_FILE).read_bytes())
        return [entry for entry in state["log_history"] if isinstance(entry, dict)]
    except OSError, ValueError, KeyError, TypeError:
        return []
