"""Checkpoints in the user's Hub cache, which are read without a network connection."""

from pathlib import Path, PurePosixPath

from fairdyn.checkpoints.directory_source import DirectorySource, describe_model_files
from fairdyn.checkpoints.revision_names import Revision, parse_revision
from fairdyn.checkpoints.source import MAIN_REVISION, Source
from fairdyn.core.checkpoint import File
from fairdyn.core.errors import InputError

_REPOSITORY_PREFIX = "models--"


def get_repository_directory(cache_directory: Path, repo_id: str) -> Path:
    """Return the directory in which the Hub cache keeps `repo_id`."""
    return cache_directory / (_REPOSITORY_PREFIX + repo_id.replace("/", "--"))


def is_repository_directory(directory: Path) -> bool:
    """Return whether `directory` is a repository of a Hub cache, `models--OWNER--NAME`."""
    return directory.name.startswith(_REPOSITORY_PREFIX) and (directory / "snapshots").is_dir()


def is_snapshot_directory(directory: Path) -> bool:
    """Return whether `directory` is `models--OWNER--NAME/snapshots/COMMIT`."""
    return directory.parent.name == "snapshots" and is_repository_directory(directory.parent.parent)


class HubCacheSource(Source):
    """The branches and tags of a repository, as far as the cache holds them."""

    def __init__(self, repository_directory: Path) -> None:
        super().__init__(repository_directory.name.removeprefix(_REPOSITORY_PREFIX).replace("--", "/"))
        self._snapshots_directory = repository_directory / "snapshots"
        ref_files = sorted((repository_directory / "refs").glob("*"))
        self.commits = {path.name: path.read_text().strip() for path in ref_files if path.is_file()}

    def list_revision_names(self) -> list[str]:
        return list(self.commits)

    def resolve_commit(self, revision: str) -> str:
        commit = self.commits.get(revision, revision)
        if not (self._snapshots_directory / commit).is_dir():
            raise InputError(f"the Hub cache has no revision {revision!r} of {self.origin}; is HF_HUB_OFFLINE set?")
        return commit

    def _describe_files(self, revision: str) -> dict[str, File]:
        directory = self._snapshots_directory / self.commits.get(revision, revision)
        return describe_model_files(directory)


class SnapshotSource(DirectorySource):
    """One snapshot directory. It is named by its repository id and by a ref that points to it, not by its commit."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        repository = HubCacheSource(directory.parent.parent)
        self.origin = repository.origin
        self._commit = directory.name
        self._ref_names = [name for name, commit in repository.commits.items() if commit == self._commit]

    def resolve_commit(self, revision: str) -> str:
        super().resolve_commit(revision)
        return self._commit

    def get_root_revision(self, pattern: str | None) -> Revision:
        revisions = [parse_revision(name, pattern) for name in self._ref_names or [self._commit]]
        return min(revisions, key=lambda revision: (revision.step is None, revision.name != MAIN_REVISION))

    def get_revision_directory(self, revision: str) -> PurePosixPath:
        is_root = revision in (self._commit, *self._ref_names)
        return PurePosixPath() if is_root else super().get_revision_directory(revision)
