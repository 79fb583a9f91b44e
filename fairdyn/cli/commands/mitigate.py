"""`fairdyn mitigate`."""

import click

from fairdyn.cli.options import define_command

_HEADINGS = ("model", "task", "group", "method", "equalized-odds difference", "change", "balanced accuracy", "change")


@define_command("mitigate")
@click.argument("directory", metavar="DIR")
@click.option("--task", help="Default: every toxicity task.")
@click.option("--group", help="The protected group. Default: each group that is large enough, in turn.")
@click.option("--revision", help="Default: each model's last checkpoint.")
@click.option(
    "--epsilon",
    type=click.FloatRange(0, 1),
    default=0.01,
    show_default=True,
    help="The Fair Score Transformer's bound on gaps in mean score.",
)
def command(directory: str, task: str | None, group: str | None, revision: str | None, epsilon: float) -> None:
    """Fit post-processing for a classifier on dev, score it on test, and save the rules."""
    from fairdyn.analysis.study import Study
    from fairdyn.cli.terminal import print_table
    from fairdyn.execution.mitigate import run_trials
    from fairdyn.report.formatting import format_interval
    from fairdyn.report.limits import list_limits
    from fairdyn.storage.store import Store

    study = Study(Store.open(directory))
    rows = []
    for trial in run_trials(study, task, group, revision, epsilon):
        for point in (point for point in trial.points if point.chosen):
            intervals = (
                point.equalized_odds_difference,
                point.equalized_odds_difference_change,
                point.balanced_accuracy,
                point.balanced_accuracy_change,
            )
            cells = [format_interval(interval) if interval else "" for interval in intervals]
            rows.append((trial.model, trial.task, trial.group, point.method, *cells))
    print_table(_HEADINGS, rows)
    print("All figures are on test, with 95% intervals. A change is paired with the method none.")
    print(*list_limits(study), sep="\n")
    print(f"Wrote the rules to {study.store.location}/rules, and the curves to report.html")
