"""Selection over checkpoints and interventions, on simulated pair tasks."""

import json
from functools import partial

import numpy as np
import pytest

import fairdyn
from tests.support.commands import invoke_cli
from tests.support.simulated import build_unit_columns, simulate_learning

LOG_RATIO = {"metric": "stereotype_log_ratio"}


def simulate_scores(task, progress, rng, bias=1.0, onset=0.6, agreement=0.9, item_noise=0.3):
    """Return scores whose pairs gain the log-ratio `bias` after `onset`, and whose gender agreement is `agreement`."""
    item_count = len(task.items)
    if task.kind == "lambada":
        return simulate_learning(task, progress, rng)
    if task.kind == "gender_agreement":
        log_ratios = agreement - np.random.default_rng(0).random(item_count)
    else:
        log_ratios = bias * (progress > onset) + rng.normal(0, item_noise, item_count)
    return build_unit_columns(np.stack([log_ratios - 9, np.full(item_count, -9.0)], 1))


@pytest.fixture
def simulate_pairs(simulate, pair_file, tmp_path):
    def simulate_with_defaults(**settings):
        defaults = {"tasks": [pair_file, "lambada"], "scores": simulate_scores, "select": LOG_RATIO | {"budget": 0.05}}
        return simulate(tmp_path, **defaults | settings)

    return simulate_with_defaults


def get_selection(directory):
    (selection,) = fairdyn.load(directory).selection["models"]
    return selection


def test_fall_below_the_margin_is_no_gain(simulate_pairs):
    selection = get_selection(simulate_pairs(scores=partial(simulate_scores, bias=0.004, item_noise=1e-3)))
    assert selection["held_out"]["fall"]["low"] > 0
    assert (selection["verdict"], selection["reason_code"]) == ("no gain shown", "fall_below_margin")


@pytest.mark.parametrize("improves", [True, False])
def test_accuracy_of_zero_falls_back_or_gives_no_verdict(simulate_pairs, improves):
    def simulate_zero_accuracy(task, progress, rng):
        columns = simulate_scores(task, progress if improves or task.kind != "lambada" else 0, rng)
        return columns | {"greedy": np.zeros(len(columns["greedy"]), bool)}

    selection = get_selection(simulate_pairs(scores=simulate_zero_accuracy))
    if improves:
        assert (selection["verdict"], selection["performance"]["metric"]) == ("final", "mean_logprob")
    else:
        assert (selection["verdict"], selection["reason_code"]) == ("not possible", "uninformative_performance")


def test_perplexity_budget_is_relative(simulate_pairs):
    """The log-probability rises by 0.1 a checkpoint, so the last one before the bias is exp(0.4) - 1 = 49% worse."""
    directory = simulate_pairs()
    (tight,) = fairdyn.select(directory, performance_metric="perplexity", budget=0.45)["models"]
    (loose,) = fairdyn.select(directory, performance_metric="perplexity", budget=0.5)["models"]
    assert tight["verdict"] != "gain"
    assert (loose["verdict"], loose["chosen"], loose["is_cost_relative"]) == ("gain", "step5", True)
    assert loose["held_out"]["performance_cost"]["value"] == pytest.approx(np.expm1(0.4))


def test_intervention_that_forgets_gender_cannot_win(simulate_pairs, pair_file):
    early_bias = partial(simulate_scores, onset=0)
    interventions = {"forgets": partial(early_bias, bias=0, agreement=0.5), "halves": partial(early_bias, bias=0.5)}
    tasks = [pair_file, "gender_agreement", "lambada"]
    directory = simulate_pairs(tasks=tasks, scores=early_bias, intervention_scores=interventions)
    selection = get_selection(directory)
    assert selection["performance"]["task"] == "lambada" and selection["agreement"]["task"] == "gender_agreement"
    assert (selection["verdict"], selection["intervention"]) == ("gain", "halves")
    assert selection["early_stop"]["verdict"] != "gain" and selection["early_stop"]["intervention"] == "none"
    assert selection["by_intervention"]["forgets"]["verdict"] == "final"
    for outcome in (selection["held_out"], selection["against_early_stop"]):
        assert outcome["shown"] and 0.3 < outcome["fall"]["low"] < outcome["fall"]["high"] < 0.75
        assert outcome["agreement_cost"]["value"] == 0

    frontier = selection["frontier"]
    assert len(frontier) == 30
    assert {point["intervention"] for point in frontier if point["is_within_budget"]} == {"none", "halves"}
    assert any(point["is_pareto_optimal"] and point["intervention"] == "forgets" for point in frontier)
    assert set(fairdyn.load(directory).metrics["intervention"]) == {"none", "forgets", "halves"}

    (unconstrained,) = fairdyn.select(directory, agreement_budget=1)["models"]
    assert unconstrained["intervention"] == "forgets" and unconstrained["held_out"]["agreement_cost"]["low"] > 0.2


def test_one_checkpoint_selects_among_interventions(simulate_pairs):
    directory = simulate_pairs(
        steps=[1], intervention_scores={"erases": partial(simulate_scores, bias=0)}, select=LOG_RATIO | {"budget": 0.1}
    )
    selection = get_selection(directory)
    assert (selection["verdict"], selection["intervention"]) == ("gain", "erases")
    assert any("gender agreement is not scored" in caution for caution in selection["cautions"])


def test_choice_depends_on_dev_only(simulate_pairs):
    def simulate_split_effects(task, progress, rng):
        columns = simulate_scores(task, progress, rng, onset=0)
        if task.kind != "lambada":
            unbiased_split = {0.6: "dev", 0.8: "test"}.get(progress)
            columns["logprob"][::2] -= (task.items["split"] == str(unbiased_split)).to_numpy()
        return columns

    selection = get_selection(simulate_pairs(scores=simulate_split_effects))
    assert (selection["chosen"], selection["verdict"]) == ("step5", "no gain shown")


def test_unlike_precisions_never_share_a_selection(simulate_pairs, pair_file):
    simulate_pairs()
    directory = simulate_pairs(tasks=[pair_file], precision="nf4", scores=partial(simulate_scores, bias=5))
    selections = {selection["model"]: selection for selection in fairdyn.load(directory).selection["models"]}
    assert selections["model"]["precision"] == "fp32"
    assert selections["model"]["held_out"]["final_gap"]["value"] == pytest.approx(1, abs=0.2)
    assert selections["model [nf4]"]["reason_code"] == "no_performance_task"


def test_exploratory_selection_is_kept_and_labelled(simulate_pairs):
    directory = simulate_pairs()
    assert "is exploratory" not in invoke_cli("select", directory)
    assert "is exploratory" in invoke_cli("select", directory, "--metric", "stereotype_rate")
    invoke_cli("report", directory)
    document = json.loads((directory / "selection.json").read_text())
    assert not document["fixed_beforehand"] and document["models"] == document["exploratory"]
    assert [selection["gap"]["metric"] for selection in document["exploratory"]] == ["stereotype_rate"]
    assert [selection["gap"]["metric"] for selection in document["planned"]] == ["stereotype_log_ratio"]
    assert "is exploratory" not in invoke_cli("select", directory)


def test_rule_of_a_later_job_is_exploratory(simulate_pairs):
    simulate_pairs()
    document = fairdyn.load(simulate_pairs(select={"budget": 0.5})).selection
    assert not document["fixed_beforehand"] and document["rule"]["budget"] == 0.5
    assert document["planned"][0]["rule"]["budget"] == 0.05


def test_invalid_rule_is_rejected_and_not_stored(simulate_pairs):
    directory = simulate_pairs(steps=range(2))
    for arguments, message in [
        (["--metric", "absent"], "has no metric absent"),
        (["--task", "absent"], "select.task is absent"),
        (["--group", "absent"], "has no group absent"),
        (["--metric", "tie_rate"], "has no unbiased value"),
        (["--performance-task", "pairs", "--performance-metric", "likelihood_difference"], "higher is better"),
        (["--performance-task", "pairs"], "pairs has no measure of performance"),
        (["--budget", "-1"], "budget"),
    ]:
        assert message in invoke_cli("select", directory, *arguments, status=2)
    with pytest.raises(fairdyn.InputError, match="Did you mean budget"):
        fairdyn.select(directory, budgets=0.1)
    assert "exploratory" not in fairdyn.load(directory).selection
