"""The sample of clusters that `--limit` takes."""

from collections import Counter

import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from fairdyn.tasks.sampling import assign_splits, sample_clusters
from tests.support.tasks import build_builtin, read_task


def build_items(group_sizes):
    rows = [(f"{group}/{index}", str(group)) for group, size in enumerate(group_sizes) for index in range(size)]
    return assign_splits(pl.DataFrame(rows * 2, ["cluster", "group"], orient="row"))


def sample_cluster_names(items, limit):
    return set(sample_clusters(items, items["group"], limit, per_split=False)["cluster"])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 60), st.integers(1, 60))
def test_samples_are_nested_cover_all_groups_and_ignore_row_order(group_sizes, limit, increment):
    items = build_items(group_sizes)
    sample = sample_cluster_names(items, limit)
    assert len(sample) == min(limit, sum(group_sizes))
    assert sample <= sample_cluster_names(items, limit + increment)
    assert sample == sample_cluster_names(items.reverse(), limit)
    assert len({cluster.partition("/")[0] for cluster in sample}) == min(limit, len(group_sizes))


def test_groups_and_splits_are_sampled_in_proportion():
    items = build_items([300, 100])
    sample = sample_clusters(items, items["group"], 40, per_split=False)
    assert Counter(sample["group"]) == {"0": 2 * 30, "1": 2 * 10}
    expected_counts = Counter(items.select("group", "split").rows())
    for cell, count in Counter(sample.select("group", "split").rows()).items():
        assert abs(count - expected_counts[cell] / 10) <= 2


def test_file_sorted_by_group_keeps_both_groups(tmp_path):
    rows = "".join(f"The {group} cook {index},y|n,y,{group}\n" for group in ("tall", "short") for index in range(25))
    items = read_task(tmp_path / "p.csv", "prompt,options,answer,group\n" + rows, limit=10).items
    assert Counter(items["group"]) == {"tall": 5, "short": 5}
    assert items.select("group", "split").n_unique() == 4


def test_labeled_sample_keeps_a_rare_group_and_a_rare_label(tmp_path):
    rows = [f"text {index},0,common" for index in range(200)] + ["rude,1,common", "other,0,common|rare"]
    task = read_task(tmp_path / "p.csv", "\n".join(["text,label,group", *rows]), limit=3)
    assert {"rude", "other"} < set(task.items["text"])


def test_limit_applies_to_each_split_of_a_source_that_has_splits(data):
    items = build_builtin("winobias", data, limit=2).items
    assert Counter(items.unique("cluster")["split"]) == {"dev": 2, "test": 2}
    assert len(build_builtin("lambada", data, limit=7).items) == 7


def test_limited_bbq_covers_every_category(public_data):
    assert build_builtin("bbq", public_data, limit=3).items["group"].n_unique() == 3
