"""`fairdyn select`."""

import click

from fairdyn.cli.options import define_command


@define_command("select")
@click.argument("directory", metavar="DIR")
@click.option("--task", help="The task whose gap is minimized.")
@click.option("--metric", help="The gap. Default: the task's headline.")
@click.option("--group", help="The gap's group.")
@click.option("--performance-task", help="The task that --budget applies to.")
@click.option("--performance-metric", help="Its metric: a perplexity, or one where higher is better.")
@click.option(
    "--budget", type=float, help="The performance that may be lost; 0.02 is 2 points of accuracy, or 2% of perplexity."
)
@click.option("--agreement-budget", type=float, help="The gender agreement that may be lost, where it is scored.")
@click.option("--rule", type=click.Choice(["smallest_gap", "earliest"]), help="How to choose within the budgets.")
def command(directory: str, **overrides: str | float | None) -> int:
    """Choose a checkpoint and an intervention on dev, score the choice on test, and write selection.json.

    The rule comes from the job. One changed here is kept beside it, labelled exploratory.
    """
    from fairdyn.analysis.study import Study
    from fairdyn.cli.terminal import print_missing
    from fairdyn.report.limits import list_limits
    from fairdyn.report.outputs import write_outputs
    from fairdyn.report.sentences import describe_selection
    from fairdyn.storage.store import Store

    study = Study(Store.open(directory))
    selections = study.select(**overrides)
    write_outputs(study)
    for limit in list_limits(study):
        click.echo(limit)
    for selection in selections:
        click.echo(f"{selection.model}: {' '.join(describe_selection(selection))}")
    click.echo(f"Wrote {study.store.location}/selection.json")
    return print_missing(study.catalog.list_missing())
