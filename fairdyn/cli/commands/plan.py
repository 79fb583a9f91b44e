"""`fairdyn plan`."""

import click

from fairdyn.cli.options import add_job_options, define_command


@define_command("plan")
@add_job_options
@click.option("--cluster", "cluster_path", metavar="FILE", help="Check against a Ray launcher file or a RayJob.")
def command(file: str | None, cluster_path: str | None, **flags: object) -> int:
    """Show what `run` would do and what it would cost. Downloads no weights.

    Exits with status 1 if nothing can be scored, or if the cluster file has an error.
    """
    from fairdyn.cli.forecast import Forecast
    from fairdyn.config.job import load_job
    from fairdyn.execution.cluster_file import read_cluster_file

    job = load_job(file, **flags)
    return Forecast(job, read_cluster_file(cluster_path) if cluster_path else None).print()
