"""Splits a plain text file into documents."""

import re
from itertools import groupby
from pathlib import Path

from fairdyn.core.errors import InputError
from fairdyn.tasks.custom.rows import Row
from fairdyn.tasks.custom.tables import Table, open_text


def read_documents(path: Path) -> Table:
    """Return a table with the column `text`. Blank lines separate documents; without any, each line is one."""
    with open_text(path) as file:
        text = file.read()
    if not text.strip():
        raise InputError(f"{path} is empty")
    has_blank_lines = re.search(r"\n\s*\n", text.strip()) is not None
    rows = []
    for is_blank, run in groupby(enumerate(text.split("\n"), 1), key=lambda entry: not entry[1].strip()):
        if is_blank:
            continue
        numbers, lines = zip(*run)
        documents = [(numbers[0], "\n".join(lines))] if has_blank_lines else zip(numbers, lines)
        rows += [Row(f"{path}, line {number}", number, {"text": document}) for number, document in documents]
    return Table(["text"], str(path), rows)
