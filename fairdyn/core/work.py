"""The records that pass between the driver and an evaluator."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from fairdyn.core.scoring_spec import ScoringSpec


@dataclass(frozen=True)
class Unit:
    """One checkpoint's scores on one task under one `ScoringSpec`: the granularity of storage and of resumption."""

    key: str
    task: str
    requests_key: str
    spec: ScoringSpec


class UnitResult(NamedTuple):
    """The score columns of a unit, with one row for each request, and the metadata to store beside them."""

    columns: dict[str, np.ndarray]
    metadata: dict[str, str | float]


class FailureClass(StrEnum):
    """The scope of a failure, which determines the driver's response."""

    PERMANENT = "permanent"  # this checkpoint cannot be scored
    RETRYABLE = "retryable"  # a download failed, and may succeed later
    MODEL_UNSUPPORTED = "model_unsupported"  # no checkpoint with this config can be scored
    REPLACE_WORKER = "replace_worker"  # a CUDA error left the worker's context unusable
    DEVICE_UNUSABLE = "device_unusable"  # the node's device failed its check; nothing was downloaded
    ABORT_SWEEP = "abort_sweep"  # the Hub refuses all further downloads


@dataclass
class Outcome:
    """The evaluation of one checkpoint. By unit key: the result, or the reason for the failure.

    `failure_class` is None if nothing failed, or if the failures concern single units.
    """

    scored: dict[str, UnitResult] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    failure_class: FailureClass | None = None


class Heartbeat(NamedTuple):
    """A worker's state. The device fields are None until the device check has run, and on a CPU."""

    node_id: str
    progress: tuple[int, int]  # changes as long as the worker imports, downloads, waits for a resource or scores
    gpu_memory_bytes: int | None = None  # total memory of the smallest visible GPU
    gpu_name: str | None = None
    device_error: str | None = None
