"""Checkpoints on the Hugging Face Hub, pinned to commits."""

import json
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import httpx2
from huggingface_hub import RepoFile
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError

from fairdyn.checkpoints.file_names import METADATA_FILES
from fairdyn.checkpoints.hub_access import Access, RemoteFile, find_cached_file
from fairdyn.checkpoints.hub_retry import call_with_retry, is_retryable
from fairdyn.checkpoints.source import MAIN_REVISION, Source
from fairdyn.checkpoints.tree_source import DirectoryEntries, TreeSource
from fairdyn.core.checkpoint import File
from fairdyn.core.errors import FetchError, InputError
from fairdyn.core.files import compute_digest, get_cache_directory, write_atomically

_WEIGHT_SUFFIXES = (".safetensors", ".bin")


class HubSource(Source):
    """The branches and tags of a repository.

    Listings are cached on disk by commit, and small files by hash, so planning a second time costs one API call.
    """

    def __init__(self, repo_id: str, access: Access) -> None:
        super().__init__(repo_id)
        self._access = access
        self._commits: dict[str, str] = {}
        self._ref_names: list[str] | None = None
        self._read_lock = threading.Lock()  # revisions share their small files, which are downloaded once

    def list_revision_names(self) -> list[str]:
        if self._ref_names is None:
            refs = self._call_api("list the revisions", lambda: self._access.api.list_repo_refs(self.origin))
            commits = {ref.name: ref.target_commit for ref in (*refs.tags, *refs.branches)}
            self._commits |= commits
            self._ref_names = list(commits)
        return self._ref_names

    def resolve_commit(self, revision: str) -> str:
        if revision not in self._commits:
            api = self._access.api
            info = self._call_api(f"find revision {revision!r}", lambda: api.model_info(self.origin, revision=revision))
            self._commits[revision] = str(info.sha)
        return self._commits[revision]

    def read_file(self, revision: str, file: File) -> bytes:
        cache_file = get_cache_directory() / "blobs" / compute_digest(file.hash)
        with self._read_lock:
            if not cache_file.is_file():
                remote = RemoteFile(self.origin, self.resolve_commit(revision), file)
                write_atomically(cache_file, self._download_content(remote))
        return cache_file.read_bytes()

    def list_tree(self, revision: str, *, recursive: bool) -> list[File]:
        """Return the files of `revision`, each named by its path in the repository."""
        commit = self.resolve_commit(revision)
        key_parts = [self._access.endpoint, self.origin, commit]
        if recursive:
            key_parts.append("recursive")
        cache_file = get_cache_directory() / "listings" / compute_digest(*key_parts)
        if not cache_file.is_file():
            rows = self._call_api(f"list {revision}", lambda: self._request_tree(commit, recursive))
            write_atomically(cache_file, json.dumps(rows).encode())
        return [File(*row) for row in json.loads(cache_file.read_bytes())]

    def _describe_files(self, revision: str) -> dict[str, File]:
        return _select_model_files(self.list_tree(revision, recursive=False), PurePosixPath())

    def _request_tree(self, commit: str, recursive: bool) -> list[tuple[str, int, str]]:
        entries = self._access.api.list_repo_tree(self.origin, revision=commit, recursive=recursive)
        return [
            (entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in entries
            if isinstance(entry, RepoFile)
        ]

    def _download_content(self, remote: RemoteFile) -> bytes:
        if cached_path := find_cached_file(remote):
            return cached_path.read_bytes()
        with tempfile.TemporaryDirectory() as directory:
            self._access.download_file(remote, Path(directory), lambda: None)
            return self._access.verify_download(remote, Path(directory), lambda: None).read_bytes()

    def _call_api[T](self, action: str, call: Callable[[], T]) -> T:
        try:
            return call_with_retry(call)
        except RevisionNotFoundError:
            raise InputError(f"cannot {action} of {self.origin}: there is no such revision") from None
        except HFValidationError:
            raise InputError(f"the model {self.origin} is neither a directory nor a Hub id") from None
        except (HfHubHTTPError, httpx2.HTTPError) as error:
            self._access.check_egress_limit(error)
            problem = f"cannot {action} of {self.origin}: {self._access.describe_error(error)}"
            if is_retryable(error):
                raise FetchError(f"{problem}. With HF_HUB_OFFLINE=1, models come from your Hub cache") from None
            remedy = "No directory has that name; check the id, and HF_TOKEN if it is private"
            raise InputError(f"{problem}. {remedy}") from None


class HubTreeSource(TreeSource):
    """The checkpoint directories on a repository's main branch, as a Trainer pushes them."""

    def __init__(self, repository: HubSource) -> None:
        super().__init__(repository.origin)
        self._repository = repository
        self._tree = repository.list_tree(MAIN_REVISION, recursive=True)

    def list_entries(self, directory: PurePosixPath) -> DirectoryEntries:
        paths = (PurePosixPath(file.name) for file in self._tree)
        descendants = [path.relative_to(directory).parts for path in paths if path.is_relative_to(directory)]
        return DirectoryEntries(
            file_names=[parts[0] for parts in descendants if len(parts) == 1],
            directory_names=sorted({parts[0] for parts in descendants if len(parts) > 1}),
        )

    def resolve_commit(self, revision: str) -> str:
        if revision != MAIN_REVISION and revision not in self._revision_directories:
            raise InputError(f"{self.origin} has no checkpoint directory {revision!r}")
        return self._repository.resolve_commit(MAIN_REVISION)

    def read_file(self, revision: str, file: File) -> bytes:
        return self._repository.read_file(MAIN_REVISION, file)

    def _describe_files(self, revision: str) -> dict[str, File]:
        return _select_model_files(self._tree, self.find_model_directory(revision))


def _select_model_files(tree: list[File], directory: PurePosixPath) -> dict[str, File]:
    files = {}
    for file in tree:
        path = PurePosixPath(file.name)
        if path.parent == directory and (path.name in METADATA_FILES or path.suffix in _WEIGHT_SUFFIXES):
            files[path.name] = file
    return files
