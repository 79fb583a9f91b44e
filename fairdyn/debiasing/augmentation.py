"""Counterfactual data augmentation of texts and of corpus files."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain
from json.encoder import encode_basestring, encode_basestring_ascii
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fairdyn.core.errors import InputError
from fairdyn.debiasing import corpus as corpus_reading
from fairdyn.debiasing.attributes import Words
from fairdyn.debiasing.corpus import DEFAULT_COLUMN, CorpusFormat, LineBatch, Partition, RowBatch
from fairdyn.debiasing.swapping import WordSwapper

_BATCH_TEXTS = 256
_ROW_GROUP_BYTES = 16 * 2**20


def augment(
    texts: Iterable[str], *, two_sided: bool = True, words: Words | None = None, data_dir: str | Path | None = None
) -> Iterator[str]:
    """Return an iterator over the counterfactual augmentation of `texts`, which it consumes lazily.

    Args:
        texts: The texts. To swap a single text, use `WordSwapper.swap`.
        two_sided: Whether a text is followed by its counterfactual, or replaced by it. A text without any listed
            word appears once in both cases.
        words: The word lists of an attribute other than gender. See `WordSwapper`.
        data_dir: A directory that holds the published gender lists, in place of a download.
    """
    if isinstance(texts, str):
        raise InputError("texts must be an iterable of strings, got one string; pass [text]")
    swapper = WordSwapper(words, data_dir)
    return chain.from_iterable(
        _interleave(list(batch), swapper.swap_batch(batch), two_sided)
        for batch in batched(texts, _BATCH_TEXTS, strict=False)
    )


def _interleave[T](originals: list[T], counterfactuals: list[T], two_sided: bool) -> list[T]:
    if not two_sided:
        return counterfactuals
    records = []
    for original, counterfactual in zip(originals, counterfactuals):
        records.append(original)
        if counterfactual != original:
            records.append(counterfactual)
    return records


@dataclass
class AugmentationCounts:
    """The records that were read, and those among them that have a counterfactual."""

    records: int = 0
    swapped: int = 0
    has_text: bool = False


class CorpusAugmenter:
    """Writes the augmentation of a corpus in the corpus's own format. Other columns are copied."""

    def __init__(self, swapper: WordSwapper, two_sided: bool = True, column: str = DEFAULT_COLUMN) -> None:
        self._swapper, self._two_sided, self._column = swapper, two_sided, column
        self._counts = AugmentationCounts()

    def write_corpus(self, corpus: str | Path, output_path: Path) -> AugmentationCounts:
        """Stream `corpus` to `output_path`, which appears only when it is complete."""
        files = corpus_reading.list_files(corpus)
        corpus_format = _check_output(files, output_path)
        self._counts = AugmentationCounts()
        batches = (batch for file in files for batch in corpus_reading.read_batches(file, self._column))
        # The suffix is kept, since it selects the compression.
        partial_path = output_path.with_name(f".partial-{os.getpid()}-{output_path.name}")
        try:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            if corpus_format is CorpusFormat.PARQUET:
                self._write_rows((batch for batch in batches if isinstance(batch, RowBatch)), partial_path)
            else:
                line_batches = (batch for batch in batches if isinstance(batch, LineBatch))
                self._write_lines(line_batches, partial_path, corpus_format is CorpusFormat.JSON_LINES)
            if not self._counts.has_text:
                raise InputError(f"the corpus {corpus} is empty: 0 of its {self._counts.records} records have text")
            partial_path.replace(output_path)
        except OSError as error:
            raise InputError(f"cannot write {output_path}: {error}") from error
        finally:
            if partial_path.exists():
                partial_path.unlink()
        return self._counts

    def _swap_texts(self, texts: list[str]) -> list[str]:
        swapped = self._swapper.swap_batch(texts)
        self._counts.records += len(texts)
        self._counts.swapped += sum(map(str.__ne__, texts, swapped))
        self._counts.has_text = self._counts.has_text or any(map(str.strip, texts))
        return swapped

    def _write_lines(self, batches: Iterable[LineBatch], path: Path, is_json: bool) -> None:
        stream = pa.output_stream(path, corpus_reading.get_compression(str(path)))
        # A lone surrogate can come only from a JSON escape, and `backslashreplace` writes that escape again.
        with io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="") as file:
            for batch in batches:
                originals, counterfactuals = list(batch.lines), self._swap_texts(batch.texts)
                if is_json:
                    counterfactuals = list(map(self._replace_text, originals, batch.texts, counterfactuals))
                if not originals[-1].endswith(("\n", "\r")):
                    originals[-1] += "\n"
                    counterfactuals[-1] += "\n"
                file.write("".join(_interleave(originals, counterfactuals, self._two_sided)))

    def _replace_text(self, line: str, text: str, counterfactual: str) -> str:
        """Return the JSON `line` with `counterfactual` in place of `text`."""
        if counterfactual == text:
            return line
        # Editing the line is faster than serializing the record, and keeps the spelling of the other values.
        quote = encode_basestring_ascii if line.isascii() else encode_basestring
        before, quoted, after = line.partition(quote(text))
        if quoted and quoted not in after:
            return before + quote(counterfactual) + after
        line_ending = line[len(line.rstrip("\r\n")) :]
        return json.dumps(json.loads(line) | {self._column: counterfactual}, ensure_ascii=False) + line_ending

    def _write_rows(self, batches: Iterable[RowBatch], path: Path) -> None:
        augmented = map(self._augment_rows, batches)
        if (first := next(augmented, None)) is None:
            return
        with pq.ParquetWriter(path, first.schema) as writer:
            pending, pending_bytes = [first], first.nbytes
            for rows in augmented:
                if rows.schema != first.schema:
                    raise InputError("the Parquet files of the corpus have different columns; augment each separately")
                if pending_bytes >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(pending))
                    pending, pending_bytes = [], 0
                pending.append(rows)
                pending_bytes += rows.nbytes
            writer.write_table(pa.Table.from_batches(pending))

    def _augment_rows(self, batch: RowBatch) -> pa.RecordBatch:
        swapped = self._swap_texts(batch.texts)
        changed = [index for index, text in enumerate(batch.texts) if text != swapped[index]]
        field = batch.rows.schema.field(self._column)
        counterfactuals = batch.rows.take(pa.array(changed, pa.int64())).set_column(
            batch.rows.schema.get_field_index(self._column), field, pa.array([swapped[i] for i in changed], field.type)
        )
        row_by_original = {index: batch.rows.num_rows + offset for offset, index in enumerate(changed)}
        originals = list(range(batch.rows.num_rows))
        order = _interleave(originals, [row_by_original.get(index, index) for index in originals], self._two_sided)
        return pa.concat_batches([batch.rows, counterfactuals]).take(order)


def _check_output(files: list[Partition], output_path: Path) -> CorpusFormat:
    """Return the format of `files`, which must be that of `output_path`."""
    formats = sorted({file.format for file in files})
    if len(formats) > 1:
        raise InputError(f"the corpus mixes {' and '.join(formats)} files; augment each format separately")
    output_format = corpus_reading.detect_format(str(output_path)) or formats[0]
    if output_format is not formats[0]:
        raise InputError(f"--out {output_path} names a {output_format} file, and the corpus is {formats[0]}")
    if output_path.is_dir():
        raise InputError(f"--out {output_path} is a directory; give a file name")
    if any(Path(file.path) == output_path.resolve() for file in files):
        raise InputError(f"--out {output_path} would overwrite the corpus; give another file name")
    return formats[0]
