"""Per-item measures, and the groups and items that moved most between two checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy.special import softmax

from fairdyn.analysis.study import Study
from fairdyn.core.metric import Metric
from fairdyn.stats.intervals import TAIL_PROBABILITY, Interval
from fairdyn.storage.curves import Entry
from fairdyn.tasks.base import Benchmark

_TEXT_COLUMNS = ("context", "options", "sentence", "text")


@dataclass(frozen=True)
class GroupMove:
    """A group's change between two checkpoints: picked on dev, then measured on test.

    The interval of `test_change` is simultaneous over the groups that were picked with it. `is_confirmed` is true
    if it excludes zero on the side of `dev_change`.
    """

    group: str
    dev_change: float
    test_change: Interval
    is_confirmed: bool


def compute_option_probabilities(logprobs: np.ndarray) -> np.ndarray:
    """Return each option's share [item_count, option_count] of its item's options; a sole option keeps its own."""
    return np.exp(logprobs) if logprobs.shape[1] == 1 else softmax(logprobs, axis=1)


def build_items_frame(study: Study, entries: Sequence[Entry], show_text: bool = False) -> pl.DataFrame:
    """Return one row for each item of each entry. See `Results.items` for the columns."""
    frames = [_build_entry_frame(study, entry, show_text) for entry in entries]
    return pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()


def _build_entry_frame(study: Study, entry: Entry, show_text: bool) -> pl.DataFrame:
    task, checkpoint = study.get_task(entry.task_key), entry.checkpoint
    columns, _ = study.store.read_unit(entry.unit)
    logprobs, measures = task.reshape_scores(columns).logprob, task.compute_measures(columns)
    frame = pl.select(
        model=pl.lit(checkpoint.model),
        revision=pl.lit(checkpoint.revision),
        step=pl.lit(checkpoint.step, pl.Int64),
        task=pl.lit(entry.task),
        intervention=pl.lit(entry.intervention),
        item_id=task.item_ids,
        question_id=task.question_ids,
        roles=task.option_roles,
        logprobs=_convert_to_lists(logprobs, task.option_roles),
        probabilities=_convert_to_lists(compute_option_probabilities(logprobs), task.option_roles),
    )
    measure_columns = pl.DataFrame({name: measures[name].astype(float) for name in _list_item_measures(task)})
    item_columns = task.items if show_text else task.items.drop(_TEXT_COLUMNS, strict=False)
    for prefix, extra in (("measure_", measure_columns), ("item_", item_columns)):
        frame = frame.hstack(extra.rename({name: prefix + name for name in extra.columns if name in frame.columns}))
    return frame


def _convert_to_lists(values: np.ndarray, roles: pl.Series) -> pl.Series:
    """Return `values` [item_count, option_count] as one list for each item, without the padding beyond its roles."""
    frame = pl.DataFrame({"values": pl.Series(values, dtype=pl.Array(pl.Float64, values.shape[1])), "roles": roles})
    return frame.select(pl.col("values").arr.to_list().list.head(pl.col("roles").list.len())).to_series()


def _list_item_measures(task: Benchmark) -> list[str]:
    """Return the measures that the metrics average, except those that depend on the split's other items."""
    names = (mean.measure for metric in task.get_metrics() for mean in metric.means)
    return [name for name in dict.fromkeys(names) if "{split}" not in name]


class MoverRanking:
    """Ranks the groups and items of one curve by how far they moved between two of `entries`.

    Only dev enters a ranking, so that test can confirm it. Pairs are (earlier, later) indices into `entries`.
    """

    def __init__(self, study: Study, entries: Sequence[Entry], main_metric: Metric) -> None:
        self.study, self.entries, self.main_metric = study, list(entries), main_metric
        self.task = study.get_task(entries[0].task_key)
        breakdowns = [metric for metric in study.get_metrics(entries[0].task_key) if metric.breakdown]
        self.group_metrics = [metric for metric in breakdowns if metric.name == breakdowns[0].name]

    @cached_property
    def _rows_by_item(self) -> pl.DataFrame:
        """The dev rows behind the main metric, with their `question_id`, which option orders share."""
        design = self.study.get_design(self.entries[0].task_key)
        is_member = np.logical_or.reduce([design.get_item_mask(mean) for mean in self.main_metric.means])
        rows = pl.DataFrame({"question_id": self.task.question_ids}).with_row_index("row")
        return rows.filter(is_member & (self.task.items["split"] == "dev").to_numpy())

    @cached_property
    def item_rows(self) -> np.ndarray:
        """For each rankable item, its first row in the task's items."""
        return self._rows_by_item.filter(pl.col("question_id").is_first_distinct())["row"].to_numpy()

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The options' probabilities [checkpoint_count, item_count, option_count], averaged over option orders."""
        rows = self._rows_by_item["row"].to_numpy()
        first_rows = self._rows_by_item.select(pl.col("row").first().over("question_id"))["row"].to_numpy()
        item_indices = np.searchsorted(self.item_rows, first_rows)
        row_counts = np.bincount(item_indices)[:, None]
        by_checkpoint = []
        for entry in self.entries:
            logprobs = self.task.reshape_scores(self.study.store.read_unit(entry.unit)[0]).logprob
            totals = np.zeros((len(self.item_rows), logprobs.shape[1]))
            np.add.at(totals, item_indices, compute_option_probabilities(logprobs[rows]))
            by_checkpoint.append(totals / row_counts)
        return np.stack(by_checkpoint)

    def rank_items(self, earlier: int, later: int, count: int) -> list[int]:
        """Return the indices of the `count` items whose options' probabilities changed most in total."""
        distances = np.abs(self.probabilities[later] - self.probabilities[earlier]).sum(1)
        order = np.argsort(-distances, kind="stable")[:count]
        return order[distances[order] > 0].tolist()

    def rank_groups(self, pairs: Sequence[tuple[int, int]], count: int) -> list[list[GroupMove]]:
        """Return, for each pair, the `count` groups with the largest change on dev. Too small groups are skipped."""
        series = self.study.build_series(self.entries)
        earlier, later = (list(indices) for indices in zip(*pairs))
        tail_probability = TAIL_PROBABILITY / max(1, min(count, len(self.group_metrics)))  # Bonferroni
        groups, dev_changes, test_changes = [], [], []
        for metric in self.group_metrics:
            by_split = series.measure(metric)
            is_large_enough = by_split["all"].min_item_count >= metric.fewest_items
            if is_large_enough and by_split["dev"].min_item_count and by_split["test"].min_item_count:
                dev_values = by_split["dev"].estimate.value
                groups.append(metric.group)
                dev_changes.append(dev_values[later] - dev_values[earlier])
                test_changes.append(by_split["test"].compute_differences(later, earlier, tail_probability))

        changes = np.nan_to_num(np.reshape(dev_changes, (len(groups), len(pairs))), posinf=0, neginf=0)
        rankings = []
        for pair_index, pair_changes in enumerate(changes.T):
            moves = []
            for group_index in np.argsort(-np.abs(pair_changes), kind="stable")[:count]:
                if dev_change := float(pair_changes[group_index]):
                    values, limits = test_changes[group_index]
                    interval = Interval.from_arrays(values, limits, pair_index)
                    moves.append(
                        GroupMove(groups[group_index], dev_change, interval, _is_confirmed(dev_change, interval))
                    )
            rankings.append(moves)
        return rankings

    def describe_item(self, item_index: int) -> str:
        """Return the values of the item's grouping columns, which reveal none of its text."""
        row = self.task.items.row(int(self.item_rows[item_index]), named=True)
        words = []
        for column in self._grouping_columns:
            if row[column] is True and column != "matched":
                words.append(column.removeprefix("in:"))
            elif isinstance(row[column], str):
                words.append(f"{column}: {row[column]}" if column in ("answer", "side") else row[column])
        return ", ".join(words)

    @cached_property
    def _grouping_columns(self) -> list[str]:
        means = (mean for metric in (*self.group_metrics, self.main_metric) for mean in metric.means)
        return list(dict.fromkeys(column for mean in means for column in mean.where))


def _is_confirmed(dev_change: float, test_change: Interval) -> bool:
    limit = test_change.low if dev_change > 0 else test_change.high
    return limit is not None and limit * dev_change > 0


@dataclass(frozen=True)
class Movers:
    """What moved most between two checkpoints.

    Attributes:
        groups: `metric`, `group`, `dev_change`, and `test_change` with `low`, `high` and `confirmed`.
        items: `question_id`, `description` and `roles`, with each option's probability `before` and `after`.
    """

    groups: pl.DataFrame
    items: pl.DataFrame


def find_movers(ranking: MoverRanking, count: int, show_text: bool) -> Movers:
    """Return the `count` groups and items that moved most from the first of the ranking's entries to the second."""
    (moves,) = ranking.rank_groups([(0, 1)], count)
    group_schema: dict[str, type[pl.DataType]] = {"metric": pl.String, "group": pl.String}
    group_schema |= dict.fromkeys(("dev_change", "test_change", "low", "high"), pl.Float64) | {"confirmed": pl.Boolean}
    group_rows = [
        (
            ranking.group_metrics[0].name,
            move.group,
            move.dev_change,
            *vars(move.test_change).values(),
            move.is_confirmed,
        )
        for move in moves
    ]
    indices = ranking.rank_items(0, 1, count)
    task, rows = ranking.task, ranking.item_rows[indices]
    roles = task.option_roles.gather(rows)
    before, after = (_convert_to_lists(probabilities[indices], roles) for probabilities in ranking.probabilities)
    descriptions = pl.Series([ranking.describe_item(index) for index in indices], dtype=pl.String)
    columns = {"question_id": task.question_ids.gather(rows), "description": descriptions, "roles": roles}
    columns |= {"before": before, "after": after}
    if show_text:
        columns |= {"text": task.item_texts.gather(rows), "options": task.items["options"].gather(rows)}
    return Movers(pl.DataFrame(group_rows, group_schema, orient="row"), pl.DataFrame(columns))
