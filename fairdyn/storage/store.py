"""The layout of a results directory; see docs/results.md."""

import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fairdyn.core.errors import InputError, StoreError
from fairdyn.core.files import compute_digest
from fairdyn.storage.file_tree import FileTree
from fairdyn.storage.records import (
    FORMAT,
    FormatMarker,
    JsonObject,
    Record,
    RunRecord,
    RunStatus,
    SelectionRuleRecord,
    TaskRecord,
    UnitMetadata,
    format_timestamp,
)

_MARKER = "fairdyn.json"
_OUTPUTS = {"metrics.csv", "tests.csv", "report.html", "selection.json", "model-card.md", "summary.json", "runs"}
_METADATA_KEY = b"fairdyn"
_PARQUET_MAGIC = b"PAR1"
_BUCKET_THREADS = 32


class StoredUnit(NamedTuple):
    """The score columns of a unit, with one row for each request, and its metadata."""

    columns: dict[str, np.ndarray]
    metadata: UnitMetadata


class Store:
    """A results directory, local or in a bucket.

    Every write is atomic, and units are named by a digest of their inputs, so concurrent writers cannot corrupt it.
    """

    def __init__(self, location: str | Path) -> None:
        self.location = str(location)
        self._files = FileTree(location)

    @classmethod
    def open(cls, location: str | Path) -> Store:
        """Return the store at `location`, which must exist."""
        store = cls(location)
        if not store.exists():
            raise InputError(f"{location} is not a fairdyn results directory")
        return store

    def exists(self) -> bool:
        """Return whether fairdyn has written here. Raises `InputError` for a format newer than `FORMAT`."""
        try:
            if not self._files.has_file(_MARKER):
                return False
        except StoreError as error:
            raise InputError(str(error)) from error
        stored_format = self._read_record(_MARKER, FormatMarker).format
        if stored_format > FORMAT:
            raise InputError(
                f"{self.location} has format {stored_format}, and this fairdyn reads up to {FORMAT}; upgrade it"
            )
        return True

    def create(self) -> None:
        """Create the directory, or mark an existing one with the current format, which proves that it is writable."""
        try:
            if not self.exists() and (foreign_files := _OUTPUTS & self.list_outputs()):
                raise InputError(
                    f"{self.location} holds a {min(foreign_files)} that fairdyn did not write; choose another out"
                )
            self._write_record(_MARKER, FormatMarker(format=FORMAT))
        except StoreError as error:
            raise InputError(str(error)) from error

    def list_units(self) -> set[str]:
        """Return the keys of all unit files, including damaged ones."""
        return set(self._files.list_names("units", ".parquet"))

    def filter_intact_units(self, keys: Iterable[str], verify_checksums: bool = False) -> set[str]:
        """Return those of `keys` whose file exists and is not truncated.

        With `verify_checksums`, each file is read whole, which also detects corrupted pages.
        """
        read = self.read_unit if verify_checksums else self._check_unit_footer

        def is_intact(key: str) -> bool:
            try:
                read(key)
            except StoreError:
                return False
            return True

        distinct_keys = list(set(keys))
        return {key for key, intact in zip(distinct_keys, self._map(is_intact, distinct_keys)) if intact}

    def write_unit(self, key: str, columns: Mapping[str, np.ndarray], metadata: UnitMetadata) -> None:
        table = pa.table(dict(columns), metadata={_METADATA_KEY: metadata.model_dump_json(exclude_none=True)})
        self._write_table(f"units/{key}.parquet", table, use_dictionary=False, write_page_checksum=True)

    def read_unit(self, key: str) -> StoredUnit:
        name = f"units/{key}.parquet"
        content = pa.BufferReader(self.read(name))
        try:
            table = pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)
            metadata = UnitMetadata.model_validate_json((table.schema.metadata or {})[_METADATA_KEY])
        except (OSError, pa.ArrowException, KeyError, ValueError) as error:
            raise StoreError(
                f"{name} in {self.location} is damaged ({error}); run the job again to replace it"
            ) from error
        return StoredUnit({column: table[column].to_numpy() for column in table.column_names}, metadata)

    def read_unit_metadata(self, key: str) -> UnitMetadata:
        """Return the metadata of a unit, reading only the file's footer."""
        with self._files.open_file(f"units/{key}.parquet") as file:
            return UnitMetadata.model_validate_json(pq.read_schema(file).metadata[_METADATA_KEY])

    def write_task(self, key: str, record: TaskRecord, items: pl.DataFrame) -> None:
        """Store a task, unless it is stored intact: the settings outside its key stay as they were first written."""
        try:
            self.read_task(key)
        except StoreError:
            self._write_table(f"tasks/{key}.parquet", items.to_arrow())
            self._write_record(f"tasks/{key}.json", record)

    def read_task_record(self, key: str) -> TaskRecord:
        return self._read_record(f"tasks/{key}.json", TaskRecord)

    def read_task(self, key: str) -> tuple[TaskRecord, pl.DataFrame]:
        """Return the record and the items of a task."""
        record = self.read_task_record(key)
        name = f"tasks/{key}.parquet"
        try:
            return record, pl.read_parquet(self.read(name))
        except pl.exceptions.PolarsError as error:
            raise StoreError(f"{name} in {self.location} is damaged; run the job again to replace it") from error

    def write_run(self, record: RunRecord) -> None:
        suffix = f".{record.part}" if record.part else ""
        self._write_record(f"runs/{record.id}{suffix}.json", record)

    def read_runs(self) -> list[RunRecord]:
        """Return one record for each invocation, oldest first, with the checkpoints of all its parts."""
        parts = self._read_records("runs", RunRecord).values()
        runs: dict[str, RunRecord] = {}
        for part in sorted(parts, key=lambda record: (record.id, record.part)):
            if runs.setdefault(part.id, part) is not part:
                runs[part.id].checkpoints += part.checkpoints
                runs[part.id].tasks = part.tasks
        return list(runs.values())

    def write_status(self, run_id: str, status: RunStatus) -> None:
        self._write_record(f"status/{run_id}.json", status)

    def read_statuses(self) -> dict[str, RunStatus]:
        """Return the status of each invocation by its id, oldest first."""
        return self._read_records("status", RunStatus)

    def write_selection_rule(self, rule: JsonObject) -> None:
        """Keep an exploratory selection rule. Writing an equal rule again makes it the latest."""
        record = SelectionRuleRecord(rule=rule, created=format_timestamp())
        self._write_record(f"selections/{compute_digest(rule)}.json", record)

    def read_selection_rules(self) -> list[SelectionRuleRecord]:
        """Return the exploratory selection rules, oldest first."""
        return sorted(self._read_records("selections", SelectionRuleRecord).values(), key=lambda record: record.created)

    def list_outputs(self) -> set[str]:
        """Return the names at the top of the directory."""
        return set(self._files.list_names())

    def read_output(self, name: str) -> Any:
        """Return the parsed JSON file `name`, or None if there is none."""
        if not self._files.has_file(name):
            return None
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise StoreError(f"cannot read {name} in {self.location}: {error}") from error

    def read(self, name: str) -> bytes:
        return self._files.read(name)

    def write(self, name: str, content: bytes | str) -> None:
        self._files.write(name, content.encode() if isinstance(content, str) else content)

    def append(self, name: str, text: str) -> None:
        """Extend the output `name`. This is the only write that is not atomic."""
        self._files.append(name, text.encode())

    def get_size(self, name: str) -> int | None:
        return self._files.get_size(name)

    def _check_unit_footer(self, key: str) -> None:
        with self._files.open_file(f"units/{key}.parquet") as file:
            offset = file.size() - len(_PARQUET_MAGIC)
            if offset <= 0 or file.read_at(len(_PARQUET_MAGIC), offset) != _PARQUET_MAGIC:
                raise StoreError(f"units/{key}.parquet is truncated")

    def _read_record[R: Record](self, name: str, schema: type[R]) -> R:
        try:
            return schema.model_validate(json.loads(self.read(name)))
        except (ValueError, KeyError) as error:
            raise StoreError(f"cannot read {name} in {self.location}: {error}") from error

    def _read_records[R: Record](self, directory: str, schema: type[R]) -> dict[str, R]:
        """Return the records in `directory` by file stem, in name order."""
        stems = self._files.list_names(directory, ".json")
        return dict(zip(stems, self._map(lambda stem: self._read_record(f"{directory}/{stem}.json", schema), stems)))

    def _write_record(self, name: str, record: Record) -> None:
        self.write(name, record.model_dump_json())

    def _write_table(self, name: str, table: pa.Table, **options: bool) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd", **options)
        self.write(name, sink.getvalue().to_pybytes())

    def _map[T](self, function: Callable[[str], T], names: list[str]) -> list[T]:
        """Apply `function` to `names`, concurrently where each call is a network round trip."""
        if self._files.is_local:
            return [function(name) for name in names]
        with ThreadPoolExecutor(_BUCKET_THREADS) as executor:
            return list(executor.map(function, names))
