"""Format-1 histories whose earlier results the first release hid, and their continuation in format 2."""

import json

import pytest

from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.support.training_runs import SimulatedTraining, read_steps, sweep, write_task

FORMAT_1_CHECKPOINT_FIELDS = ["model", "revision", "step", "origin", "commit", "architecture", "tokenizer"]


def convert_to_format_1(out):
    """Rewrite the run records as the first release wrote them: one name for a directory, and no lineage."""
    for path in out.glob("runs/*.json"):
        record = json.loads(path.read_text())
        checkpoints = [
            {name: checkpoint[name] for name in FORMAT_1_CHECKPOINT_FIELDS}
            | {"model": checkpoint["origin"].rpartition("/")[2], "weights": [checkpoint["weights"][0][:3]]}
            for checkpoint in record["checkpoints"]
        ]
        tasks = {
            task["name"]: {"key": task["key"], "requests": task["requests"]["causal"], "classifies": False}
            for task in record["tasks"]
        }
        header = {name: record[name] for name in ("id", "started", "job", "precision", "versions")}
        path.write_text(json.dumps(header | {"tasks": tasks, "checkpoints": checkpoints}))
    (out / "fairdyn.json").write_text('{"format": 1}')


@pytest.mark.parametrize("new_steps", [[10], [5, 15]])
def test_retrained_run_is_a_second_curve(task, out, tmp_path, new_steps):
    training = SimulatedTraining(tmp_path / "run").train(10, 20)
    sweep(training.directory, task, out)
    training.delete(10, 20)
    sweep(SimulatedTraining(tmp_path / "run").train(*new_steps).directory, task, out)
    convert_to_format_1(out)
    assert read_steps(out) == {("run", "pairs"): [10, 20], ("run (2)", "pairs"): new_steps}


def test_later_steps_and_disjoint_revisions_continue_the_curve(task, out, tmp_path):
    training = SimulatedTraining(tmp_path / "run").train(10, 20)
    for revisions in ("20", "10"):
        sweep(training.directory, task, out, revisions=revisions)
    sweep(training.train(30).delete(10, 20).directory, task, out)
    convert_to_format_1(out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}


def test_resumed_callback_is_one_curve(task, out, tmp_path):
    training = SimulatedTraining(tmp_path / "run", 1).start_callback(task, out).train(4, score_steps=[2, 4, 6])
    training.resume(4).start_callback(task, out).train(score_steps=[6, 8])
    convert_to_format_1(out)
    (curve,) = Catalog(Store(out)).curves
    assert [entry.checkpoint.step for entry in curve.scored] == [0, 2, 4, 6, 8]
    assert [entry.checkpoint.step for entry in curve.abandoned] == [6]


def test_equally_named_directories_and_task_files_are_all_shown(out, tmp_path):
    for name in ("age", "gender"):
        run = SimulatedTraining(tmp_path / name / "run").train(10).directory
        sweep(run, write_task(tmp_path / name / "test.csv", subject=name), out)
    convert_to_format_1(out)
    assert read_steps(out) == {("run", "age/test"): [10], ("gender/run", "gender/test"): [10]}


def test_sweep_continues_a_format_1_curve_and_marks_the_new_format(task, out, tmp_path):
    training = SimulatedTraining(tmp_path / "run").train(10, 20)
    sweep(training.directory, task, out)
    convert_to_format_1(out)
    assert sweep(training.train(30).delete(10).directory, task, out) == ["checkpoint-30"]
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}
    assert [run.format for run in Store(out).read_runs()] == [1, 2]
    assert json.loads((out / "fairdyn.json").read_text()) == {"format": 2}
