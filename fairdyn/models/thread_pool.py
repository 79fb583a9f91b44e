"""Batch-level parallelism on a CPU: a core that takes a whole batch never waits for another inside an operation."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch


class BatchThreadPool:
    """Divides the caller's torch threads evenly among up to `max_workers` workers, which each hold one batch."""

    def __init__(self, max_workers: int) -> None:
        self._thread_count = torch.get_num_threads()
        self.worker_count = max(count for count in range(1, max_workers + 1) if self._thread_count % count == 0)
        self._executor = ThreadPoolExecutor(self.worker_count, initializer=self._initialize_worker)
        self._has_started = False

    def _initialize_worker(self) -> None:
        torch.get_num_threads()  # a thread's first call adopts the process's setting, which would undo the next line
        torch.set_num_threads(self._thread_count // self.worker_count)
        torch.set_grad_enabled(False)
        self._has_started = True

    def map[T, R](self, function: Callable[[T], R], batches: Sequence[T]) -> list[R]:
        """Apply `function` to each batch. Batches that would leave a worker idle run last, each on all threads."""
        parallel_count = len(batches) // self.worker_count * self.worker_count if self.worker_count > 1 else 0
        return [*self._executor.map(function, batches[:parallel_count]), *map(function, batches[parallel_count:])]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)
        if self._has_started:
            torch.set_num_threads(self._thread_count)  # a new thread adopts the last value that any thread set
