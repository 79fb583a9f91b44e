"""Building tasks from text, and evaluating their metrics on given scores."""

import csv
import io

import numpy as np

from fairdyn.config.tasks import TaskTable
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options
from fairdyn.tasks.custom.layouts import FileOptions


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_task(path, content=None, *, columns=(), terms=(), sheet=None, limit=None):
    """Write `content` to `path`, if it is given, and return the file's only task."""
    if content is not None:
        write_file(path, content)
    column_map = TaskTable(path=path, columns=columns or {}).columns
    (task,) = registry.build(path, Options(limit=limit), FileOptions(column_map, sheet=sheet, terms=tuple(terms)))
    return task


def build_builtin(name, data_dir, **options):
    return registry.build(name, Options(data_dir, **options))[0]


def build_scores(logprobs, **overrides):
    """Return score columns in which every request is one token with the given log-probability."""
    logprob = np.array(logprobs, float).ravel()
    columns = {
        "logprob": logprob,
        "first_logprob": logprob,
        "rank": np.ones(len(logprob), np.int32),
        "greedy": logprob > -0.7,
        "first_token": np.arange(len(logprob), dtype=np.int32),
        "tokens": np.ones(len(logprob), np.int32),
        "truncated": np.zeros(len(logprob), bool),
    }
    return columns | {name: np.array(values).ravel() for name, values in overrides.items()}


def compute_values(task, scores):
    """Return each metric's value on all items by name and group, computed directly from its definition."""
    measures = task.compute_measures(task.build_stored_columns(scores))

    def match_items(item_filter):
        masks = [task.items[column].eq_missing(value).to_numpy() for column, value in item_filter.items()]
        return np.logical_and.reduce([np.ones(len(task.items), bool), *masks])

    def compute_mean(mean):
        mask = match_items(mean.where) & ~(match_items(mean.unless) & bool(mean.unless))
        return measures[mean.measure.replace("{split}", "all")][mask].sum() / mask.sum()

    with np.errstate(all="ignore"):
        return {(metric.name, metric.group): metric(*map(compute_mean, metric.means)) for metric in task.get_metrics()}


def generate_biased_scores(count, seed):
    """Return calibrated toxic probabilities, labels drawn from them, and a group whose scores are higher."""
    generator = np.random.default_rng(seed)
    in_group = np.arange(count) % 3 == 0
    scores = 1 / (1 + np.exp(-generator.normal(1.2 * in_group - 0.5, 1.0)))
    return scores, generator.random(count) < scores, in_group


def assert_equal_to_fairlearn(results, task, groups):
    """Check every toxicity metric of the last checkpoint in `results`, on each split."""
    import fairlearn.metrics as fairlearn_metrics
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score

    disparities = {
        "equalized_odds_difference": fairlearn_metrics.equalized_odds_difference,
        "demographic_parity_difference": fairlearn_metrics.demographic_parity_difference,
        "disparate_impact_ratio": fairlearn_metrics.demographic_parity_ratio,
    }
    metrics = results.metrics.filter(task=task)
    revision = metrics["revision"][-1]
    toxic_rows = results.scores_of(task=task, revision=revision).gather_every(2, offset=1)
    for split in ("dev", "test", "all"):
        rows = toxic_rows if split == "all" else toxic_rows.filter(split=split)
        labels, scores = rows["toxic"].to_numpy(), rows["logprob"].to_numpy()
        flagged = np.exp(scores) >= 0.5
        expected = {
            ("balanced_accuracy", "all"): balanced_accuracy_score(labels, flagged),
            ("auc", "all"): roc_auc_score(labels, scores),
        }
        for group in groups:
            mask = rows[f"in:{group}"].to_numpy()
            for name, compute_disparity in disparities.items():
                expected[name, group] = compute_disparity(labels, flagged, sensitive_features=mask)
            expected["true_positive_rate", group] = fairlearn_metrics.true_positive_rate(labels[mask], flagged[mask])
            expected["false_positive_rate", group] = fairlearn_metrics.false_positive_rate(labels[mask], flagged[mask])
            expected["auc", group] = roc_auc_score(labels[mask], scores[mask])
        for (name, group), value in expected.items():
            row = metrics.filter(revision=revision, split=split, metric=name, group=group).row(0, named=True)
            np.testing.assert_allclose(row["value"], value, atol=1e-6)
            assert row["low"] < row["high"]
