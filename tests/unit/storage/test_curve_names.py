"""The names of curves that differ in directory, task version or scoring settings."""

import json
import shutil

import pytest

from fairdyn.core.errors import InputError
from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.support.training_runs import (
    CONFIG,
    SimulatedTraining,
    read_steps,
    sweep,
    write_checkpoint,
    write_task,
)


def test_another_limit_keeps_the_scores_of_rotated_checkpoints(run, task, out):
    training = SimulatedTraining(run).train(10, 20, 30)
    sweep(run, task, out)
    training.delete(10)
    sweep(run, task, out, limit=2)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30], ("run", "pairs [limit 2]"): [20, 30]}


def test_latest_of_two_equally_full_task_versions_has_the_plain_name(run, task, out):
    SimulatedTraining(run).train(10, 20)
    sweep(run, task, out, limit=2)
    sweep(run, task, out)
    assert set(read_steps(out)) == {("run", "pairs [limit 2]"), ("run", "pairs")}


def test_directories_with_one_name_each_appear_once(task, out, tmp_path):
    first = SimulatedTraining(tmp_path / "lr1/output")
    second = SimulatedTraining(tmp_path / "lr2/output", initial_weights=first.weights)
    directories = [first.train(0, 10).directory, second.train(0, 20).directory]
    for model in (*directories, directories, directories[::-1]):
        sweep(model, task, out)
    assert read_steps(out) == {("output", "pairs"): [0, 10], ("lr2/output", "pairs"): [0, 20]}


def test_deleted_directory_is_not_replaced_by_another_of_its_name(task, out, tmp_path):
    sweep(SimulatedTraining(tmp_path / "lr1/output").train(10).directory, task, out)
    shutil.rmtree(tmp_path / "lr1")
    sweep(SimulatedTraining(tmp_path / "lr2/output").train(20).directory, task, out)
    assert read_steps(out) == {("output", "pairs"): [10], ("lr2/output", "pairs"): [20]}


def test_name_with_a_colon_is_not_taken_for_a_stage(task, out, tmp_path):
    with_colon = SimulatedTraining(tmp_path / "run:warm").train(10).directory
    staged = write_checkpoint(tmp_path / "run/warm-step20", 0).parent
    for model in (with_colon, staged, with_colon, staged):
        sweep(model, task, out)
    assert read_steps(out) == {("run:warm", "pairs"): [10], (f"{tmp_path.name}/run:warm", "pairs"): [20]}


def test_one_name_for_two_directories_in_a_job_is_refused(task, out, tmp_path):
    models = [{"path": SimulatedTraining(tmp_path / name).train(1).directory, "name": "same"} for name in "ab"]
    with pytest.raises(InputError, match="have the same name, 'same'"):
        sweep(models, task, out)


def test_task_files_with_one_name_each_appear_once(run, out, tmp_path):
    SimulatedTraining(run).train(10)
    files = [write_task(tmp_path / group / "test.csv", subject=group) for group in ("age", "gender")]
    sweep(run, files[0], out)
    for task in (files[1], files, files[0]):
        sweep(run, task, out)
        assert read_steps(out) == {("run", "age/test"): [10], ("run", "gender/test"): [10]}


def test_edited_task_file_is_a_second_version(run, task, out):
    SimulatedTraining(run).train(10)
    sweep(run, task, out)
    old_key = Catalog(Store(out)).curves[0].task_key
    sweep(run, write_task(task, pair_count=5), out)
    assert set(read_steps(out)) == {("run", f"pairs [version {old_key[:6]}]"), ("run", "pairs")}


@pytest.mark.parametrize("revision", ["20", "40"])
def test_another_tokenizer_is_another_model(run, task, out, tmp_path, revision):
    SimulatedTraining(run).train(10, 20, 30, 40)
    tokenizer = tmp_path / "other"
    tokenizer.mkdir()
    (tokenizer / "tokenizer.json").write_text('{"other": 1}')
    sweep(run, task, out, revisions="10-30")
    sweep(run, task, out, revisions=revision, tokenizer=tokenizer)
    assert read_steps(out) == {("run", "pairs"): [10, 20, 30], ("run [tokenizer other]", "pairs"): [int(revision)]}


def test_edited_config_is_another_model(run, task, out):
    SimulatedTraining(run).train(10, 20)
    sweep(run, task, out)
    (run / "checkpoint-20/config.json").write_text(json.dumps(CONFIG | {"rope_theta": 5}))
    sweep(run, task, out, revisions="20")
    (plain, plain_steps), (edited, edited_steps) = read_steps(out).items()
    assert (plain[0], plain_steps, edited_steps) == ("run", [10, 20], [20])
    assert edited[0].startswith("run [config ")


def test_another_precision_is_another_model(run, task, out, tmp_path):
    SimulatedTraining(run).train(10, 20)
    sweep(run, [task, write_task(tmp_path / "other.csv", subject="cook")], out)
    sweep(run, task, out, precision="nf4")
    curves = Catalog(Store(out)).curves
    assert [(curve.model, curve.task, curve.spec.precision) for curve in curves] == [
        ("run", "pairs", "fp32"),
        ("run", "other", "fp32"),
        ("run [nf4]", "pairs", "nf4"),
    ]


def test_another_base_is_another_model(run, task, out, tmp_path):
    SimulatedTraining(run).train(10)
    for weights_id, name in enumerate(("wrong", "right")):
        sweep(run, task, out, base=write_checkpoint(tmp_path / name, -weights_id))
    assert read_steps(out) == {("run [base wrong]", "pairs"): [0, 10], ("run", "pairs"): [0, 10]}
