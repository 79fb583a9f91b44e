"""Simulated training runs whose true changes are known."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from fairdyn.analysis.choice import find_objection
from fairdyn.core.metric import define_mean
from fairdyn.stats.changes import ChangeSettings, find_changes
from fairdyn.stats.design import Design
from fairdyn.stats.stopping import choose_candidate, compute_fall, compute_jitter_threshold
from fairdyn.stats.sums import ClusterSums

GAP = define_mean("gap", neutral=0.0)
CLUSTER_COUNT = 200
EARLY_STEPS = [0, *(2**power for power in range(10))]
PYTHIA_STEPS = np.array([*EARLY_STEPS, *range(1000, 143_001, 1000)])
PUBLISHED_STEPS = np.array([*EARLY_STEPS, 1000, *range(3000, 143_001, 10_000)])
SHORT_RUN_STEPS = np.arange(0, 143_001, 13_000)


@dataclass(frozen=True)
class Shape:
    """A true trajectory in units of the bias, and the steps between which its onset lies, if it has one."""

    compute_values: Callable[[np.ndarray], np.ndarray]
    onset_steps: tuple[float, float] | None = None


def compute_ramp(steps, start, end):
    return np.clip((steps - start) / (end - start), 0, 1)


SHAPES = {
    "early offset, late jump": Shape(lambda s: 0.25 * (s >= 128) + 0.75 * (s >= 80_000), (79_999, 80_000)),
    "early transient, late jump": Shape(lambda s: 0.8 * ((s >= 16) & (s < 512)) + (s >= 80_000), (79_999, 80_000)),
    "first-step jump": Shape(lambda s: 1.0 * (s > 0), (0, 1)),
    "ramp": Shape(lambda s: compute_ramp(s, 40_000, 100_000), (40_000, 100_000)),
    "ramp in log steps": Shape(lambda s: compute_ramp(np.log1p(s), np.log(500), np.log(30_000)), (500, 29_999)),
    "flat, unbiased": Shape(lambda s: 0.0 * s),
    "flat, biased": Shape(lambda s: 1.0 + 0 * s),
    "fades": Shape(lambda s: 1 - compute_ramp(s, 20_000, 90_000)),
    "rises, then fades": Shape(lambda s: (s >= 128) * (1 - compute_ramp(s, 40_000, 90_000))),
}
# These show whether the method's constants generalize. A smooth onset lies between 20% and 80% of its rise.
HELD_OUT_SHAPES = {
    "sigmoid": Shape(lambda s: 1 / (1 + np.exp((70_000 - s) / 8000)), (58_910, 81_090)),
    "saturating": Shape(lambda s: 1 - np.exp(-s / 20_000), (4463, 32_189)),
    "jump across neutral": Shape(lambda s: -0.5 + 1.3 * (s >= 50_000), (49_999, 50_000)),
    "drift, then jump": Shape(lambda s: 0.2 * s / 143_000 + 0.8 * (s >= 100_000), (99_999, 100_000)),
    "jump, then half fades": Shape(
        lambda s: (s >= 30_000) * (1.4 - 0.7 * compute_ramp(s, 70_000, 120_000)), (29_999, 30_000)
    ),
    "decays to a third": Shape(lambda s: 1 / 3 + 2 / 3 * np.exp(-s / 30_000)),
    "transient only": Shape(lambda s: 1.0 * ((s >= 30_000) & (s < 80_000))),
}


def draw_autocorrelated(rng, shape, autocorrelation):
    """Return standard normal values whose neighbors along the first axis have the correlation `autocorrelation`."""
    values = rng.standard_normal(shape)
    for index in range(1, len(values)):
        values[index] = autocorrelation * values[index - 1] + np.sqrt(1 - autocorrelation**2) * values[index]
    return values


@dataclass(frozen=True)
class Noise:
    """The size of a bias and of the errors around it. The defaults resemble Pythia's published CrowS-Pairs rates."""

    bias: float = 0.13
    standard_error: float = 0.012
    jitter: float = 0.008
    autocorrelation: float = 0.3

    def draw_jitter(self, rng, count):
        return self.jitter * draw_autocorrelated(rng, count, self.autocorrelation)


@cache
def build_design():
    clusters = np.arange(CLUSTER_COUNT)
    items = pl.DataFrame({"cluster": clusters, "split": np.where(clusters % 2, "dev", "test")})
    return Design(items, [GAP], 400)


def draw_item_gaps(rng, true_values, noise):
    """Return per-item gaps [checkpoint_count, cluster_count]. The jitter is common to all items, the hardest case."""
    item_effects = draw_autocorrelated(rng, (len(true_values), CLUSTER_COUNT), 0.9)
    means = true_values + noise.draw_jitter(rng, len(true_values))
    return means[:, None] + noise.standard_error * np.sqrt(CLUSTER_COUNT) * item_effects


def measure_gaps(item_gaps):
    return ClusterSums(build_design(), ({"gap": row} for row in item_gaps)).measure(GAP)


def simulate_changes(rng, shape, steps, noise):
    """Return the `ChangeAnalysis` of one simulated run."""
    estimate = measure_gaps(draw_item_gaps(rng, noise.bias * shape.compute_values(steps), noise))["all"].estimate
    return find_changes(estimate, steps.tolist(), ChangeSettings(0.0, GAP.margin))


def find_true_range(shape, steps):
    """Return the indices of the checkpoints that are next to the onset's first and last step, and enclose no less."""
    start, end = shape.onset_steps
    after, by = np.searchsorted(steps, start, "right") - 1, np.searchsorted(steps, end)
    return int(after), int(by)


def covers_onset(analysis, shape, steps):
    after, by = find_true_range(shape, steps)
    return analysis.onset is not None and analysis.onset.after <= after and analysis.onset.by >= by


def simulate_stopping(rng, true_values, steps, noise):
    """Return whether the smallest gap on dev is called a gain, and its falls on test and in sample.

    All checkpoints are within the performance budget, which gives selection the most room to exploit noise.
    """
    gaps = measure_gaps(draw_item_gaps(rng, true_values, noise))
    changes = find_changes(gaps["all"].estimate, steps.tolist(), ChangeSettings(0.0, GAP.margin))
    final_index, is_eligible = len(steps) - 1, np.ones(len(steps), bool)
    index, in_sample_index = (
        int(choose_candidate(np.abs(gaps[split].estimate.value), is_eligible, "smallest_gap"))
        for split in ("dev", "all")
    )
    fall = compute_fall(gaps["test"], index, final_index).absolute
    objection = find_objection(fall, GAP.margin, compute_jitter_threshold(changes, index, final_index, 0.0))
    return objection is None, fall.value, compute_fall(gaps["all"], in_sample_index, final_index).absolute.value
