"""Replays the run records of a results directory in order, assigning training runs to format 1's checkpoints."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from fairdyn.core.checkpoint import Checkpoint, Lineage
from fairdyn.core.keys import compute_unit_key
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.storage.continuation import Listing
from fairdyn.storage.records import RunRecord, TaskReference
from fairdyn.storage.training_log import TrainingLog
from fairdyn.storage.training_run import Member, get_lineage
from fairdyn.storage.training_run_index import TrainingRunIndex


class PlannedUnit(NamedTuple):
    task: TaskReference
    spec: ScoringSpec
    key: str


class ListedCheckpoint(NamedTuple):
    """A checkpoint of one listing, with the units that its invocation asked for."""

    checkpoint: Checkpoint
    member: Member | None
    units: list[PlannedUnit]


class Batch(NamedTuple):
    """The checkpoints that one invocation listed at one time."""

    run: RunRecord
    checkpoints: list[ListedCheckpoint]


class History(NamedTuple):
    training_runs: TrainingRunIndex
    batches: list[Batch]


def replay_runs(runs: list[RunRecord], stored_units: Container[str]) -> History:
    """Rebuild the training runs from `runs`. `stored_units` are the keys of the unit files."""
    history = History(TrainingRunIndex(), [])
    for run, checkpoints in _order_listings(runs):
        if checkpoints[0].lineage is None:
            checkpoints = list(_migrate_checkpoints(run, checkpoints, history.training_runs))
        history.training_runs.start_listing()
        batch = Batch(run, [])
        for checkpoint in checkpoints:
            units = _list_units(run, checkpoint)
            member = history.training_runs.add_checkpoint(checkpoint)
            if any(unit.key in stored_units for unit in units):
                history.training_runs.mark_scored(checkpoint)
            batch.checkpoints.append(ListedCheckpoint(checkpoint, member, units))
        history.batches.append(batch)
    history.training_runs.messages.clear()
    return history


def _order_listings(runs: list[RunRecord]) -> list[tuple[RunRecord, list[Checkpoint]]]:
    """Return the listings of all invocations by time: those of a watcher or a callback interleave with others'."""
    listings: dict[tuple[str, int], list[Checkpoint]] = defaultdict(list)
    for run_index, run in enumerate(runs):
        for checkpoint in run.checkpoints:
            listings[max(get_lineage(checkpoint).listed_at, run.id), run_index].append(checkpoint)
    return [(runs[run_index], listings[time, run_index]) for time, run_index in sorted(listings)]


def _list_units(run: RunRecord, checkpoint: Checkpoint) -> list[PlannedUnit]:
    return [
        PlannedUnit(task, spec, compute_unit_key(checkpoint, task.requests[checkpoint.kind], spec))
        for task in run.tasks
        if checkpoint.kind in task.requests
        for spec in run.specs
    ]


@dataclass
class _RecordedEvidence:
    """All that a format-1 record tells of the disk: the checkpoints that it lists."""

    checkpoints: list[Checkpoint]

    def has_directory(self, origin: str) -> bool:
        return False

    def has_weights(self, origin: str, checkpoint: Checkpoint) -> bool:
        expected = origin, checkpoint.revision, checkpoint.weight_hashes
        return any((listed.origin, listed.revision, listed.weight_hashes) == expected for listed in self.checkpoints)

    def read_log(self, origin: str, checkpoint: Checkpoint) -> TrainingLog:
        return TrainingLog()


def _migrate_checkpoints(
    run: RunRecord, checkpoints: list[Checkpoint], index: TrainingRunIndex
) -> Iterator[Checkpoint]:
    """Assign training runs by today's rules. As in format 1, later steps at one origin continue its run."""
    by_model: dict[tuple[str, str], list[Checkpoint]] = defaultdict(list)
    for checkpoint in checkpoints:
        lineage = _infer_lineage(run, checkpoint)
        by_model[checkpoint.model, checkpoint.origin].append(replace(checkpoint, lineage=lineage))
    for (model, origin), listed in by_model.items():
        lineage = get_lineage(listed[0])
        name = model.removesuffix(f":{lineage.stage}") if lineage.stage else model
        listing = Listing(
            origin,
            lineage.stage,
            listed[:1] if listed[0].is_live else listed,
            default_names=[name, f"{PurePath(origin).parent.name}/{name}"],
            requested_name=lineage.requested_name,
            evidence=_RecordedEvidence(listed),
            is_uninterrupted=True,
        )
        if listed[0].is_live:
            first = index.assign_live(listing)
            yield first
            later_lineage = replace(get_lineage(first), abandons_after=None)
            yield from (replace(later, model=first.model, lineage=later_lineage) for later in listed[1:])
        else:
            yield from index.assign_saved(listing)


def _infer_lineage(run: RunRecord, checkpoint: Checkpoint) -> Lineage:
    """Return what the job and the names in a format-1 record tell of a checkpoint's lineage."""
    name, _, stage = checkpoint.model.rpartition(":")
    if not (name and stage and stage.partition("-")[0] in checkpoint.revision) or checkpoint.is_live:
        name, stage = checkpoint.model, ""
    models = run.job.get("models")
    tables = [table for table in models if isinstance(table, dict)] if isinstance(models, list) else []
    tokenizers = {str(table["tokenizer"]) for table in tables if table.get("tokenizer")}
    lists_all = all(table.get("revisions") in (None, "all") for table in tables)
    return Lineage(
        requested_name=name if any(table.get("name") == name for table in tables) else None,
        stage=stage,
        named_tokenizer=min(tokenizers, default=None),
        pending_revisions=tuple(other.revision for other in run.checkpoints if other.excluded) if lists_all else None,
    )
