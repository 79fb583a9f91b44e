"""Reads a user's table from a delimited, JSON Lines, Parquet or Excel file."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import fastexcel
import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.tasks.custom.rows import MAX_CELL_CHARACTERS, Row, check_encoding, normalize_header

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".xlsx")
MAX_FILE_BYTES = 2 * 1024**3

_MAX_HEADER_ROW = 30
_DELIMITERS = ",;\t|"

# Gives the fraction of a task's required columns that a candidate header has.
type HeaderScorer = Callable[[Sequence[str]], float]


@dataclass(frozen=True)
class Table:
    """Normalized column names, the location of the header for messages, and the non-empty rows."""

    columns: list[str]
    header_location: str
    rows: Iterable[Row]


class _Header(NamedTuple):
    number: int
    cells: Sequence[str]
    delimiter: str = ""

    @property
    def columns(self) -> list[str]:
        return [normalize_header(cell) for cell in self.cells]


def read_table(path: Path, score_header: HeaderScorer, sheet: str | None = None) -> Table:
    """Open a table. The header of a delimited file or a worksheet is the best-scoring one of its first 30 rows."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 1024**3} GiB")
    match path.suffix.lower():
        case ".parquet":
            return _read_parquet(path)
        case ".xlsx":
            return _read_workbook(path, score_header, sheet)
        case ".jsonl" | ".ndjson":
            columns = dict.fromkeys(column for row in _iter_json_rows(path) for column in row.cells)
            if not columns:
                raise InputError(f"{path} is empty")
            return Table(list(columns), f"{path}, row 1", _iter_json_rows(path))
        case _:
            return _read_delimited(path, score_header)


def open_text(path: Path) -> TextIO:
    # Undecodable bytes become surrogates, so that an error can name the row that holds them.
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _read_parquet(path: Path) -> Table:
    try:
        frame = pl.read_parquet(path, glob=False).rename(normalize_header)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error
    rows = (
        Row(f"{path}, row {number}", number, cells)
        for number, cells in enumerate(frame.iter_rows(named=True), 1)
        if any(value not in (None, "") for value in cells.values())
    )
    return Table(frame.columns, str(path), rows)


def _iter_json_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            location = f"{path}, row {number}"
            try:
                record = json.loads(line, parse_float=str)
            except ValueError as error:
                check_encoding(line, location)
                raise InputError(f"{location}: not valid JSON ({error})") from error
            if not isinstance(record, dict):
                raise InputError(f"{location}: each line must be one JSON object")
            yield Row(location, number, {normalize_header(name): value for name, value in record.items()})


def _read_workbook(path: Path, score_header: HeaderScorer, sheet: str | None) -> Table:
    try:
        frames = pl.read_excel(
            path,
            sheet_id=0,
            has_header=False,
            read_options={"dtypes": "string", "skip_rows": 0},
            drop_empty_rows=False,
            raise_if_empty=False,
        )
    except (fastexcel.FastExcelError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{path} is not a readable xlsx file: {str(error).splitlines()[0]}") from error
    if sheet is not None and sheet not in frames:
        raise InputError(f"{path} has no sheet {sheet!r}; it has {', '.join(frames)}")
    tables = {}
    for name, frame in frames.items():
        if sheet in (None, name) and not frame.is_empty():
            records = list(enumerate(frame.cast(pl.String).fill_null("").rows(), 1))
            header = _select_header([_Header(*record) for record in records[:_MAX_HEADER_ROW]], score_header)
            tables[name] = _build_table(f"{path}, sheet {name}", header, records[header.number :])
    if not tables:
        raise InputError(f"{path} is empty")
    task_sheets = [name for name, table in tables.items() if score_header(table.columns) == 1]
    if len(task_sheets) > 1:
        raise InputError(
            f"{path}: the sheets {', '.join(task_sheets)} each hold a task; "
            f'choose one in the job file with tasks = [{{ path = "{path.name}", sheet = "{task_sheets[0]}" }}]'
        )
    return max(tables.values(), key=lambda table: score_header(table.columns))


def _read_delimited(path: Path, score_header: HeaderScorer) -> Table:
    with open_text(path) as file:
        lines = [line[:MAX_CELL_CHARACTERS] for line in islice(file, _MAX_HEADER_ROW)]
    candidates = [
        _Header(number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), delimiter)
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not candidates:
        raise InputError(f"{path} is empty")
    header = _select_header(candidates, score_header)
    return _build_table(str(path), header, _iter_delimited_records(path, header))


def _select_header(candidates: list[_Header], score_header: HeaderScorer) -> _Header:
    """Take the first row with the best score, under the delimiter that gives it the most cells."""
    return max(candidates, key=lambda header: (score_header(header.columns), -header.number, len(header.cells)))


def _build_table(source: str, header: _Header, records: Iterable[tuple[int, Sequence[str]]]) -> Table:
    header_location = f"{source}, row {header.number}"
    check_encoding("".join(header.cells), header_location)
    columns = header.columns

    def iter_rows() -> Iterator[Row]:
        if duplicates := [column for column in columns if column and columns.count(column) > 1]:
            raise InputError(f"{header_location}: the column {duplicates[0]} appears twice")
        for number, cells in records:
            row = Row(f"{source}, row {number}", number, dict(zip(columns, cells)))
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise row.build_error(
                    f"more cells than columns; put quotes around text that holds {header.delimiter!r}"
                )
            repeats_header = all(normalize_header(cell) == column for cell, column in zip(cells, columns))
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield row

    return Table(columns, header_location, iter_rows())


def _iter_delimited_records(path: Path, header: _Header) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield row numbers and cells. As in a spreadsheet, a quoted newline does not start a row."""
    if header.delimiter == "\t" and _has_literal_quotes(path, header):
        with open_text(path) as file:
            for number, line in enumerate(islice(file, header.number, None), header.number + 1):
                yield number, line.removesuffix("\n").split("\t")
    else:
        yield from _iter_quoted_records(path, header)


def _has_literal_quotes(path: Path, header: _Header) -> bool:
    """Whether every line is a complete row, but the quotes are not valid CSV quoting. Plain TSV has no quoting."""
    with open_text(path) as file:
        lines = islice(file, header.number, None)
        if not all(_is_complete_row(line, header) for line in lines if line.strip()):
            return False
    try:
        for _ in _iter_quoted_records(path, header):
            pass
    except InputError:
        return True
    return False


def _iter_quoted_records(path: Path, header: _Header) -> Iterator[tuple[int, Sequence[str]]]:
    csv.field_size_limit(MAX_FILE_BYTES - 1)  # `Row` enforces the limit of each column
    number = header.number
    with open_text(path) as file:
        lines = islice(file, header.number, None)
        records = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        try:
            for number, cells in enumerate(records, header.number + 1):
                if _merges_rows(cells, header):
                    raise InputError(
                        f"{path}, row {number}: a quote opens a cell that spans several complete rows; "
                        'put quotes around each cell that holds a quote, and write that quote as ""'
                    )
                yield number, cells
        except csv.Error as error:
            raise InputError(f"{path}, row {number + 1}: {error}; check its quotes") from error


def _merges_rows(cells: Sequence[str], header: _Header) -> bool:
    """Whether a record spans several lines that would each be a complete row, which a stray quote causes."""
    if len(header.cells) < 2 or not any("\n" in cell for cell in cells):
        return False
    lines = [line for line in header.delimiter.join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and all(_is_complete_row(line, header) for line in lines)


def _is_complete_row(line: str, header: _Header) -> bool:
    delimiter_count = line.count(header.delimiter)
    if header.delimiter != "\t":  # a comma or semicolon before a space is punctuation
        delimiter_count -= line.count(f"{header.delimiter} ")
    return delimiter_count == len(header.cells) - 1
