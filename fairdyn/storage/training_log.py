"""A Trainer's `log_history` as evidence of descent.

The log is cumulative, and an entry holds values such as the loss and the gradient norm in full precision. So a
checkpoint descends from an earlier one if its log contains the earlier one's last entry.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fairdyn.core.checkpoint import Checkpoint, Lineage
from fairdyn.core.files import compute_digest

type LogEntry = Mapping[str, object]

# Runs with equal seeds log equal entries up to step 1, whose loss precedes the first update.
_FIRST_DISTINCTIVE_STEP = 2


def add_log_fingerprint(lineage: Lineage, entries: Sequence[LogEntry]) -> Lineage:
    """Return `lineage` with the step and the digest of the last of `entries`."""
    if entries and isinstance(step := entries[-1].get("step"), int):
        return replace(lineage, log_step=step, log_digest=compute_digest(entries[-1]))
    return lineage


class TrainingLog:
    """The log of one checkpoint, to be matched against the fingerprints of other checkpoints."""

    def __init__(self, entries: Sequence[LogEntry] = ()) -> None:
        self._entries_by_step: dict[int, list[LogEntry]] = defaultdict(list)
        for entry in entries:
            if isinstance(step := entry.get("step"), int):
                self._entries_by_step[step].append(entry)
        self._steps = range(min(self._entries_by_step, default=0), max(self._entries_by_step, default=-1) + 1)

    def proves_descent_from(self, checkpoint: Checkpoint) -> bool:
        """Return whether the log contains an entry that only the training run of `checkpoint` can have written."""
        return self._match(checkpoint, _FIRST_DISTINCTIVE_STEP) is True

    def contradicts(self, checkpoint: Checkpoint) -> bool:
        """Return whether the log covers the step of the last entry of `checkpoint`, and lacks that entry."""
        return self._match(checkpoint, 0) is False

    def lacks(self, checkpoint: Checkpoint) -> bool:
        """Return whether the last entry of `checkpoint` is absent. For a log known to be complete, that is decisive."""
        has_entry = checkpoint.lineage is not None and checkpoint.lineage.log_step is not None
        return has_entry and not self._match(checkpoint, 0)

    def _match(self, checkpoint: Checkpoint, min_step: int) -> bool | None:
        lineage = checkpoint.lineage
        if lineage is None or lineage.log_step is None:
            return None
        if lineage.log_step < min_step or lineage.log_step not in self._steps:
            return None
        entries = self._entries_by_step.get(lineage.log_step, ())
        return any(compute_digest(entry) == lineage.log_digest for entry in entries)
