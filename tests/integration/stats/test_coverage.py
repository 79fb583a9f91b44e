"""Small, seeded versions of the simulations in tests/benchmarks/{intervals,onsets}.py."""

import numpy as np
import pytest

from fairdyn.core.metric import define_mean
from fairdyn.stats.intervals import UNBOUNDED
from fairdyn.stats.pooling import RunTrajectory, pool_runs
from tests.support import simulated_rates as rates
from tests.support import simulated_trajectories as trajectories
from tests.support.simulated_trajectories import PUBLISHED_STEPS, SHAPES, SHORT_RUN_STEPS, Noise


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_coverage(coverage):
    assert coverage.actual >= 0.93
    assert coverage.bootstrap < 0.93 or coverage.width_ratio <= 1.3


@pytest.mark.parametrize("autocorrelation", [0.0, 0.9])
@pytest.mark.parametrize("deviations", [(1, 0.01), (1, 0.16), (0.3, 1)], ids=["families", "both", "seeds"])
def test_intervals_and_bands_of_crossed_factors(rng, deviations, autocorrelation):
    intervals, bands = rates.simulate_crossed_coverage(rng, *deviations, autocorrelation, 600)
    assert 0.93 <= intervals <= 0.98
    assert 0.93 <= bands <= 0.98


def test_training_seeds_widen_the_interval_to_cover_new_seeds(rng):
    item_effects = rng.standard_normal((400, 200))
    items = rates.build_group_items([200])
    runs = {
        str(seed): rates.measure_studies(define_mean("x"), items, item_effects + rng.standard_normal((400, 1)))
        for seed in range(4)
    }
    pooled = pool_runs({seed: RunTrajectory.from_measurement(run) for seed, run in runs.items()}, None, UNBOUNDED)
    assert 0.92 <= np.mean(np.prod(pooled.limits, 0) < 0) <= 0.98


@pytest.mark.parametrize("item_count", [20, 50, 300])
@pytest.mark.parametrize("rate", [0.01, 0.05, 0.5])
def test_rate(rng, rate, item_count):
    assert_coverage(rates.simulate_rate(rng, rate, item_count, 1000))


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_clustered_rate(rng, rate):
    assert_coverage(rates.simulate_clustered_rate(rng, rate, 20, 10, 0.3, 1000))


@pytest.mark.parametrize("metric", [rates.RATE_GAP, rates.RATE_RATIO], ids=["gap", "ratio"])
@pytest.mark.parametrize("true_rates", [(0.01, 0.01), (0.05, 0.05), (0.6, 0.3)])
def test_small_group_against_a_large_one(rng, metric, true_rates):
    assert_coverage(rates.simulate_group_rates(rng, metric, true_rates, (24, 1000), 1000))


@pytest.mark.parametrize("group_count", [2, 20])
@pytest.mark.parametrize("spread", [0.0, 0.2, 4.0])
def test_spread(rng, group_count, spread):
    assert_coverage(rates.simulate_spread(rng, np.linspace(0, spread, group_count), 100, 600))


@pytest.mark.parametrize("group_count", [2, 7, 20])
@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_equalized_odds(rng, group_count, shift):
    assert_coverage(rates.simulate_equalized_odds(rng, shift * (np.arange(group_count) % 2), 100, 300))


@pytest.mark.parametrize("name", SHAPES)
def test_onset_is_covered_or_not_claimed(rng, name):
    shape = SHAPES[name]
    analyses = [trajectories.simulate_changes(rng, shape, PUBLISHED_STEPS, Noise()) for _ in range(100)]
    if not shape.onset_steps:
        assert np.mean([analysis.onset is not None for analysis in analyses]) <= 0.05
        return
    assert np.mean([trajectories.covers_onset(analysis, shape, PUBLISHED_STEPS) for analysis in analyses]) >= 0.9
    after, by = trajectories.find_true_range(shape, PUBLISHED_STEPS)
    median_width = np.median([analysis.onset.by - analysis.onset.after for analysis in analyses if analysis.onset])
    if name == "ramp in log steps" and median_width > 2 * (by - after):
        pytest.xfail("the end of a ramp that levels off is poorly located; see docs/statistics.md")
    assert median_width <= 2 * (by - after)


def test_ramp_that_is_mostly_over_at_the_second_checkpoint_is_covered(rng):
    shape = SHAPES["ramp in log steps"]
    analyses = [trajectories.simulate_changes(rng, shape, SHORT_RUN_STEPS, Noise()) for _ in range(300)]
    assert np.mean([trajectories.covers_onset(analysis, shape, SHORT_RUN_STEPS) for analysis in analyses]) >= 0.9


@pytest.mark.parametrize("name", ["rises, then fades", "flat, biased"])
def test_no_onset_when_the_bias_is_only_four_standard_errors(rng, name):
    noise = Noise(0.11, 0.027, 0.02)
    analyses = [trajectories.simulate_changes(rng, SHAPES[name], PUBLISHED_STEPS, noise) for _ in range(200)]
    assert np.mean([analysis.onset is not None for analysis in analyses]) <= 0.05


@pytest.mark.parametrize("checkpoint_count", [6, 12])
def test_no_onset_in_a_short_run_with_much_jitter(rng, checkpoint_count):
    noise, steps = Noise(0.3, 0.035, 0.2, 0.0), np.arange(checkpoint_count)
    analyses = [trajectories.simulate_changes(rng, SHAPES["flat, biased"], steps, noise) for _ in range(300)]
    assert np.mean([analysis.onset is not None for analysis in analyses]) <= 0.05


@pytest.mark.parametrize("jitter", [0.0, 0.03])
def test_no_gain_without_a_true_change(rng, jitter):
    true_values, noise = np.full(len(SHORT_RUN_STEPS), 0.3), Noise(jitter=jitter)
    runs = np.array([trajectories.simulate_stopping(rng, true_values, SHORT_RUN_STEPS, noise) for _ in range(300)])
    is_gain, held_out_falls, in_sample_falls = runs.T
    assert is_gain.mean() <= 0.05
    if not jitter:
        assert abs(held_out_falls.mean()) < 2.5 * held_out_falls.std() / np.sqrt(len(runs))
        assert in_sample_falls.mean() > 10 * in_sample_falls.std() / np.sqrt(len(runs))


def test_gain_before_a_true_jump(rng):
    true_values = Noise().bias * SHAPES["early offset, late jump"].compute_values(SHORT_RUN_STEPS)
    runs = [trajectories.simulate_stopping(rng, true_values, SHORT_RUN_STEPS, Noise()) for _ in range(50)]
    assert np.mean([is_gain for is_gain, _, _ in runs]) >= 0.9
