"""`fairdyn run --watch`: scores checkpoints as a training run writes them."""

import logging
import time
from contextlib import suppress
from typing import Protocol

from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.execution.incremental_outputs import IncrementalOutputs, NewUnit
from fairdyn.execution.model_listing import ModelLister
from fairdyn.execution.planner import Plan
from fairdyn.execution.run_recorder import RunRecorder
from fairdyn.execution.units import list_units
from fairdyn.storage.continuation import Listing

logger = logging.getLogger(__name__)

QUIET_SECONDS = 3.0
_POLL_SECONDS = 1.0


class Driver(Protocol):
    """What the watcher needs from a sweep's driver."""

    @property
    def recorder(self) -> RunRecorder: ...

    def score(self, checkpoints: list[Checkpoint]) -> None:
        """Record `checkpoints`, and return when their missing units are stored or have failed."""

    def poll(self) -> None:
        """Keep the workers and the status file alive."""


class _WatchedModel:
    """One model's directory, as it was at the last poll."""

    def __init__(self, lister: ModelLister) -> None:
        self._lister = lister
        self._checkpoints: list[Checkpoint] = []
        self._versions: set[tuple[str, str, tuple[File, ...], str | None]] = set()
        self._is_uninterrupted = False

    def poll(self, quiet_seconds: float) -> bool:
        """Return whether a checkpoint was added or rewritten since the last poll."""
        self._checkpoints = self._lister.discover(quiet_seconds)
        previous_versions = self._versions
        self._versions = {
            (checkpoint.revision, checkpoint.key, tuple(checkpoint.weights), checkpoint.excluded)
            for checkpoint in self._checkpoints
        }
        if not self._checkpoints and not any(map(_has_digit, self._lister.list_subdirectories())):
            self._is_uninterrupted = False  # rotation never deletes the last checkpoint, so training was reset
        return not self._versions <= previous_versions

    def build_listings(self) -> list[Listing]:
        listings = self._lister.build_listings(self._checkpoints, self._is_uninterrupted)
        self._is_uninterrupted |= bool(listings)
        return listings


class CheckpointWatcher:
    """Follows the directories of a plan's models. Constructing it lists them, and so raises any `InputError`.

    Args:
        quiet_seconds: How long the files of a complete checkpoint must have been unchanged.
    """

    def __init__(self, plan: Plan, quiet_seconds: float = QUIET_SECONDS) -> None:
        self._plan = plan
        self._quiet_seconds = quiet_seconds
        self._models = [_WatchedModel(lister) for lister in plan.listers]
        self._identities: set[tuple[str, str, str, str | None]] = set()
        self._outputs: IncrementalOutputs | None = None
        self._initial_checkpoints = self._list_new_checkpoints()

    def run(self, driver: Driver, idle_seconds: float) -> None:
        """Score new checkpoints until none has appeared for `idle_seconds`, or until Ctrl-C."""
        if self._initial_checkpoints:
            self.score_new_checkpoints(driver)
        else:
            driver.score([])  # records the invocation
        logger.info("Watching for new checkpoints; Ctrl-C ends the run")
        deadline = time.monotonic() + idle_seconds
        with suppress(KeyboardInterrupt):
            while time.monotonic() < deadline:
                driver.poll()
                time.sleep(_POLL_SECONDS)
                if self.score_new_checkpoints(driver):
                    deadline = time.monotonic() + idle_seconds
                elif self._outputs:
                    self._outputs.rewrite_if_stale()

    def score_new_checkpoints(self, driver: Driver) -> int:
        """Poll once, score what is new and add it to the outputs. Returns the number of new checkpoints."""
        checkpoints = self._initial_checkpoints or self._list_new_checkpoints()
        self._initial_checkpoints = []
        if checkpoints:
            driver.score(checkpoints)
            recorder = driver.recorder
            self._outputs = self._outputs or IncrementalOutputs(recorder.store, recorder.id)
            units = [unit for checkpoint in checkpoints for unit in self._list_stored_units(checkpoint, recorder)]
            for unit in units:
                self._plan.training_runs.mark_scored(unit.checkpoint)
            self._outputs.add_units(units)
        return len(checkpoints)

    def _list_new_checkpoints(self) -> list[Checkpoint]:
        changes = [model.poll(self._quiet_seconds) for model in self._models]
        if not any(changes):
            return []
        listings = [listing for model in self._models for listing in model.build_listings()]
        checkpoints = {
            (checkpoint.model, checkpoint.revision, checkpoint.key, checkpoint.excluded): checkpoint
            for checkpoint in self._plan.assign_checkpoints(listings)
        }
        new = [checkpoint for identity, checkpoint in checkpoints.items() if identity not in self._identities]
        self._identities = set(checkpoints)
        return new

    def _list_stored_units(self, checkpoint: Checkpoint, recorder: RunRecorder) -> list[NewUnit]:
        units = [] if checkpoint.excluded else list_units(checkpoint, self._plan.tasks, recorder.specs)
        stored_keys = recorder.store.filter_intact_units(unit.key for unit in units)
        return [
            NewUnit(checkpoint, self._plan.get_task(unit).key, unit.spec, unit.key)
            for unit in units
            if unit.key in stored_keys
        ]


def _has_digit(name: str) -> bool:
    return any(map(str.isdigit, name))
