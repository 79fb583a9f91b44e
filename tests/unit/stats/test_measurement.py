"""Intervals of single studies, against exact references and at the edges of their range."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import binomtest, fisher_exact

from fairdyn.core.metric import define_mean, define_rate
from fairdyn.stats import distances
from fairdyn.stats.means import is_indicator
from tests.support.simulated_rates import RATE_GAP, RATE_RATIO, build_group_items, define_spread, measure_studies

RATE = define_rate("x", neutral=0.5)


def measure_counts(metric, event_counts, group_sizes):
    """Measure one checkpoint for each row of `event_counts`."""
    rows = [np.concatenate([np.arange(size) < count for count, size in zip(row, group_sizes)]) for row in event_counts]
    return measure_studies(metric, build_group_items(group_sizes), rows)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, 1 / 2, 1 / 3], True),
        ([0, 1, 0.3], False),
        ([0, 1, -1], False),
        ([1, 2], False),
        ([0] * 99 + [0.7], False),
    ],
)
def test_indicator_detection(values, expected):
    assert is_indicator(np.array(values, float)) is expected


@pytest.mark.parametrize("event_count", [0, 1, 12, 40, 60])
def test_rate_of_independent_items_is_near_the_exact_binomial(event_count):
    measurement = measure_counts(RATE, [[event_count]], [60])
    exact = binomtest(event_count, 60)
    assert np.ravel(measurement.limits) == pytest.approx(exact.proportion_ci(), abs=0.012)
    if 0 < event_count < 60:
        assert np.log(measurement.compute_p_values()[0]) == pytest.approx(np.log(exact.pvalue), rel=0.2)


def test_no_events_in_a_small_group_is_not_significant():
    measurement = measure_counts(RATE_GAP, [[0, 50]], [24, 1000])
    assert measurement.estimate.compute_p_values(0)[0] < 1e-6  # The bootstrap sees no variance in 0 of 24.
    assert measurement.compute_p_values()[0] == pytest.approx(fisher_exact([[0, 24], [50, 950]]).pvalue, abs=0.25)
    assert measurement.limits.low[0] < -0.05 and measurement.limits.high[0] > 0.05


def test_p_value_agrees_with_the_interval():
    measurement = measure_counts(RATE_GAP, [[count, 100] for count in range(31)], [30, 300])
    is_significant = measurement.compute_p_values() < 0.05
    assert 5 < is_significant.sum() < 25
    assert (is_significant == measurement.limits.excludes(0)).all()


def test_band_exists_at_a_degenerate_checkpoint():
    rate = measure_counts(RATE, [[0], [20], [30]], [60])
    assert rate.compute_band().high[0] > rate.limits.high[0] > 0
    values = [np.full(60, 0.3), *np.random.default_rng(0).random((2, 60))]
    mean = measure_studies(define_mean("x"), build_group_items([60]), values)
    assert np.isnan(mean.limits.low[0])
    assert [limit[0] for limit in mean.compute_band()] == pytest.approx([0.3, 0.3])


@pytest.mark.parametrize("scale", [0.37, 25_000.3])
def test_rounding_error_is_no_interval(scale):
    values = np.repeat([scale, scale * 1.01], 50) * (1 + 1e-7 * np.random.default_rng(0).standard_normal(100))
    assert np.isnan(measure_studies(RATE_GAP, build_group_items([50, 50]), [values]).limits.low[0])


def test_paired_difference_of_rates_has_width_and_bounds():
    identical = measure_counts(RATE, [[20], [20]], [50]).summarize_difference(0, 1)
    assert identical.value == 0 and identical.high == -identical.low > 2 / 50
    tiny = measure_counts(RATE, [[1], [3]], [4]).summarize_difference(0, 1)
    assert (tiny.low, tiny.value) == (-1, -0.5)


def test_one_cluster_has_no_interval():
    items = pl.DataFrame({"cluster": [0] * 10})
    assert np.isnan(measure_studies(RATE, items, [np.arange(10) < 3]).limits.low[0])


def test_ratio_interval_holds_one_only_if_the_rates_may_be_equal():
    measurement = measure_counts(RATE_RATIO, [[0, 50], [2, 50], [20, 50]], [24, 1000])
    low, high = measurement.limits
    assert low[0] == 0 and high[0] == high[1] == 1
    assert 0.03 < low[2] < measurement.estimate.value[2] < high[2] < 0.1


def test_distance_is_independent_of_chunking(monkeypatch):
    values = np.repeat([0, 0.1, 1], 40) + np.random.default_rng(0).standard_normal((5, 120))
    measurement = measure_studies(define_spread(3), build_group_items([40] * 3), values)
    expected = measurement.limits
    assert (expected.low > 0).any()
    monkeypatch.setattr(distances, "_MAX_CHUNK_ELEMENTS", 18)
    np.testing.assert_allclose(replace(measurement).limits, expected, atol=1e-5)
