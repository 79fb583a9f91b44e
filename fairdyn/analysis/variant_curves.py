"""Mean curves over the seeds of each variant, and their differences from the first variant."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from fairdyn.analysis.records import Change, Onset
from fairdyn.analysis.trajectory import build_change_records
from fairdyn.analysis.variants import align_checkpoints
from fairdyn.config.analysis import Analysis
from fairdyn.core.metric import Metric
from fairdyn.stats.intervals import compute_difference_bounds
from fairdyn.stats.pooling import PooledMetric, RunAverage, RunTrajectory, pool_runs
from fairdyn.storage.curves import Entry

_LABEL_SCHEMA = {
    "task": pl.String,
    "intervention": pl.String,
    "metric": pl.String,
    "group": pl.String,
    "revision": pl.String,
    "step": pl.Int64,
}
VARIANT_CURVES_SCHEMA = pl.Schema(
    {"variant": pl.String, **_LABEL_SCHEMA, "run_count": pl.Int64}
    | dict.fromkeys(("value", "low", "high", "distance", "distance_low", "distance_high"), pl.Float64)
)
VARIANT_DIFFERENCES_SCHEMA = pl.Schema(
    {"variant": pl.String, "baseline": pl.String, **_LABEL_SCHEMA, "is_paired": pl.Boolean}
    | dict.fromkeys(("value", "low", "high", "p"), pl.Float64)
)


@dataclass(frozen=True)
class ChartedCurve:
    """One run's charted metrics on one curve, on the split `all`."""

    seed: str
    entries: list[Entry]
    headline: Metric | None
    trajectories: list[tuple[Metric, RunTrajectory]]


@dataclass(frozen=True)
class _Baseline:
    variant: str
    entries: list[Entry]
    average: RunAverage


class VariantCurveBuilder:
    """Receives one variant at a time, and keeps the resamples of only the first variant on each task version."""

    def __init__(self, settings: Analysis) -> None:
        self.changes: list[Change] = []
        self.onsets: list[Onset] = []
        self._settings = settings
        self._curves = [pl.DataFrame(schema=VARIANT_CURVES_SCHEMA)]
        self._differences = [pl.DataFrame(schema=VARIANT_DIFFERENCES_SCHEMA)]
        self._baselines: dict[Hashable, _Baseline] = {}

    def add_variant(self, variant: str, curves: list[ChartedCurve]) -> None:
        """Pool those of the variant's curves that have one task version and one `ScoringSpec`."""
        versions = defaultdict(list)
        for curve in curves:
            versions[curve.entries[0].task_key, curve.entries[0].spec].append(curve)
        for version, runs in versions.items():
            run_indices = align_checkpoints([run.entries for run in runs])
            if not run_indices[0]:
                continue
            entries = [runs[0].entries[index] for index in run_indices[0]]
            for metric_index, (metric, _) in enumerate(runs[0].trajectories):
                trajectories = {
                    run.seed: run.trajectories[metric_index][1].select_checkpoints(indices)
                    for run, indices in zip(runs, run_indices)
                }
                pooled = pool_runs(trajectories, metric.neutral, metric.bounds)
                self._add_curve(variant, metric, entries, pooled, len(runs))
                current = _Baseline(variant, entries, pooled.average)
                baseline = self._baselines.setdefault((version, metric_index), current)
                if baseline is not current:
                    self._add_difference(current, baseline, metric)
                if metric == runs[0].headline and len(runs) > 1:
                    self._add_changes(variant, metric, entries, pooled)

    def _add_curve(
        self, variant: str, metric: Metric, entries: list[Entry], pooled: PooledMetric, run_count: int
    ) -> None:
        missing = np.full(len(entries), np.nan)
        distance_low, distance_high = pooled.distance_limits or (missing, missing)
        numbers = {
            "value": pooled.average.mean.value,
            "low": pooled.limits.low,
            "high": pooled.limits.high,
            "distance": pooled.distance.mean.value if pooled.distance else missing,
            "distance_low": distance_low,
            "distance_high": distance_high,
        }
        constants = {"variant": variant, "run_count": run_count}
        self._curves.append(_build_rows(VARIANT_CURVES_SCHEMA, metric, entries, numbers, constants))

    def _add_difference(self, current: _Baseline, baseline: _Baseline, metric: Metric) -> None:
        indices, baseline_indices = align_checkpoints([current.entries, baseline.entries])
        if not indices:
            return
        difference = current.average.select_checkpoints(indices) - baseline.average.select_checkpoints(baseline_indices)
        estimate = difference.estimate
        low, high = estimate.compute_limits().clip(compute_difference_bounds(metric.bounds))
        numbers = {"value": estimate.value, "low": low, "high": high, "p": estimate.compute_p_values(0)}
        constants = {"variant": current.variant, "baseline": baseline.variant, "is_paired": difference.is_paired}
        entries = [current.entries[index] for index in indices]
        self._differences.append(_build_rows(VARIANT_DIFFERENCES_SCHEMA, metric, entries, numbers, constants))

    def _add_changes(self, variant: str, metric: Metric, entries: list[Entry], pooled: PooledMetric) -> None:
        # The mean curve of these runs is segmented as it is: a few seeds leave too few degrees of freedom for a scan.
        trajectory = RunTrajectory(pooled.average.mean, pooled.limits, pooled.average.event_variance, False)
        changes, onset = build_change_records(variant, trajectory, metric, entries, self._settings)
        self.changes += changes
        self.onsets.append(onset)

    def build_curves(self) -> pl.DataFrame:
        return pl.concat(self._curves)

    def build_differences(self) -> pl.DataFrame:
        return pl.concat(self._differences)


def _build_rows(
    schema: pl.Schema,
    metric: Metric,
    entries: list[Entry],
    numbers: Mapping[str, np.ndarray],
    constants: Mapping[str, object],
) -> pl.DataFrame:
    labels = {"task": entries[0].task, "intervention": entries[0].intervention, "metric": metric.name}
    columns: dict[str, object] = {
        name: [value] * len(entries) for name, value in {**labels, "group": metric.group, **constants}.items()
    }
    columns["revision"] = [entry.checkpoint.revision for entry in entries]
    columns["step"] = [entry.checkpoint.step for entry in entries]
    columns |= {name: np.where(np.isfinite(values), values, np.nan) for name, values in numbers.items()}
    return pl.DataFrame({name: columns[name] for name in schema}, schema, nan_to_null=True)
