import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairdyn.stats.stopping import choose_candidate, compute_fall, find_pareto_optimal, is_within_budget
from tests.support.simulated_trajectories import Noise, draw_item_gaps, measure_gaps

POINTS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1, max_size=8)


@given(POINTS)
def test_rules_choose_within_the_budget(points):
    distances, performance = np.array(points, float).T / 100
    eligible = [index for index, (_, value) in enumerate(points) if value >= points[-1][1] - 2]
    is_eligible = is_within_budget(performance, False, 0.02)
    assert choose_candidate(distances, is_eligible, "smallest_gap") == min(eligible, key=lambda i: (distances[i], -i))
    assert choose_candidate(distances, is_eligible, "earliest") == min(
        i for i in eligible if distances[i] <= distances[-1]
    )


@given(POINTS)
def test_pareto_front_equals_its_definition(points):
    expected = [not any(other != point and np.less_equal(other, point).all() for other in points) for point in points]
    assert find_pareto_optimal(*np.array(points, float).T).tolist() == expected


def compute_simulated_fall(candidate_gap, final_gap):
    item_gaps = draw_item_gaps(np.random.default_rng(0), np.array([candidate_gap, final_gap]), Noise(jitter=0))
    return compute_fall(measure_gaps(item_gaps)["all"], 0, 1)


def test_fall_counts_distance_and_not_sign():
    fall = compute_simulated_fall(-0.2, 0.5)
    assert fall.absolute.low < 0.3 < fall.absolute.high
    assert fall.relative.low < 0.6 < fall.relative.high


def test_relative_fall_is_at_most_one():
    relative = compute_simulated_fall(0.0, 0.1).relative
    assert 0.5 < relative.low < relative.value < relative.high == pytest.approx(1)


def test_no_relative_fall_if_the_final_gap_may_be_zero():
    assert compute_simulated_fall(0.0, 0.005).relative is None
