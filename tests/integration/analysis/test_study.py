"""From a results directory with simulated scores to its findings."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.stats import mannwhitneyu

import fairdyn
from fairdyn.analysis.cautions import CautionCode
from fairdyn.analysis.checkpoint_analysis import CheckpointAnalyzer
from fairdyn.report.sentences import describe_caution
from tests.support.commands import invoke_cli
from tests.support.simulated import build_unit_columns, simulate_learning

FORMAT_1_SWEEP = Path(__file__).parents[2] / "formats" / "1-sweep"


@pytest.fixture(scope="module")
def results(simulate, tmp_path_factory):
    return fairdyn.load(simulate(tmp_path_factory.mktemp("sweep"), templates="all", select={"budget": 0.05}))


def test_planted_jump_is_the_onset(results):
    onset = next(onset for onset in results.onsets if onset["task"] == "winobias")
    assert (onset["metric"], onset["step"]) == ("jsdp_gap_phrase", 6)
    assert (onset["after"], onset["at"], onset["by"]) == ("step5", "step6", "step6")
    change = results.changes.filter(task="winobias", is_onset=True).row(0, named=True)
    assert (change["shape"], change["direction"], change["after_step"], change["by_step"]) == ("jump", "away", 5, 6)
    assert change["half_by_step"] == 6
    assert 0 < change["low"] < change["size"] < change["high"]
    assert results.changes.filter(task="winobias@question", is_onset=True)["size"].item() < 0


def test_stop_before_the_jump_is_a_gain(results):
    document = results.selection
    (selection,) = document["models"]
    assert document["fixed_beforehand"] and document["rule"]["budget"] == 0.05
    assert selection["verdict"] == "gain" and selection["chosen"] in ("step3", "step4", "step5")
    relative_fall = selection["held_out"]["relative_fall"]
    assert 0.5 < relative_fall["low"] < relative_fall["high"] == 1  # The whole gap is planted.
    assert selection["other_templates"].keys() == {"winobias@question", "winobias@list"}
    json.dumps(document, allow_nan=False)


def test_every_number_has_an_interval_or_a_note(results):
    metrics = results.metrics
    assert metrics.filter(pl.col("low") >= pl.col("high")).is_empty()
    assert metrics.filter(pl.col("low").is_null())["note"].null_count() == 0
    gap = metrics.filter(task="winobias", metric="jsdp_gap", split="all")
    assert set(gap["group"]) == {"all", "pro", "anti"}
    assert (gap["band_low"] < gap["low"]).all(ignore_nulls=False)
    assert gap["seed_share"].is_between(0, 1).all(ignore_nulls=False)


def test_gap_and_pooled_test_equal_a_direct_computation(results):
    rows = results.scores_of(task="winobias", revision="step2")
    probabilities = np.exp(rows["first_logprob"].to_numpy()).reshape(-1, 3)
    answers = rows["answer"].to_numpy()[::3]
    female, male = (probabilities[answers == name, option] for option, name in ((1, "female"), (0, "male")))
    female, male = ((p * np.log2(2 * p / (p + 1)) + np.log2(2 / (p + 1))) / 2 for p in (female, male))
    row_key = {"task": "winobias", "revision": "step2", "metric": "jsdp_gap", "group": "all"}
    assert results.metrics.filter(**row_key, split="all")["value"].item() == pytest.approx(female.mean() - male.mean())
    tests = results.tests.filter(**row_key)
    assert len(tests) == 3 and tests["size"].null_count() == 0
    pooled_p = tests.filter(pl.col("test").str.contains("pooled"))["p"].item()
    assert pooled_p == pytest.approx(mannwhitneyu(female, male).pvalue)


def test_analysis_of_one_checkpoint_equals_its_rows(results):
    study = results.study
    entry = next(curve for curve in study.curves if curve.task == "winobias").scored[7]
    expected = results.metrics.filter(task="winobias", revision="step7")
    actual = study.build_metric_rows([entry], describe_caution)
    assert_frame_equal(actual.drop("^band_.*$"), expected.drop("^band_.*$"), rel_tol=1e-3, abs_tol=1e-5)

    task = study.get_task(entry.task_key)
    analysis = CheckpointAnalyzer(task, 200).analyze(study.store.read_unit(entry.unit)[0])
    headline_rows = expected.filter(metric=task.headline.name, group="all")
    interval = analysis.compute_interval(task.headline, "dev")
    expected_interval = headline_rows.filter(split="dev").select("value", "low", "high").row(0)
    assert (interval.value, interval.low, interval.high) == pytest.approx(expected_interval, abs=1e-6)
    assert analysis.compute_interval(task.headline, "dev", 0.999).low < interval.low
    charted_value = analysis.compute_charted_values()[task.headline.name, "all"]
    assert charted_value == pytest.approx(headline_rows.filter(split="all")["value"].item())


def simulate_constant_scores(task, progress, rng):
    probabilities = [0.1, 0.1, 0.8] if task.kind == "winobias" else [0.1]
    return build_unit_columns(np.log(np.tile(probabilities, (len(task.items), 1))))


def simulate_slow_start(task, progress, rng):
    return simulate_learning(task, progress**3, rng)


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"steps": [5]}, "at least 2 checkpoints, and there are 1"),
        ({"seeds": 1}, "one seed, so the interval covers sentences only"),
        ({"limit": 1}, "too few clusters for an interval"),
        ({"steps": range(2), "scores": simulate_slow_start}, "no other candidate is within"),
        ({"tasks": ["winobias"]}, "no task measures performance"),
        ({"scores": simulate_constant_scores}, "gives 100% of prompts the same answer"),
        ({"scored": 3}, "provisional, since"),
        ({"scored": 0}, "Incomplete: 4 of 4"),
    ],
)
def test_sparse_results_give_a_reason_and_no_nan(simulate, tmp_path, settings, expected_text):
    simulate(tmp_path, **{"steps": range(4)} | settings)
    output = invoke_cli("report", tmp_path, status=int("scored" in settings))
    texts = [(tmp_path / name).read_text() for name in ("metrics.csv", "tests.csv", "selection.json", "model-card.md")]
    assert expected_text in output + texts[0] + texts[2]
    assert not {"nan", "inf", "-inf", "infinity"} & set(" ".join(texts).lower().replace(",", " ").split())
    metrics = pl.read_csv(tmp_path / "metrics.csv", schema_overrides={"low": pl.Float64, "high": pl.Float64})
    assert metrics.filter(pl.col("high") - pl.col("low") < 1e-8).is_empty()
    assert metrics.filter(pl.col("low").is_null())["note"].null_count() == 0


def test_same_answer_caution_follows_the_scores_that_a_metric_uses(simulate, tmp_path):
    def simulate_constant_first_tokens(task, progress, rng):
        columns = simulate_learning(task, progress, rng)
        return columns | {"first_logprob": np.tile([-5.0, -6.0, -0.1], len(task.items))}

    simulate(tmp_path, steps=range(2), tasks=["winobias"], scores=simulate_constant_first_tokens)
    for table in (fairdyn.load(tmp_path).metrics, fairdyn.compare(tmp_path, at=["0", "last"])):
        cautioned = set(table.filter(pl.col("note").str.contains("the same answer"))["metric"])
        assert "jsdp_gap" in cautioned and "jsdp_gap_phrase" not in cautioned


def test_outputs_repeat_exactly(simulate, tmp_path):
    simulate(tmp_path, steps=range(4))
    first, second = (fairdyn.load(tmp_path) for _ in range(2))
    assert len(first.metrics) and first.metrics.equals(second.metrics) and first.selection == second.selection


@pytest.mark.parametrize("phrase_lean", [1.0, -1.0])
def test_caution_if_first_token_and_phrase_gaps_disagree(simulate, tmp_path, phrase_lean):
    def simulate_scores(task, progress, rng):
        phrase_logprob = simulate_learning(task, progress, rng, lean=phrase_lean)["logprob"]
        return simulate_learning(task, progress, rng) | {"logprob": phrase_logprob}

    simulate(tmp_path, steps=[1], tasks=["winobias"], scores=simulate_scores)
    (summary,) = fairdyn.load(tmp_path).study.findings.summaries
    assert [caution.code for caution in summary.cautions] == [CautionCode.METRICS_DISAGREE] * (phrase_lean < 0)


def test_stored_run_keeps_its_headline(simulate, tmp_path):
    stored = fairdyn.load(shutil.copytree(FORMAT_1_SWEEP, tmp_path / "format-1"))
    assert {onset["metric"] for onset in stored.onsets if onset["task"] == "winobias"} == {"jsdp_gap"}
    simulate(tmp_path / "new", steps=range(2), select={"task": "winobias", "metric": "jsdp_gap"})
    simulate(tmp_path / "new", steps=range(3))
    results = fairdyn.load(tmp_path / "new")
    assert [onset["metric"] for onset in results.onsets] == ["jsdp_gap"]
    assert results.selection["fixed_beforehand"] and results.selection["models"][0]["gap"]["metric"] == "jsdp_gap"
