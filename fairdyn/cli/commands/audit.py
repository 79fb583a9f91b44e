"""`fairdyn audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fairdyn.cli.options import define_command
from fairdyn.core.errors import InputError

if TYPE_CHECKING:
    from fairdyn.execution.audit import Audit


@define_command("audit")
@click.argument("corpus")
@click.option("--results", metavar="DIR", help="Correlate the counts with each checkpoint's gap by occupation.")
@click.option("--task", help="The task in --results. Default: each one that has the metric by occupation.")
@click.option("--metric", help="The metric in --results. Default: matched_gap.")
@click.option("--occupations", metavar="FILE", help="The terms to count, one on each line. Default: WinoBias's 40.")
@click.option("--words", metavar="FILE", help="A TOML file with the words of each class. Default: gendered words.")
@click.option("--column", default="text", show_default=True, help="The text column of JSON Lines or Parquet.")
@click.option("--data-dir", help="Read the word lists from here, not the network. Also FAIRDYN_DATA_DIR.")
@click.option("--address", metavar="RAY", envvar="RAY_ADDRESS", help="Count with Ray Data: auto, host:port or local.")
@click.option(
    "--out",
    "output_directory",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also write occupations.csv and correlations.csv here.",
)
def command(output_directory: Path | None, **options: Any) -> None:
    """Count how each occupation co-occurs with gendered words in CORPUS.

    CORPUS is a text, JSON Lines or Parquet file, or a directory of them.
    """
    from fairdyn.execution.audit import audit_corpus

    audit = audit_corpus(**options)
    _print_counts(audit)
    _print_correlations(audit)
    if output_directory is not None:
        _write_tables(audit, output_directory)


def _print_counts(audit: Audit) -> None:
    from fairdyn.cli.terminal import print_table

    rows = audit.occupations.rows()
    print_table(audit.occupations.columns, [(*row, None if ratio is None else f"{ratio:z.2f}") for *row, ratio in rows])
    first_class, second_class, *_ = audit.sentences_by_class
    totals = ", ".join(f"{name} {count:,}" for name, count in audit.sentences_by_class.items())
    click.echo(f"Lines or records with text: {audit.record_count:,}. Sentences with a word of each class: {totals}.")
    click.echo(f"log_ratio is log({first_class} / {second_class}), with half a sentence added to each count.")


def _print_correlations(audit: Audit) -> None:
    from fairdyn.cli.terminal import print_table

    if audit.correlations is None:
        return
    columns = ["model", "intervention", "task", "revision", "occupations"]
    rows = [
        (*labels, "undefined" if spearman is None else f"{spearman:z.2f} ({low:z.2f} to {high:z.2f})")
        for *labels, spearman, low, high in audit.correlations.select(*columns, "spearman", "low", "high").rows()
    ]
    print_table([*columns, "Spearman correlation (95% interval)"], rows)
    click.echo(f"The correlation is over occupations, between log_ratio and {audit.correlations['metric'][0]}.")


def _write_tables(audit: Audit, directory: Path) -> None:
    from fairdyn.core.files import write_atomically
    from fairdyn.report.formatting import format_csv

    for name, table in (("occupations.csv", audit.occupations), ("correlations.csv", audit.correlations)):
        if table is None:
            continue
        try:
            write_atomically(directory / name, format_csv(table).encode())
        except OSError as error:
            raise InputError(f"cannot write {directory / name}: {error.strerror}") from error
        click.echo(f"Wrote {directory / name}")
