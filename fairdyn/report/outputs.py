"""The files that a person reads, written beside the stored scores."""

import json
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from fairdyn import __version__
from fairdyn.analysis.serialization import build_selection_document
from fairdyn.analysis.study import Study
from fairdyn.core.files import compute_digest
from fairdyn.report.documents import format_model_card
from fairdyn.report.drilldown import build_drilldowns
from fairdyn.report.explorer import build_explorer
from fairdyn.report.formatting import format_csv
from fairdyn.report.index import StudyIndex
from fairdyn.report.page import render_page
from fairdyn.report.sentences import describe_caution
from fairdyn.report.view import ReportView
from fairdyn.report.view_builder import build_view
from fairdyn.storage.store import Store

_SUMMARY_FILE = "summary.json"
_OUTPUT_FILES = {"metrics.csv", "tests.csv", "selection.json", "model-card.md", "report.html"}


class Summary(BaseModel):
    """summary.json: what a command prints, so that a run with nothing to score need not analyse again.

    `state` is a digest of all that the outputs were made from.
    """

    state: str
    facts: Sequence[str]
    answers: Sequence[str]
    headings: Sequence[str]
    table: Sequence[Sequence[str]]
    findings: Mapping[str, Sequence[str]]
    limits: Sequence[str]


def update_outputs(store: Store) -> Study:
    """Write the outputs unless they are current, and return the study that they describe."""
    study = Study(store)
    summary = store.read_output(_SUMMARY_FILE)
    if not summary or summary["state"] != _compute_state(study) or not store.list_outputs() >= _OUTPUT_FILES:
        write_outputs(study)
    return study


def write_outputs(study: Study, show_text: bool = False) -> ReportView:
    """Write the tables, the model card and the page from one view model, and return it.

    Args:
        study: The results to describe, and the store to write to.
        show_text: Whether the page includes the text of the items in its drill-down.
    """
    store, index = study.store, StudyIndex(study)
    store.write("metrics.csv", format_csv(study.findings.build_metrics_table(describe_caution)))
    store.write("tests.csv", format_csv(study.findings.tests))
    selection_document = build_selection_document(study, describe_caution)
    store.write("selection.json", json.dumps(selection_document, indent=2, allow_nan=False))
    view = build_view(index)
    store.write("model-card.md", format_model_card(view))
    store.write("report.html", render_page(view, build_explorer(index), build_drilldowns(index, show_text), show_text))
    summary = Summary(
        state=_compute_state(study),
        facts=view.facts,
        answers=[panel.answer for panel in view.panels],
        headings=view.final_table.headings,
        table=view.final_table.rows,
        findings=view.findings,
        limits=view.limits,
    )
    store.write(_SUMMARY_FILE, summary.model_dump_json())  # last, because it marks the others as current
    return view


def read_summary(store: Store) -> Summary:
    """Return the summary of outputs that are current."""
    return Summary.model_validate(store.read_output(_SUMMARY_FILE))


def _compute_state(study: Study) -> str:
    entries = [
        (repr(entry.checkpoint), entry.task, entry.task_key, entry.unit, entry.state, entry.reason)
        for entry in study.catalog.entries
    ]
    job = {key: study.job.get(key) for key in ("select", "analysis", "note", "expect_exclusions")}
    return compute_digest(__version__, list(Summary.model_fields), entries, job, study.exploratory_state)
