"""Decorators that the subcommands share."""

import functools
import sys
from collections.abc import Callable

import click

from fairdyn.core.errors import FairdynError, InputError
from fairdyn.core.precision import PRECISIONS

type Command = Callable[..., int | None]


def define_command(name: str) -> Callable[[Command], click.Command]:
    """Return a decorator for a subcommand whose return value is the exit status."""
    return lambda function: click.command(name)(_report_errors(function))


def _report_errors(function: Command) -> Command:
    """Wrap `function` so that a `FairdynError` becomes one message and an exit status."""

    @functools.wraps(function)
    def run_guarded(**arguments: object) -> None:
        try:
            sys.exit(function(**arguments))
        except FairdynError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except KeyboardInterrupt as interrupt:
            click.echo("Interrupted. Finished work is kept, and the same command resumes.", err=True)
            sys.exit(getattr(interrupt, "exit_status", 130))

    return run_guarded


def add_job_options(function: Command) -> Command:
    options = [
        click.argument("file", metavar="[JOB.toml]", required=False),
        click.option(
            "--model", "models", multiple=True, help="A Hub id, a model directory, or a directory of checkpoints."
        ),
        click.option("--revisions", help="all, last, main, step1000,step2000, 1000-50000, every:10, or a mix."),
        click.option("--task", "tasks", multiple=True, help="A built-in task (see `fairdyn tasks`), or your own file."),
        click.option("--out", help="The results directory: local, s3:// or gs://."),
        click.option("--data-dir", help="Read the benchmarks' data from here, not the network. Also FAIRDYN_DATA_DIR."),
        click.option("--limit", type=int, help="Score a fixed, stratified sample of N clusters of each task."),
        click.option("--seeds", metavar="N|all", help="WinoBias option orders: N shuffles (default 5), or all six."),
        click.option(
            "--template",
            "templates",
            multiple=True,
            help="WinoBias wording: default, question, list, all, or your own.",
        ),
        click.option(
            "--precision", metavar="P", help=f"{', '.join(PRECISIONS)}. auto is fp32 on CPU and mixed on GPU."
        ),
        click.option("--tokenizer", help="A Hub id or directory, for checkpoints saved without a tokenizer."),
        click.option("--toxic-label", help="The classifier's label that means toxic, where its name does not show it."),
        click.option("--name", help="The model's name in the results. The same name continues the same curve."),
        click.option(
            "--base", metavar="M", help="The model that training started from: step 0, and an adapter's base."
        ),
        click.option("--chat-template", is_flag=True, default=None, help="Ask through the tokenizer's chat template."),
        click.option("--system-prompt", metavar="TEXT", help="The system turn. Implies --chat-template."),
        click.option(
            "--intervention",
            "interventions",
            multiple=True,
            help="hard_debias, inlp or leace, with optional settings as in inlp:directions=1,3,10. Repeatable.",
        ),
        click.option(
            "--fit-corpus", metavar="FILE", help="The text that interventions are fitted on. Default: WikiText-2."
        ),
        click.option(
            "--columns",
            metavar="ROLE=HEADER,...",
            help="The roles of your file's columns, as in stereotype=sent_more,group=bias_type.",
        ),
        click.option(
            "--expect-exclusions",
            is_flag=True,
            default=None,
            help="Exit with 0 although the plan excludes checkpoints.",
        ),
        click.option(
            "--address", metavar="RAY", help="A Ray cluster: auto or host:port. Default: a private local one."
        ),
    ]
    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), function)
