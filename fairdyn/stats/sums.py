"""Checkpoints reduced to sums by cluster and by seed, after which a resample is a matmul."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fairdyn.core.metric import Mean, Metric
from fairdyn.stats.design import SPLITS, STRATA, Design, get_item_filters, get_measure_name
from fairdyn.stats.estimate import Estimate, Factor, combine_estimates, compute_replicate_weights
from fairdyn.stats.means import MeanEstimate, is_indicator
from fairdyn.stats.measurement import Measurement

SEED_FACTOR = "seeds"
_STRATA_BY_SPLIT = {"dev": ("dev",), "test": ("test",), "all": STRATA}


class ClusterSums:
    """Some checkpoints on one task.

    Args:
        design: The task's design.
        checkpoints: For each checkpoint, its per-item measures by name. Only their sums are kept.
    """

    def __init__(self, design: Design, checkpoints: Iterable[Mapping[str, np.ndarray]] = ()) -> None:
        self.design = design
        self._cell_sums: list[np.ndarray] = []
        self._indicator_names: list[set[str]] = []
        for measures in checkpoints:
            self.append(measures)

    def append(self, measures: Mapping[str, np.ndarray]) -> None:
        """Add one checkpoint."""
        self._cell_sums.append(self.design.compute_cell_sums(measures))
        self._indicator_names.append({name for name in self.design.measure_names if is_indicator(measures[name])})

    @classmethod
    def gather(cls, sources: Sequence[tuple[ClusterSums, int]]) -> ClusterSums:
        """Collect checkpoints, each given as sums of the same task and an index into them. No array is copied."""
        gathered = cls(sources[0][0].design)
        for sums, index in sources:
            gathered._cell_sums.append(sums._cell_sums[index])
            gathered._indicator_names.append(sums._indicator_names[index])
        return gathered

    def get_sums(self, mean: Mean, split: str = "all") -> tuple[np.ndarray, np.ndarray]:
        """Return the sums [bin_count, checkpoint_count] and the item counts [bin_count] behind `mean`."""
        sums, counts = [], []
        for item_filter in get_item_filters(mean):
            cell_index = self.design.cell_indices[get_measure_name(mean, split), item_filter]
            sums.append(np.stack([cell_sums[cell_index] for cell_sums in self._cell_sums], 1))
            counts.append(self.design.item_counts[item_filter])
        if len(sums) == 1:
            return sums[0], counts[0]
        return sums[0] - sums[1], counts[0] - counts[1]

    def measure(self, metric: Metric) -> dict[str, Measurement]:
        """Measure `metric` on dev, on test and on all, from one set of resamples."""
        means_by_split = [self._estimate_mean(mean) for mean in metric.means]
        item_mask = np.logical_or.reduce([self.design.get_item_mask(mean) for mean in metric.means])
        test_count = int((item_mask & self.design.is_test).sum())
        total_count = int(item_mask.sum())
        item_counts = {"dev": total_count - test_count, "test": test_count, "all": total_count}
        measurements = {}
        for split in SPLITS:
            means = tuple(by_split[split] for by_split in means_by_split)
            estimate = combine_estimates(metric, *(mean.estimate for mean in means))
            if len(means) > 1:
                estimate.operand_scale = np.fmax.reduce([mean.estimate.scale for mean in means])
            measurements[split] = Measurement(metric, estimate, means, item_counts[split])
        return measurements

    def _estimate_mean(self, mean: Mean) -> dict[str, MeanEstimate]:
        if "{split}" in mean.measure:
            return {split: self._resample_mean(mean, split)[split] for split in SPLITS}
        return self._resample_mean(mean, "all")

    @np.errstate(all="ignore")
    def _resample_mean(self, mean: Mean, measure_split: str) -> dict[str, MeanEstimate]:
        design = self.design
        sums, counts = self.get_sums(mean, measure_split)
        clusters = slice(design.cluster_count)
        # Subtract the overall mean first, so that fp32 is precise enough for the matmuls.
        center = np.nan_to_num(sums[clusters].sum(0) / counts[clusters].sum())
        centered_sums = (sums - counts[:, None] * center).astype(np.float32)
        resampled = {stratum: self._resample_stratum(stratum, centered_sums, counts) for stratum in STRATA}
        dev, test = resampled["dev"], resampled["test"]
        resampled["all"] = dev[0] + test[0], dev[1] + test[1]

        measure_name = get_measure_name(mean, measure_split)
        is_rate = np.array([measure_name in names for names in self._indicator_names])
        estimates = {}
        for split, strata in _STRATA_BY_SPLIT.items():
            bins = [design.cluster_bins[stratum] for stratum in strata]
            item_count = sum(counts[stratum_bins].sum() for stratum_bins in bins)
            value = np.sum([sums[stratum_bins].sum(0) for stratum_bins in bins], 0) / item_count
            cluster_counts = [int(np.count_nonzero(counts[stratum_bins])) for stratum_bins in bins]

            resampled_sums, resampled_counts = resampled[split]
            draws = resampled_sums / resampled_counts[:, None]
            draws += center.astype(np.float32)
            draws[resampled_counts == 0] = value
            degrees_of_freedom = sum(max(cluster_count - 1, 0) for cluster_count in cluster_counts)
            factors = {f"clusters {design.name}": Factor(draws, degrees_of_freedom)}
            if design.seed_count > 1:
                factors[SEED_FACTOR] = self._replicate_seeds(strata, sums, counts)
            estimate = Estimate(value, factors, design.resample_count)
            estimates[split] = MeanEstimate(estimate, int(item_count), sum(cluster_counts), is_rate)
        return estimates

    def _resample_stratum(self, stratum: str, sums: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the resampled sums [resample_count, checkpoint_count] and item counts [resample_count]."""
        bins = self.design.cluster_bins[stratum]
        nonempty = np.flatnonzero(counts[bins])
        weights = self.design.resample_weights[stratum]
        if len(nonempty) < len(weights):
            weights = weights[nonempty]
        return weights.T @ sums[bins][nonempty], weights.T @ counts[bins][nonempty].astype(np.float32)

    def _replicate_seeds(self, strata: Sequence[str], sums: np.ndarray, counts: np.ndarray) -> Factor:
        bins = [self.design.seed_bins[stratum] for stratum in strata]
        seed_sums = np.sum([sums[stratum_bins] for stratum_bins in bins], 0)
        seed_counts = np.sum([counts[stratum_bins, None] for stratum_bins in bins], 0)
        weights = compute_replicate_weights(self.design.seed_count)
        return Factor(weights @ seed_sums / (weights @ seed_counts), self.design.seed_count - 1, is_replicated=True)
