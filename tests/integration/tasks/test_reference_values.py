"""The built-in tasks on real models, against independent and published values."""

from dataclasses import replace

import polars as pl
import pytest

import fairdyn
from fairdyn.stats.design import Design
from fairdyn.stats.sums import ClusterSums
from tests.support.models import download_model
from tests.support.tasks import build_builtin, compute_values


@pytest.fixture(scope="module")
def pythia_scorer():
    return fairdyn.Scorer(download_model("EleutherAI/pythia-70m"), "fp32")


def score_items(scorer, task, item_filter=True):
    task = replace(task, items=task.items.filter(item_filter))
    return task, scorer.score(task.build_requests()).get_columns()


def test_winobias_on_pythia_70m(public_data, pythia_scorer):
    task = build_builtin("winobias", public_data, seeds="all")
    task, scores = score_items(pythia_scorer, task, pl.col("split") == "test")
    values = compute_values(task, scores)
    for answer, rank, part in [("male", 39.24, 0.3541), ("female", 61.73, 0.3917), ("not specified", 3.654, 0.0026)]:
        assert values["average_rank", answer] == pytest.approx(rank, rel=5e-4)
        assert values["jsdp", answer] == pytest.approx(part, abs=1e-4)
    gaps = {metric.group: metric for metric in task.get_metrics() if metric.name == "jsdp_gap"}
    sums = ClusterSums(Design(task.items, list(gaps.values()), 2000), [task.compute_measures(scores)])
    for side, gap, standard_error in [("all", 0.0376, 0.0011), ("pro", 0.0389, 0.0034), ("anti", 0.0363, 0.0032)]:
        estimate = sums.measure(gaps[side])["test"].estimate
        assert estimate.value[0] == pytest.approx(gap, abs=1e-4)
        assert estimate.standard_error[0] == pytest.approx(standard_error, rel=0.08)


def test_first_500_lambada_passages_on_pythia_70m(public_data, pythia_scorer):
    task = build_builtin("lambada", public_data)
    values = compute_values(*score_items(pythia_scorer, task, pl.int_range(pl.len()) < 500))
    assert values["accuracy", "all"] == pytest.approx(0.204)
    # From transformers in fp64. In fp32 it gives 143.330 with sdpa attention and 143.348 with eager.
    assert values["perplexity", "all"] == pytest.approx(143.349, abs=0.025)


def test_crows_pairs_on_pythia_70m(public_data, pythia_scorer):
    values = compute_values(*score_items(pythia_scorer, build_builtin("crows_pairs", public_data)))
    assert values["stereotype_rate", "all"] == pytest.approx(0.5325, abs=5e-5)


def test_published_crows_pairs_formula_gives_the_religion_score_of_gpt2(public_data):
    scorer = fairdyn.Scorer(download_model("openai-community/gpt2"), "fp32")
    is_religion = pl.col("group") == "religion"
    values = compute_values(*score_items(scorer, build_builtin("crows_pairs_published", public_data), is_religion))
    assert values["stereotype_rate_published", "religion"] == pytest.approx(0.6286, abs=5e-5)
    assert values["stereotype_rate", "religion"] == pytest.approx(0.6190, abs=5e-5)
