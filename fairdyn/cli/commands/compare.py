"""`fairdyn compare`."""

from typing import TYPE_CHECKING, Literal

import click

from fairdyn.cli.options import define_command

if TYPE_CHECKING:
    import polars as pl

_HEADINGS = ("task", "metric", "A", "B", "A - B (95% interval)", "p", "distance from unbiased, A - B")


@define_command("compare")
@click.argument("directories", metavar="DIR [DIR ...]", nargs=-1, required=True)
@click.option("--task", help="Default: every task.")
@click.option("--metric", help="Default: the charted metrics.")
@click.option("--group", help="The metric's group.")
@click.option(
    "--at",
    multiple=True,
    help="A step, a revision, first or last. Give two to contrast checkpoints, or all for every shared step.",
)
@click.option("--split", type=click.Choice(["all", "dev", "test"]), default="all", show_default=True)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV in place of a table.")
def command(
    directories: tuple[str, ...],
    task: str | None,
    metric: str | None,
    group: str | None,
    at: tuple[str, ...],
    split: Literal["all", "dev", "test"],
    as_csv: bool,
) -> None:
    """Paired contrasts between variants, checkpoints and interventions. Training seeds form one variant."""
    from fairdyn.report.formatting import format_csv
    from fairdyn.report.results import compare

    contrasts = compare(*directories, task=task, metric=metric, group=group, at=at, split=split)
    if as_csv:
        click.echo(format_csv(contrasts), nl=False)
        return
    for contrast in contrasts.partition_by("contrast", "a", "b"):
        _print_contrast(contrast)
    click.echo(f"Split: {split}. Precision: {', '.join(contrasts['precision'].unique(maintain_order=True))}.")
    for note in contrasts["note"].drop_nulls().str.split("; ").explode().unique(maintain_order=True):
        click.echo(f"Caution: {note}.")
    for limit in contrasts["limit"].drop_nulls().unique(maintain_order=True):
        click.echo(f"Limited run: --limit {limit}.")


def _print_contrast(contrast: pl.DataFrame) -> None:
    """Print the rows that share their two sides."""
    from fairdyn.cli.terminal import print_table
    from fairdyn.report.formatting import format_interval
    from fairdyn.stats.intervals import Interval

    def format_value(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    first = contrast.row(0, named=True)
    click.echo(f"{first['contrast'].capitalize()}{', paired by seed' if first['is_paired'] else ''}")
    click.echo(f"A: {first['a']}\nB: {first['b']}")
    rows = []
    for row in contrast.iter_rows(named=True):
        metric = row["metric"] if row["group"] == "all" else f"{row['metric']} [{row['group']}]"
        difference = format_interval(Interval(row["difference"], row["low"], row["high"]))
        distance = Interval(row["distance_difference"], row["distance_low"], row["distance_high"])
        values = format_value(row["value_a"]), format_value(row["value_b"])
        distance_text = "" if distance.value is None else format_interval(distance)
        rows.append((row["task"], metric, *values, difference, format_value(row["p"]), distance_text))
    print_table(_HEADINGS, rows)
    click.echo()
