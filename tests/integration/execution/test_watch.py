"""The watcher, polled by hand, with a driver that scores in this process."""

import shutil
import time

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import fairdyn
from fairdyn.execution.watch import CheckpointWatcher
from fairdyn.report.outputs import update_outputs
from fairdyn.storage.store import Store
from tests.support.commands import start_cli, wait_for_exit, wait_until
from tests.support.models import save_run
from tests.support.training_runs import SimulatedDriver, SimulatedTraining, build_plan, read_steps, write_task


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def training(tmp_path):
    (tmp_path / "run").mkdir()
    return SimulatedTraining(tmp_path / "run")


@pytest.fixture
def poll(training, out, tmp_path):
    """A function that polls once, and returns the number of new checkpoints."""
    plan = build_plan(training.directory, write_task(tmp_path / "pairs.csv"), out)
    watcher, driver = CheckpointWatcher(plan, quiet_seconds=0), SimulatedDriver(plan)
    return lambda: watcher.score_new_checkpoints(driver)


def read_metrics(out):
    return pl.read_csv(out / "metrics.csv", infer_schema_length=None)


def test_rotated_checkpoints_stay_on_one_curve(training, poll, out):
    assert poll() == 0
    training.train(10)
    assert (poll(), poll()) == (1, 0)
    training.train(20).delete(10)
    assert poll() == 1
    assert read_steps(out) == {("run", "pairs"): [10, 20]}


def test_checkpoint_that_completes_after_a_later_one_joins_the_curve(training, poll, out):
    training.train(10, 20)
    weights = training.directory / "checkpoint-10/model.safetensors"
    content = weights.read_bytes()
    weights.write_bytes(content[:-1])
    assert poll() == 1
    time.sleep(2.1)  # longer than the pause that separates a restart from a copy
    weights.write_bytes(content)
    assert poll() == 1
    assert read_steps(out) == {("run", "pairs"): [10, 20]}


@pytest.mark.parametrize(("first_step", "deletes"), [(5, True), (10, True), (25, True), (5, False), (10, False)])
def test_restarted_training_is_a_second_curve(training, poll, out, first_step, deletes):
    training.train(10, 20)
    poll()
    if deletes:
        shutil.rmtree(training.directory)
        poll()
    restarted = SimulatedTraining(training.directory)
    for step in (first_step, 30):
        restarted.train(step)
        assert poll() == 1
    assert read_steps(out) == {("run", "pairs"): [10, 20], ("run (2)", "pairs"): [first_step, 30]}
    assert set(read_metrics(out)["model"]) == {"run", "run (2)"}


def test_new_checkpoint_is_analyzed_without_reading_the_stored_ones(training, poll, out, monkeypatch):
    training.train(*range(1, 61))
    poll()
    read_keys, read_unit = set(), Store.read_unit
    monkeypatch.setattr(Store, "read_unit", lambda store, key: read_keys.add(key) or read_unit(store, key))
    for step in (61, 62):
        training.train(step)
        poll()
    assert len(read_keys) == 2
    appended = read_metrics(out).drop("band_low", "band_high")
    assert appended["step"].unique().sort().to_list() == list(range(1, 63))

    training.train(63)  # the units have grown by 5%, so all outputs are rewritten
    poll()
    assert len(read_keys) == 63
    assert_frame_equal(read_metrics(out).filter(pl.col("step") < 63).select(appended.columns), appended)
    assert len(list(out.glob("runs/*.json"))) == 2
    assert fairdyn.load(out).missing == []


def test_report_by_another_process_does_not_duplicate_rows(training, poll, out, monkeypatch):
    training.train(*range(1, 61))
    poll()
    score = SimulatedDriver.score
    monkeypatch.setattr(SimulatedDriver, "score", lambda *arguments: (score(*arguments), update_outputs(Store(out))))
    training.train(61)
    poll()
    metrics = read_metrics(out)
    assert len(metrics.filter(step=61)) == len(metrics.filter(step=60)) > 0


def test_watch_command_skips_a_half_written_checkpoint_until_it_is_complete(data, tmp_path, out):
    run = save_run(tmp_path / "live", [1, 2], "checkpoint-{}")
    weights = run / "checkpoint-2/model.safetensors"
    content = weights.read_bytes()
    weights.write_bytes(content[: len(content) // 2])
    job = ["--model", run, "--task", "lambada", "--data-dir", data, "--out", out]
    process = start_cli("run", *job, "--watch", "--watch-seconds", 10)
    wait_until((out / "report.html").exists)
    steps_before = read_steps(out)
    weights.write_bytes(content)
    shutil.rmtree(run / "checkpoint-1")
    wait_for_exit(process)
    assert steps_before == {("live", "lambada"): [1]}
    assert set(read_metrics(out).select("model", "step").rows()) == {("live", 1), ("live", 2)}
