"""Compares today's metrics with a recorded metrics.csv, allowing only the differences declared under `changes/`."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

ROW_KEY = ["model", "revision", "task", "intervention", "split", "metric", "group"]


@dataclass(frozen=True)
class IntendedChange:
    """One [[change]] table. `task` and `metric` are regular expressions that must match the whole name."""

    reason: str
    task: str = ".*"
    metric: str = ".*"
    columns: list[str] = field(default_factory=list)  # may differ in the matching rows
    added: bool = False  # the matching rows may be absent from the recorded file
    rescored_only: bool = False  # applies to a new run only; a stored directory must still give the recorded numbers
    last_format: int = 1  # of the directories that were recorded before the change

    def match_rows(self):
        return pl.col("task").str.contains(f"^(?:{self.task})$") & pl.col("metric").str.contains(f"^(?:{self.metric})$")


def read_intended_changes(rescored):
    paths = sorted((Path(__file__).parent / "changes").glob("*.toml"))
    changes = [IntendedChange(**table) for path in paths for table in tomllib.loads(path.read_text()).get("change", [])]
    return [change for change in changes if rescored or not change.rescored_only]


def assert_metrics_reproduced(actual, recorded_directory, *, rescored):
    """Assert that `actual` has every recorded row and column, with nulls in the same cells.

    `rescored` allows for fp32 rounding, which differs between CPUs. Otherwise the scores are the stored ones.
    """
    expected = pl.read_csv(recorded_directory / "metrics.csv", schema_overrides=actual.schema)
    if "intervention" not in expected.columns:
        expected = expected.with_columns(intervention=pl.lit("none"))
    actual = actual.select(expected.columns)
    recorded_format = int(recorded_directory.name.partition("-")[0])
    changes = [change for change in read_intended_changes(rescored) if recorded_format <= change.last_format]
    added_rows = actual.join(expected, ROW_KEY, how="anti")
    actual = actual.join(expected, ROW_KEY, how="semi")
    for change in changes:
        if change.added:
            added_rows = added_rows.filter(~change.match_rows())
        blanked = [pl.when(~change.match_rows()).then(pl.col(column)) for column in change.columns]
        actual, expected = actual.with_columns(blanked), expected.with_columns(blanked)
    assert added_rows.select("task", "metric").unique().rows() == []
    tolerance = {"rel_tol": 1e-3, "abs_tol": 1e-4} if rescored else {"rel_tol": 1e-6, "abs_tol": 1e-9}
    assert_frame_equal(actual.sort(ROW_KEY), expected.sort(ROW_KEY), **tolerance)


def list_unit_keys(results_directory):
    keys = {path.stem for path in (results_directory / "units").glob("*.parquet")}
    assert keys
    return keys
