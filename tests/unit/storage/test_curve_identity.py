"""Which checkpoints share a curve, after sequences of training, sweeps and callbacks into one results directory."""

import dataclasses
import shutil

import pytest

from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.support.training_runs import (
    SimulatedTraining,
    read_abandoned_steps,
    read_steps,
    read_weights_id,
    sweep,
    write_checkpoint,
    write_task,
)


@pytest.mark.parametrize("logging_steps", [None, 1])
def test_later_checkpoints_extend_the_curve(run, task, out, logging_steps):
    training = SimulatedTraining(run, logging_steps).train(0, 10, 20)
    sweep(run, task, out)
    training.train(30, 40).delete(0, 10)
    assert sweep(run, task, out) == ["checkpoint-30", "checkpoint-40"]
    assert read_steps(out) == {("run", "pairs"): [0, 10, 20, 30, 40]}


def test_disjoint_revisions_of_one_directory_share_a_curve(run, task, out):
    SimulatedTraining(run).train(10, 20, 30, 40)
    for revisions in ("20", "40", "10,30"):
        sweep(run, task, out, revisions=revisions)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30, 40]}


@pytest.mark.parametrize("name", [None, "run"])
@pytest.mark.parametrize("new_steps", [[5, 15, 25], [10, 20]])
def test_retraining_starts_a_second_curve(run, task, out, new_steps, name):
    SimulatedTraining(run).train(10, 20, 50)
    sweep(run, task, out, name=name)
    shutil.rmtree(run)
    SimulatedTraining(run).train(*new_steps)
    for _ in range(2):
        sweep(run, task, out, name=name)
        assert read_steps(out) == {("run", "pairs"): [10, 20, 50], ("run (2)", "pairs"): new_steps}
    assert [notice.model for notice in Catalog(Store(out)).notices] == ["run (2)"]


def test_retraining_under_one_seed_shares_step_0_only(run, task, out):
    training = SimulatedTraining(run)
    initial_weights = training.weights
    training.train(0, 10)
    sweep(run, task, out)
    shutil.rmtree(run)
    SimulatedTraining(run, initial_weights=initial_weights).train(0, 15)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [0, 10], ("run (2)", "pairs"): [0, 15]}


def test_training_log_links_checkpoints_across_a_rotation_gap(run, task, out):
    training = SimulatedTraining(run, 4).train(10, 20)
    sweep(run, task, out)
    training.train(30, 40).delete(10, 20)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30, 40]}


def test_unprovable_continuation_is_kept_apart_until_name_settles_it(run, task, out, caplog):
    training = SimulatedTraining(run).train(10, 20)
    sweep(run, task, out)
    training.train(30, 40).delete(10, 20)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20], ("run (2)", "pairs"): [30, 40]}
    assert "pass --name 'run'" in caplog.text
    assert sweep(run, task, out, name="run") == []
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30, 40]}


def test_sweep_after_resuming_from_an_earlier_step_marks_the_abandoned_steps(run, task, out):
    training = SimulatedTraining(run, 1).train(10, 20, 30, 40)
    sweep(run, task, out)
    training.resume(20).train(30)
    for _ in range(2):  # checkpoint-40 is still on disk
        sweep(run, task, out)
        assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}
        assert read_abandoned_steps(out) == [30, 40]


def test_resumed_callback_continues_its_curve_and_marks_the_abandoned_steps(run, task, out):
    training = SimulatedTraining(run, 1).start_callback(task, out).train(10, score_steps=range(2, 15, 2))
    training.resume(10).start_callback(task, out).train(score_steps=[12, 14, 16])
    assert read_steps(out) == {("run", "pairs"): list(range(0, 17, 2))}
    (curve,) = Catalog(Store(out)).curves
    assert [entry.checkpoint.revision for entry in curve.abandoned] == [
        "checkpoint-12 (abandoned)",
        "checkpoint-14 (abandoned)",
    ]
    assert read_weights_id(Store(out), curve.entries[-2]) == training.live_weights[-2].id


def test_callback_reports_a_resume_that_did_not_restore_the_weights(run, task, out, caplog):
    training = SimulatedTraining(run, 1).start_callback(task, out).train(4, score_steps=[4])
    training.start_callback(task, out)
    assert caplog.text == ""
    training.weights = dataclasses.replace(training.weights, id=0)
    training.start_callback(task, out)
    assert "resumes at step 4 with other weights" in caplog.text
    assert (read_steps(out), read_abandoned_steps(out)) == ({("run", "pairs"): [0, 4]}, [4])


def test_restarted_callback_starts_a_second_curve(run, task, out):
    SimulatedTraining(run, 1).start_callback(task, out).train(score_steps=[2, 4])
    SimulatedTraining(run, 1).start_callback(task, out).train(score_steps=[3])
    assert read_steps(out) == {("run", "pairs"): [0, 2, 4], ("run (2)", "pairs"): [0, 3]}


def test_sweep_adds_tasks_to_the_model_of_a_callback(run, task, out, tmp_path):
    SimulatedTraining(run, 1).start_callback(task, out).train(4, 8, score_steps=[3, 6, 8])
    sweep(run, [write_task(tmp_path / "other.csv", subject="cook"), task], out)
    assert read_steps(out) == {
        ("run", "pairs"): [0, 3, 6, 8],
        ("run", "other"): [4, 8],
        ("run", "pairs [saved checkpoints]"): [4, 8],
    }


def test_renamed_parent_keeps_the_scores_of_rotated_checkpoints(run, task, out, tmp_path):
    training = SimulatedTraining(run).train(10, 20, 30)
    sweep(run, task, out)
    training.train(40).delete(10, 20)
    run.parent.rename(tmp_path / "renamed")
    sweep(tmp_path / "renamed/run", task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30, 40]}


def test_branch_in_another_directory_is_a_model_of_its_own(run, task, out, tmp_path):
    training = SimulatedTraining(run, 1).train(10, 20)
    sweep(run, task, out)
    shutil.rmtree(run)
    training.directory = tmp_path / "branch"
    sweep(training.resume(10).train(15).directory, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20], ("branch", "pairs"): [15]}


def test_overwritten_single_model_is_a_second_model(run, task, out):
    for weights_id in (1, 2):
        sweep(write_checkpoint(run, weights_id), task, out)
    assert read_steps(out) == {("run", "pairs"): [None], ("run (2)", "pairs"): [None]}


@pytest.mark.parametrize("saves_final_again", [True, False])
def test_extended_training_abandons_the_earlier_final_model(run, task, out, saves_final_again):
    training = SimulatedTraining(run).train(10)
    write_checkpoint(run / "checkpoint-final", -1)
    sweep(run, task, out)
    shutil.rmtree(run / "checkpoint-final")
    training.train(20)
    if saves_final_again:
        write_checkpoint(run / "checkpoint-final", -2)
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, None] if saves_final_again else [10, 20]}
    assert read_abandoned_steps(out) == [None]


def test_repaired_checkpoint_joins_its_curve(run, task, out):
    SimulatedTraining(run).train(10, 20, 30)
    (run / "checkpoint-20/model.safetensors").rename(run.parent / "weights")
    sweep(run, task, out)
    assert [revision for _, revision, _ in Catalog(Store(out)).list_missing()] == ["checkpoint-20"]
    (run.parent / "weights").rename(run / "checkpoint-20/model.safetensors")
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30]}
    assert Catalog(Store(out)).list_missing() == []


@pytest.mark.parametrize("file_name", ["model.safetensors", "config.json"])
def test_scored_checkpoint_stays_when_one_of_its_files_is_deleted(run, task, out, file_name):
    SimulatedTraining(run).train(10, 20)
    sweep(run, task, out)
    (run / "checkpoint-10" / file_name).unlink()
    sweep(run, task, out)
    assert read_steps(out) == {("run", "pairs"): [10, 20]}
    assert Catalog(Store(out)).list_missing() == []


def test_expected_exclusions_are_not_missing(run, task, out):
    SimulatedTraining(run).train(10, 20)
    (run / "checkpoint-10/model.safetensors").unlink()
    sweep(run, task, out, expect_exclusions=True)
    catalog = Catalog(Store(out))
    assert [entry.state for entry in catalog.entries] == ["excluded", "done"]
    assert catalog.list_missing() == []


def test_shared_base_is_step_0_of_both_runs_and_does_not_link_them(run, task, out, tmp_path):
    base = write_checkpoint(tmp_path / "base-model", 0)
    for step in (10, 20):
        shutil.rmtree(run, ignore_errors=True)
        SimulatedTraining(run).train(step)
        sweep(run, task, out, base=base)
    assert read_steps(out) == {("run", "pairs"): [0, 10], ("run (2)", "pairs"): [0, 20]}
