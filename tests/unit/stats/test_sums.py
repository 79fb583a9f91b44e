import numpy as np
import polars as pl
import pytest

from fairdyn.core.metric import Mean, Metric, define_mean
from fairdyn.stats.design import Design
from fairdyn.stats.sums import SEED_FACTOR, ClusterSums
from tests.support.simulated_rates import build_crossed_design

VALUE = define_mean("x")


def test_variances_equal_the_analytic_ones():
    design, families, seeds = build_crossed_design(VALUE, resample_count=20_000)
    rng = np.random.default_rng(4)
    values = rng.standard_normal(200)[families] + rng.standard_normal(5)[seeds]
    variances = ClusterSums(design, [{"x": values}]).measure(VALUE)["all"].estimate.variances
    grid = values.reshape(200, 5)
    assert variances[SEED_FACTOR][0] == pytest.approx(grid.mean(0).var(ddof=1) / 5)
    assert variances["clusters "][0] == pytest.approx(grid.mean(1).var(ddof=1) / 200, rel=0.04)


def test_pooling_many_clusters_keeps_the_variance():
    design, _, _ = build_crossed_design(VALUE, 30_000, 1, 2000)
    values = np.random.default_rng(5).standard_normal(30_000)
    estimate = ClusterSums(design, [{"x": values}]).measure(VALUE)["all"].estimate
    assert design.cluster_count < 30_000
    assert estimate.standard_error[0] == pytest.approx(30_000**-0.5, rel=0.06)


def test_unless_subtracts_the_group():
    items = pl.DataFrame({"cluster": range(6), "split": ["dev", "test"] * 3, "group": list("aabbcc")})
    gap = Metric("gap", (Mean("x", {"group": "a"}), Mean("x", unless={"group": "a"})))
    measurements = ClusterSums(Design(items, [gap], 200), [{"x": np.array([9, 7, 1, 2, 3, 4])}]).measure(gap)
    assert [measurements[split].estimate.value[0] for split in ("dev", "test", "all")] == [7, 4, 5.5]
