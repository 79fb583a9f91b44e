"""`mitigation.json`: the results of `fairdyn mitigate`."""

from collections.abc import Iterable

from pydantic import TypeAdapter

from fairdyn.storage.catalog import Catalog
from fairdyn.storage.records import Record

TRIALS_FILE = "mitigation.json"


class IntervalRecord(Record):
    """A value with its 95% confidence limits; None where undefined."""

    value: float | None
    low: float | None
    high: float | None


class TrialPoint(Record):
    """One rule, fitted on dev and measured on test.

    Attributes:
        method: `none` for the classifier as it is.
        setting: The method's parameter, in words.
        chosen: Whether this is the method's result. The other points trace its trade-off curve.
        rule: The saved rule's path in the results directory, for a chosen point of a method other than `none`.
        balanced_accuracy_change: The paired difference from the point `none`. None for that point, and in format 1.
        equalized_odds_difference_change: Likewise.
    """

    method: str
    setting: str
    chosen: bool
    balanced_accuracy: IntervalRecord
    equalized_odds_difference: IntervalRecord
    balanced_accuracy_change: IntervalRecord | None = None
    equalized_odds_difference_change: IntervalRecord | None = None
    rule: str | None = None


class Trial(Record):
    """Every method on one checkpoint, task and group. The first point is the method `none`."""

    model: str
    revision: str
    task: str
    group: str
    precision: str
    limit: int | None
    unit: str
    task_key: str
    points: list[TrialPoint]


_TRIAL_LIST = TypeAdapter(list[Trial])


def read_trials(catalog: Catalog) -> list[Trial]:
    """Return the stored trials whose scores are in `catalog`."""
    current_units = {(entry.unit, entry.task_key) for entry in catalog.entries}
    trials = _TRIAL_LIST.validate_python(catalog.store.read_output(TRIALS_FILE) or [])
    return [trial for trial in trials if (trial.unit, trial.task_key) in current_units]


def write_trials(catalog: Catalog, new_trials: Iterable[Trial]) -> None:
    """Store `new_trials`, which replace earlier ones of the same model, revision, task and group."""
    trials = {
        (trial.model, trial.revision, trial.task, trial.group): trial for trial in (*read_trials(catalog), *new_trials)
    }
    catalog.store.write(TRIALS_FILE, _TRIAL_LIST.dump_json(list(trials.values()), indent=2))
