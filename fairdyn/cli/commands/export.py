"""`fairdyn export`."""

from pathlib import Path

import click

from fairdyn.cli.options import define_command


@define_command("export")
@click.option("--model", required=True, help="A Hub id, a model directory, or a directory of checkpoints.")
@click.option("--revisions", help="As for `run`. Several go into one subdirectory each. Default: the last, or main.")
@click.option(
    "--intervention",
    "interventions",
    metavar="NAME",
    required=True,
    multiple=True,
    help="hard_debias, inlp or leace, or a label from the results such as inlp:directions=3.",
)
@click.option("--fit-corpus", metavar="FILE", help="The text that inlp and leace are fitted on. Default: WikiText-2.")
@click.option("--task", "tasks", multiple=True, help="A task whose sentences are omitted from the fit corpus.")
@click.option("--out", "output", metavar="DIR", required=True, help="A new or empty local directory.")
@click.option("--data-dir", help="Read the corpus and word lists from here, not the network. Also FAIRDYN_DATA_DIR.")
@click.option("--tokenizer", help="A Hub id or directory, for checkpoints saved without a tokenizer.")
@click.option("--base", metavar="M", help="The base model of an adapter.")
def command(
    model: str, revisions: str | None, tokenizer: str | None, base: str | None, output: str, **flags: object
) -> None:
    """Write a debiased checkpoint as a Hugging Face directory that plain transformers loads."""
    from fairdyn.config.job import Job
    from fairdyn.config.schema import validate_section

    if "://" in output:
        raise click.BadParameter(f"must be a local directory, got {output}", param_hint="--out")
    settings = {name: value for name, value in flags.items() if value is not None}
    settings["models"] = {"path": model, "revisions": revisions, "tokenizer": tokenizer, "base": base}
    job = validate_section(Job, settings, "the options")

    from transformers.utils.logging import disable_progress_bar

    from fairdyn.execution.export import export_checkpoints

    disable_progress_bar()
    for directory in export_checkpoints(job, Path(output).expanduser()):
        click.echo(f"Wrote {directory}")
