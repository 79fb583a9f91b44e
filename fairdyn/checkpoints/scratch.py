"""Disk space for downloads, shared by all the workers of a node under one budget.

A reservation is a directory named `SIZE-ID` whose owner holds a lock on the file `lock` inside it.
"""

import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fairdyn.core.errors import CheckpointError
from fairdyn.core.files import get_cache_directory

_POLL_SECONDS = 0.05


def remove_orphans() -> None:
    """Delete the reservations of processes that have ended."""
    root = _create_root()
    with FileLock(root / "lock"):
        _collect_reservations(root)


@contextmanager
def reserve_directory(size_bytes: int, budget_bytes: int, on_wait: Callable[[], None]) -> Iterator[Path]:
    """Yield a directory that may hold `size_bytes`, and delete it on exit.

    Waits, calling `on_wait`, until `budget_bytes` and the free disk space allow it. Raises `CheckpointError` if they
    never will.
    """
    requirement = f"it needs {size_bytes / 1e9:.3g} GB of scratch space"
    if size_bytes > budget_bytes:
        raise CheckpointError(f"{requirement}, and cluster.disk_gb is {budget_bytes / 1e9:.3g}")
    root = _create_root()
    reservation = root / f"{size_bytes}-{uuid.uuid4().hex}"
    files_directory = reservation / "files"
    owner_lock = FileLock(reservation / "lock", thread_local=False)
    while True:
        with FileLock(root / "lock"):
            reserved_bytes = _collect_reservations(root)
            # What the other reservations have already written is no longer counted in the free space.
            written_bytes = measure_directory_bytes(root)
            free_bytes = shutil.disk_usage(root).free
            if reserved_bytes + size_bytes <= min(budget_bytes, free_bytes + written_bytes):
                files_directory.mkdir(parents=True)
                owner_lock.acquire()
                break
        if not reserved_bytes:
            raise CheckpointError(f"{requirement}, and the disk has {free_bytes / 1e9:.3g} GB free")
        on_wait()
        time.sleep(_POLL_SECONDS)
    try:
        yield files_directory
    finally:
        # The large files are deleted outside the root lock, which other workers wait for.
        shutil.rmtree(files_directory, ignore_errors=True)
        owner_lock.release()
        remove_orphans()


def measure_directory_bytes(directory: Path) -> int:
    """Return the total size of the files under `directory`, or 0 if one is renamed or deleted during the scan."""
    try:
        return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    except OSError:
        return 0


def _create_root() -> Path:
    root = get_cache_directory() / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    return root


def _collect_reservations(root: Path) -> int:
    """Delete the reservations whose lock is free, and return the total size of the others. Needs the root lock."""
    reserved_bytes = 0
    for reservation in root.glob("*-*"):
        try:
            with FileLock(reservation / "lock", blocking=False):
                shutil.rmtree(reservation)
        except Timeout:
            reserved_bytes += int(reservation.name.partition("-")[0])
    return reserved_bytes
