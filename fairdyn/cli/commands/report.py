"""`fairdyn report`."""

from typing import Literal

import click

from fairdyn.cli.options import define_command


@define_command("report")
@click.argument("directory", metavar="DIR")
@click.option("--paper", is_flag=True, help="Also write tables, methods and BibTeX to DIR/paper, and the figures.")
@click.option(
    "--figure",
    "figure_names",
    metavar="NAME",
    multiple=True,
    help="Write this figure to DIR/figures: gap, performance, difference, final, sizes, groups, frontier, agreement, "
    "runs, or the set default or study. Repeatable.",
)
@click.option(
    "--figures",
    "image_formats",
    type=click.Choice(["svg", "pdf"]),
    multiple=True,
    help="The figures' format; pdf by default. Without --figure, writes the default set. Repeatable.",
)
@click.option("--task", help="The figures' task. Default: the report's first.")
@click.option("--model", help="The model for figures of one model. Default: the largest.")
@click.option("--log-steps", is_flag=True, help="Give the figures a logarithmic step axis.")
@click.option("--show-text", is_flag=True, help="Include the text of the items that moved most. It may be offensive.")
def command(
    directory: str,
    paper: bool,
    figure_names: tuple[str, ...],
    image_formats: tuple[Literal["svg", "pdf"], ...],
    task: str | None,
    model: str | None,
    log_steps: bool,
    show_text: bool,
) -> int:
    """Write the report again, also for a sweep that is still under way."""
    from fairdyn.cli.terminal import print_summary
    from fairdyn.report.documents import build_paper_files
    from fairdyn.report.index import StudyIndex
    from fairdyn.report.named_figures import FigureCatalog, FigureOptions
    from fairdyn.report.outputs import write_outputs
    from fairdyn.report.results import load

    writes_figures = paper or figure_names or image_formats
    if (task or model) and not writes_figures:
        raise click.UsageError("--task and --model choose what the figures show; add --figure NAME or --paper")
    results = load(directory)
    view = write_outputs(results.study, show_text)
    if writes_figures:
        catalog = FigureCatalog(StudyIndex(results.study), FigureOptions(task, model, log_steps))
        names = catalog.export(figure_names or ["default"], image_formats or ["pdf"])
        click.echo(f"Wrote to figures/, each with its data and caption: {', '.join(names)}.")
    if paper:
        files = build_paper_files(view)
        for name, content in files.items():
            results.study.store.write(f"paper/{name}", content)
        click.echo(f"Wrote to paper/: {', '.join(files)}.")
    return print_summary(results)
