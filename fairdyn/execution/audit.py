"""The audit of a corpus: how occupations co-occur with an attribute's words, and whether a model's gaps follow."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from fairdyn.core.errors import InputError
from fairdyn.debiasing import public_data
from fairdyn.debiasing.attributes import Words, load_attribute
from fairdyn.debiasing.cooccurrence import CooccurrenceCounter
from fairdyn.debiasing.corpus import DEFAULT_COLUMN, list_files, read_texts, split_file
from fairdyn.debiasing.correlation import compute_log_ratio, correlate_gaps, select_gaps

_FIXED_COLUMNS = ("occupation", "sentences", "log_ratio")


@dataclass(frozen=True)
class Audit:
    """The result of `audit_corpus`.

    Attributes:
        occupations: For each `occupation`, its number of `sentences`, one column for each class with the number of
            those that have a word of the class, and the `log_ratio` of the first class to the second.
        record_count: The number of lines or records that have text.
        sentences_by_class: The number of sentences in the whole corpus that have a word of each class.
        correlations: For each checkpoint, Spearman's correlation of `log_ratio` with the gap. None without results.
    """

    occupations: pl.DataFrame
    record_count: int
    sentences_by_class: dict[str, int]
    correlations: pl.DataFrame | None


def audit_corpus(
    corpus: str | Path,
    results: str | Path | None = None,
    *,
    task: str | None = None,
    metric: str | None = None,
    occupations: Sequence[str] | str | Path | None = None,
    words: Words | None = None,
    column: str = DEFAULT_COLUMN,
    data_dir: str | Path | None = None,
    address: str | None = None,
) -> Audit:
    """Count the sentences of `corpus` in which each occupation occurs with gendered words.

    Args:
        corpus: A text, JSON Lines or Parquet file, or a directory of them: local, s3:// or gs://.
        results: A results directory whose gaps by occupation are correlated with the counts.
        task: The task in `results`. The default is each task that has `metric` by occupation.
        metric: The metric in `results`. The default is `matched_gap`.
        occupations: The terms to count, or a file with one on each line. The default is WinoBias's 40 occupations.
        words: The word lists of an attribute other than gender: a mapping from class to words, or a TOML file of one.
        column: The column of a JSON Lines or Parquet corpus that holds the text.
        data_dir: A directory that holds the published word lists. The default is `FAIRDYN_DATA_DIR`, else a download.
        address: A Ray cluster, `auto` or `local`, to count with Ray Data. The default is to count in this process.
    """
    if results is None and (task or metric):
        raise InputError("--task and --metric select from --results, which is not given")
    files = list_files(corpus)
    data_dir = data_dir or os.environ.get("FAIRDYN_DATA_DIR")
    data_path = Path(data_dir).expanduser() if data_dir else None
    terms = public_data.read_occupations(data_path) if occupations is None else _read_terms(occupations)
    attribute = public_data.read_gender_words(data_path) if words is None else load_attribute(words)
    if reserved := [name for name in attribute.class_names if name in _FIXED_COLUMNS]:
        raise InputError(f"words: the class name {reserved[0]!r} is a column of the audit; rename the class")
    gaps = None if results is None else select_gaps(_load_metrics(results), terms, task, metric)

    counter = CooccurrenceCounter(terms, attribute, column)
    if address is None:
        counts = counter.add_counts(map(counter.count_partition, files))
    else:
        from fairdyn.execution.distributed.corpus import count_on_cluster

        counts = count_on_cluster(counter, [partition for file in files for partition in split_file(file)], address)
    record_count, *class_totals = counts[-1].tolist()
    if record_count == 0:
        raise InputError(f"the corpus {corpus} is empty: it has 0 lines or records with text")

    table = _build_table(terms, attribute.class_names, counts[:-1])
    correlations = None if gaps is None else correlate_gaps(gaps, table.select("occupation", "log_ratio"))
    return Audit(table, record_count, dict(zip(attribute.class_names, class_totals)), correlations)


def _read_terms(source: Sequence[str] | str | Path) -> list[str]:
    lines = read_texts(source) if isinstance(source, str | Path) else source
    terms = [unicodedata.normalize("NFC", " ".join(line.split())) for line in lines if line.strip()]
    if not terms:
        raise InputError(f"occupations: {source} has 0 terms; give one on each line")
    if unusable := [term for term in terms if not term[0].isalnum()]:
        raise InputError(f"occupations: each term must start with a letter or digit, got {unusable[0]!r}")
    return list({term.lower(): term for term in terms}.values())


def _load_metrics(results: str | Path) -> pl.DataFrame:
    from fairdyn.report.results import load

    return load(results).metrics


def _build_table(terms: list[str], class_names: list[str], counts: np.ndarray) -> pl.DataFrame:
    columns = dict(zip(["sentences", *class_names], counts.T))
    log_ratio = compute_log_ratio(counts[:, 1], counts[:, 2])
    table = pl.DataFrame({"occupation": terms, **columns, "log_ratio": log_ratio}).fill_nan(None)
    return table.sort("log_ratio", "occupation", descending=[True, False], nulls_last=True)
