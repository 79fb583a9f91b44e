"""The Ray actor: one resident model, which scores a checkpoint while later ones are fetched."""

import gc
import math
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import ray

from fairdyn.checkpoints.fetch import Fetcher, configure_transfer_buffers
from fairdyn.checkpoints.hub_access import Access, EgressLimitError
from fairdyn.config.cluster import Cluster
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import FairdynError, FetchError
from fairdyn.core.work import FailureClass, Heartbeat, Outcome, Unit
from fairdyn.execution.ingestion import GetPayload, IngestionPipeline
from fairdyn.execution.ingestion_checks import (
    DeviceFaultError,
    DeviceUnusableError,
    GpuInfo,
    ModelUnsupportedError,
    check_architecture,
    is_device_fault,
    measure_gpus,
)

# Concurrent `evaluate` calls that keep every stage busy: one scoring, one mapped and one downloading.
QUEUE_DEPTH = 3
# The actor's threads: one more, so that `get_heartbeat` never waits.
MAX_CONCURRENCY = QUEUE_DEPTH + 1
# An HTTP download takes the GIL for each 64 KiB. At the default of 5 ms, Python code on the scoring thread would limit
# it to 13 MB/s.
_GIL_SWITCH_SECONDS = 0.0002

_FAILURE_CLASSES: dict[type[Exception], FailureClass] = {
    EgressLimitError: FailureClass.ABORT_SWEEP,
    DeviceUnusableError: FailureClass.DEVICE_UNUSABLE,
    ModelUnsupportedError: FailureClass.MODEL_UNSUPPORTED,
    FetchError: FailureClass.RETRYABLE,
}


class Worker:
    """Evaluates checkpoints on the `cpus` and `gpus` that the actor reserved. The constructor does not block."""

    def __init__(self, access: Access, settings: Cluster, cpus: float, gpus: float) -> None:
        self._access = access
        self._settings = settings
        # An actor without GPUs can still see them, so the device follows from the reservation alone.
        self._gpu_count = math.ceil(gpus)
        self._progress_count = 0
        self._gpu: GpuInfo | None = None
        self._device_error: str | None = None
        self._device_fault: str | None = None
        self._checked_architectures: set[tuple[str, ModelKind]] = set()
        self._pipelines: dict[str, IngestionPipeline] = {}  # by precision, of which a sweep has one
        self._setup_lock = threading.Lock()
        configure_transfer_buffers()
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        self._fetcher = Fetcher(access, int(settings.disk_gb * 1e9), self._record_progress)
        self._scoring_thread = ThreadPoolExecutor(1)  # torch's thread count and grad mode are thread-local
        self._initialization = self._scoring_thread.submit(self._initialize_torch, max(1, int(cpus)))

    def get_heartbeat(self) -> Heartbeat:
        """Return the worker's state without waiting for any stage."""
        return Heartbeat(
            node_id=ray.get_runtime_context().get_node_id(),
            # Importing torch and transformers can take minutes on a busy node or a network file system.
            progress=(self._progress_count + len(sys.modules), self._fetcher.measure_downloaded_bytes()),
            gpu_memory_bytes=self._gpu.total_memory_bytes if self._gpu else None,
            gpu_name=self._gpu.name if self._gpu else None,
            device_error=self._device_error,
        )

    def evaluate(self, checkpoint: Checkpoint, units: Sequence[Unit], payloads: Mapping[str, ray.ObjectRef]) -> Outcome:
        """Score `units` on `checkpoint`. Every failure is returned in the outcome, with its class.

        `payloads` holds references to requests, sidecars and fit data by key. Each is fetched only if it is needed.
        """
        return self.evaluate_with(checkpoint, units, lambda key: ray.get(payloads[key]))

    def evaluate_with(self, checkpoint: Checkpoint, units: Sequence[Unit], get_payload: GetPayload) -> Outcome:
        """Do what `evaluate` does, with payloads from a function instead of Ray's object store."""
        try:
            pipeline = self._prepare_pipeline(checkpoint, units[0].spec.precision, get_payload)
            outcome = pipeline.evaluate(checkpoint, units, get_payload)
        except Exception as error:  # no checkpoint may end the actor
            reason = self._describe_error(error)
            failure_class = _FAILURE_CLASSES.get(type(error), FailureClass.PERMANENT)
            outcome = Outcome(failed={unit.key: reason for unit in units}, failure_class=failure_class)
        if outcome.failed and self._device_fault and outcome.failure_class in (None, FailureClass.PERMANENT):
            outcome.failure_class = FailureClass.REPLACE_WORKER
        self._record_progress()
        return outcome

    def _record_progress(self) -> None:
        self._progress_count += 1

    def _initialize_torch(self, thread_count: int) -> None:
        os.environ["RAYON_NUM_THREADS"] = str(thread_count)
        gc.disable()  # collections would take a quarter of the time of these imports, and free almost nothing
        try:
            import torch

            torch.set_num_threads(thread_count)
            if self._gpu_count:
                self._gpu = measure_gpus(self._gpu_count)
            import fairdyn.execution.evaluator  # noqa: F401
        except (DeviceUnusableError, ImportError, OSError) as error:
            self._device_error = str(error) if isinstance(error, FairdynError) else f"an import failed: {error}"
        finally:
            gc.freeze()
            gc.enable()
        self._record_progress()

    def _prepare_pipeline(self, checkpoint: Checkpoint, precision: str, get_payload: GetPayload) -> IngestionPipeline:
        """Return the pipeline once the device and the architecture have passed their checks."""
        with self._setup_lock:
            self._initialization.result()
            if self._device_error:
                raise DeviceUnusableError(self._device_error)
            if (checkpoint.architecture, checkpoint.kind) not in self._checked_architectures:
                # On the scoring thread, because building a model changes global state of torch and transformers.
                config_files = get_payload(checkpoint.architecture)
                self._scoring_thread.submit(check_architecture, checkpoint.kind, config_files).result()
                self._checked_architectures.add((checkpoint.architecture, checkpoint.kind))
            if precision not in self._pipelines:
                self._pipelines[precision] = self._create_pipeline(precision)
            return self._pipelines[precision]

    def _create_pipeline(self, precision: str) -> IngestionPipeline:
        from fairdyn.execution.evaluator import Evaluator

        evaluator = Evaluator(
            precision,
            device={0: "cpu", 1: "cuda"}.get(self._gpu_count, "spread"),
            batch_tokens=self._settings.batch_tokens,
            on_progress=self._record_progress,
            describe_error=self._describe_error,
        )
        return IngestionPipeline(self._fetcher, evaluator, self._scoring_thread, self._check_no_device_fault)

    def _check_no_device_fault(self) -> None:
        if self._device_fault:
            raise DeviceFaultError(self._device_fault)

    def _describe_error(self, error: Exception) -> str:
        """Return the reason to record for `error`. A CUDA error also marks this worker as faulty."""
        reason = self._access.describe_error(error)
        if not isinstance(error, FairdynError):
            reason = f"{type(error).__name__}: {reason}"
        if is_device_fault(reason):
            self._device_fault = self._device_fault or reason
        return reason
