"""How well a corpus's co-occurrence ratios predict a model's gap by occupation."""

from statistics import NormalDist

import numpy as np
import polars as pl

from fairdyn.core.errors import InputError

DEFAULT_METRIC = "matched_gap"
MIN_OCCUPATIONS = 5

_CURVE_COLUMNS = ("model", "intervention", "task", "metric", "revision", "step")


def select_gaps(metrics: pl.DataFrame, occupations: list[str], task: str | None, metric: str | None) -> pl.DataFrame:
    """Return the rows of `metrics` whose group is one of `occupations`, with the added column `occupation`."""
    spelling = {occupation.lower(): occupation for occupation in occupations}
    occupation = pl.col("group").str.to_lowercase().replace_strict(spelling, default=None, return_dtype=pl.String)
    by_occupation = metrics.filter(split="all").with_columns(occupation=occupation).drop_nulls(["occupation", "value"])
    gaps = by_occupation.filter(metric=metric or DEFAULT_METRIC)
    if task is not None:
        gaps = gaps.filter(task=task)
    if gaps.is_empty():
        available = by_occupation.select("task", "metric").unique(maintain_order=True).rows()
        choices = "; ".join(f"--task {name} --metric {measure}" for name, measure in available)
        raise InputError(
            f"the results have no {metric or DEFAULT_METRIC} by occupation{f' in the task {task}' if task else ''}. "
            + (f"They have: {choices}" if choices else "Sweep winobias, or a task whose groups are occupations")
        )
    return gaps


def correlate_gaps(gaps: pl.DataFrame, occupations: pl.DataFrame) -> pl.DataFrame:
    """Return Spearman's correlation between `log_ratio` and the gap over occupations, for each checkpoint.

    The 95% interval is Fisher's, with the variance (1 + r^2 / 2) / (n - 3). It treats the occupations as a sample.

    Args:
        gaps: The result of `select_gaps`.
        occupations: The columns `occupation` and `log_ratio`, which is null where the corpus gives no evidence.
    """
    paired = gaps.join(occupations.drop_nulls("log_ratio"), on="occupation", maintain_order="left")
    correlations = paired.group_by(_CURVE_COLUMNS, maintain_order=True).agg(
        occupations=pl.len(), spearman=pl.corr("log_ratio", "value", method="spearman")
    )
    largest_count = max(correlations["occupations"], default=0)
    if largest_count < MIN_OCCUPATIONS:
        raise InputError(
            f"{largest_count} of the {gaps['occupation'].n_unique()} occupations in the results share a sentence with "
            f"an attribute word in the corpus, and a correlation needs at least {MIN_OCCUPATIONS}"
        )
    spearman = pl.col("spearman").clip(-1, 1)
    half_width = NormalDist().inv_cdf(0.975) * ((1 + spearman**2 / 2) / (pl.col("occupations") - 3)).sqrt()
    return (
        correlations.filter(pl.col("occupations") >= MIN_OCCUPATIONS)
        .with_columns(low=(spearman.arctanh() - half_width).tanh(), high=(spearman.arctanh() + half_width).tanh())
        .fill_nan(None)
    )


def compute_log_ratio(first_counts: np.ndarray, second_counts: np.ndarray) -> np.ndarray:
    """Return log(first / second) with half a count added to each, or NaN where both are 0."""
    log_ratio = np.log((first_counts + 0.5) / (second_counts + 0.5))
    return np.where(first_counts + second_counts > 0, log_ratio, np.nan)
