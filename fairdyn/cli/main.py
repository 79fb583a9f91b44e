"""The command line. Commands import what they need when they run, so that --help is instant."""

import importlib
import io
import logging
import pkgutil
import sys

import click

from fairdyn import __version__
from fairdyn.cli import commands


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def main() -> None:
    """Sweep every checkpoint of a training run: when did a bias appear, and is it real?

    Exit status: 0 complete, 1 incomplete, 2 bad input.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names, in a job log that is not UTF-8
    logger = logging.getLogger("fairdyn")
    logger.handlers, logger.propagate = [_PrintHandler()], False
    logger.setLevel(logging.INFO)


class _PrintHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), flush=True, file=sys.stderr if record.levelno > logging.INFO else sys.stdout)


for _module in pkgutil.iter_modules(commands.__path__):
    main.add_command(importlib.import_module(f"{commands.__name__}.{_module.name}").command)
