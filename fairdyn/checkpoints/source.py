"""The interface of a store of revisions: a directory, a Hub repository or the Hub cache."""

from abc import ABC, abstractmethod
from pathlib import Path

from fairdyn.core.checkpoint import File
from fairdyn.core.errors import CheckpointError
from fairdyn.core.weight_files import (
    ADAPTER_CONFIG_FILE,
    find_adapter_weight_sets,
    find_weight_sets,
    has_adapter,
    has_weights,
)

MAIN_REVISION = "main"


class Source(ABC):
    """The named revisions of one model. `origin` is its Hub id or its resolved directory."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self._files: dict[str, dict[str, File]] = {}

    @abstractmethod
    def list_revision_names(self) -> list[str]:
        """Return the names of all revisions, in any order."""

    @abstractmethod
    def resolve_commit(self, revision: str) -> str | None:
        """Return the commit of `revision`, or None outside a repository. Raises `InputError` if it does not exist."""

    @abstractmethod
    def _describe_files(self, revision: str) -> dict[str, File]: ...

    def list_files(self, revision: str) -> dict[str, File]:
        """Return the weight, config and tokenizer files of `revision`, by base name."""
        if revision not in self._files:
            self._files[revision] = self._describe_files(revision)
        return self._files[revision]

    def get_cached_files(self, revision: str) -> dict[str, File] | None:
        """Return the object that `list_files(revision)` last returned, unless it has been invalidated since."""
        return self._files.get(revision)

    def read_file(self, revision: str, file: File) -> bytes:
        """Return the content of a small file of `revision`."""
        try:
            return Path(str(file.path)).read_bytes()
        except OSError as error:
            raise CheckpointError(f"{file.path} cannot be read: {error.strerror}") from error

    def list_weight_sets(self, revision: str) -> list[list[File]]:
        """Return the complete sets of weight files of `revision`, in order of preference, or raise `CheckpointError`.

        An adapter takes precedence over full weights in the same directory, which may be its unmodified base.
        """
        files = self.list_files(revision)

        def read_index(name: str) -> bytes:
            return self.read_file(revision, files[name])

        if has_adapter(files) or (ADAPTER_CONFIG_FILE in files and not has_weights(files)):
            weight_sets = find_adapter_weight_sets(files)
        else:
            weight_sets = find_weight_sets(files, read_index, lambda name: get_save_time_ns(files[name]))
        return [[files[name] for name in names] for names in weight_sets]

    def list_usable_weight_sets(self, revision: str) -> list[list[File]]:
        """Return `list_weight_sets(revision)`, or an empty list if the revision is incomplete or unreadable."""
        try:
            return self.list_weight_sets(revision)
        except CheckpointError:
            return []


def get_save_time_ns(file: File) -> int:
    """Return when `file` was saved, or 0 if that is unknown: on the Hub, and for the links of a Hub snapshot."""
    if file.path is None or Path(file.path).is_symlink():
        return 0
    return file.modified_ns or 0
