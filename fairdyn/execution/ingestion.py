"""A worker's pipeline from a checkpoint's files to its scores.

    transfer (4 shards at a time) -> hash (each shard) -> map (each shard) -> load -> score

Each checkpoint runs on its caller's thread, and checkpoints pass through the stages in order of arrival. Two stages
admit one checkpoint at a time: the transfer, and the span from mapping to loading. The first keeps the link from being
divided, and is handed on at the last byte. The second limits host memory to one checkpoint.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from fairdyn.checkpoints.fetch import TRANSFER_BUFFER_BYTES, Fetcher
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.precision import estimate_resident_bytes
from fairdyn.core.work import Outcome, Unit

if TYPE_CHECKING:
    from fairdyn.execution.evaluator import Evaluator

# Returns requests, sidecar files or fit data by key.
type GetPayload = Callable[[str], Any]

# Python, torch and transformers; on a CPU also activations, and on a GPU the CUDA libraries and the pinned ring.
_CPU_RUNTIME_BYTES = 1_200_000_000
_GPU_RUNTIME_BYTES = 2_500_000_000
_MAPPED_WEIGHTS_FACTOR = 1.05


def estimate_host_memory_bytes(checkpoint: Checkpoint, precision: str, on_gpu: bool) -> int:
    """Return an upper estimate of the peak resident memory of a worker that sweeps checkpoints like `checkpoint`."""
    full_model = checkpoint.base or checkpoint
    mapped_bytes = _MAPPED_WEIGHTS_FACTOR * full_model.size
    if checkpoint.base:
        # The adapter, and an fp32 copy of the base weights that it modifies.
        mapped_bytes = max(mapped_bytes, 4 * full_model.parameters) + 2 * checkpoint.size
    transfer_bytes = min(TRANSFER_BUFFER_BYTES, max(full_model.download_bytes, checkpoint.download_bytes))
    if on_gpu:
        return int(_GPU_RUNTIME_BYTES + mapped_bytes + transfer_bytes)
    model_bytes = estimate_resident_bytes(precision, full_model.parameters, stored_bytes=full_model.size)
    return int(_CPU_RUNTIME_BYTES + model_bytes + mapped_bytes + transfer_bytes)


class _TicketLock:
    """A lock that is granted in the order in which tickets were taken. A ticket may be released without waiting."""

    def __init__(self) -> None:
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    def enqueue(self, ticket: object) -> None:
        with self._changed:
            self._queue.append(ticket)

    def acquire(self, ticket: object) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] is ticket)

    def release(self, ticket: object) -> None:
        with self._changed:
            if ticket in self._queue:
                self._queue.remove(ticket)
                self._changed.notify_all()


class IngestionPipeline:
    """Fetches, loads and scores checkpoints. `evaluate` is called from several threads at once.

    Args:
        fetcher: Provides the weight files.
        evaluator: Holds the model.
        scoring_thread: The single thread on which the evaluator loads and scores.
        check_cancelled: Called before a download starts. It raises to prevent the download.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        evaluator: Evaluator,
        scoring_thread: Executor,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self._fetcher = fetcher
        self._evaluator = evaluator
        self._scoring_thread = scoring_thread
        self._check_cancelled = check_cancelled
        self._admission_lock = threading.Lock()
        self._transfer_lock = _TicketLock()
        self._load_lock = _TicketLock()
        self._base_weight_hashes: set[tuple[str, ...]] = set()

    def evaluate(self, checkpoint: Checkpoint, units: Sequence[Unit], get_payload: GetPayload) -> Outcome:
        """Return the scores of `units`. Raises if the checkpoint cannot be fetched or loaded."""
        with ExitStack() as stack:
            ticket = stack.enter_context(self._take_ticket(checkpoint))
            self._transfer_lock.acquire(ticket)
            required = self._list_required_weights(checkpoint, ticket)
            for part in required[:-1]:
                with self._load_weights(part, ticket, get_payload, is_last=False):
                    pass
            if required:
                stack.enter_context(self._load_weights(required[-1], ticket, get_payload, is_last=True))
            # Queued before the next checkpoint's load can be, and before this one's files are deleted.
            scoring = self._scoring_thread.submit(self._evaluator.evaluate, checkpoint, units, get_payload)
            self._load_lock.release(ticket)
        return scoring.result()

    @contextmanager
    def _take_ticket(self, checkpoint: Checkpoint) -> Iterator[object]:
        """Queue for both locks at once. Equal order rules out a deadlock over scratch space."""
        ticket = object()
        with self._admission_lock:
            self._transfer_lock.enqueue(ticket)
            self._load_lock.enqueue(ticket)
            if checkpoint.base:
                self._base_weight_hashes.add(checkpoint.base.weight_hashes)
        try:
            yield ticket
        finally:
            self._transfer_lock.release(ticket)
            self._load_lock.release(ticket)

    def _list_required_weights(self, checkpoint: Checkpoint, ticket: object) -> list[Checkpoint]:
        if (checkpoint.base or checkpoint).weight_hashes not in self._base_weight_hashes:
            return [checkpoint]
        # Whether the base is resident is known only after the earlier loads, any of which may fail.
        self._load_lock.acquire(ticket)
        return self._evaluator.list_required_weights(checkpoint)

    @contextmanager
    def _load_weights(self, part: Checkpoint, ticket: object, get_payload: GetPayload, is_last: bool) -> Iterator[None]:
        """Load `part` into the evaluator on entry, and release its files on exit."""
        from fairdyn.models.weight_reading import read_tensors

        def on_transferred() -> None:
            if is_last:
                self._transfer_lock.release(ticket)

        self._check_cancelled()
        with self._fetcher.fetch_weights(part, on_transferred) as paths:
            self._load_lock.acquire(ticket)
            tensors = read_tensors(paths, prefault=True)
            try:
                staged = self._evaluator.stage(part, tensors)
                self._scoring_thread.submit(self._evaluator.load, part, staged, get_payload).result()
                del staged
            finally:
                tensors.clear()  # unmaps the files, even if a traceback still refers to the dict
            yield
