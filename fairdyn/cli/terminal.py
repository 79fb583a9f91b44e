"""Terminal output that several commands share."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from fairdyn.report.results import Results

_MAX_MODELS_IN_SENTENCES = 3
_REDIRECTED_WIDTH = 240


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `headings`. None is an empty cell, and no cell is parsed as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    width = None if sys.stdout.isatty() else _REDIRECTED_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_missing(missing: Sequence[tuple[str, str, str]]) -> int:
    """Print each unscored (model, revision, reason) to standard error, and return the exit status."""
    for model, revision, reason in missing:
        print(f"Missing: {model} {revision}: {reason}", file=sys.stderr)
    return 1 if missing else 0


def print_summary(results: Results) -> int:
    """Print the summary of outputs that are current, and return the exit status."""
    from fairdyn.report.outputs import read_summary
    from fairdyn.report.view_builder import ACROSS_MODELS

    store = results.study.store
    summary = read_summary(store)
    if summary.table:
        print_table(summary.headings, summary.table)
    is_brief = len(summary.findings.keys() - {ACROSS_MODELS}) > _MAX_MODELS_IN_SENTENCES
    for subject, sentences in summary.findings.items():
        if subject == ACROSS_MODELS or not is_brief:
            print(subject, *(f"  - {sentence}" for sentence in sentences), sep="\n")
    if summary.facts:
        print(f"\n{'; '.join(summary.facts)}.")
    print(*summary.limits, *summary.answers[:1], sep="\n")
    print(f"Wrote metrics.csv and report.html in {store.location}", flush=True)
    return print_missing(results.missing)
