import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from fairdyn.stats.gap_tests import compute_rank_sum_test

SAMPLES = st.lists(st.integers(0, 12), min_size=9, max_size=40)


@given(SAMPLES, SAMPLES)
@example([0] * 9, [1] * 9)
def test_rank_sum_test_equals_scipy(first, second):
    first = [*first, 13]  # SciPy's p-value is undefined if all observations are equal.
    assert compute_rank_sum_test(np.array(first), np.array(second)) == pytest.approx(tuple(mannwhitneyu(first, second)))


def test_equal_observations_have_a_p_value_of_one():
    assert compute_rank_sum_test(np.zeros(10), np.zeros(10)) == (50, 1)
