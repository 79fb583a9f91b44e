"""Copying weights from pageable host memory to a GPU, also while that GPU scores another checkpoint."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

_CHUNK_BYTES = 2**25
_MAX_COPY_THREADS = 8
_ALIGNMENT_BYTES = 256
_ACTIVATION_RESERVE_BYTES = 8 * 10**9


class StagedTensors(dict[str, Tensor]):
    """A checkpoint's tensors as views of a `WeightTransfer`'s staging buffer."""


class WeightTransfer:
    """Copies chunks on several threads, each with its own pinned buffer and CUDA stream."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(_MAX_COPY_THREADS, max(2, (os.cpu_count() or 1) // 2)))
        self._thread_state = threading.local()
        self._staging_lock = threading.Lock()
        self._staging_buffer: Tensor | None = None
        self._unloaded: weakref.ref[StagedTensors] | None = None

    def copy_tensors(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copy each (destination, source) pair, converting the dtype, and return when all copies have finished."""
        uploads = []
        devices = set()
        for destination, source in pairs:
            if destination.is_cuda:
                devices.add(destination.device)
            if destination.is_cuda and source.is_cpu and destination.is_contiguous():
                uploads.append((destination, source))
            else:
                destination.copy_(source)
        for device in devices:  # the upload streams must not overwrite weights that queued kernels still read
            torch.cuda.current_stream(device).synchronize()
        self._upload(uploads)

    def stage(self, tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """Return a copy of `tensors` on `device`, or `tensors` itself if the staging buffer is in use or too large."""
        sizes = [-(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for tensor in tensors.values()]
        with self._staging_lock:
            is_in_use = self._unloaded is not None and self._unloaded() is not None
            buffer = None if is_in_use else self._reserve_staging_buffer(sum(sizes), device)
            if buffer is None:
                return tensors
            staged = StagedTensors()
            for (name, tensor), offset in zip(tensors.items(), accumulate(sizes, initial=0)):
                staged[name] = buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            self._upload([(staged[name], tensor) for name, tensor in tensors.items()])
            self._unloaded = weakref.ref(staged)
            return staged

    def release(self, tensors: Mapping[str, Tensor]) -> None:
        """If `tensors` are staged, empty them, so that the next checkpoint can use the staging buffer."""
        if isinstance(tensors, StagedTensors):
            tensors.clear()
            self._unloaded = None

    def _reserve_staging_buffer(self, size: int, device: torch.device) -> Tensor | None:
        if self._staging_buffer is None or len(self._staging_buffer) < size:
            self._staging_buffer = None
            cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free_bytes, total_bytes = torch.cuda.mem_get_info(device)
            allowed_bytes = torch.cuda.get_per_process_memory_fraction(device) * total_bytes
            available_bytes = min(free_bytes + cached_bytes, allowed_bytes - torch.cuda.memory_allocated(device))
            if size + _ACTIVATION_RESERVE_BYTES <= available_bytes:
                # On a stream of its own, the allocator cannot return memory that queued kernels still use.
                with torch.cuda.stream(torch.cuda.Stream(device)), suppress(torch.OutOfMemoryError):
                    self._staging_buffer = torch.empty(size, dtype=torch.uint8, device=device)
        return self._staging_buffer

    def _upload(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        list(self._pool.map(self._upload_chunk, _split_into_chunks(pairs)))

    @torch.no_grad()
    def _upload_chunk(self, pair: tuple[Tensor, Tensor]) -> None:
        destination, source = pair
        state = self._thread_state
        if not hasattr(state, "pinned_buffer"):
            state.pinned_buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
            state.streams = {}
        if destination.device not in state.streams:
            state.streams[destination.device] = torch.cuda.Stream(destination.device)
        stream = state.streams[destination.device]
        pinned = state.pinned_buffer[: destination.nbytes].view(destination.dtype)
        pinned.copy_(source)
        with torch.cuda.stream(stream):
            destination.copy_(pinned, non_blocking=True)
        stream.synchronize()


def _split_into_chunks(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    for destination, source in pairs:
        chunk_size = _CHUNK_BYTES // destination.itemsize
        yield from zip(destination.detach().view(-1).split(chunk_size), source.reshape(-1).split(chunk_size))
