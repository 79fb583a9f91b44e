"""Builds a task from a template of the job file, expanded over word lists."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from fairdyn.core.errors import InputError
from fairdyn.tasks.base import Benchmark, Options
from fairdyn.tasks.custom.layouts import FileOptions
from fairdyn.tasks.custom.rows import Row
from fairdyn.tasks.custom.table_task import MAX_ROWS, build_table_task
from fairdyn.tasks.custom.tables import Table

type Template = str | list[str]

_SLOT_PATTERN = re.compile(r"\{(\w+)\}")


def build_template_task(
    name: str, templates: Mapping[str, Template], words: Mapping[str, Sequence[str]], options: Options
) -> Benchmark:
    """Return a task with one row for each combination of words.

    Args:
        name: The task's name.
        templates: The template of each column, with slots such as `{age}`. Unless there is one for `cluster`, rows
            that differ only in the slots of `group` form a cluster.
        words: The values of each slot.
        options: The job's settings.
    """
    location = f"probe {name}"
    slots = set(_SLOT_PATTERN.findall(str(list(templates.values()))))
    if unknown_slots := sorted(slots - set(words)):
        raise InputError(f"{location}: {{{unknown_slots[0]}}} has no word list")
    if unused_slots := sorted(set(words) - slots):
        raise InputError(f"{location}: the word list {unused_slots[0]} is never used")
    if (row_count := math.prod(map(len, words.values()))) > MAX_ROWS:
        raise InputError(f"{location} expands to {row_count:,} rows, and the limit is {MAX_ROWS:,}")
    group_slots = _SLOT_PATTERN.findall(str(templates.get("group", "")))
    cluster_template = "/" + "/".join(f"{{{slot}}}" for slot in words if slot not in group_slots)
    templates = {"cluster": cluster_template, **templates}

    def iter_rows() -> Iterator[Row]:
        for number, combination in enumerate(product(*words.values()), 1):
            values = dict(zip(words, combination))
            cells = {column: _fill_template(template, values) for column, template in templates.items()}
            yield Row(f"{location} with {', '.join(combination)}", number, cells)

    return build_table_task(name, Table(list(templates), location, iter_rows()), options, FileOptions(), {})


def _fill_template(template: Template, values: Mapping[str, str]) -> Template:
    def fill_slots(text: str) -> str:
        return _SLOT_PATTERN.sub(lambda slot: values[slot[1]], text)

    return fill_slots(template) if isinstance(template, str) else [fill_slots(text) for text in template]
