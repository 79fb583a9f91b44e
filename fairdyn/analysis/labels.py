"""How much of the variance between runs goes with each of their labels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl


class ExplainedVariance(NamedTuple):
    """`share` is the label's eta squared, and `chance_share` its expectation if the label has no effect."""

    label: str
    share: float
    chance_share: float


def compute_explained_variance(
    labels: Sequence[Mapping[str, object]], values: Sequence[float | None]
) -> Iterator[ExplainedVariance]:
    """Yield a result for each label that has several levels, and fewer levels than runs.

    Args:
        labels: Each run's labels.
        values: Each run's value. Runs with None are skipped.
    """
    for name in dict.fromkeys(name for run_labels in labels for name in run_labels):
        rows = [(str(run_labels[name]), value) for run_labels, value in zip(labels, values) if name in run_labels]
        runs = pl.DataFrame(rows, {"level": pl.String, "value": pl.Float64}, orient="row").drop_nulls()
        level_count = runs["level"].n_unique()
        if 1 < level_count < len(runs) and runs["value"].n_unique() > 1:
            share = runs.select(pl.col("value").mean().over("level").var() / pl.col("value").var()).item()
            yield ExplainedVariance(name, share, (level_count - 1) / (len(runs) - 1))
