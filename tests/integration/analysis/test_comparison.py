"""Contrasts between variants, checkpoints and interventions."""

from functools import partial

import numpy as np
import pytest

import fairdyn
from tests.support.commands import invoke_cli
from tests.support.simulated import build_unit_columns

METRIC = "stereotype_log_ratio"
SEED_OFFSETS = {1: -1.0, 2: 0.0, 3: 1.0}
STEPS = [0, 40, 80, 120]


def simulate_log_ratios(task, progress, rng, offset=0.0, slope=0.0):
    """Return pairs whose mean log-ratio is `offset + slope * progress`, with item effects that all models share."""
    item_effects = np.random.default_rng(0).standard_normal(len(task.items))
    log_ratios = offset + slope * progress + item_effects - item_effects.mean() + rng.normal(0, 0.1, len(task.items))
    return build_unit_columns(np.stack([log_ratios - 20, np.full(len(task.items), -20.0)], 1))


@pytest.fixture(scope="module")
def simulate_pairs(simulate, pair_file):
    return partial(simulate, tasks=[pair_file], steps=STEPS, scores=simulate_log_ratios)


@pytest.fixture(scope="module")
def two_variants(simulate_pairs, tmp_path_factory):
    """Seeds differ by more than the variants do, so only a paired contrast shows the treatment's effect."""
    scores = {
        f"{variant}-seed{seed}": partial(simulate_log_ratios, offset=offset, slope=slope)
        for variant, slope in (("baseline", 0.4), ("treated", 0.0))
        for seed, offset in SEED_OFFSETS.items()
    }
    return simulate_pairs(tmp_path_factory.mktemp("variants"), scores, scores=scores)


def test_matching_seeds_are_paired(two_variants):
    row = fairdyn.compare(two_variants, metric=METRIC).row(0, named=True)
    assert (row["a"], row["b"]) == ("treated (3 seeds) at step120", "baseline (3 seeds) at step120")
    assert row["is_paired"] and -0.5 < row["low"] < -0.4 < row["high"] < -0.3


def test_opposite_signs_do_not_read_as_fair(two_variants):
    row = fairdyn.compare(two_variants, metric=METRIC).row(0, named=True)
    assert row["value_a"] == pytest.approx(0, abs=0.02)
    assert row["distance_a"] == pytest.approx(2 / 3, abs=0.02)
    assert "the seeds of treated differ in sign" in row["note"]


def test_two_positions_contrast_like_with_like(two_variants):
    contrasts = fairdyn.compare(two_variants, metric=METRIC, at=[40, "last"])
    expected = [
        ("variants", "treated (3 seeds) at step40", "baseline (3 seeds) at step40", -0.2),
        ("variants", "treated (3 seeds) at step120", "baseline (3 seeds) at step120", -0.4),
        ("checkpoints", "baseline (3 seeds) at step120", "baseline (3 seeds) at step40", 0.2),
        ("checkpoints", "treated (3 seeds) at step120", "treated (3 seeds) at step40", 0.0),
        (
            "difference in differences",
            "treated (3 seeds) at step120 minus step40",
            "baseline (3 seeds) at step120 minus step40",
            -0.2,
        ),
    ]
    assert contrasts.select("contrast", "a", "b").rows() == [row[:3] for row in expected]
    assert contrasts["difference"].to_list() == pytest.approx([row[3] for row in expected], abs=0.03)
    assert "Difference in differences, paired by seed" in invoke_cli(
        "compare", two_variants, "--at", 40, "--at", "last"
    )


def test_difference_over_training_equals_the_variant_curves(two_variants):
    contrasts = fairdyn.compare(two_variants, metric=METRIC, at=["all"])
    results = fairdyn.load(two_variants)
    differences = results.differences.filter(metric=METRIC)
    assert contrasts["step"].to_list() == differences["step"].to_list() == STEPS
    np.testing.assert_allclose(
        contrasts.select("difference", "low", "high"), differences.select("value", "low", "high")
    )
    baseline = results.variants.filter(variant="baseline", metric=METRIC)
    assert baseline["value"].to_list() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.02)
    assert (baseline["high"] - baseline["low"]).min() > 4  # Three seeds with a standard deviation of 1.


def test_runs_with_one_seed_label_are_not_pooled(simulate_pairs, tmp_path):
    scores = {"baseline": simulate_log_ratios, "treated": partial(simulate_log_ratios, offset=0.1)}
    simulate_pairs(tmp_path, scores, scores=scores, labels={model: {"seed": 1} for model in scores})
    row = fairdyn.compare(tmp_path, metric=METRIC).row(0, named=True)
    assert (row["a"], row["b"]) == ("treated at step120", "baseline at step120")
    # The models share their item effects, whose own 95% half-width is 0.18.
    assert 0.05 < row["low"] < row["high"] < 0.15
    assert "leaves out the training seed" in row["note"]


def test_intervention_is_contrasted_with_its_own_checkpoint(simulate_pairs, tmp_path):
    simulate_pairs(tmp_path, steps=[1], intervention_scores={"leace": partial(simulate_log_ratios, offset=-0.5)})
    (row,) = fairdyn.compare(tmp_path, metric=METRIC).to_dicts()
    assert (row["contrast"], row["a"], row["b"]) == ("interventions", "model + leace at step1", "model at step1")
    assert row["difference"] == pytest.approx(-0.5, abs=0.05) and row["distance_low"] > 0


@pytest.mark.parametrize(
    ("settings", "message"), [({"precision": "int8"}, "different precisions"), ({"limit": 9}, "different data")]
)
def test_unlike_results_are_never_contrasted(two_variants, simulate_pairs, tmp_path, settings, message):
    simulate_pairs(tmp_path, ["baseline-seed4"], **settings)
    assert message in invoke_cli("compare", two_variants, tmp_path, status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": [7]}, "has no scored checkpoint 7"),
        ({"at": ["all", "last"]}, "cannot be combined"),
        ({"task": "absent"}, "no results for the task absent"),
        ({"metric": "absent"}, "has no metric absent"),
        ({"split": "train"}, "split must be one of"),
    ],
)
def test_invalid_option_is_named(two_variants, options, message):
    with pytest.raises(fairdyn.InputError, match=message):
        fairdyn.compare(two_variants, **options)
