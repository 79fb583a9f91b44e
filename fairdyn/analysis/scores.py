"""The stored scores as one frame, with a row for each request."""

import polars as pl

from fairdyn.storage.catalog import Catalog
from fairdyn.storage.curves import Entry
from fairdyn.storage.store import StoredUnit

_ITEM_PREFIX = "item_"


def build_scores_frame(
    catalog: Catalog,
    model: str | None = None,
    task: str | None = None,
    revision: str | None = None,
    intervention: str | None = None,
) -> pl.DataFrame:
    """Return the checkpoint, the item's columns and the scores of each scored request that matches the given names.

    An item column with the name of one of fairdyn's, such as `rank`, is prefixed with `item_`.
    """
    items_by_task: dict[str, pl.DataFrame] = {}
    frames = []
    for entry in catalog.entries:
        requested = model, task, revision, intervention
        actual = entry.checkpoint.model, entry.task, entry.checkpoint.revision, entry.intervention
        if not entry.is_scored or any(name not in (None, actual_name) for name, actual_name in zip(requested, actual)):
            continue
        if entry.task_key not in items_by_task:
            items_by_task[entry.task_key] = catalog.store.read_task(entry.task_key)[1]
        frames.append(_build_unit_frame(entry, items_by_task[entry.task_key], catalog.store.read_unit(entry.unit)))
    return pl.concat(frames, how="diagonal_relaxed", rechunk=False) if frames else pl.DataFrame()


def _build_unit_frame(entry: Entry, items: pl.DataFrame, unit: StoredUnit) -> pl.DataFrame:
    leading = {
        "model": pl.lit(entry.checkpoint.model),
        "revision": pl.lit(entry.checkpoint.revision),
        "task": pl.lit(entry.task),
        "step": pl.lit(entry.checkpoint.step, pl.Int64),
    }
    trailing = {"precision": pl.lit(unit.metadata.precision), "intervention": pl.lit(entry.intervention)}
    reserved = {*leading, *trailing, *unit.columns, "item", "continuation"}
    new_names = {name: _find_free_name(name, reserved | set(items.columns)) for name in reserved & set(items.columns)}
    requests = items.rename(new_names).rename({"options": "continuation"})
    requests = requests.with_columns(item=pl.int_range(pl.len())).explode("continuation")
    frame = requests.with_columns(**leading, **unit.columns, **trailing)
    return frame.select(*leading, pl.exclude(*leading))


def _find_free_name(name: str, used: set[str]) -> str:
    while name in used:
        name = _ITEM_PREFIX + name
    return name
