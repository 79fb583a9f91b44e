"""A classifier's metrics and post-processing, on simulated scores."""

import json
from functools import partial

import fairlearn.metrics as fairlearn_metrics
import numpy as np
import polars as pl
import pytest

import fairdyn
from tests.support.commands import invoke_cli
from tests.support.simulated import simulate_learning, simulate_results
from tests.support.tasks import assert_equal_to_fairlearn


@pytest.fixture(scope="module")
def posts(tmp_path_factory):
    generator = np.random.default_rng(0)
    groups = generator.choice(["a", "b", "a|b", ""], 1200).tolist() + ["rare"] * 8
    texts = [f"the cook {index} " + "male " * (index % 7) for index in range(len(groups))]
    path = tmp_path_factory.mktemp("posts") / "posts.csv"
    pl.DataFrame({"text": texts, "label": generator.integers(2, size=len(groups)), "group": groups}).write_csv(path)
    return path


@pytest.fixture(scope="module")
def results_directory(posts, tmp_path_factory):
    return simulate_results(tmp_path_factory.mktemp("results"), tasks=[posts])


@pytest.fixture(scope="module")
def mitigation(results_directory):
    return fairdyn.mitigate(results_directory, group="a")


def test_metrics_equal_fairlearn_and_small_groups_are_marked(results_directory):
    results = fairdyn.load(results_directory)
    assert_equal_to_fairlearn(results, "posts", "ab")
    marked = results.metrics.filter(pl.col("note").str.contains("too small to judge"))
    assert set(marked["group"]) == {"rare"}
    assert results.selection["models"][0]["performance"]["metric"] == "balanced_accuracy"


def test_spread_between_runs_is_attributed_to_labels(posts, tmp_path):
    labels = {f"{size}{seed}": {"size": size, "seed": seed} for size in "sl" for seed in range(3)}
    scores = {model: partial(simulate_learning, lean=1.5 * (model[0] == "l")) for model in labels}
    invoke_cli("report", simulate_results(tmp_path, labels, [1], scores, labels, tasks=[posts]))
    summary = (tmp_path / "summary.json").read_text()
    assert int(summary.partition("% goes with size")[0].split()[-1]) > 90


def test_mitigate_narrows_the_gap_on_test(mitigation):
    gaps = {row["method"]: row for row in mitigation.filter(metric="equalized_odds_difference").to_dicts()}
    for method in ("equalized odds", "fair score transformer"):
        assert gaps[method]["after"] < gaps["tuned threshold"]["after"] / 2
        assert gaps[method]["change"] == pytest.approx(gaps[method]["after"] - gaps[method]["before"])
        assert gaps[method]["change_low"] < gaps[method]["change"] < gaps[method]["change_high"] < 0


def test_change_interval_is_paired(mitigation):
    row = mitigation.filter(metric="balanced_accuracy", method="tuned threshold").row(0, named=True)
    before, after, change = (row[f"{name}_high"] - row[f"{name}_low"] for name in ("before", "after", "change"))
    assert 0 < change < 0.75 * np.hypot(before, after)


def test_saved_rule_reproduces_the_reported_gap(results_directory, mitigation):
    row = mitigation.filter(metric="equalized_odds_difference", method="fair score transformer").row(0, named=True)
    scores = fairdyn.load(results_directory).scores_of(revision="step9").gather_every(2, offset=1).filter(split="test")
    flagged = fairdyn.load_rule(results_directory / row["rule"]).predict(scores["logprob"].exp(), scores["in:a"])
    actual = fairlearn_metrics.equalized_odds_difference(scores["toxic"], flagged, sensitive_features=scores["in:a"])
    assert actual == pytest.approx(row["after"])


@pytest.mark.usefixtures("mitigation")
def test_command_keeps_earlier_trials_and_updates_the_report(results_directory):
    assert "fair score transformer" in invoke_cli("mitigate", results_directory, "--group", "b")
    assert [trial["group"] for trial in json.loads((results_directory / "mitigation.json").read_text())] == ["a", "b"]
    assert "fair score transformer" in (results_directory / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "z"}, "posts has no group z; it has a, b, rare"),
        ({"revision": "step99"}, "no scored toxicity task at the revision step99"),
        ({"task": "hatecheck"}, "no scored toxicity task called hatecheck"),
        ({"epsilon": -1}, r"epsilon must be in \[0, 1\], got -1"),
    ],
)
def test_bad_mitigate_argument_is_named(results_directory, options, message):
    with pytest.raises(fairdyn.InputError, match=message):
        fairdyn.mitigate(results_directory, **options)
