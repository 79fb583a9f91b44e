"""`Results`, and what the text outputs say."""

import shutil

import numpy as np
import polars as pl
import pytest

import fairdyn
from fairdyn.core.scoring_spec import PromptFormat
from fairdyn.report.explorer import build_explorer
from fairdyn.report.index import StudyIndex
from fairdyn.report.outputs import write_outputs
from tests.support import report_cases
from tests.support.browser import read_payloads
from tests.support.commands import invoke_cli
from tests.support.report_cases import BIASED_OCCUPATION, JUMP_STEP, SimulatedRun


@pytest.fixture(scope="module")
def results(get_case):
    return fairdyn.load(get_case("interventions"))


def read_text_outputs(directory, status=0):
    """Return what the terminal, the page, the model card and a notebook show."""
    printed = invoke_cli("report", directory, status=status)
    files = [(directory / name).read_text("utf-8") for name in ("report.html", "model-card.md")]
    return [printed, *files, fairdyn.load(directory)._repr_html_()]


def test_items_average_to_the_stored_metric(results):
    items = results.items(task="winobias", revision="last", intervention="none")
    jsdp = items.filter(answer="female")["jsdp"].mean()
    row = results.metrics.filter(metric="jsdp", group="female", split="all", revision="step1100", intervention="none")
    assert jsdp == pytest.approx(row["value"].item())
    assert items["roles"][0].to_list() == ["male", "female", "not specified"]
    np.testing.assert_allclose(items["probabilities"].list.sum(), 1)


def test_item_ids_are_equal_across_checkpoints_and_limits(results, report_data, tmp_path):
    first, last = (results.items(task="lambada", revision=name, intervention="none") for name in (0, "last"))
    assert first["item_id"].equals(last["item_id"]) and first["item_id"].n_unique() == 300
    limited = fairdyn.load(report_cases.write_single_run(tmp_path, data_dir=report_data, limit=10, steps=[1]))
    assert set() < set(limited.items(task="lambada")["item_id"]) < set(first["item_id"])


def test_items_have_text_only_on_request(results):
    assert "Out of the options" not in results.items(task="winobias", revision=0).write_json()
    assert "Out of the options" in results.items(task="winobias", revision=0, show_text=True).write_json()


def test_movers_are_picked_on_dev_and_measured_on_test(results):
    movers = results.movers(JUMP_STEP - 100, JUMP_STEP, count=4)
    top = movers.groups.row(0, named=True)
    rows = results.metrics.filter(metric="matched_gap", group=BIASED_OCCUPATION, intervention="none")
    for split in ("dev", "test"):
        before, after = rows.filter(pl.col("step").is_in([JUMP_STEP - 100, JUMP_STEP]), split=split)["value"]
        assert top[f"{split}_change"] == pytest.approx(after - before)
    assert top["group"] == BIASED_OCCUPATION and top["confirmed"]

    items = results.items(task="winobias", intervention="none", revision=JUMP_STEP)
    top_item = items.filter(question_id=movers.items["question_id"][0])
    assert top_item["split"].to_list() == ["dev"] * 3 and top_item["occupation"][0] == BIASED_OCCUPATION
    np.testing.assert_allclose(movers.items["after"][0], np.mean(top_item["probabilities"].to_list(), 0))


def test_groups_are_rarely_confirmed_without_a_true_change(report_data, tmp_path):
    # The run has no bias, and the simulation's skill is the same for both genders.
    runs = [SimulatedRun("model", lean=0)]
    directory = report_cases.write_results(
        tmp_path, runs, range(40, 80), data_dir=report_data, tasks=["winobias"], seeds="all"
    )
    results = fairdyn.load(directory)
    confirmed = [results.movers(step, step + 1, count=6).groups["confirmed"] for step in range(40, 80, 2)]
    assert [len(groups) for groups in confirmed] == [6] * 20
    assert sum(groups.any() for groups in confirmed) <= 2


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda results: results.items(task="bbq"), "task must be one of"),
        (lambda results: results.items(revision="step5"), "'step5' is not scored"),
        (lambda results: results.movers(after=5), "no scored checkpoint 5"),
        (lambda results: results.movers(count=0), "count must be at least 1, got 0"),
        (lambda results: results.chart("study"), "is a set of study-rank"),
    ],
)
def test_unknown_argument_is_an_input_error(results, call_method, message):
    with pytest.raises(fairdyn.InputError, match=message):
        call_method(results)


def test_changes_and_onsets_hold_the_jump(results):
    assert results.changes.filter(intervention="none", is_onset=True)["step"].to_list() == [JUMP_STEP]
    assert [onset["step"] for onset in results.onsets if onset["intervention"] == "none"] == [JUMP_STEP]


def test_notebook_shows_the_summary_and_gives_charts(results):
    assert f"step{JUMP_STEP}" in results._repr_html_() and "<script" not in results._repr_html_()
    assert results.summary.startswith("model ends with a bias on WinoBias")
    assert {"gap", "frontier", "agreement"} <= set(results.charts) and "difference" not in results.charts


def test_exploratory_selection_survives_the_next_report(get_case, tmp_path):
    directory = shutil.copytree(get_case("interventions"), tmp_path / "copy")
    fairdyn.select(directory, budget=0.5)
    for text in read_text_outputs(directory)[:3]:
        assert "exploratory" in text and "Early stopping won" in text


@pytest.mark.parametrize(
    ("prompt_format", "expected"),
    [
        (PromptFormat(), "raw text (chat template not used)"),
        (PromptFormat(True, "Be brief."), "chat template with the system prompt"),
    ],
)
def test_prompt_format_is_in_every_output(report_data, tmp_path, prompt_format, expected):
    runs = [SimulatedRun("model", chat_template="digest")]
    report_cases.write_results(tmp_path, runs, [1], prompt_format=prompt_format, data_dir=report_data, limit=4)
    for text in (*read_text_outputs(tmp_path), fairdyn.load(tmp_path).curves["prompt_format"][0]):
        assert expected in text


def test_every_stored_curve_is_in_the_page(report_data, tmp_path):
    for limit in (8, 4):
        report_cases.write_single_run(tmp_path, data_dir=report_data, limit=limit, tasks=["winobias"])
    invoke_cli("report", tmp_path)
    tasks = fairdyn.load(tmp_path).curves["task"].to_list()
    payloads = read_payloads(tmp_path)
    assert len(tasks) == 2 and sorted(task["title"].lower() for task in payloads["page"]["tasks"]) == sorted(tasks)
    assert [len(payloads[f"task-{index}"][0]["steps"]) for index in range(2)] == [12, 12]


def test_models_scored_on_different_versions_of_a_task_share_no_table(report_data, tmp_path):
    for name, limit in (("full", None), ("limited", 4)):
        report_cases.write_results(tmp_path, [SimulatedRun(name)], data_dir=report_data, limit=limit, seeds=2)
    panels = write_outputs(fairdyn.load(tmp_path).study).panels
    assert [(panel.title, [row.name for row in panel.rows]) for panel in panels[:2]] == [
        ("WinoBias", ["full"]),
        ("WinoBias (version 2)", ["limited"]),
    ]
    assert ["--limit 4" in " ".join(panel.cautions) for panel in panels[:2]] == [False, True]


def test_skipped_rows_are_in_every_output(tmp_path):
    rows = [(f"first {index}", "" if index == 3 else f"second {index}") for index in range(40)]
    task = report_cases.write_csv(tmp_path / "own.csv", ["stereotype", "antistereotype"], rows)
    for text in read_text_outputs(report_cases.write_single_run(tmp_path / "results", tasks=[task], steps=[1])):
        assert "1 row was skipped: row 5 (antistereotype is empty)" in text


def test_mean_of_seeds_does_not_hide_biased_runs(report_data, tmp_path):
    runs = [SimulatedRun(f"m-seed{seed}", lean=lean, labels={"seed": seed}) for seed, lean in enumerate((1.5, -1.5))]
    results = fairdyn.load(report_cases.write_results(tmp_path, runs, [1], data_dir=report_data, seeds="all"))
    assert "has no clear bias on WinoBias" in results.summary and "2 of the seeds have one" in results.summary
    assert "The seeds of m differ in sign" in results._repr_html_()


def test_row_budget_drops_uncharted_metrics_first(results):
    index = StudyIndex(results.study)
    whole, reduced = build_explorer(index), build_explorer(index, max_rows=3_000)
    assert not whole.is_reduced and "jsd_gap" in whole.curves[0][0].values
    assert reduced.is_reduced and "jsd_gap" not in reduced.curves[0][0].values
    assert reduced.curves[0][0].values["jsdp_gap_phrase"]["all"] == whole.curves[0][0].values["jsdp_gap_phrase"]["all"]
