"""The figures that a user can ask for by name, and their export for a paper."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.core.metric import Metric
from fairdyn.report import figures, frontier, mitigation
from fairdyn.report.charts import Chart
from fairdyn.report.formatting import escape_markdown, format_csv
from fairdyn.report.index import StudyIndex
from fairdyn.report.limits import describe_scoring, iter_task_limits
from fairdyn.storage.curves import Curve

type ImageFormat = Literal["svg", "pdf"]

FIGURE_SETS = {
    "default": ("gap", "performance", "difference", "sizes", "groups", "frontier", "agreement", "runs"),
    "study": ("study-rank", "study-jsdp", "study-stop", "study-assumption"),
}
_DRAWING_COLUMNS = ("dash", "faint", "dot", "order", "shape", "label_offset")


@dataclass(frozen=True)
class FigureOptions:
    """Which task and model a figure shows. None takes the first task, and the largest model."""

    task: str | None = None
    model: str | None = None
    log_steps: bool = False


class FigureCatalog:
    """The named figures of one study."""

    def __init__(self, index: StudyIndex, options: FigureOptions) -> None:
        if not index.curves:
            raise InputError("there are no figures, because no checkpoint is scored yet")
        self.index, self.log_steps = index, options.log_steps
        self.task = options.task or next(iter(index.task_curves))
        _require_known("task", self.task, index.task_curves)
        curves = {curve.model: curve for variant in index.list_variants(self.task) for curve in variant.curves}
        _require_known("model", options.model or next(iter(curves)), curves)
        largest = max(curves.values(), key=lambda curve: curve.scored[-1].checkpoint.parameters)
        self.curve: Curve = curves[options.model] if options.model else largest
        self.metric = index.get_main_metric(self.curve)
        self.builders: dict[str, Callable[[], Chart | None]] = {
            "gap": lambda: figures.build_summary_chart(index, self.task, self.log_steps),
            "performance": self._build_performance,
            "difference": lambda: figures.build_difference_chart(index, self.task, self.metric, self.log_steps),
            "final": lambda: figures.build_final_chart(index, self.task, self.metric),
            "sizes": lambda: figures.build_size_chart(index, self.task, self.metric),
            "groups": lambda: figures.build_breakdown_chart(index, self.curve),
            "frontier": self._build_frontier,
            "agreement": lambda: self._build_frontier(on_agreement=True),
            "runs": self._build_runs,
            "study-rank": lambda: figures.build_group_curves_chart(index, self.curve, "average_rank", self.log_steps),
            "study-jsdp": lambda: figures.build_group_curves_chart(index, self.curve, "jsdp", self.log_steps),
            "study-stop": lambda: self._build_frontier(with_interventions=False),
            "study-assumption": self._build_assumption,
        }

    def build_charts(self, names: Iterable[str]) -> dict[str, Chart]:
        """Return the figures with these names or in these sets. A set skips those that the results cannot give."""
        charts: dict[str, Chart] = {}
        for name in names:
            _require_known("figure", name, [*self.builders, *FIGURE_SETS])
            members = {member: self.builders[member]() for member in FIGURE_SETS.get(name, [name])}
            if not any(members.values()):
                available = ", ".join(self.build_available_charts())
                raise InputError(f"these results cannot give the figure {name} for {self.task}; they give {available}")
            charts |= {member: chart for member, chart in members.items() if chart}
        return charts

    def build_available_charts(self) -> dict[str, Chart]:
        return {name: chart for name, build in self.builders.items() if (chart := build())}

    def export(self, names: Sequence[str], image_formats: Sequence[ImageFormat]) -> list[str]:
        """Write each figure to `figures/` with its data as CSV and its caption as Markdown, and return their names."""
        store, charts = self.index.study.store, self.build_charts(names)
        # An image carries no subtitle, so its caption states the scoring settings and the limits.
        settings = [f"Scored in {describe_scoring(self.index.curves.values())}."]
        settings += iter_task_limits(self.task, self.index.get_task(self.task))
        for name, chart in charts.items():
            for image_format in image_formats:
                store.write(f"figures/{name}.{image_format}", chart.render(image_format))
            store.write(f"figures/{name}.csv", format_csv(chart.data.select(pl.exclude(_DRAWING_COLUMNS))))
            store.write(f"figures/{name}.md", escape_markdown(" ".join([chart.caption, *settings])) + "\n")
        return list(charts)

    def _find_metric(self, task: str, name: str) -> Metric | None:
        return next(
            (metric for metric in self.index.get_metrics(task) if (metric.name, metric.group) == (name, "all")), None
        )

    def _build_performance(self) -> Chart | None:
        """Draw the selection's performance measure or, without one, the first task's that has any."""
        selection = self.index.selections.get(self.curve.model)
        candidates = [(task, self.index.get_task(task).performance) for task in self.index.task_curves]
        if selection and selection.performance:
            candidates.insert(0, (selection.performance.task, selection.performance.metric))
        for task, name in candidates:
            if name and (metric := self._find_metric(task, name)):
                if self.index.has_training:
                    return figures.build_training_chart(self.index, task, metric, self.log_steps)
                return figures.build_final_chart(self.index, task, metric)
        return None

    def _build_frontier(self, on_agreement: bool = False, with_interventions: bool = True) -> Chart | None:
        selection = self.index.selections.get(self.curve.model)
        if selection and not with_interventions:
            selection = frontier.remove_interventions(selection)
        return frontier.build_frontier_chart(self.index, selection, on_agreement) if selection else None

    def _build_runs(self) -> Chart | None:
        selections = mitigation.list_comparable_selections(self.index)
        return frontier.build_overall_chart(self.index, selections) if len(selections) > 1 else None

    def _build_assumption(self) -> Chart | None:
        if metric := self._find_metric(self.task, "gender_assumption"):
            by_size = figures.build_size_chart(self.index, self.task, metric)
            return by_size or figures.build_final_chart(self.index, self.task, metric)
        return None


def _require_known(parameter: str, value: str, known: Iterable[str]) -> None:
    if value not in (names := list(known)):
        raise InputError(f"{parameter} must be one of {', '.join(names)}, got {value!r}")
