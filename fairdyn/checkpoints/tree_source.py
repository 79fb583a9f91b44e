"""Sources whose revisions are the subdirectories of one root, on disk or in a Hub repository."""

from abc import abstractmethod
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from fairdyn.checkpoints.revision_names import Revision, parse_revision
from fairdyn.checkpoints.source import MAIN_REVISION, Source
from fairdyn.core.errors import CheckpointError
from fairdyn.core.weight_files import has_weights

_ROOT = PurePosixPath()
_CHECKPOINTS_DIRECTORY = "checkpoints"
_MAX_NESTING_DEPTH = 2
# Models that RLHF trainers save beside the policy.
_AUXILIARY_DIRECTORIES = {"critic", "ref", "reference", "reward", "value"}


class DirectoryEntries(NamedTuple):
    file_names: list[str]
    directory_names: list[str]


class TreeSource(Source):
    """A tree in which each subdirectory of the root, or of `checkpoints/`, is a revision, and the root is `main`."""

    # Set when the root is the only model. In a run, a model below the root is a checkpoint and not `main`.
    allows_nested_root = False

    @abstractmethod
    def list_entries(self, directory: PurePosixPath) -> DirectoryEntries:
        """Return the entries of a directory relative to the root. Raises `CheckpointError` if it is unreadable."""

    def list_revision_names(self) -> list[str]:
        return list(self._revision_directories)

    def get_root_revision(self, pattern: str | None) -> Revision:
        """Return the revision that the root stands for when it holds the only model."""
        return Revision("", None, MAIN_REVISION)

    def get_revision_directory(self, revision: str) -> PurePosixPath:
        """Return the directory of `revision`, relative to the root."""
        default = _ROOT if revision == MAIN_REVISION else PurePosixPath(revision)
        return self._revision_directories.get(revision, default)

    def find_model_directory(self, revision: str) -> PurePosixPath:
        """Return the directory that holds the weights of `revision`, which may be nested inside its own."""
        directory = self.get_revision_directory(revision)
        if directory == _ROOT and (not self.allows_nested_root or self._has_checkpoint_directories()):
            return directory
        level = [directory]
        for _ in range(_MAX_NESTING_DEPTH + 1):
            entries = {candidate: self.list_entries(candidate) for candidate in level}
            matches = [candidate for candidate in level if has_weights(entries[candidate].file_names)]
            if len(matches) > 1:
                raise CheckpointError(f"both {matches[0]} and {matches[1]} hold weights; pass one of them as the model")
            if matches:
                return matches[0]
            level = [parent / name for parent in level for name in _list_nested_names(entries[parent])]
        return directory

    def contains_weights(self, revision: str) -> bool:
        """Return whether `revision` holds weights, without hashing them."""
        try:
            return has_weights(self.list_entries(self.find_model_directory(revision)).file_names)
        except CheckpointError:
            return False

    def _clear_revision_directories(self) -> None:
        vars(self).pop("_revision_directories", None)

    @cached_property
    def _revision_directories(self) -> dict[str, PurePosixPath]:
        parents = [_ROOT]
        if _CHECKPOINTS_DIRECTORY in self.list_entries(_ROOT).directory_names:
            parents.append(_ROOT / _CHECKPOINTS_DIRECTORY)
        directories: dict[str, PurePosixPath] = {}
        for parent in parents:
            for name in self.list_entries(parent).directory_names:
                if not _is_temporary(name):
                    directories.setdefault(name, parent / name)
        return directories

    def _has_checkpoint_directories(self) -> bool:
        return any(parse_revision(name).step is not None for name in self._revision_directories)


def _is_temporary(name: str) -> bool:
    return name.startswith((".", "tmp-")) or name.endswith(("-tmp", "_tmp", ".tmp"))


def _list_nested_names(entries: DirectoryEntries) -> list[str]:
    """Return the subdirectories that may hold the model of their parent. A numbered one is a checkpoint of its own."""
    return [
        name
        for name in entries.directory_names
        if not _is_temporary(name) and name not in _AUXILIARY_DIRECTORIES and parse_revision(name).step is None
    ]
