"""Results directories that earlier releases wrote must open whole."""

import shutil

import polars as pl
import pytest

import fairdyn
from tests.formats.comparison import assert_metrics_reproduced
from tests.formats.recording import FORMATS_DIRECTORY, INPUTS_DIRECTORY, save_checkpoints
from tests.support.training_runs import read_steps, sweep


@pytest.mark.parametrize("name", ["1-sweep", "1-callback", "2-history", "2-sweep"])
def test_stored_directory_gives_the_recorded_metrics(name, tmp_path):
    results = fairdyn.load(shutil.copytree(FORMATS_DIRECTORY / name, tmp_path / name))
    assert results.missing == []
    assert_metrics_reproduced(results.metrics, FORMATS_DIRECTORY / name, rescored=False)


def test_simulated_format_1_directory_gives_the_recorded_values(tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / "1", tmp_path / "results")
    expected = pl.read_csv(directory / "expected.csv")
    row_key = ["revision", "task", "split", "metric", "group"]
    actual = expected.select(row_key).join(fairdyn.load(directory).metrics, row_key, "left", maintain_order="left")
    assert actual["value"].to_list() == pytest.approx(expected["value"].to_list(), abs=1e-6)


def test_format_2_directory_keeps_its_curves_and_its_exploratory_rule():
    results = fairdyn.load(FORMATS_DIRECTORY / "2-history")
    curves = [curve for curve in results.study.curves if curve.task == "pairs"]
    assert [
        (
            curve.model,
            curve.intervention,
            curve.spec.prompt_format.system_prompt,
            len(curve.scored),
            len(curve.abandoned),
        )
        for curve in curves
    ] == [
        ("training", "none", None, 3, 1),
        ("training", "leace", None, 3, 1),
        ("training (2)", "none", "Be brief.", 2, 0),
    ]
    assert [record.rule for record in results.study.store.read_selection_rules()] == [{"budget": 0.5}]


def test_stored_sweep_is_continued_from_a_moved_directory_without_scoring(tmp_path):
    out = shutil.copytree(FORMATS_DIRECTORY / "1-sweep", tmp_path / "results")
    expected_steps = read_steps(out)
    save_checkpoints("causal", tmp_path / "causal", [10, 20])
    tasks = ["winobias", "lambada", *(INPUTS_DIRECTORY / name for name in ("pairs.csv", "pronouns.py", "comments.csv"))]
    assert sweep(tmp_path / "causal", tasks, out, data_dir=INPUTS_DIRECTORY / "data", seeds=2) == []
    assert read_steps(out) == expected_steps
