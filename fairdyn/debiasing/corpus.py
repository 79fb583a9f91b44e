"""Streaming reads of a text, JSON Lines or Parquet corpus, in partitions that can be processed independently."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from fairdyn.core.errors import InputError

DEFAULT_COLUMN = "text"
PARTITION_BYTES = 64 * 2**20
COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}

_BATCH_CHARACTERS = 2**18
_BATCH_ROWS = 1024
_READ_BYTES = 2**20


class CorpusFormat(StrEnum):
    TEXT = "text"
    JSON_LINES = "JSON Lines"
    PARQUET = "Parquet"


_FORMAT_BY_SUFFIX = {
    ".txt": CorpusFormat.TEXT,
    ".jsonl": CorpusFormat.JSON_LINES,
    ".ndjson": CorpusFormat.JSON_LINES,
    ".json": CorpusFormat.JSON_LINES,
    ".parquet": CorpusFormat.PARQUET,
}


@dataclass(frozen=True)
class Partition:
    """A file of a corpus, or a range of it: of bytes that are whole lines, or of Parquet row groups."""

    filesystem: pafs.FileSystem
    path: str
    span: range | None = None

    @property
    def format(self) -> CorpusFormat:
        return detect_format(self.path) or CorpusFormat.TEXT


@dataclass(frozen=True)
class LineBatch:
    """Lines with their line endings, and the text of each. A JSON line without text has the empty string."""

    texts: list[str]
    lines: list[str]


@dataclass(frozen=True)
class RowBatch:
    """Parquet rows, and the text of each. A null has the empty string."""

    texts: list[str]
    rows: pa.RecordBatch


def detect_format(path: str) -> CorpusFormat | None:
    """Return the format that the suffix of `path` names, after any compression suffix."""
    name = PurePosixPath(path.lower())
    if name.suffix in COMPRESSION_BY_SUFFIX:
        name = name.with_suffix("")
    return _FORMAT_BY_SUFFIX.get(name.suffix)


def list_files(corpus: str | Path) -> list[Partition]:
    """Return one partition for each file of `corpus`: a file or a directory, local or as an s3:// or gs:// URI."""
    uri = str(corpus)
    try:
        filesystem, path = pafs.FileSystem.from_uri(uri if "://" in uri else Path(uri).expanduser().resolve())
        file_type = filesystem.get_file_info(path).type
        is_directory = file_type == pafs.FileType.Directory
        entries = filesystem.get_file_info(pafs.FileSelector(path, recursive=True)) if is_directory else []
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"cannot read the corpus {corpus}: {error}") from error
    if file_type == pafs.FileType.NotFound:
        raise InputError(f"the corpus {corpus} does not exist")
    if not is_directory:
        return [Partition(filesystem, path)]
    paths = sorted(entry.path for entry in entries if entry.is_file and _is_data_file(entry.path.removeprefix(path)))
    if not paths:
        raise InputError(f"the corpus {corpus} has 0 files that end in .txt, .jsonl, .ndjson or .parquet")
    return [Partition(filesystem, file_path) for file_path in paths]


def _is_data_file(relative_path: str) -> bool:
    """Exclude hidden files, and the plain `.json` files that data sets use for metadata."""
    return (
        detect_format(relative_path) is not None and "/." not in relative_path and not relative_path.endswith(".json")
    )


def split_file(file: Partition, partition_bytes: int = PARTITION_BYTES) -> list[Partition]:
    """Return partitions of about `partition_bytes` that cover `file`. A compressed text file cannot be split."""
    size = file.filesystem.get_file_info(file.path).size
    if size <= partition_bytes or get_compression(file.path):
        return [file]
    with file.filesystem.open_input_file(file.path) as stream:
        if file.format is CorpusFormat.PARQUET:
            end = _open_parquet(stream, file.path).num_row_groups
            starts = list(range(0, end, max(1, end * partition_bytes // size)))
        else:
            end = size
            offsets = range(partition_bytes, size, partition_bytes)
            starts = sorted({0, *(_find_next_line(stream, offset) for offset in offsets)} - {size})
    return [Partition(file.filesystem, file.path, range(*bounds)) for bounds in zip(starts, [*starts[1:], end])]


def _find_next_line(stream: pa.NativeFile, offset: int) -> int:
    """Return the offset after the first line feed at or after `offset`, or the size of the file."""
    stream.seek(offset)
    while block := stream.read(2**16):
        if (index := block.find(b"\n")) >= 0:
            return offset + index + 1
        offset += len(block)
    return offset


def read_texts(corpus: str | Path, column: str = DEFAULT_COLUMN) -> Iterator[str]:
    """Yield each line of a text corpus, or `column` of each record."""
    for file in list_files(corpus):
        for batch in read_batches(file, column):
            yield from batch.texts


def read_batches(partition: Partition, column: str) -> Iterator[LineBatch | RowBatch]:
    """Yield the records of `partition` in batches of bounded size."""
    try:
        if partition.format is CorpusFormat.PARQUET:
            yield from _read_rows(partition, column)
        else:
            yield from _read_lines(partition, column)
    except UnicodeDecodeError as error:
        raise InputError(f"{partition.path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read the corpus {partition.path}: {error}") from error


def get_compression(path: str) -> str | None:
    """Return the Arrow codec that the suffix of `path` names, if any."""
    return COMPRESSION_BY_SUFFIX.get(PurePosixPath(path.lower()).suffix)


def _read_lines(partition: Partition, column: str) -> Iterator[LineBatch]:
    filesystem, path, span = partition.filesystem, partition.path, partition.span
    if span is None:
        stream = filesystem.open_input_stream(path, get_compression(path), _READ_BYTES)
    else:
        stream = filesystem.open_input_file(path).get_stream(span.start, len(span))
        stream = pa.BufferedInputStream(stream, _READ_BYTES)
    source = f"{path} from byte {span.start}" if span and span.start else path
    line_count = 0
    with io.TextIOWrapper(stream, "utf-8-sig", newline="") as file:
        while lines := file.readlines(_BATCH_CHARACTERS):
            if partition.format is CorpusFormat.JSON_LINES:
                yield LineBatch(_parse_json_lines(lines, column, source, line_count + 1), lines)
            else:
                yield LineBatch(lines, lines)
            line_count += len(lines)


def _parse_json_lines(lines: list[str], column: str, source: str, first_line_number: int) -> list[str]:
    # One call parses a regular batch. Any other is parsed line by line, to name the cause and the line.
    with suppress(ValueError, LookupError, TypeError):
        texts = [record[column] for record in json.loads(f"[{','.join(lines)}]")]
        if len(texts) == len(lines) and set(map(type, texts)) == {str}:
            return texts
    texts = []
    for line_number, line in enumerate(lines, first_line_number):
        try:
            record = {column: None} if line.isspace() else json.loads(line)
        except ValueError as error:
            raise InputError(f"{source}, line {line_number}: not one JSON object ({error})") from error
        if not isinstance(record, dict):
            raise InputError(f"{source}, line {line_number}: expected a JSON object, got {type(record).__name__}")
        if column not in record:
            raise _build_column_error(f"{source}, line {line_number}", column, list(record))
        text = record[column]
        if text is not None and not isinstance(text, str):
            raise InputError(f"{source}, line {line_number}: {column} must be text, got {type(text).__name__}")
        texts.append(text or "")
    return texts


def _open_parquet(stream: pa.NativeFile, path: str) -> pq.ParquetFile:
    try:
        # Without a buffer size, or with pre-buffering, the reader holds whole row groups in memory.
        return pq.ParquetFile(stream, buffer_size=_READ_BYTES, pre_buffer=False)
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _read_rows(partition: Partition, column: str) -> Iterator[RowBatch]:
    with partition.filesystem.open_input_file(partition.path) as stream:
        file = _open_parquet(stream, partition.path)
        schema = file.schema_arrow
        if column not in schema.names:
            raise _build_column_error(partition.path, column, schema.names)
        column_type = schema.field(column).type
        value_type = column_type.value_type if pa.types.is_dictionary(column_type) else column_type
        if value_type not in (pa.string(), pa.large_string(), pa.string_view()):
            raise InputError(f"{partition.path}: {column} must be text, got {column_type}")
        row_groups = None if partition.span is None else list(partition.span)
        for rows in file.iter_batches(_BATCH_ROWS, row_groups, use_threads=False):
            yield RowBatch([text or "" for text in rows[column].to_pylist()], rows)


def _build_column_error(source: str, column: str, columns: list[str]) -> InputError:
    return InputError(f"{source} has no column {column!r}; its columns are {', '.join(columns) or 'none'}")
