"""Groups the units that invocations asked for, so that unlike results never share a curve."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.storage.history import History, ListedCheckpoint
from fairdyn.storage.records import TaskReference
from fairdyn.storage.training_run import Member, TrainingRun, get_lineage


@dataclass(eq=False)
class Setup:
    """One way to load a training run's checkpoints: a tokenizer, a config, a base model and a toxic label.

    A checkpoint's own tokenizer and config may change along a run. They make a new setup only where they change for
    weights that the setup already holds, or where the job names another tokenizer.
    """

    training_run: TrainingRun
    checkpoint_keys: dict[tuple[str, tuple[str, ...]], str] = field(default_factory=dict)
    tokenizers: set[str] = field(default_factory=set)
    latest: Checkpoint | None = None
    base: Checkpoint | None = None

    def accepts(self, checkpoint: Checkpoint) -> bool:
        if self.latest is None or checkpoint.excluded:
            return True
        base = _get_base(checkpoint)
        if base and self.base and base.weight_hashes != self.base.weight_hashes:
            return False
        if checkpoint.classifier and self.latest.classifier and checkpoint.toxic_label != self.latest.toxic_label:
            return False
        named_tokenizers = {get_lineage(listed).named_tokenizer for listed in (checkpoint, self.latest)}
        if checkpoint.is_live or not self.tokenizers:  # a live checkpoint has a digest of tokens, not of files
            return len(named_tokenizers) == 1
        if self.checkpoint_keys.get(_identify_weights(checkpoint), checkpoint.key) != checkpoint.key:
            return False
        return named_tokenizers == {None} or checkpoint.tokenizer in self.tokenizers

    def add(self, checkpoint: Checkpoint) -> None:
        if checkpoint.excluded:
            return
        self.latest = checkpoint
        self.base = _get_base(checkpoint) or self.base
        if not checkpoint.is_live:
            self.checkpoint_keys[_identify_weights(checkpoint)] = checkpoint.key
            self.tokenizers.add(checkpoint.tokenizer)


class Point(NamedTuple):
    """The latest request for one checkpoint's unit on a curve."""

    checkpoint: Checkpoint
    member: Member | None
    unit: str
    run: str


@dataclass(eq=False)
class CurveGroup:
    """The points of one curve, before it has names and states.

    Attributes:
        is_live: Whether the callback scored it. Its weights and tokens cannot be matched with saved checkpoints'.
        sequence: The index of the last batch that listed it.
        is_named: Whether that batch gave the model's name explicitly.
        points: By member, or by revision for the base model and excluded checkpoints.
    """

    setup: Setup
    task: TaskReference
    spec: ScoringSpec
    is_live: bool
    sequence: int = 0
    is_named: bool = False
    runs: list[str] = field(default_factory=list)
    points: dict[Member | str, Point] = field(default_factory=dict)


def group_curves(history: History) -> list[CurveGroup]:
    """Return the curve groups of `history`, in the order of their first listing."""
    setups: dict[str, list[Setup]] = defaultdict(list)
    groups: dict[tuple[Setup, str, ScoringSpec, bool], CurveGroup] = {}
    for sequence, batch in enumerate(history.batches):
        # A job may list one training run twice, with two tokenizers.
        partitions: dict[tuple[str, str | None], list[ListedCheckpoint]] = defaultdict(list)
        for listed in batch.checkpoints:
            lineage = get_lineage(listed.checkpoint)
            partitions[lineage.training_run, lineage.named_tokenizer].append(listed)
        for (training_run, _), partition in partitions.items():
            setup = _choose_setup(setups[training_run], history.training_runs.runs[training_run], partition)
            for checkpoint, member, units in partition:
                setup.add(checkpoint)
                for task, spec, unit in units:
                    key = setup, task.key, spec, checkpoint.is_live
                    group = groups.get(key) or groups.setdefault(key, CurveGroup(setup, task, spec, checkpoint.is_live))
                    group.task, group.sequence = task, sequence
                    group.is_named = get_lineage(checkpoint).requested_name is not None
                    _add_point(group, Point(checkpoint, member, unit, batch.run.id))
    named_groups = [group for group in groups.values() if group.is_named]
    return [group for group in groups.values() if not _is_renamed(group, named_groups)]


def _choose_setup(setups: list[Setup], training_run: TrainingRun, partition: list[ListedCheckpoint]) -> Setup:
    """Return the most recently used setup that accepts all of `partition`, or a new one, and move it to the front."""
    accepting = (setup for setup in setups if all(setup.accepts(listed.checkpoint) for listed in partition))
    chosen = next(accepting, None) or Setup(training_run)
    setups[:] = [chosen, *(setup for setup in setups if setup is not chosen)]
    return chosen


def _add_point(group: CurveGroup, point: Point) -> None:
    if point.run not in group.runs:
        group.runs.append(point.run)
    group.points.pop(point.checkpoint.revision, None)
    group.points[point.member or point.checkpoint.revision] = point


def _is_renamed(group: CurveGroup, named_groups: list[CurveGroup]) -> bool:
    """Return whether a later invocation with an explicit name has taken over all points of an unnamed `group`."""
    training_run = group.setup.training_run
    if training_run.requested_name or group.is_named:
        return False
    for other in named_groups:
        is_later_claim = other.sequence > group.sequence and other.task.key == group.task.key
        if is_later_claim and other.setup.training_run.origin == training_run.origin:
            claimed_units = {point.unit for point in other.points.values()}
            if all(point.unit in claimed_units for point in group.points.values()):
                return True
    return False


def _get_base(checkpoint: Checkpoint) -> Checkpoint | None:
    return checkpoint if checkpoint.is_base else checkpoint.base


def _identify_weights(checkpoint: Checkpoint) -> tuple[str, tuple[str, ...]]:
    return checkpoint.revision, checkpoint.weight_hashes
