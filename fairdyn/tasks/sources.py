"""Public data files: downloaded at a pinned commit, verified and cached, or read from the user's data directory."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import httpx2
import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_git_blob_id, get_cache_directory, write_atomically

_DOWNLOAD_TIMEOUT_SECONDS = 30


class DataRecord(TypedDict):
    """The provenance that is stored in a task's `data` setting."""

    credit: str
    licence: str
    files: dict[str, str]  # the sha256 of each file that was read
    published: bool  # whether all of them match their pinned hashes


@dataclass(frozen=True)
class Source:
    """Files in a GitHub repository.

    Attributes:
        directory: The subdirectory of the data directory, and of the cache, that holds the files.
        repository: `owner/name`.
        commit: The pinned commit.
        path: The files' directory in the repository, with a trailing slash unless it is empty.
        files: The sha256 or git blob id of each file, or None where only the commit pins it.
        credit: Authors and year.
        license: The license of the data.
        size: The amount of data, in words.
        bibtex: The entry to cite.
    """

    directory: str
    repository: str
    commit: str
    path: str
    files: Mapping[str, str | None]
    credit: str
    license: str
    size: str
    bibtex: str = ""

    def get_url(self, name: str) -> str:
        host = os.environ.get("FAIRDYN_DATA_URL", "https://raw.githubusercontent.com")
        return f"{host}/{self.repository}/{self.commit}/{self.path}{name}"

    def is_published(self, name: str, content: bytes) -> bool:
        return self.files[name] in (None, hashlib.sha256(content).hexdigest(), compute_git_blob_id(content))

    @contextmanager
    def open(self, data_dir: Path | None) -> Iterator[SourceReader]:
        """Yield a reader of `data_dir`, or of downloads if it is None. Parsing errors become `InputError`."""
        try:
            yield SourceReader(self, data_dir)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, pl.exceptions.PolarsError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"the {self.directory} data is not in the layout of {self.repository}: {cause}") from error


class SourceReader:
    """Reads the files of a source, and records their hashes in `record`."""

    def __init__(self, source: Source, data_dir: Path | None) -> None:
        self.source = source
        self.data_dir = data_dir
        self.record = DataRecord(credit=source.credit, licence=source.license, files={}, published=True)

    def has_file(self, name: str) -> bool:
        return self.data_dir is None or (self.data_dir / self.source.directory / name).is_file()

    def read_text(self, name: str) -> str:
        if self.data_dir is None:
            content = self._download(name)
        else:
            path = self.data_dir / self.source.directory / name
            if not path.is_file():
                raise InputError(f"{path} is missing. {self._describe_manual_download()}")
            content = path.read_bytes()
        self.record["files"][name] = hashlib.sha256(content).hexdigest()
        self.record["published"] &= self.source.is_published(name, content)
        return content.decode("utf-8-sig")

    def read_lines(self, name: str) -> list[str]:
        """Return the non-empty lines, stripped."""
        return [line.strip() for line in self.read_text(name).split("\n") if line.strip()]

    def _download(self, name: str) -> bytes:
        source = self.source
        cache_path = get_cache_directory() / "data" / source.directory / source.commit / name
        if cache_path.is_file() and source.is_published(name, content := cache_path.read_bytes()):
            return content
        url = source.get_url(name)
        try:
            response = httpx2.get(url, follow_redirects=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS).raise_for_status()
        except httpx2.HTTPError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"cannot download {name} ({cause}). {self._describe_manual_download()}") from error
        if not source.is_published(name, response.content):
            raise InputError(f"{url} does not match its pinned hash. {self._describe_manual_download()}")
        write_atomically(cache_path, response.content)
        return response.content

    def _describe_manual_download(self) -> str:
        data_dir = self.data_dir or Path("DIR")
        urls = "".join(f"\n  {self.source.get_url(name)}" for name in self.source.files)
        return f"Put these files in {data_dir / self.source.directory} and pass --data-dir {data_dir}:{urls}"
