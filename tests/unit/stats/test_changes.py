"""Single trajectories whose changes are evident."""

import numpy as np
import pytest

from fairdyn.stats.changes import ChangeSettings, Direction, NoOnsetReason, find_changes
from tests.support.simulated_trajectories import PYTHIA_STEPS, SHAPES, Noise, draw_item_gaps, measure_gaps

LOW_NOISE = Noise(standard_error=0.01, jitter=0.01)


def analyze(true_values, steps=None, margin=0.05, **options):
    item_gaps = draw_item_gaps(np.random.default_rng(0), np.array(true_values, float), LOW_NOISE)
    steps = range(len(true_values)) if steps is None else steps
    return find_changes(measure_gaps(item_gaps)["all"].estimate, list(steps), ChangeSettings(0.0, margin), **options)


def get_range(change):
    return change.after, change.at, change.by


def test_late_jump_is_the_onset_and_the_early_offset_is_listed():
    analysis = analyze(SHAPES["early offset, late jump"].compute_values(PYTHIA_STEPS), PYTHIA_STEPS.tolist())
    assert [PYTHIA_STEPS[change.at] for change in analysis.changes] == [128, 80_000]
    assert PYTHIA_STEPS[list(get_range(analysis.onset))].tolist() == [79_000, 80_000, 80_000]
    assert analysis.onset_share == pytest.approx(0.75, abs=0.03)
    assert abs(analysis.onset.size - 0.75) < analysis.onset.half_width < 0.06


def test_jump_between_the_first_two_checkpoints():
    assert get_range(analyze([0, 1, 1, 1, 1, 1]).onset) == (0, 1, 1)


def test_ramp_is_one_change():
    (change,) = analyze([0] * 5 + np.linspace(0, 1, 11).tolist() + [1] * 5).changes
    assert not change.is_jump and change.after in (4, 5) and change.at == 6 and change.by in (15, 16)
    assert change.half_by in (10, 11)


def test_short_saturating_run_has_an_onset():
    onset = analyze([0, 0.7, 0.9, 0.97, 1]).onset
    assert onset.after == 0 and onset.by >= 2


def test_directions():
    analysis = analyze(np.repeat([0.2, 1, 0.5, -1], 6))
    assert [change.direction for change in analysis.changes] == [Direction.AWAY, Direction.TOWARD, Direction.ACROSS]
    assert analysis.onset == analysis.changes[2]


@pytest.mark.parametrize(
    ("true_values", "reason"),
    [
        ([0, 1, 1], NoOnsetReason.TOO_FEW_CHECKPOINTS),
        ([0.3] * 12, NoOnsetReason.NO_CHANGE),
        ([0.3] * 8 + [5] + [0.3] * 8, NoOnsetReason.NO_CHANGE),
        (np.repeat([0, 1, 0], 5), NoOnsetReason.ENDS_UNBIASED),
        (np.repeat([1, 0.4], 5), NoOnsetReason.ONLY_TOWARD_NEUTRAL),
        (np.repeat([1, 1.2], 5), NoOnsetReason.BIASED_FROM_START),
        ([0] * 10 + [1] * 2, NoOnsetReason.CHANGE_TOO_RECENT),
    ],
)
def test_reason_for_no_onset(true_values, reason):
    analysis = analyze(true_values)
    assert (analysis.onset, analysis.reason) == (None, reason)


def test_change_below_the_margin_is_ignored():
    assert analyze(np.repeat([0, 0.5], 6), margin=0.4).onset is not None
    assert analyze(np.repeat([0, 0.5], 6), margin=0.6).changes == []


def test_noise_floor_of_a_distance_is_no_change():
    assert analyze(np.repeat([0, 0.5], 6), is_biased=np.zeros(12, bool)).changes == []


def test_undefined_values_and_missing_steps_are_skipped():
    analysis = analyze([np.nan, 0, 0, 0, np.nan, 1, 1, 1, 1], [*range(8), None])
    assert get_range(analysis.onset) == (3, 5, 5)


def test_long_trajectory_is_fitted_in_blocks():
    onset = analyze(np.repeat([0, 1], [701, 299])).onset
    assert 694 <= onset.after <= 700 and 701 <= onset.by <= 707
