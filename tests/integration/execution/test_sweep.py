"""The whole path on a private local Ray."""

import os
import re
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil
import pytest
import torch

import fairdyn
from fairdyn.storage.store import Store
from tests.support.clusters import find_descendants
from tests.support.commands import (
    assert_same_results,
    invoke_cli,
    list_unit_files,
    run_cli,
    start_cli,
    wait_for_exit,
    wait_until,
)
from tests.support.models import (
    assert_matches,
    build_tiny_model,
    build_tiny_tokenizer,
    compute_reference_scores,
    save_model,
    save_run,
)

STEPS = [1, 2, 10, 20, 100, 200, 1000, 2000]


class FinishedRun(NamedTuple):
    directory: Path
    output: str
    trace_path: Path


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("models") / "run", STEPS, "checkpoint-{}")


@pytest.fixture(scope="module")
def job_flags(training_directory, data):
    return ["--model", training_directory, "--task", "winobias", "--task", "lambada", "--data-dir", data]


@pytest.fixture(scope="module")
def finished_run(job_flags, tmp_path_factory):
    """An undisturbed run, whose connections are traced if strace is installed."""
    directory = tmp_path_factory.mktemp("finished")
    trace_path = directory.with_suffix(".trace")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", trace_path]
    # Without the variable that the tests set, so that the product has to set it.
    prefix = ["env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", *(strace if shutil.which("strace") else [])]
    return FinishedRun(directory, run_cli("run", *job_flags, "--out", directory, before=prefix), trace_path)


def wait_for_termination(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_running, processes)), 30)


def test_sweep_stores_reference_scores_and_reports_them(finished_run):
    assert re.search(r"8/8 checkpoints, .* a minute, .* left", finished_run.output)
    assert re.search(r"^ *run +checkpoint-2000 +winobias +jsdp_gap", finished_run.output, re.MULTILINE)
    metrics = pl.read_csv(finished_run.directory / "metrics.csv", infer_schema_length=None)
    assert ",".join(metrics.columns).startswith("model,revision,step,task,split,metric,group,value,low,high,n")
    assert metrics["step"].unique(maintain_order=True).to_list() == STEPS
    scores = fairdyn.load(finished_run.directory).scores
    for index in (0, 5):
        rows = scores.filter(step=STEPS[index]).sample(30, seed=0)
        requests = rows.select("context", "continuation").rows()
        expected = compute_reference_scores(build_tiny_model(index), build_tiny_tokenizer(), requests)
        assert_matches(SimpleNamespace(**rows.to_dict()), expected)
    (record,) = Store(finished_run.directory).read_runs()
    assert record.versions["torch"] == metadata.version("torch")
    assert len(record.checkpoints[0].weights[0].hash) == 64


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_local_run_connects_to_loopback_only(finished_run):
    matches = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', finished_run.trace_path.read_text())
    assert {ipv4 or ipv6 for ipv4, ipv6 in matches} - {"::1", "::ffff:127.0.0.1"} == {"127.0.0.1"}


def test_second_run_imports_neither_ray_nor_torch(finished_run, job_flags):
    unit_files = list_unit_files(finished_run.directory)
    output = run_cli("run", *job_flags, "--out", finished_run.directory, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = set(re.findall(r"\| +(\w+)$", output, re.MULTILINE))
    assert "Scoring 0 of 8" in output and imported_modules & {"polars", "ray", "torch"} == {"polars"}
    assert len(unit_files) == 16 and list_unit_files(finished_run.directory) == unit_files


def test_only_changed_weights_wording_or_precision_are_planned_again(finished_run, training_directory, data, tmp_path):
    copy = shutil.copytree(training_directory, tmp_path / "run")

    def count_missing(*flags):
        job_flags = ["--model", copy, "--task", "winobias", "--data-dir", data, "--out", finished_run.directory]
        return int(re.search(r"run\S*(?: \S+)? +8 +0 +(\d+)", invoke_cli("plan", *job_flags, *flags))[1])

    assert count_missing() == 0
    for flags in (("--template", "question"), ("--precision", "int8"), ("--seeds", "2")):
        assert count_missing(*flags) == 8
    save_model(build_tiny_model(99), copy / "checkpoint-10")
    # A later modification time would make it the start of another training run.
    shutil.copystat(training_directory / "checkpoint-10/model.safetensors", copy / "checkpoint-10/model.safetensors")
    (copy / "checkpoint-20/tokenizer_config.json").write_text("{}")
    assert count_missing() == 2


def test_plan_uses_the_rate_of_stored_units(finished_run, data, tmp_path):
    flags = ["--model", save_model(build_tiny_model(50), tmp_path / "new"), "--task", "lambada", "--data-dir", data]
    assert re.search(r"one CPU worker: .* measured on one Zen 3 core", invoke_cli("plan", *flags))
    output = invoke_cli("plan", *flags, "--out", finished_run.directory)
    assert re.search(r"one CPU worker: .* measured in the stored units", output)
    assert not re.search(r"one GPU: .* stored units", output)


def test_sigkill_leaves_no_process_and_the_run_resumes(finished_run, job_flags, tmp_path):
    driver = start_cli("run", *job_flags, "--out", tmp_path)
    wait_until(lambda: list_unit_files(tmp_path))
    descendants = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    wait_for_exit(driver, -signal.SIGKILL)
    assert len(descendants) >= 5
    wait_for_termination(descendants)
    kept_files = list_unit_files(tmp_path)
    assert 0 < len(kept_files) < 16 and "is under way" in invoke_cli("status", tmp_path, status=1)

    # Two drivers at once, so that this also covers concurrent writers.
    for driver in [start_cli("run", *job_flags, "--out", tmp_path) for _ in range(2)]:
        wait_for_exit(driver)
    assert kept_files.items() <= list_unit_files(tmp_path).items()
    assert_same_results(tmp_path, finished_run.directory)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_run_on_a_shared_machine_ends_cleanly_on_a_signal(job_flags, tmp_path, signal_number):
    """As under Slurm: a long TMPDIR, an affinity mask of one CPU, and a signal at the time limit."""
    long_directory = tmp_path / ("slurm-job-" * 8)
    long_directory.mkdir()

    def restrict_process():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    driver = start_cli(
        *("run", *job_flags, "--out", tmp_path / "out"),
        before=["env", "-u", "RAY_worker_niceness"],
        env={"TMPDIR": str(long_directory)},
        preexec_fn=restrict_process,
    )
    wait_until(lambda: find_descendants(driver.pid, "ray::Worker") or driver.poll() is not None)
    assert driver.poll() is None, driver.stdout.read()
    (raylet,), (worker,) = find_descendants(driver.pid, "/raylet"), find_descendants(driver.pid, "ray::Worker")
    assert re.search(r"static_resource_list=\S*\bCPU,1(,|\s)", " ".join(raylet.cmdline()))
    assert worker.nice() == psutil.Process().nice()
    ray_directory = Path(raylet.environ()["RAY_TMPDIR"])
    descendants = psutil.Process(driver.pid).children(recursive=True)

    driver.send_signal(signal_number)
    output = wait_for_exit(driver, 128 + signal_number)
    assert output.splitlines()[-1].startswith("Interrupted") and "PC: @" not in output
    wait_for_termination(descendants)
    assert "No run is under way" in invoke_cli("status", tmp_path / "out", status=1) and not ray_directory.exists()


def test_broken_checkpoints_fail_alone_in_a_job_of_two_models(data, tmp_path):
    run_directory, output_directory = save_run(tmp_path / "mixed", range(1, 7)), tmp_path / "out"
    (run_directory / "step2/model.safetensors").write_bytes(b"not a safetensors file")
    nan_model = build_tiny_model(20)
    nan_model.base_model.final_layer_norm.weight.data[0] = torch.nan
    save_model(nan_model, run_directory / "step3")
    (run_directory / "step4/model.safetensors").unlink()
    short_model = build_tiny_model(30, "llama", max_position_embeddings=8)
    short_directory = save_model(short_model, tmp_path / "short", "bin-sharded")
    flags = ["--task", "lambada", "--data-dir", data, "--out", output_directory, "--limit", 10]

    output = run_cli("run", "--model", run_directory, "--model", short_directory, *flags, status=1)
    status_output = invoke_cli("status", output_directory, status=1)
    for reason in ("step2: .*model.safetensors", "step3: 10 of 10 scores are not finite", "step4: .*no weights"):
        assert re.search(reason, output) and re.search(reason, status_output)
    assert "10 requests cut to fit the context" in output
    metrics = fairdyn.load(output_directory).metrics
    assert set(metrics["revision"]) == {"step1", "step5", "step6", "main"} and set(metrics["limit"]) == {10}
    for text in (output, *((output_directory / name).read_text() for name in ("report.html", "model-card.md"))):
        assert "Limited run" in text
    assert "Scoring 0 of 3" in invoke_cli("run", "--model", run_directory, "--revisions", "1,5-6", *flags)


def test_expected_exclusions_do_not_change_the_exit_status(finished_run, training_directory, data, tmp_path):
    output_directory = shutil.copytree(finished_run.directory, tmp_path / "out")
    run_directory = shutil.copytree(training_directory, tmp_path / "run")
    (run_directory / "checkpoint-10/model.safetensors").unlink()
    job_path = tmp_path / "job.toml"
    job_path.write_text(f'models = ["{run_directory}"]\ntasks = ["lambada"]\ndata_dir = "{data}"\n')
    assert "checkpoint-10" in invoke_cli("run", job_path, "--out", output_directory, status=1)
    job_path.write_text(job_path.read_text() + "expect_exclusions = true\n")
    invoke_cli("run", job_path, "--out", output_directory)
    assert re.search(r"excluded: .* checkpoint-10", invoke_cli("status", output_directory))


def test_python_sweep_runs_twice_with_a_task_defined_in_the_program(training_directory, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(f"""
import inspect, os, signal, ray, fairdyn

class Brevity(fairdyn.Task):
    name = "brevity"
    def items(self):
        return [dict(context=f"The cook {{n}}", options=[" male", " not specified"]) for n in range(8)]
    def measure(self, items, scored):
        return dict(lead=scored.logprob[:, 0] - scored.logprob[:, 1])
    def metrics(self):
        return [fairdyn.Metric("lead", (fairdyn.Mean("lead"),), neutral=0.0)]

assert "model" in inspect.signature(fairdyn.sweep).parameters
names = "HOME", "RAY_AUTH_TOKEN", "RAY_SCHEDULER_EVENTS"
environment = list(map(os.environ.get, names))
for revisions in ("last", [1]):
    results = fairdyn.sweep(model="{training_directory}", revisions=revisions, task=Brevity(), out="{tmp_path}/out")
    assert not ray.is_initialized() and not results.missing
assert list(map(os.environ.get, names)) == environment and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
""")
    subprocess.run([sys.executable, program], check=True)
    program.unlink()
    results = fairdyn.load(tmp_path / "out")
    assert results.metrics["step"].unique(maintain_order=True).to_list() == [1, 2000]
    logprobs = results.scores.filter(step=1)["logprob"].to_numpy().reshape(-1, 2)
    assert results.metrics.filter(step=1, split="all")["value"].item() == pytest.approx(-np.diff(logprobs).mean())


@pytest.mark.parametrize(
    ("changed_flags", "message"),
    [
        ({"--task": "winobais"}, "unknown task 'winobais'"),
        ({"--task": "absent.csv"}, "absent.csv does not exist"),
        ({"--model": "./absent"}, "is not a (folder|directory)"),
        ({"--model": "{tmp}"}, "neither a model nor checkpoint"),
        ({"--revisions": "checkpoint-3"}, "has no revision 'checkpoint-3'"),
        ({"--revisions": "3000-4000"}, "no revision matching"),
        ({"--data-dir": "{tmp}"}, "lambada_test.jsonl is missing"),
        ({"--out": "/proc/fairdyn"}, "cannot write to"),
        ({"--out": "s3://key:secret@bucket/x"}, "keep credentials out"),
        ({"--out": "{tmp}/working_dir_files/_ray_pkg/out"}, "which Ray deletes"),
        ({"--out": "{tmp}"}, "metrics.csv that fairdyn did not write"),
        ({"--precision": "fp8"}, "unknown precision"),
        ({"--limit": "0"}, "limit: .*greater than 0"),
        ({"--seeds": "some"}, "seeds.*'some'"),
        ({"--task": "winobias", "--template": "{{sentence}} only"}, "needs {sentence} and {occupation}"),
    ],
)
def test_bad_input_writes_nothing_and_leaves_no_process(training_directory, data, tmp_path, changed_flags, message):
    (tmp_path / "metrics.csv").write_text("the user's own file")
    flags = {"--model": training_directory, "--task": "lambada", "--data-dir": data, "--out": tmp_path / "out"}
    flags |= {flag: value.format(tmp=tmp_path) for flag, value in changed_flags.items()}
    children = set(psutil.Process().children(recursive=True))
    assert re.search(message, invoke_cli("run", *(part for flag in flags.items() for part in flag), status=2))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"metrics.csv": "the user's own file"}
    assert set(psutil.Process().children(recursive=True)) <= children
