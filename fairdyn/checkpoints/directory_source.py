"""Checkpoints in directories on disk."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fairdyn.checkpoints.file_names import METADATA_FILES
from fairdyn.checkpoints.local_files import describe_file
from fairdyn.checkpoints.revision_names import Revision, parse_revision
from fairdyn.checkpoints.settled import is_settled
from fairdyn.checkpoints.source import MAIN_REVISION
from fairdyn.checkpoints.tree_source import DirectoryEntries, TreeSource
from fairdyn.core.checkpoint import File
from fairdyn.core.errors import CheckpointError, InputError
from fairdyn.core.weight_files import INDEX_FILES, is_weight_file, parse_shard_index

# Directories that RLHF trainers nest inside a checkpoint, as in global_step_10/actor/huggingface.
_NESTED_MODEL_DIRECTORIES = {"actor", "policy", "huggingface", "hf", "hf_model"}


class DirectorySource(TreeSource):
    """A model directory, or a directory of checkpoint directories. Listings are cached until `refresh`."""

    def __init__(self, root: Path) -> None:
        super().__init__(str(root.resolve()))
        self.root = root
        self._directory_versions: dict[str, tuple[Path, int]] = {}  # by revision: the model directory and its mtime
        self._settled_revisions: set[str] = set()

    def refresh(self) -> None:
        """Forget the list of revisions, and the files of each revision whose directory or weights have changed."""
        self._clear_revision_directories()
        self._files = {revision: files for revision, files in self._files.items() if self._is_unchanged(revision)}
        self._settled_revisions &= self._files.keys()

    def is_settled(self, revision: str, quiet_seconds: float) -> bool:
        """Return whether the trainer has finished writing `revision`. Raises `CheckpointError` if it is unreadable."""
        if revision in self._settled_revisions:
            return True
        if not is_settled(self.root / self.find_model_directory(revision), quiet_seconds):
            return False
        self._settled_revisions.add(revision)
        return True

    def list_entries(self, directory: PurePosixPath) -> DirectoryEntries:
        path = self.root / directory
        entries = DirectoryEntries([], [])
        try:
            with os.scandir(path) as children:
                for child in sorted(children, key=lambda child: child.name):
                    # A dangling link is listed as what its name suggests, so that it is reported when it is read.
                    is_file = child.is_file() or (not child.is_dir() and _is_model_file(child.name))
                    if is_file:
                        entries.file_names.append(child.name)
                    elif child.is_dir() or (child.is_symlink() and directory == PurePosixPath()):
                        entries.directory_names.append(child.name)
        except OSError as error:
            raise _describe_read_error(path, error) from error
        return entries

    def resolve_commit(self, revision: str) -> str | None:
        is_listed = revision == MAIN_REVISION or revision in self._revision_directories
        if not is_listed and not (self.root / self.get_revision_directory(revision)).is_dir():
            raise InputError(f"{self.root} has no revision {revision!r}")
        return None

    def get_root_revision(self, pattern: str | None) -> Revision:
        """A checkpoint directory that is given by itself keeps the step in its name."""
        directory = Path(self.origin)
        while directory.name in _NESTED_MODEL_DIRECTORIES:
            directory = directory.parent
        named = parse_revision(directory.name, pattern)
        return Revision("", named.step, MAIN_REVISION, named.tokens)

    def _describe_files(self, revision: str) -> dict[str, File]:
        directory = self.root / self.find_model_directory(revision)
        with suppress(OSError):  # reported by describe_model_files
            self._directory_versions[revision] = directory, directory.stat().st_mtime_ns
        return describe_model_files(directory)

    def _is_unchanged(self, revision: str) -> bool:
        """Overwriting a file in place leaves the mtime of its directory unchanged, so weights are checked too."""
        directory, modified_ns = self._directory_versions[revision]
        files = self._files[revision]
        expected_times = {directory / name: files[name].modified_ns for name in filter(is_weight_file, files)}
        expected_times[directory] = modified_ns
        try:
            return all(path.stat().st_mtime_ns == time_ns for path, time_ns in expected_times.items())
        except OSError:
            return False


def describe_model_files(directory: Path) -> dict[str, File]:
    """Return the weight, config and tokenizer files in `directory`. Others, such as optimizer state, are not hashed."""
    path = directory
    try:
        paths = {child.name: child for child in directory.iterdir() if not child.is_dir()}
        selected_names = set(filter(_is_model_file, paths))
        for index_name in paths.keys() & INDEX_FILES:
            path = paths[index_name]
            with suppress(CheckpointError):  # reported by find_weight_sets, if no other weights are complete
                selected_names.update(paths.keys() & parse_shard_index(index_name, path.read_bytes()))
        files = {}
        for name in sorted(selected_names):
            path = paths[name]
            files[name] = describe_file(path)
    except OSError as error:
        raise _describe_read_error(path, error) from error
    return files


def _is_model_file(name: str) -> bool:
    return name in METADATA_FILES or is_weight_file(name)


def _describe_read_error(path: Path, error: OSError) -> CheckpointError:
    if path.is_symlink() and not path.exists():
        return CheckpointError(f"{path.name} is a dangling symbolic link to {path.readlink()}")
    return CheckpointError(f"{path} cannot be read: {error.strerror}")
