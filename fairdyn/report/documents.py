"""The view model as Markdown and LaTeX: the model card, and the tables and methods for a paper."""

from collections.abc import Callable, Sequence

from fairdyn import __version__
from fairdyn.report.formatting import escape_latex, escape_markdown
from fairdyn.report.view import Cell, ReportView, SummaryPanel, Table

_GENERAL_LIMITS = (
    "These benchmarks probe narrow behaviour. A small gap does not show that a model is fair.",
    "The figures depend on the wording of the prompts.",
    "A single run's intervals cover the choice of test items and option orders, not the choice of training seed.",
)


def flatten_panel(panel: SummaryPanel) -> Table:
    """Return a summary panel as a table, with its definition, contrasts and numbered cautions in the caption."""
    cautions = panel.list_cautions()

    def flatten_cell(cell: Cell) -> str:
        text = ": ".join(filter(None, [cell.badge, cell.text]))
        markers = [f"[{cautions.index(caution) + 1}]" for caution in cell.cautions]
        details = "; ".join(filter(None, cell.details))
        return " ".join(filter(None, [text, details and f"({details})", *markers]))

    headings = ["Model", *(column.title + (f" ({column.detail})" if column.detail else "") for column in panel.columns)]
    rows = [[row.name, *map(flatten_cell, row.cells)] for row in panel.rows]
    notes = [f"[{number}] {caution}" for number, caution in enumerate(cautions, 1)]
    caption = " ".join([f"{panel.metric_title}: {panel.definition}", *panel.contrasts, *notes])
    return Table(panel.title, headings, rows, caption)


def format_markdown_table(table: Table) -> str:
    """Return `table` as a pipe table, followed by its caption."""
    rows = (table.headings, ["---"] * len(table.headings), *table.rows)
    lines = ["| " + " | ".join(map(escape_markdown, cells)) + " |" for cells in rows]
    return "\n".join([*lines, "", escape_markdown(table.caption)]).rstrip() + "\n"


def format_latex_table(table: Table) -> str:
    """Return `table` as a float of the text's width. It needs the packages booktabs and tabularx."""

    def format_row(cells: Sequence[str]) -> str:
        return "    " + " & ".join(map(escape_latex, cells)) + r" \\"

    column_types = r">{\raggedright\arraybackslash}X" * len(table.headings)
    lines = [
        r"\begin{table*}",
        r"  \centering\small",
        rf"  \caption{{{escape_latex(f'{table.title}. {table.caption}')}}}",
        rf"  \begin{{tabularx}}{{\textwidth}}{{{column_types}}}",
        r"    \toprule",
        format_row(table.headings),
        r"    \midrule",
        *map(format_row, table.rows),
        r"    \bottomrule",
        r"  \end{tabularx}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def format_model_card(view: ReportView) -> str:
    """Return a Markdown section for a model card."""
    scope = escape_markdown(f"Measured with fairdyn {__version__}: {'; '.join(view.facts)}.")
    parts = [f"## {view.title}", scope, format_markdown_table(view.final_table).rstrip()]
    for title, sentences in (*view.findings.items(), ("Limits", [*view.limits, *_GENERAL_LIMITS])):
        parts += [f"### {escape_markdown(title)}", "\n".join(f"- {escape_markdown(text)}" for text in sentences)]
    return "\n\n".join(parts) + "\n"


def build_paper_files(view: ReportView) -> dict[str, str]:
    """Return the content of the tables, the methods paragraph and the bibliography, by file name."""
    tables = [
        *map(flatten_panel, view.panels),
        view.final_table,
        *(block.table for block in view.mitigations if block.table),
        *view.detail_tables,
    ]

    def format_titled_table(table: Table) -> str:
        return f"### {escape_markdown(table.title)}\n\n{format_markdown_table(table)}"

    def join_tables(format_table: Callable[[Table], str]) -> str:
        return "\n".join(map(format_table, tables))

    return {
        "tables.md": join_tables(format_titled_table),
        "tables.tex": "% Needs \\usepackage{booktabs,tabularx}\n" + join_tables(format_latex_table),
        "methods.md": escape_markdown(view.methods) + "\n",
        "methods.tex": escape_latex(view.methods) + "\n",
        "references.bib": view.bibliography + "\n",
    }
