"""`fairdyn run`."""

import atexit
import gc
import sys

import click

from fairdyn.cli.options import add_job_options, define_command


def _skip_final_collection() -> None:
    """Shorten the interpreter's exit. Triton, which a task may have imported, would report its objects as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()


@define_command("run")
@add_job_options
@click.option("--watch", is_flag=True, help="Keep scoring checkpoints as a training run writes them.")
@click.option(
    "--watch-seconds",
    type=click.FloatRange(min=0),
    default=86400.0,
    show_default=True,
    help="Stop after this long with no new checkpoint.",
)
def command(file: str | None, watch: bool, watch_seconds: float, **flags: object) -> int:
    """Score what is missing, then write metrics.csv and report.html."""
    from fairdyn.config.job import load_job
    from fairdyn.execution import driver

    atexit.register(_skip_final_collection)
    results = driver.run(load_job(file, **flags), watch_seconds if watch else None)
    from fairdyn.cli.terminal import print_summary  # only now: this import would delay the start of Ray

    return print_summary(results)
