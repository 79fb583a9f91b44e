"""`fairdyn status`."""

from collections import Counter
from typing import TYPE_CHECKING

import click

from fairdyn.cli.options import define_command

if TYPE_CHECKING:
    from fairdyn.storage.catalog import Catalog

# A checkpoint counts under the last of these states that any of its units has.
_STATES = ("done", "running", "waiting", "failed", "excluded", "abandoned")


@define_command("status")
@click.argument("directory", metavar="DIR")
def command(directory: str) -> int:
    """Show what is done, running and failed."""
    from fairdyn.storage.catalog import Catalog
    from fairdyn.storage.store import Store

    catalog = Catalog(Store.open(directory))
    _print_counts(catalog)
    _print_invocations(catalog)
    for notice in catalog.notices:
        print(notice.text)
    lines = (
        f"{entry.state}: {entry.checkpoint.model} {entry.checkpoint.revision}"
        + (f": {entry.reason}" if entry.reason else "")
        for entry in catalog.entries
        if entry.state in ("running", "failed", "excluded")
    )
    for line in dict.fromkeys(lines):
        print(line)
    return 1 if catalog.list_missing() else 0


def _print_counts(catalog: Catalog) -> None:
    from fairdyn.cli.terminal import print_table

    checkpoint_states: dict[tuple[str, str], str] = {}
    for entry in catalog.entries:
        key = entry.checkpoint.model, entry.checkpoint.revision
        checkpoint_states[key] = max(checkpoint_states.get(key, "done"), entry.state, key=_STATES.index)
    counts = Counter((model, state) for (model, _), state in checkpoint_states.items())
    models = dict.fromkeys(model for model, _ in checkpoint_states)
    print_table(("model", *_STATES), ((model, *(counts[model, state] for state in _STATES)) for model in models))


def _print_invocations(catalog: Catalog) -> None:
    for run_id, status in catalog.live_statuses.items():
        print(f"Run {run_id} is under way with {status.workers} workers.")
    if not catalog.live_statuses:
        print("No run is under way.")
    if catalog.runs:
        latest = catalog.runs[-1]
        limit = f" Limited run: --limit {latest.job['limit']}." if latest.job.get("limit") else ""
        prompt_format = " Prompts use the chat template." if latest.specs[0].prompt_format.chat_template else ""
        print(f"Precision: {latest.precision}.{limit}{prompt_format}")
