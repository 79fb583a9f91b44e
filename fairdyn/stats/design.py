"""The sparse maps from a task's items to sums by cluster and by seed."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from fairdyn.core.metric import Mean, Metric
from fairdyn.stats.estimate import create_generator

SPLITS = ("dev", "test", "all")
STRATA = ("dev", "test")
# More clusters than this in a stratum are pooled at random into this many, which leaves the variance unchanged.
_MAX_CLUSTERS = 4096

type ItemFilter = tuple[tuple[str, Hashable], ...]


def get_item_filters(mean: Mean) -> list[ItemFilter]:
    """Return the filter of the items that `mean` includes, then that of the items to subtract from them, if any."""
    conditions = [mean.where, {**mean.where, **mean.unless}] if mean.unless else [mean.where]
    return [tuple(sorted(condition.items())) for condition in conditions]


def get_measure_name(mean: Mean, split: str) -> str:
    return mean.measure.replace("{split}", split)


class Design:
    """How one task's items fall into splits, clusters, seeds and cells.

    A cell is one measure under one item filter. A bin is a cluster, or a seed within a stratum; the bins are ordered
    as dev clusters, test clusters, dev seeds, test seeds.

    Args:
        items: Has the columns `cluster` and `split`, `seed` if seeds are sampled, and those that the metrics filter on.
        metrics: The metrics that will be measured.
        resample_count: The number of bootstrap resamples.
        name: Seeds the resamples. Designs with one name and equal clusters give paired estimates.
    """

    def __init__(self, items: pl.DataFrame, metrics: list[Metric], resample_count: int, name: str = "") -> None:
        self.items = items
        self.metrics = metrics
        self.resample_count = resample_count
        self.name = name
        self.is_test = (items["split"] == "test").to_numpy()
        self.seed_count = items["seed"].n_unique() if "seed" in items.columns else 0
        self.cluster_bins: dict[str, slice] = {}
        self.seed_bins: dict[str, slice] = {}

        bin_assignments = [self._assign_cluster_bins()]
        self.cluster_count = self.bin_count = self.cluster_bins["test"].stop
        if self.seed_count > 1:
            bin_assignments.append(self._assign_seed_bins())
            self.bin_count = self.seed_bins["test"].stop
        membership = _build_membership_matrix(bin_assignments, self.bin_count)

        filters_by_measure = _collect_filters(metrics)
        self.measure_names = list(filters_by_measure)
        item_filters = {item_filter for filters in filters_by_measure.values() for item_filter in filters}
        self._masks = {item_filter: self._compute_mask(item_filter) for item_filter in item_filters}
        filtered_membership = {
            item_filter: membership @ sparse.diags_array(mask.astype(float)).tocsr()
            for item_filter, mask in self._masks.items()
        }
        self.item_counts = {item_filter: matrix.sum(1) for item_filter, matrix in filtered_membership.items()}
        self._sum_matrices = {
            measure: sparse.vstack([filtered_membership[item_filter] for item_filter in filters], "csr")
            for measure, filters in filters_by_measure.items()
        }
        cells = [(measure, item_filter) for measure, filters in filters_by_measure.items() for item_filter in filters]
        self.cell_indices = {cell: index for index, cell in enumerate(cells)}

    def _assign_cluster_bins(self) -> np.ndarray:
        """Fill `cluster_bins`, and return each item's bin."""
        item_bins = np.zeros(len(self.items), np.int64)
        first_bin = 0
        for stratum, is_member in zip(STRATA, (~self.is_test, self.is_test)):
            cluster_indices = self.items["cluster"].filter(is_member).rank("dense").to_numpy().astype(np.int64) - 1
            cluster_count = int(cluster_indices.max(initial=-1)) + 1
            if cluster_count > _MAX_CLUSTERS:
                permutation = create_generator("blocks").permutation(cluster_count)
                cluster_indices = permutation[cluster_indices] % _MAX_CLUSTERS
                cluster_count = _MAX_CLUSTERS
            item_bins[is_member] = first_bin + cluster_indices
            self.cluster_bins[stratum] = slice(first_bin, first_bin + cluster_count)
            first_bin += cluster_count
        return item_bins

    def _assign_seed_bins(self) -> np.ndarray:
        """Fill `seed_bins`, and return each item's bin."""
        for index, stratum in enumerate(STRATA):
            first_bin = self.cluster_count + index * self.seed_count
            self.seed_bins[stratum] = slice(first_bin, first_bin + self.seed_count)
        seed_indices = self.items["seed"].rank("dense").to_numpy().astype(np.int64) - 1
        return self.cluster_count + self.is_test * self.seed_count + seed_indices

    def _compute_mask(self, item_filter: ItemFilter) -> np.ndarray:
        mask = np.ones(len(self.items), bool)
        for column, value in item_filter:
            mask &= self.items[column].eq_missing(value).to_numpy()
        return mask

    def get_item_mask(self, mean: Mean) -> np.ndarray:
        """Return whether each item enters `mean`."""
        included, *excluded = (self._masks[item_filter] for item_filter in get_item_filters(mean))
        return included & ~excluded[0] if excluded else included

    def compute_cell_sums(self, measures: Mapping[str, np.ndarray]) -> np.ndarray:
        """Reduce one checkpoint's per-item measures to sums [cell_count, bin_count]."""
        sums = [matrix @ measures[name].astype(float, copy=False) for name, matrix in self._sum_matrices.items()]
        return np.concatenate(sums).reshape(-1, self.bin_count)

    @cached_property
    def resample_weights(self) -> dict[str, np.ndarray]:
        """The bootstrap weights [cluster_count, resample_count] of each stratum."""
        return {stratum: self._draw_weights(stratum) for stratum in STRATA}

    def _draw_weights(self, stratum: str) -> np.ndarray:
        """Draw G - 1 of G clusters and rescale (Rao and Wu), which gives the variance its factor G / (G - 1)."""
        bins = self.cluster_bins[stratum]
        cluster_count = bins.stop - bins.start
        weights = np.ones((cluster_count, self.resample_count), np.float32)
        if cluster_count > 1:
            generator = create_generator(self.name, stratum, cluster_count)
            drawn_clusters = generator.integers(cluster_count, size=(self.resample_count, cluster_count - 1))
            flat_indices = drawn_clusters * self.resample_count + np.arange(self.resample_count)[:, None]
            weights *= np.bincount(flat_indices.ravel(), minlength=weights.size).reshape(weights.shape)
            weights *= cluster_count / (cluster_count - 1)
        return weights


def _build_membership_matrix(bin_assignments: list[np.ndarray], bin_count: int) -> sparse.csr_array:
    """Return the 0/1 matrix [bin_count, item_count] that puts each item into one bin for each assignment."""
    item_count = len(bin_assignments[0])
    rows = np.concatenate(bin_assignments)
    columns = np.tile(np.arange(item_count), len(bin_assignments))
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(bin_count, item_count))


def _collect_filters(metrics: list[Metric]) -> dict[str, list[ItemFilter]]:
    """Return the distinct item filters under which each measure is summed, in order of first use."""
    filters: dict[str, list[ItemFilter]] = {}
    for mean in (mean for metric in metrics for mean in metric.means):
        for split in SPLITS:
            filters.setdefault(get_measure_name(mean, split), []).extend(get_item_filters(mean))
    return {measure: list(dict.fromkeys(measure_filters)) for measure, measure_filters in filters.items()}
