"""The weight files of a checkpoint on this node, for as long as they are needed."""

import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub import constants

from fairdyn.checkpoints import scratch
from fairdyn.checkpoints.hub_access import Access, RemoteFile, find_cached_file
from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.core.errors import CheckpointError

_TRANSFER_THREAD_COUNT = 4
# Shards tend to arrive together, and hashing them on every core would stall the next transfer.
_HASH_THREAD_COUNT = min(4, max(1, (os.process_cpu_count() or 1) // 2))
_HTTP_CHUNK_BYTES = 256 * 1024
TRANSFER_BUFFER_BYTES = 2_000_000_000


def configure_transfer_buffers() -> None:
    """Size the Hub client's buffers for this process.

    hf_xet's buffers grow with the node's memory by default, beyond what a worker reserves. The default HTTP chunk of
    10 MiB is a new memory mapping each time, whose page faults take more than half of a download's CPU time.
    """
    constants.DOWNLOAD_CHUNK_SIZE = _HTTP_CHUNK_BYTES
    sizes = {
        "SIZE": TRANSFER_BUFFER_BYTES // 2,
        "PERFILE_SIZE": TRANSFER_BUFFER_BYTES // 2 // _TRANSFER_THREAD_COUNT,
        "LIMIT": TRANSFER_BUFFER_BYTES,
    }
    for setting, size in sizes.items():
        os.environ.setdefault(f"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_{setting}", f"{size // 10**6}mb")


class Fetcher:
    """Downloads weights to scratch space within `budget_bytes`. It calls `on_wait` while it waits or retries."""

    def __init__(self, access: Access, budget_bytes: int, on_wait: Callable[[], None]) -> None:
        self._access = access
        self._budget_bytes = budget_bytes
        self._on_wait = on_wait
        self._latest_directory: Path | None = None

    def measure_downloaded_bytes(self) -> int:
        """Return the bytes on disk of the most recent download."""
        return scratch.measure_directory_bytes(self._latest_directory) if self._latest_directory else 0

    @contextmanager
    def fetch_weights(
        self, checkpoint: Checkpoint, on_transferred: Callable[[], None] = lambda: None
    ) -> Iterator[Iterator[Path]]:
        """Start fetching, and yield an iterator that returns the path of each shard once it is verified.

        A shard is hashed while later ones are downloaded. `on_transferred` is called when the last byte has arrived,
        which may be before the last hash is known. Downloaded files are deleted on exit.
        """
        if not checkpoint.download_bytes:
            on_transferred()
            yield map(_get_unchanged_path, checkpoint.weights)
            for file in checkpoint.weights:
                _get_unchanged_path(file)
            return

        shards = [RemoteFile(checkpoint.origin, str(checkpoint.commit), file) for file in checkpoint.weights]
        cached_paths = {shard: path for shard in shards if (path := find_cached_file(shard))}
        missing_shards = [shard for shard in shards if shard not in cached_paths]
        with self._download_shards(missing_shards, on_transferred) as verified_paths:
            yield (cached_paths.get(shard) or verified_paths[shard].result() for shard in shards)

    @contextmanager
    def _download_shards(
        self, shards: list[RemoteFile], on_transferred: Callable[[], None]
    ) -> Iterator[dict[RemoteFile, Future[Path]]]:
        if not shards:
            on_transferred()
            yield {}
            return
        size_bytes = sum(shard.file.size for shard in shards)
        with ExitStack() as stack:
            directory = stack.enter_context(scratch.reserve_directory(size_bytes, self._budget_bytes, self._on_wait))
            self._latest_directory = directory
            hash_threads = ThreadPoolExecutor(_HASH_THREAD_COUNT)
            transfer_threads = ThreadPoolExecutor(_TRANSFER_THREAD_COUNT)
            # After a failure, shards that have not started are not downloaded.
            stack.callback(hash_threads.shutdown, cancel_futures=True)
            stack.callback(transfer_threads.shutdown, cancel_futures=True)
            transfers = {
                shard: transfer_threads.submit(self._access.download_file, shard, directory, self._on_wait)
                for shard in shards
            }

            def verify_shard(shard: RemoteFile) -> Path:
                transfers[shard].result()
                return self._access.verify_download(shard, directory, self._on_wait)

            def signal_last_byte() -> None:
                wait(transfers.values())
                on_transferred()

            transfer_threads.submit(signal_last_byte)
            yield {shard: hash_threads.submit(verify_shard, shard) for shard in shards}


def _get_unchanged_path(file: File) -> Path:
    path = Path(str(file.path))
    if not path.is_file():
        raise CheckpointError(f"{path} is gone, or is not visible from {socket.gethostname()}")
    stat = path.stat()
    if (stat.st_size, stat.st_mtime_ns) != (file.size, file.modified_ns):
        raise CheckpointError(f"{file.name} changed after the sweep was planned; run again")
    return path
