"""A sweep from start to finish: plan, score what is missing, store it, report.

This module imports little, so that a private Ray starts while the rest of fairdyn is imported and the job is planned.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fairdyn.config.job import Job, load_job
from fairdyn.core.errors import InputError
from fairdyn.execution.distributed.session import Session
from fairdyn.execution.signals import raise_on_sigterm

if TYPE_CHECKING:
    from fairdyn.execution.coordinator import Coordinator
    from fairdyn.report.results import Results

log = logging.getLogger(__name__)

_MAX_IDLE_WORKER_SECONDS = 600


def sweep(
    job: str | Path | None = None,
    *,
    model: object = None,
    task: object = None,
    intervention: object = None,
    **settings: object,
) -> Results:
    """Score what is missing, write the report, and return the results.

    Args:
        job: The path of a job file.
        model: Another name for the job key `models`: a Hub id, a directory or a model table, or a list of them.
        task: Another name for the job key `tasks`: a built-in name, a file or a `Task`, or a list of them.
        intervention: Another name for the job key `interventions`: a method's name or table, or a list of them.
        **settings: Any keys of a job file, such as `out`, `revisions` and `limit`. They override the file.

    Returns:
        The results. Checkpoints that could not be scored are in `Results.missing`.

    Raises:
        InputError: The job cannot start as given.
    """
    return run(load_job(job, **{"models": model, "tasks": task, "interventions": intervention} | settings))


def run(job: Job, watch_seconds: float | None = None) -> Results:
    """Run `job`. With `watch_seconds`, keep scoring new checkpoints until none has appeared for that long."""
    output_location = _check_output_location(job.out)
    with raise_on_sigterm():
        with Session(job.address) as session:
            session.callback(_remove_orphaned_downloads)  # runs last, after the workers have ended
            if _is_new_directory(output_location):  # then there is certainly something to score
                session.prestart()
            coordinator = _score_job(job, session, watch_seconds)
        from fairdyn.report.outputs import update_outputs
        from fairdyn.report.results import Results

        return Results(update_outputs(coordinator.store), coordinator.recorder.id)


def _score_job(job: Job, session: Session, watch_seconds: float | None) -> Coordinator:
    from fairdyn.execution.coordinator import Coordinator, SweepAbortedError
    from fairdyn.execution.planner import Plan

    # Bad input raises here, before the results directory is created.
    plan = Plan(job)
    watcher = None
    if watch_seconds is not None:
        from fairdyn.execution.watch import CheckpointWatcher

        watcher = CheckpointWatcher(plan)
    checkpoints = [] if watcher else plan.list_checkpoints()

    coordinator = Coordinator(plan, session, min(watch_seconds or 0, _MAX_IDLE_WORKER_SECONDS))
    try:
        if watcher:
            watcher.run(coordinator, watch_seconds or 0)
        else:
            coordinator.score(checkpoints)
    except SweepAbortedError as error:
        log.error("The sweep stopped early: %s", error)
    return coordinator


def _remove_orphaned_downloads() -> None:
    from fairdyn.checkpoints.scratch import remove_orphans

    with suppress(OSError):  # an unwritable cache holds none
        remove_orphans()


def _check_output_location(location: str | None) -> str:
    if not location:
        raise InputError("no results directory is given; pass --out or set out in the job file")
    if "://" not in location and "working_dir_files" in Path(location).expanduser().absolute().parts:
        raise InputError(
            f"{location} is inside this Ray job's working directory, which Ray deletes; "
            "use a bucket or an absolute path"
        )
    return location


def _is_new_directory(location: str) -> bool:
    try:
        return "://" not in location and not any(Path(location).expanduser().iterdir())
    except FileNotFoundError:
        return True
    except OSError:  # the store reports what is wrong with it
        return False
