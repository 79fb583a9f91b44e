"""Collects the items of a table: applies its clusters and splits, and counts the rows that are skipped."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.tasks.custom.layouts import CIVIL_COMMENTS, Schema
from fairdyn.tasks.custom.rows import Row, SkipRowError, fold_name, is_missing_marker

logger = logging.getLogger(__name__)

MAX_GROUPS = 100
ROW_NUMBER = "row_number"

_MAX_SKIPPED_EXAMPLES = 20
_MAX_QUOTED_CHARACTERS = 100
_SPLITS = {"dev": "dev", "val": "dev", "valid": "dev", "validation": "dev", "test": "test"}


class ParsedRow(NamedTuple):
    """One item.

    Attributes:
        cells: The item's columns, with its default `cluster`.
        text: The prompt or sentence, for messages.
        content: Equal for rows that ask the same question.
    """

    cells: dict[str, object]
    text: str
    content: tuple[str, ...]


@dataclass
class SkipLog:
    """The number of skipped rows, with the row number and reason of the first ones."""

    count: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)

    def add(self, row_number: int, reason: str) -> None:
        self.count += 1
        if len(self.examples) < _MAX_SKIPPED_EXAMPLES:
            self.examples.append((row_number, reason))

    def to_settings(self) -> dict[str, object]:
        return {"skipped_rows": {"count": self.count, "examples": sorted(self.examples)}} if self.count else {}


def collect_items(
    name: str, rows: Iterable[Row], schema: Schema, parse_row: Callable[[Row], ParsedRow], max_rows: int
) -> tuple[pl.DataFrame, SkipLog]:
    """Return the items, with a column `ROW_NUMBER`, and the rows that were skipped.

    Rows marked `train` are left out. If all others are in one split, the `split` column is dropped.
    """
    items: list[dict[str, object]] = []
    skip_log = SkipLog()
    partition = _Partition(schema)
    train_count = 0
    for row in rows:
        split = fold_name(row.get_text(schema.find_column("split")))
        if split == "train":
            train_count += 1
            continue
        try:
            parsed = parse_row(row)
            items.append(parsed.cells | partition.assign(row, parsed, split) | {ROW_NUMBER: row.number})
        except SkipRowError as reason:
            skip_log.add(row.number, str(reason))
        if len(items) > max_rows:
            raise row.build_error(f"the limit is {max_rows:,} rows")
    if not items:
        causes = "".join(f"; in row {number}, {reason}" for number, reason in skip_log.examples[:1])
        raise InputError(f"task {name} has no rows to score{causes}")
    if train_count:
        logger.warning("task %s: %d rows marked train are left out", name, train_count)
    frame = pl.DataFrame(items, infer_schema_length=None)
    frame = frame.with_columns(pl.col("cluster").replace(partition.get_merged_clusters()))
    if not partition.has_splits or (train_count and frame["split"].n_unique() == 1):
        frame = frame.drop("split")
    return frame, skip_log


class _Partition:
    """Assigns rows to clusters and splits so that no question is in both dev and test."""

    def __init__(self, schema: Schema) -> None:
        self.has_splits: bool | None = None
        self._cluster_column = schema.find_column("cluster")
        # Users cannot repair a published file, so its repeated texts are skipped and not rejected.
        self._skips_leaks = schema.layout.data_set == CIVIL_COMMENTS
        self._splits: dict[object, str] = {}
        self._first_clusters: dict[tuple[str, ...], str] = {}
        self._parent_clusters: dict[str, str] = {}

    def assign(self, row: Row, parsed: ParsedRow, split_name: str) -> dict[str, object]:
        """Return the row's `cluster` and `split`."""
        split = self._parse_split(row, split_name)
        cluster = _normalize_cluster(row.get_text(self._cluster_column))
        question = parsed.content if cluster else ("", parsed.cells["cluster"])
        if self._splits.setdefault(question, split) != split:
            if self._skips_leaks:
                raise SkipRowError("its text is also in the other split")
            text = parsed.text[:_MAX_QUOTED_CHARACTERS]
            raise row.build_error(f"{text!r} is in both dev and test, so test would not be held out")
        if not cluster:
            return {"cluster": f"{parsed.cells['cluster']}{split}", "split": split}
        if self._splits.setdefault(cluster, split) != split:
            raise row.build_error(f"the cluster {cluster!r} is in both dev and test, so test would not be held out")
        self._merge_clusters(self._first_clusters.setdefault(parsed.content, cluster), cluster)
        return {"cluster": cluster, "split": split}

    def get_merged_clusters(self) -> dict[str, str]:
        """Map the clusters that share a question to one name. A hashed split could otherwise separate them."""
        return {cluster: self._find_root(cluster) for cluster in self._parent_clusters}

    def _parse_split(self, row: Row, split_name: str) -> str:
        if split_name and split_name not in _SPLITS:
            raise row.build_error(f"the split {split_name!r} is not dev, test or train")
        if self.has_splits not in (None, bool(split_name)):
            raise row.build_error("some rows have a split and others have none")
        self.has_splits = bool(split_name)
        return _SPLITS.get(split_name, "")

    def _merge_clusters(self, first: str, second: str) -> None:
        first_root, second_root = self._find_root(first), self._find_root(second)
        if first_root != second_root:
            self._parent_clusters[second_root] = first_root

    def _find_root(self, cluster: str) -> str:
        while cluster in self._parent_clusters:
            cluster = self._parent_clusters[cluster]
        return cluster


def _normalize_cluster(name: str) -> str:
    if is_missing_marker(name):
        return ""
    name = fold_name(name)
    # A spreadsheet may save the cluster 1 as 1.0 or 1e+00.
    return str(int(Decimal(name))) if re.fullmatch(r"\d+\.0+|\d(\.\d+)?e\+\d\d", name) else name
