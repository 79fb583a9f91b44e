"""The curves of a results directory, as the analysis and the report see them."""

from dataclasses import dataclass
from enum import StrEnum

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.scoring_spec import ScoringSpec


class EntryState(StrEnum):
    """The state of one checkpoint on one task. `ABANDONED` is scored, but training resumed from an earlier step."""

    DONE = "done"
    RUNNING = "running"
    WAITING = "waiting"
    FAILED = "failed"
    EXCLUDED = "excluded"
    ABANDONED = "abandoned"


@dataclass
class Entry:
    """One checkpoint on one curve.

    Attributes:
        checkpoint: Its `model` is the curve's.
        unit: The key of its scores.
        run: The id of the last invocation that listed it.
        reason: Why it failed or is excluded.
    """

    checkpoint: Checkpoint
    task: str
    intervention: str
    task_key: str
    spec: ScoringSpec
    unit: str
    run: str
    state: EntryState = EntryState.WAITING
    reason: str | None = None

    @property
    def precision(self) -> str:
        return self.spec.precision

    @property
    def is_scored(self) -> bool:
        return self.state in (EntryState.DONE, EntryState.ABANDONED)


@dataclass
class Curve:
    """One training run under one task version and one `ScoringSpec`. `(model, task, intervention)` is unique.

    Attributes:
        model: The display name of the training run in one precision, prompt format and tokenizer.
        task: The display name of the task version.
        intervention: The display name of the intervention, or `none`.
        training_run: The id of the training run.
        is_primary: False if `task` has a qualifier because the model has a fuller version of the task.
        runs: The ids of the invocations that listed it, oldest first.
        entries: In training order.
        abandoned: Scored steps that training discarded by resuming from an earlier one.
    """

    model: str
    task: str
    intervention: str
    training_run: str
    task_key: str
    spec: ScoringSpec
    is_primary: bool
    runs: list[str]
    entries: list[Entry]
    abandoned: list[Entry]

    @property
    def scored(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.state is EntryState.DONE]
