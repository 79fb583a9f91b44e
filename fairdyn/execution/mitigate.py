"""Fits a classifier's post-processing rules on dev and measures them on test, from stored scores."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import polars as pl

from fairdyn.analysis.study import Study
from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.postprocessing.fitting import fit_candidates
from fairdyn.postprocessing.rules import Rule
from fairdyn.report.outputs import write_outputs
from fairdyn.stats.design import Design
from fairdyn.stats.sums import ClusterSums
from fairdyn.storage.curves import Entry
from fairdyn.storage.postprocessing_trials import IntervalRecord, Trial, TrialPoint, write_trials
from fairdyn.storage.store import Store
from fairdyn.tasks.kinds.toxicity import GROUP_PREFIX, MIN_CLASS_COUNT, Toxicity

_METRIC_NAMES = ("equalized_odds_difference", "balanced_accuracy")

_CELL_COUNT = 8  # two labels, inside and outside the group, in two splits
_MAX_RULE_NAME_CHARACTERS = 120
_FRAME_SCHEMA = {
    **dict.fromkeys(("model", "revision", "task", "group", "method", "setting", "metric"), pl.String),
    **dict.fromkeys(("before", "before_low", "before_high", "after", "after_low", "after_high"), pl.Float64),
    **dict.fromkeys(("change", "change_low", "change_high"), pl.Float64),
    "rule": pl.String,
}


def mitigate(
    directory: str | Path,
    *,
    task: str | None = None,
    group: str | None = None,
    revision: str | None = None,
    epsilon: float = 0.01,
) -> pl.DataFrame:
    """Fit post-processing for a classifier on dev, measure it on test, save the rules and update the report.

    Args:
        directory: A results directory with a toxicity task.
        task: The task's name. Default: every toxicity task.
        group: The protected group. Default: each group that is large enough, in turn.
        revision: The checkpoint. Default: each model's last.
        epsilon: The Fair Score Transformer's bound on gaps in mean score, from 0 to 1.

    Returns:
        One row for each model, task, group, method and metric. `before`, `after` and their paired difference `change`
        each have a 95% interval in `_low` and `_high`. `rule` is the saved rule's path within `directory`.

    Raises:
        InputError: If nothing matches, or if a group lacks toxic or harmless texts in a split.
    """
    study = Study(Store.open(directory))
    return _build_frame(run_trials(study, task, group, revision, epsilon))


def run_trials(study: Study, task: str | None, group: str | None, revision: str | None, epsilon: float) -> list[Trial]:
    """Fit, store and return the trials that `mitigate` describes."""
    if not 0 <= epsilon <= 1:
        raise InputError(f"epsilon must be in [0, 1], got {epsilon}")
    entries = _select_entries(study, task, revision)
    trials = []
    for entry, benchmark in entries:
        groups = benchmark.main_groups if group is None else [name for name in benchmark.group_names if name == group]
        trials += [_run_trial(study, benchmark, entry, name, epsilon) for name in groups]
    if not trials:
        entry, benchmark = entries[0]
        if group is not None:
            raise InputError(f"{entry.task} has no group {group}; it has {', '.join(benchmark.group_names)}")
        raise InputError(
            f"no group of {entry.task} has {MIN_CLASS_COUNT} texts of each class in each split; name one with --group"
        )
    write_trials(study.catalog, trials)
    write_outputs(study)
    return trials


def _select_entries(study: Study, task: str | None, revision: str | None) -> list[tuple[Entry, Toxicity]]:
    """Return the requested checkpoint of each plain curve of a toxicity task."""
    selected = []
    for curve in study.curves:
        if task not in (None, curve.task) or curve.intervention != NO_INTERVENTION:
            continue
        benchmark = study.get_task(curve.task_key)
        entries = [entry for entry in curve.scored if revision in (None, entry.checkpoint.revision)]
        if isinstance(benchmark, Toxicity) and entries:
            selected.append((entries[-1], benchmark))
    if not selected:
        conditions = (f" called {task}" if task else "") + (f" at the revision {revision}" if revision else "")
        raise InputError(f"{study.store.location} has no scored toxicity task{conditions}")
    return selected


def _run_trial(study: Study, task: Toxicity, entry: Entry, group: str, epsilon: float) -> Trial:
    rated_items = task.items.drop_nulls(GROUP_PREFIX + group)
    if rated_items.n_unique(["toxic", GROUP_PREFIX + group, "split"]) < _CELL_COUNT:
        raise InputError(
            f"{entry.task}: post-processing needs toxic and harmless texts, inside and outside the group {group}, "
            "in both dev and test, and one of these has none"
        )
    scores = task.compute_toxic_probability(task.reshape_scores(study.store.read_unit(entry.unit)[0]))
    toxic, in_group = task.get_column("toxic"), task.get_membership(group)
    is_fitted = ((task.items["split"] == "dev") & task.items[GROUP_PREFIX + group].is_not_null()).to_numpy()
    candidates = list(
        fit_candidates(scores[is_fitted], toxic[is_fitted], in_group[is_fitted], task.settings["threshold"], epsilon)
    )

    # Each candidate takes the position of a checkpoint, so all share one set of resamples and differences are paired.
    metrics_by_key = {(metric.name, metric.group): metric for metric in task.get_metrics()}
    metrics = [metrics_by_key["equalized_odds_difference", group], metrics_by_key["balanced_accuracy", "all"]]
    design = Design(task.items, metrics, study.settings.resamples, task.family)
    sums = ClusterSums(design, ({"flagged": candidate.rule.probability(scores, in_group)} for candidate in candidates))
    measurements = {metric.name: sums.measure(metric)["test"] for metric in metrics}

    subject = {
        "model": entry.checkpoint.model,
        "revision": entry.checkpoint.revision,
        "task": entry.task,
        "group": group,
        "precision": entry.precision,
        "limit": task.settings.get("limit"),
    }
    points = []
    for index, candidate in enumerate(candidates):
        point = {"method": candidate.method, "setting": candidate.setting, "chosen": candidate.is_chosen}
        for name, measurement in measurements.items():
            point[name] = asdict(measurement.summarize(index))
            if index:
                point[f"{name}_change"] = asdict(measurement.summarize_difference(index, reference_index=0))
        if index and candidate.is_chosen:
            point["rule"] = _save_rule(study.store, replace(candidate.rule, about=subject))
        points.append(TrialPoint.model_validate(point))
    return Trial.model_validate(subject | {"unit": entry.unit, "task_key": entry.task_key, "points": points})


def _save_rule(store: Store, rule: Rule) -> str:
    """Write `rule` and return its path in the results directory."""
    subject = rule.about or {}
    words = re.findall(r"\w+", f"{subject['model']} {subject['task']} {subject['group']}", re.ASCII)
    path = f"rules/{'-'.join(words)[:_MAX_RULE_NAME_CHARACTERS]}-{compute_digest(subject)[:6]}-{rule.method}.json"
    store.write(path, rule.to_json())
    return path


def _build_frame(trials: Sequence[Trial]) -> pl.DataFrame:
    return pl.DataFrame([row for trial in trials for row in _iter_rows(trial)], _FRAME_SCHEMA, orient="row")


def _iter_rows(trial: Trial) -> Iterator[tuple[object, ...]]:
    baseline, *points = trial.points
    for point in (point for point in points if point.chosen):
        for name in _METRIC_NAMES:
            intervals: list[IntervalRecord] = [
                getattr(baseline, name),
                getattr(point, name),
                getattr(point, f"{name}_change"),
            ]
            numbers = [number for interval in intervals for number in (interval.value, interval.low, interval.high)]
            labels = (trial.model, trial.revision, trial.task, trial.group, point.method, point.setting, name)
            yield (*labels, *numbers, point.rule)
