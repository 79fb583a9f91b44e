"""Hashes of files on disk, cached until the file changes."""

import functools
from pathlib import Path

from fairdyn.core.checkpoint import File
from fairdyn.core.files import compute_digest, compute_file_sha256, get_cache_directory, write_atomically

_MIN_DISK_CACHED_BYTES = 1_000_000


def describe_file(path: Path) -> File:
    """Return the name, size, sha256 and modification time of a file."""
    stat = path.stat()
    sha256 = _get_sha256(path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return File(path.name, stat.st_size, sha256, str(path.absolute()), stat.st_mtime_ns)


@functools.lru_cache(maxsize=65536)
def _get_sha256(path: Path, size: int, modified_ns: int, changed_ns: int, inode: int) -> str:
    """Return the hash of one version of a file. That of a large file is also cached on disk, for later processes."""
    if size < _MIN_DISK_CACHED_BYTES:
        return compute_file_sha256(path)
    version_key = compute_digest(str(path.resolve()), size, modified_ns, changed_ns, inode)
    cache_file = get_cache_directory() / "hashes" / version_key
    if not cache_file.is_file():
        write_atomically(cache_file, compute_file_sha256(path).encode())
    return cache_file.read_text()
