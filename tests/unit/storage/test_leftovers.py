"""Directories that hold checkpoints of two training runs, or of two branches of one."""

import itertools
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.training_runs import (
    SimulatedTraining,
    backdate_checkpoint,
    read_abandoned_steps,
    read_steps,
    sweep,
    write_checkpoint,
    write_task,
)


def test_leftovers_of_an_overwritten_run_stay_on_its_curve(run, task, out):
    SimulatedTraining(run).train(10, 20, 30, 40)
    sweep(run, task, out)
    training = SimulatedTraining(run).train(10)
    sweep(run, task, out)
    training.train(20)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30, 40], ("run (2)", "pairs"): [10, 20]}


def test_training_logs_separate_two_runs_in_one_listing(run, task, out):
    SimulatedTraining(run, 1).train(10, 20, 30, 40)
    SimulatedTraining(run, 1).train(10, 20)
    sweep(run, task, out)
    assert sorted(read_steps(out).values()) == [[10, 20], [30, 40]]


def test_logs_that_are_not_cumulative_do_not_split_a_run(run, task, out):
    for step in (10, 20, 30):
        write_checkpoint(run / f"checkpoint-{step}", step, [{"step": step, "loss": 1.0}])
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}


@pytest.mark.parametrize("is_last_swept_first", [False, True])
def test_unscored_leftovers_do_not_join_the_resumed_run(run, task, out, is_last_swept_first):
    training = SimulatedTraining(run, 1).start_callback(task, out).train(5, 7, 16, score_steps=[5])
    training.resume(5).train(8).start_callback(task, out).train(10, 20, score_steps=[10, 20])
    if is_last_swept_first:
        sweep(run, task, out, revisions="5,8,10,20")
    sweep(run, task, out)
    assert read_steps(out) == {
        ("run", "pairs"): [0, 5, 8, 10, 20],
        ("run", "pairs [saved checkpoints]"): [5, 8, 10, 20],
        ("run (2)", "pairs"): [7, 16],
    }


def test_save_times_separate_two_runs_without_logs(run, task, out, caplog):
    SimulatedTraining(run, is_slow=True).train(10, 20, 50)
    training = SimulatedTraining(run, is_slow=True).train(5, 15, 25)
    for _ in range(2):
        sweep(run, task, out)
        assert read_steps(out) == {("run", "pairs"): [10, 20, 50], ("run (2)", "pairs"): [5, 15, 25]}
    assert "not saved in the order of their steps" in caplog.text
    training.train(60)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 50], ("run (2)", "pairs"): [5, 15, 25, 60]}


def test_restart_after_a_sweep_does_not_continue_the_stored_run(run, task, out):
    training = SimulatedTraining(run, is_slow=True).train(10)
    sweep(run, task, out)
    training.train(20, 50)
    SimulatedTraining(run, is_slow=True).train(15, 25)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 50], ("run (2)", "pairs"): [15, 25]}


@pytest.mark.parametrize("is_swept_without_name", [False, True])
def test_name_joins_checkpoints_that_were_written_out_of_order(run, task, out, caplog, is_swept_without_name):
    SimulatedTraining(run).train(10, 20, 30)
    for step in (30, 10, 20):
        backdate_checkpoint(run / f"checkpoint-{step}")
    if is_swept_without_name:
        sweep(run, task, out)
        assert "pass --name 'run'" in caplog.text
    sweep(run, task, out, name="run")
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}


def test_logs_join_checkpoints_that_were_written_out_of_order(run, task, out):
    SimulatedTraining(run, 1).train(10, 20, 30)
    for step in (30, 10, 20):
        backdate_checkpoint(run / f"checkpoint-{step}")
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}


def test_copy_in_any_order_is_one_run(run, task, out, tmp_path):
    original = SimulatedTraining(tmp_path / "original", is_slow=True).train(10, 20, 30).directory
    for step in (30, 10, 20):
        shutil.copytree(original / f"checkpoint-{step}", run / f"checkpoint-{step}", copy_function=shutil.copy)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}


def test_step_0_that_was_added_after_training_joins_the_run(run, task, out):
    SimulatedTraining(run, is_slow=True).train(10, 20)
    write_checkpoint(run / "checkpoint-0", 0)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [0, 10, 20]}


@settings(max_examples=25)
@given(st.lists(st.sets(st.integers(1, 9), min_size=1, max_size=4), min_size=2, max_size=3))
def test_no_curve_mixes_restarts_that_left_a_later_step(step_sets):
    last_writers = {step: index for index, steps in enumerate(step_sets) for step in steps}
    remaining = [sorted(step for step in steps if last_writers[step] == index) for index, steps in enumerate(step_sets)]
    remaining = list(filter(None, remaining))
    assume(all(later[0] < earlier[-1] for earlier, later in itertools.pairwise(remaining)))
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for steps in step_sets:
            SimulatedTraining(root / "run", is_slow=True).train(*steps)
        sweep(root / "run", write_task(root / "pairs.csv"), root / "results")
        assert sorted(read_steps(root / "results").values()) == sorted(remaining)


@pytest.mark.parametrize("score_steps", [[], [8]])
def test_leftover_does_not_join_a_resumed_callback_that_has_saved_nothing(run, task, out, caplog, score_steps):
    training = SimulatedTraining(run, 1).start_callback(task, out).train(5, 7, score_steps=[5])
    training.resume(5).start_callback(task, out).train(score_steps=score_steps)
    sweep(run, task, out)
    assert read_steps(out) == {
        ("run", "pairs"): [0, 5, *score_steps],
        ("run", "pairs [saved checkpoints]"): [5],
        ("run (2)", "pairs"): [7],
    }
    assert "checkpoint-7 was saved before training last started or resumed" in caplog.text


def test_logs_override_the_times_of_a_file_server_whose_clock_is_behind(run, task, out):
    SimulatedTraining(run, 1, is_slow=True).start_callback(task, out).train(4, 8, score_steps=[4, 8])
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [0, 4, 8], ("run", "pairs [saved checkpoints]"): [4, 8]}


def test_callback_that_joins_another_run_midway_does_not_continue_the_stored_curve(run, task, out):
    SimulatedTraining(run, 1).start_callback(task, out).train(score_steps=[10])
    SimulatedTraining(run, 1).train(4).start_callback(task, out)
    assert read_steps(out) == {("run", "pairs"): [0, 10], ("run (2)", "pairs"): [4]}


@pytest.mark.parametrize("parent_name", ["parent", "renamed"])
def test_resume_without_the_callback_abandons_its_later_steps(run, task, out, tmp_path, parent_name):
    training = SimulatedTraining(run, 1).start_callback(task, out).train(5, score_steps=[5, 10])
    training.resume(5).train(8)
    sweep(run.parent.rename(tmp_path / parent_name) / "run", task, out)
    assert read_steps(out) == {("run", "pairs"): [0, 5], ("run", "pairs [saved checkpoints]"): [5, 8]}
    assert read_abandoned_steps(out) == [10]


def test_early_revision_of_a_copy_abandons_nothing(run, task, out, tmp_path):
    SimulatedTraining(run, 1).start_callback(task, out).train(5, 10, score_steps=[5, 10])
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copy)
    sweep(copy, task, out, revisions="5", name="run")
    assert read_steps(out) == {("run", "pairs"): [0, 5, 10], ("run", "pairs [saved checkpoints]"): [5]}
