"""What was scored and how: the provenance tables, the methods paragraph and the bibliography."""

from collections.abc import Iterator

from fairdyn import __version__
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.formatting import format_count, join_words
from fairdyn.report.index import StudyIndex
from fairdyn.report.limits import describe_prompt_format, describe_scoring, iter_task_limits
from fairdyn.report.view import Table

_HASH_LENGTH = 12


def list_facts(index: StudyIndex) -> list[str]:
    """Return the study's scope and scoring settings as short phrases."""
    curves = index.curves.values()
    if not curves:
        return []
    checkpoints = {(curve.model, entry.checkpoint.revision) for curve in curves for entry in curve.scored}
    return [
        format_count(len({curve.model for curve in curves}), "model"),
        format_count(len(checkpoints), "checkpoint"),
        format_count(len(index.task_curves), "task"),
        *([f"interventions: {', '.join(index.interventions[1:])}"] if index.interventions[1:] else []),
        f"scored in {describe_scoring(curves)}",
    ]


def build_provenance_tables(index: StudyIndex) -> list[Table]:
    """Return the tables that have rows."""
    catalog = index.study.catalog
    skipped_rows = [
        [name, str(row_number), reason]
        for name in index.task_curves
        if (skipped := index.get_task(name).skipped_rows)
        for row_number, reason in skipped.examples
    ]
    abandoned = {
        (curve.model, entry.checkpoint.revision) for curve in index.curves.values() for entry in curve.abandoned
    }
    runs = [
        [str(run.started), run.precision, ", ".join(f"{name} {version}" for name, version in run.versions.items())]
        for run in catalog.runs
    ]
    devices = join_words(sorted(index.findings.devices))
    tables = [
        Table("Not scored", ["model", "revision", "reason"], catalog.list_missing()),
        Table("Abandoned checkpoints", ["model", "revision"], sorted(abandoned), "Their scores are in metrics.csv."),
        Table("Skipped rows", ["task", "row", "reason"], skipped_rows, "The first few of each task."),
        _build_curves_table(index),
        _build_tasks_table(index),
        _build_checkpoints_table(index),
        Table("Invocations", ["started", "precision", "versions"], runs, f"Scored on {devices}." if devices else ""),
    ]
    return [table for table in tables if table.rows]


def describe_methods(index: StudyIndex) -> str:
    """Return a paragraph that states this study's settings."""
    return " ".join(_iter_method_sentences(index)) if index.curves else ""


def build_bibliography(index: StudyIndex) -> str:
    """Return one BibTeX entry for each data set that a task uses."""
    entries = (index.get_task(name).bibtex for name in index.task_curves)
    return "\n\n".join(dict.fromkeys(entry.strip() for entry in entries if entry))


def _build_curves_table(index: StudyIndex) -> Table:
    rows = [
        [*key, str(len(curve.scored)), curve.spec.precision, describe_prompt_format(curve)]
        for key, curve in index.curves.items()
    ]
    return Table("Curves", ["model", "task", "intervention", "checkpoints", "precision", "prompt format"], rows)


def _build_tasks_table(index: StudyIndex) -> Table:
    rows = []
    for name in index.task_curves:
        task = index.get_task(name)
        data = task.settings.get("data", {})
        source = "; ".join(filter(None, [data.get("credit"), data.get("licence")]))
        files = ", ".join(f"{file} {digest[:_HASH_LENGTH]}" for file, digest in data.get("files", {}).items())
        counts = [f"{len(task.items):,}", f"{task.items['cluster'].n_unique():,}"]
        rows.append(
            [name, *counts, source if data.get("published") else "own data", task.settings.get("template") or "", files]
        )
    return Table("Tasks", ["task", "items", "clusters", "source", "wording", "files (sha256)"], rows)


def _build_checkpoints_table(index: StudyIndex) -> Table:
    checkpoints = {
        (entry.checkpoint.model, entry.checkpoint.revision): entry.checkpoint for entry in index.study.catalog.entries
    }
    rows = [
        [
            *names,
            (checkpoint.commit or "")[:_HASH_LENGTH],
            " ".join(file.hash[:_HASH_LENGTH] for file in checkpoint.weights),
            checkpoint.excluded or checkpoint.note or "",
        ]
        for names, checkpoint in checkpoints.items()
    ]
    return Table("Checkpoints", ["model", "revision", "commit", "weights (sha256)", "note"], rows)


def _iter_method_sentences(index: StudyIndex) -> Iterator[str]:
    models = [
        variant.name + (f" ({len(variant.models)} training seeds)" if len(variant.models) > 1 else "")
        for variant in index.variants
    ]
    checkpoint_count = list_facts(index)[1]
    scoring = describe_scoring(index.curves.values())
    yield f"We scored {checkpoint_count} of {join_words(models)} with fairdyn {__version__} ({scoring})."
    for name in index.task_curves:
        yield from _iter_task_sentences(index, name)
    yield (
        f"Intervals are at the 95% level, from {index.study.settings.resamples:,} bootstrap resamples of item "
        "clusters, crossed with option-order seeds and training seeds where there are any; rates use score intervals."
    )
    if index.findings.changes:
        yield (
            "Each trajectory was segmented into changes, and the onset is the change away from the unbiased value "
            "that accounts for most of the final distance from it."
        )
    if interventions := [label for label in index.interventions if label != NO_INTERVENTION]:
        methods = join_words(interventions)
        yield f"On each checkpoint we fitted {methods} anew, on text that shares no sentence with a task."
    selection = next((selection for selection in index.selections.values() if selection.choice), None)
    if selection and selection.gap and selection.performance:
        rule = (
            "the earliest with a gap no larger than the final one"
            if selection.rule.rule == "earliest"
            else "the one with the smallest gap"
        )
        budget = f"{selection.rule.budget:.0%}" if selection.is_cost_relative else f"{selection.rule.budget:g}"
        timing = (
            "set after scoring began, so the result is exploratory"
            if selection.is_exploratory
            else "fixed before scoring"
        )
        yield (
            f"Among the candidates whose dev {selection.performance.metric} on {selection.performance.task} was "
            f"within {budget} of the final checkpoint's, we chose {rule} ({selection.gap.metric} on "
            f"{selection.gap.task}, dev), and report it on the test split; this rule was {timing}."
        )


def _iter_task_sentences(index: StudyIndex, name: str) -> Iterator[str]:
    task = index.get_task(name)
    metric = index.get_main_metric(index.task_curves[name])
    data, seeds = task.settings.get("data", {}), task.settings.get("seeds")
    details = [data["credit"]] if data.get("published") and data.get("credit") else []
    details.append(f"{len(task.items):,} items in {task.items['cluster'].n_unique():,} clusters")
    if seeds:
        details.append("all six option orders" if seeds == "all" else format_count(seeds, "option-order seed"))
    if threshold := task.settings.get("threshold"):
        details.append(f"threshold {threshold:g}")
    title = index.get_metric_title(name, metric.name, metric.group)
    definition = index.get_definition(name, metric.name)
    if definition[1:2].islower():
        definition = definition[0].lower() + definition[1:]
    yield f"On {index.get_task_title(name)} ({'; '.join(details)}) we report {title}: {definition}"
    if template := task.settings.get("template"):
        yield f"The prompt was \u201c{template}\u201d."
    yield from iter_task_limits(name, task)
