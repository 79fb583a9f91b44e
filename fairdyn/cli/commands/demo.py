"""`fairdyn demo`."""

from pathlib import Path

import click

from fairdyn.cli.options import define_command


@define_command("demo")
@click.option("--out", default="fairdyn-demo", show_default=True, type=click.Path(path_type=Path))
@click.option("--control", is_flag=True, help="Train without the skew, so that there is no onset to find.")
@click.option("--keep-checkpoints", is_flag=True, help="Leave the checkpoints, about 700 MB, in OUT/demo.")
def command(out: Path, control: bool, keep_checkpoints: bool) -> int:
    """Train pythia-14m briefly with a planted gender skew, and sweep its checkpoints."""
    from fairdyn.cli.terminal import print_summary
    from fairdyn.demo.story import run_demo

    return print_summary(run_demo(out, skewed=not control, keep_checkpoints=keep_checkpoints))
