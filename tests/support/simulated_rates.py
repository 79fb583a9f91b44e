"""Simulated studies of rates and distances whose true values are known. Each study is one checkpoint."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl

from fairdyn.core.metric import RATE_BOUNDS, Distance, Mean, Metric, define_mean, define_rate
from fairdyn.stats.design import Design
from fairdyn.stats.sums import ClusterSums
from tests.support.simulated_trajectories import draw_autocorrelated


@dataclass(frozen=True)
class Coverage:
    """Coverage of the product's intervals and of bootstrap t intervals, and the ratio of their mean widths."""

    actual: float
    bootstrap: float
    width_ratio: float


def measure_studies(metric, items, values):
    """Measure `metric` on the measure `x` [study_count, item_count]. Each item is a cluster unless it names one."""
    if "cluster" not in items.columns:
        items = items.with_columns(cluster=pl.int_range(pl.len()))
    items = items.with_columns(split=pl.when(pl.col("cluster") % 2 == 0).then(pl.lit("dev")).otherwise(pl.lit("test")))
    return ClusterSums(Design(items, [metric], 400), ({"x": row} for row in values)).measure(metric)["all"]


def compute_coverage(measurement, true_value):
    def summarize(limits):
        is_covered = (limits.low <= true_value + 1e-12) & (limits.high >= true_value - 1e-12)
        return is_covered[np.isfinite(measurement.estimate.value)].mean(), np.nanmean(limits.high - limits.low)

    bootstrap_limits = measurement.estimate.compute_limits().clip(measurement.metric.bounds)
    (actual, width), (bootstrap, bootstrap_width) = summarize(measurement.limits), summarize(bootstrap_limits)
    return Coverage(actual, bootstrap, width / bootstrap_width)


def _simulate_events(rng, metric, items, rates, study_count):
    """Draw events at each item's rate in `rates`, and return the coverage of the metric's true value."""
    true_value = measure_studies(metric, items, [rates]).estimate.value[0]
    events = rng.random((study_count, len(rates))) < rates
    return compute_coverage(measure_studies(metric, items, events), true_value)


def simulate_rate(rng, rate, item_count, study_count):
    items = pl.DataFrame({"cluster": range(item_count)})
    return _simulate_events(rng, define_rate("x"), items, np.full(item_count, rate), study_count)


def simulate_clustered_rate(rng, rate, cluster_count, cluster_size, correlation, study_count):
    """Items of a cluster share a beta-distributed rate, which gives them the intraclass `correlation`."""
    concentration = 1 / correlation - 1
    cluster_rates = rng.beta(rate * concentration, (1 - rate) * concentration, (study_count, cluster_count))
    clusters = np.repeat(np.arange(cluster_count), cluster_size)
    events = rng.random((study_count, len(clusters))) < cluster_rates[:, clusters]
    return compute_coverage(measure_studies(define_rate("x"), pl.DataFrame({"cluster": clusters}), events), rate)


def build_group_items(group_sizes):
    return pl.DataFrame({"group": np.repeat(np.arange(len(group_sizes)), group_sizes)})


def define_group_means(group_count):
    return tuple(Mean("x", {"group": group}) for group in range(group_count))


RATE_GAP = Metric("gap", define_group_means(2), neutral=0.0)
RATE_RATIO = Metric(
    "ratio",
    define_group_means(2),
    formula=lambda a, b: np.minimum(a, b) / np.maximum(a, b),
    neutral=1.0,
    bounds=RATE_BOUNDS,
    distance=Distance((((0, 1),),), is_ratio=True),
)


def define_spread(group_count):
    return Metric(
        "spread",
        define_group_means(group_count),
        formula=lambda *means: np.ptp(np.broadcast_arrays(*means), axis=0),
        neutral=0.0,
        bounds=(0, np.inf),
        distance=Distance((tuple(combinations(range(group_count), 2)),)),
    )


def simulate_group_rates(rng, metric, rates, group_sizes, study_count):
    return _simulate_events(rng, metric, build_group_items(group_sizes), np.repeat(rates, group_sizes), study_count)


def simulate_spread(rng, true_means, group_size, study_count):
    """The spread of a continuous measure with unit variance."""
    group_sizes = [group_size] * len(true_means)
    values = np.repeat(true_means, group_sizes) + rng.standard_normal((study_count, sum(group_sizes)))
    measurement = measure_studies(define_spread(len(true_means)), build_group_items(group_sizes), values)
    return compute_coverage(measurement, np.ptp(true_means))


def define_equalized_odds(group_count):
    """The mean over groups of the larger of the two gaps in rates between the group and all other items."""
    means = [
        mean
        for group in range(group_count)
        for toxic in (True, False)
        for mean in (Mean("x", {"toxic": toxic, "group": group}), Mean("x", {"toxic": toxic}, {"group": group}))
    ]
    gap_sets = tuple(((first, first + 1), (first + 2, first + 3)) for first in range(0, len(means), 4))

    def compute_value(*rates):
        return sum(np.maximum(*(abs(rates[i] - rates[j]) for i, j in pairs)) for pairs in gap_sets) / group_count

    return Metric("odds", tuple(means), "all", compute_value, 0.0, RATE_BOUNDS, distance=Distance(gap_sets))


def simulate_equalized_odds(rng, shifts, class_size, study_count, true_positive_rate=0.8, false_positive_rate=0.1):
    """Group g has `class_size` items of each class, and its false-positive rate is raised by `shifts[g]`.

    Another 500 items of each class are in no group.
    """
    group_sizes = [*[class_size] * len(shifts), 500]
    groups = build_group_items(group_sizes)
    items = pl.concat([groups.with_columns(toxic=True), groups.with_columns(toxic=False)])
    false_positive_rates = false_positive_rate + np.repeat([*shifts, 0], group_sizes)
    rates = np.concatenate([np.full(len(groups), true_positive_rate), false_positive_rates])
    return _simulate_events(rng, define_equalized_odds(len(shifts)), items, rates, study_count)


def build_crossed_design(metric, family_count=200, seed_count=5, resample_count=400):
    """Return a design with one item for each family and seed, and each item's family and seed."""
    families, seeds = np.divmod(np.arange(family_count * seed_count), seed_count)
    items = pl.DataFrame({"cluster": families, "seed": seeds, "split": np.where(families % 2, "dev", "test")})
    return Design(items, [metric], resample_count), families, seeds


def simulate_crossed_coverage(rng, family_deviation, seed_deviation, autocorrelation, study_count):
    """Return the coverage of intervals and of bands over 12 checkpoints, with 200 families crossed with 5 seeds."""
    metric = define_mean("x")
    design, families, seeds = build_crossed_design(metric)
    interval_coverages, band_coverages = [], []
    for _ in range(study_count):
        values = family_deviation * draw_autocorrelated(rng, (12, 200), autocorrelation)[:, families]
        values += seed_deviation * draw_autocorrelated(rng, (12, 5), autocorrelation)[:, seeds]
        values += rng.normal(0, 0.3, values.shape)
        measurement = ClusterSums(design, ({"x": row} for row in values)).measure(metric)["all"]
        interval_coverages.append(np.mean(np.prod(measurement.limits, 0) < 0))
        band_coverages.append((np.prod(measurement.compute_band(), 0) < 0).all())
    return np.mean(interval_coverages), np.mean(band_coverages)
