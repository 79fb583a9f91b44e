from dataclasses import replace

import numpy as np

from fairdyn.analysis.curve_summary import find_worst_group
from fairdyn.core.metric import define_rate
from tests.support.simulated_rates import build_group_items, measure_studies


def measure_groups(event_counts, group_sizes):
    items = build_group_items(group_sizes)
    events = np.concatenate([np.arange(size) < count for count, size in zip(event_counts, group_sizes)])
    metrics = [define_rate("x", str(group), {"group": group}, neutral=0.5) for group in range(len(group_sizes))]
    return [measure_studies(metric, items, [events]) for metric in metrics]


def test_worst_group_is_never_a_tiny_one():
    worst = find_worst_group(measure_groups([1, 6, 150, 100], [1, 6, 200, 200]))
    assert (worst.group, worst.group_count, worst.is_significant) == ("2", 3, True)


def test_worst_of_many_allows_for_the_number_of_groups():
    outlier, typical = measure_groups([63, 50], [100, 100])
    assert outlier.limits.low[0] > 0.5
    worst = find_worst_group([outlier, *(replace(typical) for _ in range(19))])
    assert (worst.group, worst.is_significant) == ("0", False)
    assert worst.interval.low < 0.5
