"""Modification times as evidence of descent: one training run saves its checkpoints in the order of their steps."""

from collections.abc import Sequence

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.storage.training_log import TrainingLog
from fairdyn.storage.training_run import TrainingRun, get_lineage, get_step

# A copy writes files in any order, without a pause. A trainer that starts again needs longer than this to save.
_COPY_LATENCY_SECONDS = 2
_MIN_COPY_BYTES_PER_SECOND = 50e6


def get_save_time_ns(checkpoint: Checkpoint) -> int:
    """Return when the weights were written or scored live; 0 if that is unknown."""
    return get_lineage(checkpoint).modified_ns or 0


def group_by_restart(checkpoints: Sequence[Checkpoint]) -> list[int]:
    """Return, for each numbered checkpoint, how often the steps went backward before it was saved.

    Step 0 is no sign of a restart, because users add it by hand after training.
    """
    restart_indices = [0] * len(checkpoints)
    restart_index, highest_step = 0, 0
    for burst in _list_write_bursts(checkpoints):
        steps = [get_step(checkpoints[index]) for index in burst]
        if any(0 < step < highest_step for step in steps):
            restart_index, highest_step = restart_index + 1, 0
        highest_step = max(highest_step, *steps)
        for index in burst:
            restart_indices[index] = restart_index
    return restart_indices


def is_leftover(checkpoint: Checkpoint, run: TrainingRun, log: TrainingLog) -> bool:
    """Return whether `checkpoint` already existed when the callback saw `run` start or resume at an earlier step.

    Args:
        log: The log of `checkpoint` or of a descendant. It overrides the times, which come from two clocks.
    """
    start = run.last_live_start
    if start is None or get_step(checkpoint) <= get_step(start):
        return False
    if not 0 < get_save_time_ns(checkpoint) < get_save_time_ns(start):
        return False
    later = (other for other in run.list_scored() if other.is_live and get_step(other) >= get_step(checkpoint))
    return not any(map(log.proves_descent_from, later))


def _list_write_bursts(checkpoints: Sequence[Checkpoint]) -> list[list[int]]:
    """Return the indices in order of time, grouped where one copy operation can have written them."""
    bursts: list[list[int]] = []
    previous_ns = 0
    for time_ns, index in sorted((get_save_time_ns(checkpoint), index) for index, checkpoint in enumerate(checkpoints)):
        copy_seconds = _COPY_LATENCY_SECONDS + checkpoints[index].size / _MIN_COPY_BYTES_PER_SECOND
        if not bursts or time_ns - previous_ns > copy_seconds * 1e9:
            bursts.append([])
        bursts[-1].append(index)
        previous_ns = time_ns
    return bursts
