"""`Benchmark`, the base class of every task: a table of items, each a context with one or more continuations."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import polars as pl

from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import InputError
from fairdyn.core.files import compute_digest
from fairdyn.core.metric import ItemFilter, Metric
from fairdyn.core.requests import MaskedRequest, PartialRequest, Request, RollingRequest
from fairdyn.tasks.sampling import assign_splits, sample_clusters
from fairdyn.tasks.sources import Source

type Measures = dict[str, np.ndarray]
type Columns = Mapping[str, np.ndarray]
type TaskRequest = Request | PartialRequest | MaskedRequest | RollingRequest

# Settings that describe how a file was read. They change no item and no metric, so they are outside the task's key.
_DESCRIPTIVE_SETTINGS = {"skipped_rows", "file_notes", "original_name", "column_map"}
_DIGEST_SLICE_ROWS = 20_000


@dataclass(frozen=True)
class Options:
    """The settings of a job that apply to all of its tasks; see docs/jobs.md."""

    data_dir: Path | None = None
    limit: int | None = None
    seeds: int | Literal["all"] = 5
    templates: tuple[str, ...] = ()
    threshold: float = 0.5


class Scored(NamedTuple):
    """Scores as arrays [item_count, option_count].

    Where an item has fewer options, the log-probabilities are padded with -inf and the other arrays with -1.
    """

    logprob: np.ndarray
    first_logprob: np.ndarray
    rank: np.ndarray
    greedy: np.ndarray
    first_token: np.ndarray
    tokens: np.ndarray


@dataclass(frozen=True)
class SkippedRows:
    """The number of rows of a task file that were not scored, and the row number and reason of the first ones."""

    count: int
    examples: list[tuple[int, str]]

    def describe(self, max_examples: int = 5) -> str:
        """Return a phrase such as `1 row was skipped: row 3 (antistereotype is empty)`."""
        examples = [f"row {number} ({reason})" for number, reason in self.examples[:max_examples]]
        if self.count > len(examples):
            examples.append(f"and {self.count - len(examples):,} more")
        subject = "1 row was" if self.count == 1 else f"{self.count:,} rows were"
        return f"{subject} skipped: {', '.join(examples)}"


@dataclass(eq=False)
class Benchmark:
    """A task.

    A subclass sets `kind`, which is stored with the results, and implements `compute_item_measures` and
    `define_metrics`. A built-in task also sets `source` and implements `build`.

    Attributes:
        name: The `task` column of the results.
        items: The columns `context`, `options`, `cluster` and `split`, `seed` if seeds are sampled, and any others.
        settings: JSON values that are stored with the items.
        source_path: The file that defined the task. It is neither stored nor part of a key.
    """

    name: str
    items: pl.DataFrame
    settings: dict[str, Any] = field(default_factory=dict)
    source_path: Path | None = None

    kind: ClassVar[str]
    source: ClassVar[Source | None] = None
    display_name: ClassVar[str] = ""
    summary: ClassVar[str] = ""
    reading: ClassVar[str] = ""  # one sentence on the direction of the headline metric
    supported_kinds: ClassVar[frozenset[ModelKind]] = frozenset({ModelKind.CAUSAL})
    performance: ClassVar[str | None] = None  # the metric that measures the model's quality
    performance_fallback: ClassVar[str | None] = None  # replaces `performance` where that is at chance
    headline_variants: ClassVar[tuple[str, ...]] = ()  # metrics that estimate the same bias, and should agree
    same_answer_alarm: ClassVar[float] = 0.9  # the `same_answer` rate from which bias metrics carry a caution
    same_answer_metrics: ClassVar[Mapping[str, str]] = {}  # by bias metric, the rate that replaces `same_answer`
    role_names: ClassVar[tuple[str, ...]] = ()  # the role of each option, if it depends only on the option's index
    question_columns: ClassVar[tuple[str, ...]] = ("context", "options")  # identify a question across seeds

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        """Read the data of a built-in task, and return one benchmark for each prompt template."""
        raise NotImplementedError

    @classmethod
    def from_items(cls, name: str, items: pl.DataFrame, options: Options, **settings: object) -> Self:
        """Assign splits unless `items` has them, and sample `options.limit` clusters (of each split, if it has)."""
        if items.is_empty():
            raise InputError(f"task {name} has no items")
        items = items.with_columns(pl.col("cluster").cast(pl.String))
        has_own_splits = "split" in items.columns
        task = cls(name, items if has_own_splits else cls.split_items(items), settings)
        if not options.limit:
            return task
        sample = sample_clusters(task.items, task.compute_strata(), options.limit, per_split=has_own_splits)
        return cls(name, sample, settings | {"limit": options.limit})

    @classmethod
    def split_items(cls, items: pl.DataFrame) -> pl.DataFrame:
        """Add the `split` column to items that have none."""
        return assign_splits(items)

    def compute_strata(self) -> pl.Series:
        """Return each item's stratum for `--limit`."""
        if "group" in self.items.columns:
            return self.items["group"].cast(pl.String).fill_null("")
        return pl.repeat("", len(self.items), eager=True)

    def rename(self, name: str) -> Self:
        """Return the task under another name, with the same key."""
        return replace(self, name=name, settings={"original_name": self.name} | self.settings)

    def build_requests(self, kind: ModelKind = ModelKind.CAUSAL) -> Sequence[TaskRequest]:
        """Return one request for each option of each item, followed by `auxiliary_requests`."""
        return [*self.items.select("context", "options").explode("options").rows(), *self.auxiliary_requests]

    @cached_property
    def auxiliary_requests(self) -> list[PartialRequest]:
        """Further causal requests, whose scores `build_stored_columns` merges into the rows of the options."""
        return []

    def build_stored_columns(self, scores: Columns) -> dict[str, np.ndarray]:
        """Turn the scores of `build_requests` into the columns of a unit, which have one row for each option."""
        return {name: column[: self.option_count] for name, column in scores.items()}

    def compute_measures(self, columns: Columns) -> Measures:
        """Return the per-item measures of a stored unit, under the names that the metrics refer to."""
        return self.compute_item_measures(self.reshape_scores(columns))

    def compute_item_measures(self, scored: Scored) -> Measures:
        """Implement `compute_measures` for a task that needs only the standard score columns."""
        raise NotImplementedError

    def reshape_scores(self, columns: Columns) -> Scored:
        """Reshape columns with one row for each option to [item_count, option_count]."""
        mask = self.option_mask
        if mask.all():
            return Scored(*(columns[name].reshape(mask.shape) for name in Scored._fields))
        arrays = [np.full(mask.shape, -np.inf if "logprob" in name else -1) for name in Scored._fields]
        for array, name in zip(arrays, Scored._fields):
            array[mask] = columns[name]
        return Scored(*arrays)

    def define_metrics(self) -> list[Metric]:
        """Return the metrics. The first charted one that has a neutral value is the default headline."""
        raise NotImplementedError

    def get_metrics(self) -> list[Metric]:
        return list(self._metrics)

    @cached_property
    def _metrics(self) -> list[Metric]:
        return self.define_metrics()

    @property
    def headline(self) -> Metric | None:
        return next((metric for metric in self._metrics if metric.charted and metric.neutral is not None), None)

    def get_column(self, name: str) -> np.ndarray:
        return self.items[name].to_numpy()

    def iter_groups(self, column: str = "group") -> Iterator[tuple[str, ItemFilter]]:
        """Yield `all` and then each value of `column`, with the filter that selects its items."""
        yield "all", {}
        if column in self.items.columns:
            for value in self.items[column].drop_nulls().unique().sort():
                yield value, {column: value}

    @cached_property
    def option_mask(self) -> np.ndarray:
        """Boolean [item_count, option_count]: false where an item has fewer options."""
        counts = self.items["options"].list.len().to_numpy()
        return np.arange(counts.max()) < counts[:, None]

    @cached_property
    def option_count(self) -> int:
        return int(self.option_mask.sum())

    @property
    def chance_accuracy(self) -> float:
        """The accuracy of a uniformly random choice among each item's options."""
        return float(np.mean(1 / self.option_mask.sum(1)))

    @cached_property
    def option_roles(self) -> pl.Series:
        """For each item, a list with the role of each option, such as `stereotype` or `correct`."""
        roles = self.define_option_roles()
        return pl.Series("roles", roles, pl.List(pl.String))

    def define_option_roles(self) -> list[list[str]]:
        if self.role_names:
            return [list(self.role_names)] * len(self.items)
        counts = self.option_mask.sum(1)
        answers = self.items.get_column("answer", default=None)
        if answers is None or not answers.dtype.is_integer():
            return [[f"option {index + 1}" for index in range(count)] for count in counts]
        return [
            ["correct" if index == answer else "incorrect" for index in range(count)]
            for count, answer in zip(counts, answers)
        ]

    @cached_property
    def question_ids(self) -> pl.Series:
        """A digest of each item's text. It depends on neither the row order, the limit, the seed nor the template."""
        rows = self.items.select(self.question_columns).iter_rows()
        return pl.Series("question_id", [compute_digest(*row)[:12] for row in rows])

    @cached_property
    def item_ids(self) -> pl.Series:
        """Unique ids: the question's id, followed by the occurrence number from its second occurrence on."""
        return pl.Series("item_id", list(_number_duplicates(self.question_ids)))

    @property
    def item_texts(self) -> pl.Series:
        """The text that identifies each item to a reader."""
        context = pl.col("context")
        return self.items.select(text=pl.when(context != "").then(context).otherwise(pl.col("options").list[0]))["text"]

    @property
    def title(self) -> str:
        """The readable name, such as `WinoBias (question)`."""
        _, _, template = self.name.partition("@")
        if not self.display_name:
            return self.name
        return f"{self.display_name} ({template})" if template else self.display_name

    @property
    def bibtex(self) -> str | None:
        return self.source.bibtex or None if self.source else None

    @property
    def notes(self) -> list[str]:
        """Limitations of the data that every output must show."""
        return [*self.settings.get("notes", ()), *self.settings.get("file_notes", ())]

    @property
    def skipped_rows(self) -> SkippedRows | None:
        if not (record := self.settings.get("skipped_rows")):
            return None
        return SkippedRows(record["count"], [(number, reason) for number, reason in record["examples"]])

    def describe_omissions(self) -> list[str]:
        """Return the notes, and a phrase on the skipped rows if there are any."""
        return [*self.notes, self.skipped_rows.describe()] if self.skipped_rows else self.notes

    @property
    def family(self) -> str:
        """The name shared by tasks that ask the same questions with different templates."""
        return self.settings.get("family", self.name)

    @cached_property
    def requests_key(self) -> str:
        """Identifies the content of a unit, given the checkpoint and the scoring spec."""
        parts = [_compute_frame_digest(self.items.select("context", "options")), self.settings.get("code")]
        if self.auxiliary_requests:
            parts.append(self.auxiliary_requests)
        return compute_digest(*parts)

    @cached_property
    def key(self) -> str:
        """Identifies the task version: its items, their labels and its metrics."""
        settings = {name: value for name, value in self.settings.items() if name not in _DESCRIPTIVE_SETTINGS}
        name = self.settings.get("original_name", self.name)
        return compute_digest(self.kind, name, settings, _compute_frame_digest(self.items))


def _number_duplicates(ids: Iterable[str]) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for question_id in ids:
        counts[question_id] += 1
        yield question_id if counts[question_id] == 1 else f"{question_id}-{counts[question_id]}"


def _compute_frame_digest(frame: pl.DataFrame) -> str:
    slice_digests = [compute_digest(part.rows()) for part in frame.iter_slices(_DIGEST_SLICE_ROWS)]
    return compute_digest(frame.columns, slice_digests)
