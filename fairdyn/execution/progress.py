"""Checkpoints done, rate and time left: a bar on a terminal, plain lines in a log."""

import logging
import math
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as ProgressBar

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.execution.distributed.placement import count_parameters

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 5
_WAITING_LOG_INTERVAL_SECONDS = 60


class Progress:
    """The time left is proportional to the parameters left, because a larger model's checkpoint takes longer."""

    def __init__(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._total_count, self._done_count, self._failed_count = len(checkpoints), 0, 0
        self._total_parameters, self._done_parameters = sum(map(count_parameters, checkpoints)), 0
        self._start_time = self._last_worker_time = self._last_waiting_log_time = time.monotonic()
        self._last_log_time = -math.inf
        is_terminal = sys.stdout.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = ProgressBar(BarColumn(), TextColumn("{task.description}"), disable=not is_terminal)
        self._bar_task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Progress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, checkpoint: Checkpoint, has_failed: bool) -> None:
        self._done_count += 1
        self._failed_count += has_failed
        self._done_parameters += count_parameters(checkpoint)
        now = time.monotonic()
        description = self._describe(now - self._start_time)
        self._bar.update(self._bar_task, description=description, completed=self._done_count, total=self._total_count)
        is_due = now - self._last_log_time >= _LOG_INTERVAL_SECONDS or self._done_count == self._total_count
        if self._bar.disable and is_due:
            self._last_log_time = now
            log.info(description)

    def report_waiting(self, worker_count: int) -> None:
        """Log once a minute while there is no worker, as when spot capacity is short."""
        now = time.monotonic()
        if worker_count:
            self._last_worker_time = self._last_waiting_log_time = now
        elif now - self._last_waiting_log_time >= _WAITING_LOG_INTERVAL_SECONDS:
            self._last_waiting_log_time = now
            log.info("Waiting for a worker, for %s so far", timedelta(seconds=round(now - self._last_worker_time)))

    def _describe(self, elapsed_seconds: float) -> str:
        remaining_ratio = (self._total_parameters - self._done_parameters) / max(self._done_parameters, 1)
        time_left = timedelta(seconds=round(elapsed_seconds * remaining_ratio))
        failures = f" ({self._failed_count} failed)" if self._failed_count else ""
        rate = 60 * self._done_count / elapsed_seconds
        return f"{self._done_count}/{self._total_count} checkpoints{failures}, {rate:.1f} a minute, {time_left} left"
