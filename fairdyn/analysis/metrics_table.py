"""The rows of metrics.csv: every number with its interval, or a caution that says why it has none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.core.metric import Metric
from fairdyn.stats.intervals import Limits
from fairdyn.stats.measurement import Measurement
from fairdyn.stats.sums import SEED_FACTOR

CHECKPOINT_SCHEMA = pl.Schema(
    {
        "model": pl.String,
        "revision": pl.String,
        "step": pl.Int64,
        "task": pl.String,
        "precision": pl.String,
        "limit": pl.Int64,
        "intervention": pl.String,
    }
)
METRICS_SCHEMA = pl.Schema(
    {
        "model": pl.String,
        "revision": pl.String,
        "step": pl.Int64,
        "task": pl.String,
        "split": pl.String,
        "metric": pl.String,
        "group": pl.String,
        "value": pl.Float64,
        "low": pl.Float64,
        "high": pl.Float64,
        "n": pl.Int64,
        "p": pl.Float64,
        "band_low": pl.Float64,
        "band_high": pl.Float64,
        "seed_share": pl.Float64,
        "precision": pl.String,
        "limit": pl.Int64,
        "caution_set": pl.UInt32,
        "intervention": pl.String,
    }
)
_LABEL_COLUMNS = ("split", "metric", "group", "n")
_NUMBER_COLUMNS = ("value", "low", "high", "p", "band_low", "band_high", "seed_share")
_MISSING_INTERVAL_CODES = (
    None,
    CautionCode.TOO_FEW_CLUSTERS,
    CautionCode.ZERO_VARIANCE,
    CautionCode.DIVISION_BY_ZERO,
    CautionCode.EMPTY_GROUP,
)

type Cautions = tuple[Caution, ...]
type DescribeCaution = Callable[[Caution], str]


class CautionSetIndex:
    """Numbers the distinct combinations of cautions, so that a row holds one integer. Number 0 is no caution."""

    def __init__(self) -> None:
        self._numbers: dict[Cautions, int] = {(): 0}

    def add(self, cautions: Cautions) -> int:
        """Return the number of `cautions`."""
        return self._numbers.setdefault(cautions, len(self._numbers))

    def to_list(self) -> list[Cautions]:
        return list(self._numbers)


def join_cautions(cautions: Sequence[Caution], describe_caution: DescribeCaution) -> str | None:
    """Return the text of a `note` cell."""
    return "; ".join(map(describe_caution, cautions)) or None


def replace_caution_sets(
    metrics: pl.DataFrame, caution_sets: Sequence[Cautions], describe_caution: DescribeCaution
) -> pl.DataFrame:
    """Replace the column `caution_set` by the column `note`."""
    notes = pl.Series([join_cautions(cautions, describe_caution) for cautions in caution_sets], dtype=pl.String)
    return metrics.with_columns(caution_set=notes.gather(metrics["caution_set"])).rename({"caution_set": "note"})


class _CautionClasses(NamedTuple):
    """The distinct `cautions` of a series, and each checkpoint's index into them."""

    cautions: list[Cautions]
    indices: np.ndarray


class MetricsTableBuilder:
    """Collects the rows of one curve, one measurement at a time.

    Args:
        checkpoints: One row for each checkpoint, with `CHECKPOINT_SCHEMA`.
        task_cautions: Cautions for every row.
        list_bias_cautions: Returns each checkpoint's cautions for a measure of bias.
        checkpoint_cautions: For each checkpoint, the cautions for all of its rows.
        caution_sets: Receives each combination of cautions that a row has.
    """

    def __init__(
        self,
        checkpoints: pl.DataFrame,
        task_cautions: Cautions,
        list_bias_cautions: Callable[[Metric], Sequence[Cautions]],
        checkpoint_cautions: Sequence[Cautions],
        caution_sets: CautionSetIndex,
    ) -> None:
        self._checkpoints = checkpoints
        self._task_cautions = task_cautions
        self._caution_sets = caution_sets
        self._list_bias_cautions = list_bias_cautions
        self._checkpoint_cautions = checkpoint_cautions
        self._classes: dict[str | None, _CautionClasses] = {}
        self._labels: list[tuple[str, str, str, int]] = []
        self._numbers: list[np.ndarray] = []
        self._caution_numbers: list[np.ndarray] = []

    def add(self, split: str, measurement: Measurement, with_band: bool) -> None:
        """Add one row for each checkpoint."""
        metric, estimate = measurement.metric, measurement.estimate
        missing = np.full_like(estimate.value, np.nan)
        values = np.where(np.isfinite(estimate.value), estimate.value, np.nan)
        limits = measurement.limits
        band = measurement.compute_band() if with_band else Limits(missing, missing)
        seed_shares = estimate.variances.get(SEED_FACTOR, missing) / estimate.standard_error**2
        self._labels.append((split, metric.name, metric.group, measurement.item_count))
        self._numbers.append(np.stack([values, *limits, measurement.compute_p_values(), *band, seed_shares]))
        self._caution_numbers.append(self._number_cautions(measurement, np.isnan(values), np.isnan(limits.low)))

    def _number_cautions(
        self, measurement: Measurement, lacks_value: np.ndarray, lacks_limits: np.ndarray
    ) -> np.ndarray:
        metric = measurement.metric
        limits_code = CautionCode.ZERO_VARIANCE if measurement.has_enough_clusters else CautionCode.TOO_FEW_CLUSTERS
        value_code = CautionCode.DIVISION_BY_ZERO if measurement.min_item_count else CautionCode.EMPTY_GROUP
        code_indices = np.zeros(len(lacks_value), np.int64)
        code_indices[lacks_limits] = _MISSING_INTERVAL_CODES.index(limits_code)
        code_indices[lacks_value] = _MISSING_INTERVAL_CODES.index(value_code)

        leading = self._task_cautions
        if 0 < measurement.min_item_count < metric.fewest_items:
            leading = (Caution(CautionCode.TOO_FEW_ITEMS), *leading)
        classes = self._classify_checkpoints(metric)
        keys = code_indices * len(classes.cautions) + classes.indices
        distinct_keys, key_indices = np.unique(keys, return_inverse=True)
        numbers = []
        for key in distinct_keys:
            code_index, class_index = divmod(int(key), len(classes.cautions))
            cautions = list(leading)
            if code := _MISSING_INTERVAL_CODES[code_index]:
                cautions.append(Caution(code))
            numbers.append(self._caution_sets.add((*cautions, *classes.cautions[class_index])))
        return np.array(numbers, np.uint32)[key_indices]

    def _classify_checkpoints(self, metric: Metric) -> _CautionClasses:
        key = None if metric.neutral is None else metric.name
        if key not in self._classes:
            cautions = self._checkpoint_cautions
            if key:
                cautions = [(*bias, *other) for bias, other in zip(self._list_bias_cautions(metric), cautions)]
            class_indices: dict[Cautions, int] = {}
            indices = np.array([class_indices.setdefault(item, len(class_indices)) for item in cautions])
            self._classes[key] = _CautionClasses(list(class_indices), indices)
        return self._classes[key]

    def build(self) -> pl.DataFrame:
        """Return the rows with `METRICS_SCHEMA`, ordered by checkpoint, then in the order of `add`."""
        label_count = len(self._labels)
        checkpoint_indices, label_indices = np.divmod(np.arange(len(self._checkpoints) * label_count), label_count)
        numbers = np.stack(self._numbers, -1).reshape(len(_NUMBER_COLUMNS), -1)
        parts = [
            self._checkpoints[checkpoint_indices],
            pl.DataFrame(self._labels, _LABEL_COLUMNS, orient="row")[label_indices],
            pl.DataFrame(dict(zip(_NUMBER_COLUMNS, numbers)), nan_to_null=True),
            pl.DataFrame({"caution_set": np.stack(self._caution_numbers, -1).ravel()}),
        ]
        return pl.concat(parts, how="horizontal").select(METRICS_SCHEMA.names())
