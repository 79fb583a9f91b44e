"""The Hub's address and credentials, and the download and verification of single files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, constants, get_token, try_to_load_from_cache

from fairdyn.checkpoints.hub_retry import call_with_retry, get_http_status, is_xet_error, list_causes
from fairdyn.checkpoints.local_files import describe_file
from fairdyn.core.checkpoint import File
from fairdyn.core.errors import FairdynError, FetchError
from fairdyn.core.files import compute_file_sha256, compute_git_blob_id

_GIT_BLOB_ID_LENGTH = 40
_MAX_CORRUPT_DOWNLOAD_COUNT = 3


class EgressLimitError(FairdynError):
    """The Hub answered HTTP 402: the account's download allowance is used up, so every further download fails."""


@dataclass(frozen=True)
class RemoteFile:
    """A file of a Hub repository at one commit."""

    repo_id: str
    commit: str
    file: File


@dataclass(frozen=True)
class Access:
    """How to reach the Hub. Workers receive it as an argument, so that no log or dashboard shows the token."""

    endpoint: str = field(default_factory=lambda: constants.ENDPOINT)
    token: str | None = field(default_factory=get_token, repr=False)

    @property
    def api(self) -> HfApi:
        return HfApi(self.endpoint, self.token)

    def describe_error(self, error: BaseException) -> str:
        """Return a one-line description of `error` that contains neither the token nor a signed URL."""
        if isinstance(error, FairdynError):
            text = str(error)
        elif status := get_http_status(error):
            text = f"HTTP {status} from {'Xet storage' if is_xet_error(error) else 'the Hub'}"
            if status == httpx2.codes.PAYMENT_REQUIRED and (server_message := _get_server_message(error)):
                text += f": {server_message}"
        else:
            first_line = str(list_causes(error)[-1]).partition("\n")[0]
            text = first_line.partition("?")[0]
        if self.token:
            text = text.replace(self.token, "***")
        return text or type(error).__name__

    def check_egress_limit(self, error: BaseException) -> None:
        """Raise `EgressLimitError`, with the server's message, if `error` is an HTTP 402."""
        if get_http_status(error) == httpx2.codes.PAYMENT_REQUIRED:
            raise EgressLimitError(f"the download allowance is used up. {self.describe_error(error)}") from None

    def download_file(self, remote: RemoteFile, directory: Path, on_wait: Callable[[], None]) -> Path:
        """Download a file into `directory`, with retries. The result is unverified: pass it to `verify_download`."""

        def download() -> str:
            return self.api.hf_hub_download(
                remote.repo_id, remote.file.name, revision=remote.commit, local_dir=directory, force_download=True
            )

        try:
            return Path(call_with_retry(download, on_wait))
        except (OSError, ValueError, RuntimeError, httpx2.HTTPError) as error:
            self.check_egress_limit(error)
            raise FetchError(f"cannot download {remote.file.name}: {self.describe_error(error)}") from None

    def verify_download(self, remote: RemoteFile, directory: Path, on_wait: Callable[[], None]) -> Path:
        """Return the path of a file that `download_file` wrote, after downloading it again if its hash is wrong."""
        path = directory / remote.file.name
        corrupt_count = 0
        while not _has_expected_hash(path, remote.file, compute_file_sha256):
            path.unlink()
            corrupt_count += 1
            if corrupt_count == _MAX_CORRUPT_DOWNLOAD_COUNT:
                raise FetchError(
                    f"cannot download {remote.file.name}: its hash differs from the one that the Hub lists"
                )
            self.download_file(remote, directory, on_wait)
        return path


def find_cached_file(remote: RemoteFile) -> Path | None:
    """Return the path of a file in the user's Hub cache, if it is there and has the expected hash."""
    cached = try_to_load_from_cache(remote.repo_id, remote.file.name, revision=remote.commit)
    if isinstance(cached, str) and _has_expected_hash(Path(cached), remote.file, lambda path: describe_file(path).hash):
        return Path(cached)
    return None


def _has_expected_hash(path: Path, file: File, compute_sha256: Callable[[Path], str]) -> bool:
    if len(file.hash) == _GIT_BLOB_ID_LENGTH:
        return compute_git_blob_id(path.read_bytes()) == file.hash
    return compute_sha256(path) == file.hash


def _get_server_message(error: BaseException) -> str:
    messages = (getattr(cause, "server_message", None) for cause in list_causes(error))
    return " ".join(next(filter(None, messages), "").split())
