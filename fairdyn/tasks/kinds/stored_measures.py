"""The task behind a user's Python class. Its measures are stored with the scores, so reading them runs no user code."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fairdyn.core.errors import InputError
from fairdyn.core.metric import Mean, Metric
from fairdyn.tasks.base import Benchmark, Columns, Measures, Scored

type MeasureFunction = Callable[[pl.DataFrame, Scored], Mapping[str, ArrayLike]]

_COLUMN_PREFIX = "measure:"
# Omitted from a record at their defaults, which keeps the keys of tasks that were stored before these fields existed.
_OPTIONAL_METRIC_FIELDS = {"distance": None, "lower_is_better": False, "chance": None}


@dataclass(eq=False)
class StoredMeasures(Benchmark):
    """The `metrics` setting holds the records of its metrics. `measure_function` is None in a restored task."""

    measure_function: MeasureFunction | None = None

    kind = "custom"

    def compute_strata(self) -> pl.Series:
        """Stratify by every column that a metric filters on."""
        means = [mean for metric in self.get_metrics() for mean in metric.means]
        columns = sorted({column for mean in means for column in (*mean.where, *mean.unless)})
        if not columns:
            return super().compute_strata()
        return pl.Series([repr(row) for row in self.items.select(columns).iter_rows()])

    def build_stored_columns(self, scores: Columns) -> dict[str, np.ndarray]:
        if self.measure_function is None:
            raise InputError(f"task {self.name} was restored without its code, and cannot be scored")
        measures = self.measure_function(self.items, self.reshape_scores(scores))
        required_names = {mean.measure for metric in self.get_metrics() for mean in metric.means}
        columns = dict(scores)
        for name in dict.fromkeys([*measures, *sorted(required_names)]):
            values = np.asarray(measures.get(name, ()), float)
            if values.shape != (len(self.items),) or (name in required_names and not np.isfinite(values).all()):
                raise InputError(f"task {self.name}: measure() must give {name} as one finite value for each item")
            columns[_COLUMN_PREFIX + name] = np.repeat(values, self.option_mask.sum(1))
        return columns

    def compute_measures(self, columns: Columns) -> Measures:
        option_counts = self.option_mask.sum(1)
        first_rows = option_counts.cumsum() - option_counts
        return {
            name.removeprefix(_COLUMN_PREFIX): column[first_rows]
            for name, column in columns.items()
            if name.startswith(_COLUMN_PREFIX)
        }

    def define_metrics(self) -> list[Metric]:
        metrics = []
        for record in self.settings["metrics"]:
            means = tuple(Mean(**mean) for mean in record["means"])
            metrics.append(Metric(**record | {"means": means, "bounds": tuple(record["bounds"])}))
        return metrics


def serialize_metric(metric: Metric) -> dict[str, object]:
    """Return the record of a metric that has no formula."""
    record = asdict(metric)
    for name, default in _OPTIONAL_METRIC_FIELDS.items():
        if record[name] is default:
            del record[name]
    return record
