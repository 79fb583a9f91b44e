"""A results directory, from Python."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import polars as pl

from fairdyn.analysis.comparison import compare_studies
from fairdyn.analysis.items import MoverRanking, Movers, build_items_frame, find_movers
from fairdyn.analysis.scores import build_scores_frame
from fairdyn.analysis.serialization import (
    Document,
    build_changes_frame,
    build_onset_record,
    build_selection_document,
)
from fairdyn.analysis.study import Study
from fairdyn.core.errors import InputError
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.charts import Chart
from fairdyn.report.index import StudyIndex
from fairdyn.report.limits import describe_prompt_format
from fairdyn.report.named_figures import FigureCatalog, FigureOptions
from fairdyn.report.outputs import write_outputs
from fairdyn.report.page import render_notebook_summary
from fairdyn.report.sentences import describe_caution
from fairdyn.report.view import ReportView
from fairdyn.report.view_builder import build_view
from fairdyn.storage.curves import Curve, Entry
from fairdyn.storage.store import Store


class Results:
    """The stored scores of a results directory and their analysis. In a notebook it displays its summary.

    `fairdyn.load` and `fairdyn.sweep` return one. The analysis runs when it is first needed.

    Args:
        study: The analysed directory.
        run: The id of the first invocation whose unscored checkpoints count as `missing`; all by default.
    """

    def __init__(self, study: Study, run: str = "") -> None:
        self.study, self._run = study, run

    @cached_property
    def metrics(self) -> pl.DataFrame:
        """The rows of metrics.csv."""
        return self.study.findings.build_metrics_table(describe_caution)

    @property
    def tests(self) -> pl.DataFrame:
        """The rows of tests.csv."""
        return self.study.findings.tests

    @property
    def changes(self) -> pl.DataFrame:
        """Every change in each curve's headline metric, with its range of steps, size and direction."""
        return build_changes_frame(self.study.findings.changes)

    @property
    def onsets(self) -> list[Document]:
        """For each curve of a bias task, the change that accounts for its final bias. `step` is None without one."""
        return [build_onset_record(onset, describe_caution) for onset in self.study.findings.onsets]

    @property
    def selection(self) -> Document:
        """The content of selection.json."""
        return build_selection_document(self.study, describe_caution)

    @property
    def variants(self) -> pl.DataFrame:
        """Each variant's mean curve over its training seeds, for the charted metrics."""
        return self.study.findings.variant_curves

    @property
    def differences(self) -> pl.DataFrame:
        """Each variant's paired difference from the first, at every step that they share."""
        return self.study.findings.variant_differences

    @property
    def curves(self) -> pl.DataFrame:
        """Every stored curve: its names, precision and prompt format, and its numbers of checkpoints."""
        rows = [
            (
                *(curve.model, curve.task, curve.intervention, curve.spec.precision, describe_prompt_format(curve)),
                *(len(curve.scored), len(curve.abandoned)),
            )
            for curve in self.study.curves
        ]
        schema = dict.fromkeys(("model", "task", "intervention", "precision", "prompt_format"), pl.String)
        return pl.DataFrame(rows, schema | dict.fromkeys(("checkpoints", "abandoned"), pl.Int64), orient="row")

    @property
    def missing(self) -> list[tuple[str, str, str]]:
        """The model, revision and reason of each checkpoint that is not scored."""
        return self.study.catalog.list_missing(self._run)

    @property
    def summary(self) -> str:
        """The report's answers, its verdict on mitigation, its scope and its limits, as plain text."""
        view = self._view
        answers = [panel.answer for panel in view.panels] + [block.paragraphs[0] for block in view.mitigations[:1]]
        return "\n".join([*answers, "; ".join(view.facts), *view.limits])

    @cached_property
    def scores(self) -> pl.DataFrame:
        """Every stored score. For a sweep too large to hold in memory, use `scores_of`."""
        return self.scores_of()

    def scores_of(
        self,
        model: str | None = None,
        task: str | None = None,
        revision: str | None = None,
        intervention: str | None = None,
    ) -> pl.DataFrame:
        """Return one row for each request: the checkpoint, the item's own columns, and the scores.

        Args:
            model: Only this model.
            task: Only this task.
            revision: Only this revision.
            intervention: Only this intervention; `none` gives the plain scores.
        """
        return build_scores_frame(self.study.catalog, model, task, revision, intervention)

    def items(
        self,
        model: str | None = None,
        task: str | None = None,
        revision: str | int | None = None,
        intervention: str | None = None,
        show_text: bool = False,
    ) -> pl.DataFrame:
        """Return one row for each item at each checkpoint.

        A row has the checkpoint, the stable `item_id` and `question_id`, the lists `roles`, `logprobs` and
        `probabilities` with one element for each option, the task's per-item measures, and the item's own columns.
        One of those whose name is taken gets the prefix `item_`.

        Args:
            model: Only this model.
            task: Only this task.
            revision: Only this revision, step, `first` or `last`.
            intervention: Only this intervention; `none` gives the plain scores.
            show_text: Whether to include the items' text, which may be offensive.
        """
        curves = self._find_curves(model, task, intervention)
        entries = [entry for curve in curves for entry in _find_entries(curve, revision)]
        if curves and not entries:
            raise InputError(f"revision {revision!r} is not scored on any of these curves")
        return build_items_frame(self.study, entries, show_text)

    def movers(
        self,
        before: str | int = "first",
        after: str | int = "last",
        model: str | None = None,
        task: str | None = None,
        intervention: str = NO_INTERVENTION,
        count: int = 10,
        show_text: bool = False,
    ) -> Movers:
        """Return the groups and items that moved most on dev between two checkpoints, with the groups' test effects.

        Args:
            before: A revision, a step, `first` or `last`.
            after: Likewise.
            model: The model. It may be omitted if there is only one.
            task: The task; by default the report's first.
            intervention: The intervention.
            count: How many groups and how many items to return.
            show_text: Whether to include the items' text, which may be offensive.
        """
        if count < 1:
            raise InputError(f"count must be at least 1, got {count}")
        curves = self._find_curves(model, task, intervention)
        if task is None and curves:
            task_keys = [curve.task_key for curve in self._index.task_curves.values()]
            task = min(curves, key=lambda curve: task_keys.index(curve.task_key)).task
            curves = [curve for curve in curves if curve.task == task]
        if len(curves) != 1:
            raise InputError(f"model must name one of the scored models: {', '.join(curve.model for curve in curves)}")
        entries = []
        for revision in (before, after):
            if not (matches := _find_entries(curves[0], revision)):
                raise InputError(f"{curves[0].model} has no scored checkpoint {revision!r} on {curves[0].task}")
            entries.append(matches[-1])
        return find_movers(MoverRanking(self.study, entries, self._index.get_main_metric(curves[0])), count, show_text)

    @property
    def charts(self) -> dict[str, Chart]:
        """Every named figure that these results can give, for the first task and the largest model."""
        return FigureCatalog(self._index, FigureOptions()).build_available_charts()

    def chart(
        self, name: str = "gap", task: str | None = None, model: str | None = None, log_steps: bool = False
    ) -> Chart:
        """Return one named figure. It displays in a notebook, and has `data`, `caption`, `to_spec` and `render`.

        Args:
            name: A key of `charts`.
            task: The task; by default the report's first.
            model: The model, for a figure of one model; by default the largest.
            log_steps: Whether the step axis is logarithmic.
        """
        charts = FigureCatalog(self._index, FigureOptions(task, model, log_steps)).build_charts([name])
        if name not in charts:
            raise InputError(f"name must be one figure, and {name!r} is a set of {', '.join(charts)}")
        return charts[name]

    def __repr__(self) -> str:
        return f"Results({self.study.store.location!r})"

    def _repr_html_(self) -> str:
        return render_notebook_summary(self._view)

    @cached_property
    def _index(self) -> StudyIndex:
        return StudyIndex(self.study)

    @cached_property
    def _view(self) -> ReportView:
        return build_view(self._index)

    def _find_curves(self, model: str | None, task: str | None, intervention: str | None) -> list[Curve]:
        curves = list(self.study.curves)
        for parameter, requested in (("model", model), ("task", task), ("intervention", intervention)):
            names = dict.fromkeys(getattr(curve, parameter) for curve in curves)
            if requested is not None and requested not in names:
                raise InputError(f"{parameter} must be one of {', '.join(names)}, got {requested!r}")
            curves = [curve for curve in curves if requested in (None, getattr(curve, parameter))]
        return curves


def _find_entries(curve: Curve, revision: str | int | None) -> list[Entry]:
    """Return the entries that `revision` names; None names all, including the abandoned ones."""
    if revision in ("first", "last"):
        return [curve.scored[0 if revision == "first" else -1]]
    return [
        entry
        for entry in (*curve.abandoned, *curve.scored)
        if revision is None or str(revision) in (entry.checkpoint.revision, str(entry.checkpoint.step))
    ]


def load(directory: str | Path) -> Results:
    """Open a results directory, finished or not.

    Args:
        directory: A local path, or an `s3://` or `gs://` URL.
    """
    return Results(Study(Store.open(directory)))


def compare(
    *directories: str | Path,
    task: str | None = None,
    metric: str | None = None,
    group: str | None = None,
    at: str | int | Sequence[str | int] = (),
    split: Literal["all", "dev", "test"] = "all",
) -> pl.DataFrame:
    """Return paired contrasts of each variant with the first, or between the checkpoints in `at`.

    Args:
        directories: One or more results directories.
        task: Only this task.
        metric: Only this metric; by default the charted ones.
        group: Only this group.
        at: One or more steps, revisions, `first` or `last`. `all` gives the difference over training.
        split: The items to use.
    """
    studies = [load(directory).study for directory in directories]
    positions = [str(at)] if isinstance(at, str | int) else list(map(str, at))
    return compare_studies(studies, task, metric, group, positions, split, describe_caution)


def select(directory: str | Path, **rule: str | float) -> Document:
    """Choose a checkpoint and an intervention on dev, score them on test, and return the content of selection.json.

    Args:
        directory: The results directory, whose outputs are written again.
        rule: Keys of the job's `select` table, such as `task` or `budget`. A rule that differs from the job's is
            stored in the directory and labelled exploratory.
    """
    results = load(directory)
    results.study.select(**rule)
    write_outputs(results.study)
    return results.selection
