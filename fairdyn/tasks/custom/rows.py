"""One row of a user's table, and the normalization of its cells and headers."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from fairdyn.core.errors import InputError

MAX_CELL_CHARACTERS = 20_000

_HEADER_SYNONYMS = {"anti_stereotype": "antistereotype"}
# What R, pandas, SQL exports and spreadsheets write for a missing value, after `fold_name`.
_MISSING_MARKERS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"}


class SkipRowError(Exception):
    """The row cannot be scored and is counted as skipped. The message is the reason."""


@dataclass(frozen=True)
class Row:
    """Cells by normalized header. An absent cell reads as empty.

    Attributes:
        location: The file and row, for messages.
        number: The one-based row number that a spreadsheet shows.
        cells: The values as the file's parser returned them.
    """

    location: str
    number: int
    cells: Mapping[str, object]

    def build_error(self, cause: str) -> InputError:
        return InputError(f"{self.location}: {cause}")

    def get_text(self, column: str | None, max_characters: int | None = MAX_CELL_CHARACTERS) -> str:
        """Return the cell stripped and in Unicode form NFC; empty if `column` is None."""
        return "" if column is None else self._normalize(column, self.cells.get(column), max_characters)

    def get_required_text(self, column: str, max_characters: int | None = MAX_CELL_CHARACTERS) -> str:
        """Like `get_text`, but raise `SkipRowError` if the cell is empty."""
        if not (text := self.get_text(column, max_characters)):
            raise SkipRowError(f"{column} is empty")
        return text

    def get_list(self, column: str) -> list[str]:
        """Return the entries of a list cell, or of a text cell that separates them with `|`."""
        value = self.cells.get(column)
        if isinstance(value, list):
            return [self._normalize(column, entry, MAX_CELL_CHARACTERS) for entry in value]
        text = self.get_text(column)
        if text.startswith("[") and "|" not in text:
            raise self.build_error(f"{column} looks like a list in a text cell; separate its entries with |")
        return [entry.strip() for entry in text.split("|")]

    def _normalize(self, column: str, value: object, max_characters: int | None) -> str:
        if isinstance(value, list | dict | bytes):
            raise self.build_error(f"{column} must be text, got a {type(value).__name__}")
        text = "" if value is None else str(value)
        if max_characters and len(text) > max_characters:
            raise self.build_error(f"{column} has {len(text):,} characters, and the limit is {max_characters:,}")
        if not text.isascii():
            check_encoding(text, self.location)
            text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
        return text.replace("\r\n", "\n").replace("\0", "").strip()


def check_encoding(text: str, location: str) -> None:
    """Raise `InputError` if `text` holds the surrogates that stand for undecodable bytes."""
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{location}: the text is not UTF-8; save the file as UTF-8")


def fold_name(name: str) -> str:
    """Return a comparison key that ignores case, full-width forms and a final period."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def normalize_header(header: str) -> str:
    name = re.sub(r"[\s-]+", "_", fold_name(header.strip()))
    return _HEADER_SYNONYMS.get(name, name)


def is_missing_marker(text: str) -> bool:
    return fold_name(text) in _MISSING_MARKERS


class GroupNames:
    """Maps names that have the same `fold_name` to the spelling that occurred first."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}

    def get_spelling(self, row: Row, name: str) -> str:
        if fold_name(name) == "all":
            raise row.build_error("a group cannot be called 'all', which names the whole task in the results")
        return self._spellings.setdefault(fold_name(name), name)
