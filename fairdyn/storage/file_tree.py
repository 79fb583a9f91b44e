"""Files under one root, on a local disk or in a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from fairdyn.core.errors import FairdynError, InputError, StoreError
from fairdyn.core.files import write_atomically


class FileTree:
    """Reads, lists and atomically writes files by their names relative to `location`. Failures are `StoreError`s."""

    def __init__(self, location: str | Path) -> None:
        self.location = str(location)
        self.is_local = "://" not in self.location
        if self.is_local:
            self._file_system = fs.LocalFileSystem()
            self._root = Path(location).expanduser().absolute().as_posix()
            return
        url = urlsplit(self.location)
        if "@" in url.netloc or url.username:
            raise InputError("keep credentials out of the results URL; put them in the environment")
        if url.scheme not in ("s3", "gs"):
            raise InputError(f"out must be a directory, s3:// or gs://, got {url.scheme}://")
        with self._translate_errors("open", InputError):
            self._file_system, root = fs.FileSystem.from_uri(self.location)
        self._root = root.rstrip("/")

    def has_file(self, name: str) -> bool:
        return self.get_size(name) is not None

    def get_size(self, name: str) -> int | None:
        """Return the size of the file `name` in bytes, or None if there is no such file."""
        with self._translate_errors("open"):
            info = self._file_system.get_file_info(self._get_path(name))
        return info.size if info.is_file else None

    def list_names(self, directory: str = "", suffix: str = "") -> list[str]:
        """Return the sorted names in `directory` that end in `suffix`, without it. Hidden files are omitted."""
        selector = fs.FileSelector(self._get_path(directory).rstrip("/"), allow_not_found=True)
        with self._translate_errors("list"):
            names = [info.base_name for info in self._file_system.get_file_info(selector)]
        return sorted(name.removesuffix(suffix) for name in names if name.endswith(suffix) and name[0] != ".")

    @contextmanager
    def open_file(self, name: str) -> Iterator[pa.NativeFile]:
        """Open `name` for random access."""
        with (
            self._translate_errors(f"read {name} in"),
            self._file_system.open_input_file(self._get_path(name)) as file,
        ):
            yield file

    def read(self, name: str) -> bytes:
        with self.open_file(name) as file:
            return file.read()

    def write(self, name: str, content: bytes) -> None:
        with self._translate_errors("write to"):
            if self.is_local:
                write_atomically(Path(self._root, name), content)
                return
            # An object store publishes an object only when its upload completes.
            metadata = {"Content-Type": "text/html"} if name.endswith(".html") else None
            with self._file_system.open_output_stream(self._get_path(name), metadata=metadata) as stream:
                stream.write(content)

    def append(self, name: str, content: bytes) -> None:
        """Extend a file with one write. An object in a bucket is immutable, so it is uploaded again."""
        if not self.is_local:
            self.write(name, self.read(name) + content)
            return
        with self._translate_errors("write to"), Path(self._root, name).open("ab") as file:
            file.write(content)

    def _get_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _translate_errors(self, action: str, error_class: type[FairdynError] = StoreError) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or error
            raise error_class(f"cannot {action} {self.location}: {cause}") from error
