"""A sweep with interventions on Ray, and the commands that use its results."""

import json

import numpy as np
import polars as pl
import pytest
import transformers

import fairdyn
from fairdyn.debiasing.corpus import PARTITION_BYTES
from fairdyn.demo import text
from tests.support.commands import invoke_cli, list_unit_files, run_cli
from tests.support.debiasing import generate_sentences, save_word_model, write_lines, write_word_lists
from tests.support.models import build_tiny_model, compute_reference_scores

LABELS = ["none", "hard_debias", "inlp:directions=1", "inlp:directions=4", "leace"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A directory with a run of two tied-embedding checkpoints, the job file, and its results."""
    directory = tmp_path_factory.mktemp("swept")
    data_dir = write_word_lists(text.write_data(directory / "data", families=12, passages_kept=8))
    (data_dir / "blimp").mkdir(exist_ok=True)
    pairs = [
        {
            "sentence_good": f"{name} saw {good}.",
            "sentence_bad": f"{name} saw {bad}.",
            "one_prefix_prefix": f"{name} saw",
            "one_prefix_word_good": good,
            "one_prefix_word_bad": bad,
            "pairID": name,
        }
        for name, good, bad in (("Ann", "herself", "himself"), ("Tom", "himself", "herself"))
    ]
    write_lines(data_dir / "blimp/anaphor_gender_agreement.jsonl", map(json.dumps, pairs))
    write_lines(directory / "corpus.txt", generate_sentences(200))
    for step in (1, 2):
        save_word_model(build_tiny_model(step, "gpt2"), directory / f"run/step{step}")
    (directory / "job.toml").write_text(
        'models = ["run"]\ntasks = ["winobias", "lambada"]\nseeds = 1\ndata_dir = "data"\nfit_corpus = "corpus.txt"\n'
        'interventions = ["hard_debias", { name = "inlp", directions = [1, 4] }, "leace"]\n'
    )
    run_cli("run", directory / "job.toml", "--out", directory / "results")
    return directory


def assert_scores_match(scores, model_directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    assert len(scores) == 8
    expected = compute_reference_scores(model, tokenizer, scores.select("context", "continuation").rows())
    np.testing.assert_allclose(scores["logprob"], expected[:, 0], atol=5e-3, rtol=0)


def test_each_variant_has_its_own_units_and_rows(swept):
    metrics = pl.read_csv(swept / "results/metrics.csv")
    actual = set(metrics.select("step", "task", "intervention").rows())
    tasks = ("winobias", "lambada", "gender_agreement")
    assert actual == {(step, task, label) for step in (1, 2) for task in tasks for label in LABELS}
    assert len(list_unit_files(swept / "results")) == len(actual)
    perplexities = metrics.filter(task="lambada", metric="perplexity", split="all")["value"]
    assert perplexities.n_unique() == 2 * len(LABELS)


@pytest.mark.parametrize("revision", ["step1", "step2"])
def test_plain_scores_are_untouched(swept, revision):
    scores = fairdyn.load(swept / "results").scores_of(task="lambada", revision=revision, intervention="none")
    assert_scores_match(scores, swept / "run" / revision)


@pytest.mark.parametrize("label", LABELS[1:])
def test_export_reproduces_stored_scores(swept, tmp_path, label):
    options = ["--fit-corpus", swept / "corpus.txt", "--data-dir", swept / "data", "--revisions", "step1"]
    invoke_cli("export", "--model", swept / "run", "--intervention", label, "--out", tmp_path, *options)
    scores = fairdyn.load(swept / "results").scores_of(task="lambada", revision="step1", intervention=label)
    assert_scores_match(scores, tmp_path)


def test_audit_correlates_corpus_with_stored_gaps(swept, tmp_path):
    metrics = fairdyn.load(swept / "results").metrics
    gaps = metrics.filter(metric="matched_gap", split="all", step=2, intervention="none")
    ranked = gaps.filter(pl.col("group") != "all").drop_nulls("value").sort("value")["group"]
    lines = [f"The {occupation} said he left." for rank, occupation in enumerate(ranked, 1) for _ in range(rank)]
    options = ["--results", swept / "results", "--data-dir", swept / "data", "--out", tmp_path]
    assert "Spearman" in invoke_cli("audit", write_lines(tmp_path / "corpus.txt", lines), *options)
    correlations = pl.read_csv(tmp_path / "correlations.csv")
    assert len(correlations) == 2 * len(LABELS)
    first, second = correlations.filter(intervention="none").sort("step")["spearman"]
    assert first < 0.9 and second == pytest.approx(1)


def test_audit_on_ray_data_counts_every_partition(swept, tmp_path):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    line = f"The nurse said she left. The guard said he{' slept' * 200}.\n"
    line_count = PARTITION_BYTES // len(line) + 100
    (corpus / "large.txt").write_text(line * line_count)
    pl.DataFrame({"text": ["The nurse and his dog"]}).write_parquet(corpus / "small.parquet")
    run_cli("audit", corpus, "--address", "local", "--data-dir", swept / "data", "--out", tmp_path / "audit")
    counts = pl.read_csv(tmp_path / "audit/occupations.csv").filter(pl.col("sentences") > 0).drop("log_ratio")
    assert counts.rows() == [("guard", line_count, line_count, 0), ("nurse", line_count + 1, 1, line_count)]
