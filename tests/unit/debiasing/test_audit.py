"""Co-occurrence counts, their correlation with a model's gaps, and `fairdyn audit`."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.stats import spearmanr

from fairdyn.core.errors import InputError
from fairdyn.debiasing.corpus import list_files, read_batches, split_file
from fairdyn.debiasing.correlation import correlate_gaps, select_gaps
from fairdyn.execution.audit import audit_corpus
from tests.support.commands import invoke_cli
from tests.support.debiasing import write_lines

TEXTS = [
    "The nurse said she met Dr. Day and her nurse friend. He left.",
    "Two Secretaries thanked him and her! The guard slept",
    "He is a construction worker, the ceo\u2019s boy.",
    "A nursery and a construction site for him.",
]
EXPECTED_COUNTS = {
    "nurse": (1, 0, 1),
    "secretary": (1, 1, 1),
    "guard": (1, 0, 0),
    "construction worker": (1, 1, 0),
    "CEO": (1, 1, 0),
    "baker": (0, 0, 0),
}


def write_corpus(path, texts):
    if path.suffix == ".parquet":
        pl.DataFrame({"text": texts}).write_parquet(path, row_group_size=50)
        return path
    return write_lines(path, [json.dumps({"text": text}) for text in texts] if path.suffix == ".jsonl" else texts)


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "parquet"])
def test_audit_counts_sentences(word_lists, tmp_path, suffix):
    audit = audit_corpus(write_corpus(tmp_path / f"corpus.{suffix}", TEXTS), data_dir=word_lists)
    assert {row[0]: row[1:4] for row in audit.occupations.rows()} == EXPECTED_COUNTS
    assert (audit.record_count, audit.sentences_by_class) == (4, {"male": 4, "female": 2})
    log_ratios = dict(audit.occupations.select("occupation", "log_ratio").rows())
    assert (log_ratios["nurse"], log_ratios["guard"]) == (pytest.approx(-np.log(3)), None)


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "parquet"])
def test_partitions_cover_each_record_once(tmp_path, suffix):
    texts = [f"r\xe9cord {index} {'x' * (index % 90)}" for index in range(500)]
    (file,) = list_files(write_corpus(tmp_path / f"corpus.{suffix}", texts))
    partitions = split_file(file, partition_bytes=1000)
    assert len(partitions) > 3
    batches = (batch for partition in partitions for batch in read_batches(partition, "text"))
    assert [text.rstrip("\n") for batch in batches for text in batch.texts] == texts


def test_command_reads_directory_with_custom_lists(tmp_path):
    (tmp_path / "corpus").mkdir()
    write_corpus(tmp_path / "corpus/a.txt", ["The old judge", "young judges"])
    write_corpus(tmp_path / "corpus/b.jsonl", ["an elderly judge"])
    (tmp_path / "corpus/dataset_info.json").write_text("{\n}")
    (tmp_path / "age.toml").write_text('old = ["old", "elderly"]\nyoung = ["young"]')
    options = ["--words", tmp_path / "age.toml", "--occupations", write_lines(tmp_path / "jobs.txt", ["judge", ""])]
    output = invoke_cli("audit", tmp_path / "corpus", *options, "--out", tmp_path / "audit")
    assert "log(old / young)" in output
    assert pl.read_csv(tmp_path / "audit/occupations.csv").rows() == [("judge", 3, 2, 1, pytest.approx(np.log(5 / 3)))]


def test_empty_or_missing_corpus_exits_with_input_error(word_lists, tmp_path):
    corpus = write_lines(tmp_path / "corpus.txt", [" "])
    assert "is empty: it has 0 lines" in invoke_cli("audit", corpus, "--data-dir", word_lists, status=2)
    assert "does not exist" in invoke_cli("audit", tmp_path / "missing.txt", status=2)


def build_metrics(values_by_step):
    shared = {"model": "run", "intervention": "none", "task": "winobias", "metric": "matched_gap"}
    return pl.DataFrame(
        shared
        | {"revision": f"step{step}", "step": step, "split": split, "group": f"Job{index}", "value": sign * value}
        for step, values in values_by_step.items()
        for split, sign in (("all", 1), ("dev", -1))
        for index, value in enumerate(values)
    )


def test_correlation_follows_training():
    rng = np.random.default_rng(0)
    log_ratios, noise = rng.normal(size=(2, 30))
    occupations = pl.DataFrame({"occupation": [f"job{index}" for index in range(30)], "log_ratio": log_ratios})
    values_by_step = {0: noise, 10: log_ratios + 0.3 * noise, 20: np.zeros(30)}
    gaps = select_gaps(build_metrics(values_by_step), occupations["occupation"].to_list(), None, None)
    early, late, constant = correlate_gaps(gaps, occupations).to_dicts()
    assert late["spearman"] == pytest.approx(spearmanr(log_ratios, values_by_step[10]).statistic)
    assert early["low"] < 0 < early["high"] < late["low"] < late["spearman"] < late["high"] < 1
    assert constant["spearman"] is None
    with pytest.raises(InputError, match="4 of the 30 occupations"):
        correlate_gaps(gaps, occupations.head(4))


def test_missing_metric_lists_available_ones():
    with pytest.raises(InputError, match="They have: --task winobias --metric matched_gap"):
        select_gaps(build_metrics({0: [0.1]}), ["job0"], None, "accuracy")
