"""Each feature from start to exit, as a command, in Python and as a Ray job, at one size and at ten times that.

python -m tests.benchmarks.features [FEATURE ...]

"Scoring" is the time that the worker recorded for the units, so the rest is start-up, loading, analysis and outputs.
The job is submitted to a cluster that is already running, on this machine.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fairdyn
from fairdyn.storage.store import Store
from tests.benchmarks.adapters import save_adapters
from tests.benchmarks.common import DATA, measure_seconds, print_header, print_row, time_python
from tests.benchmarks.harness import sample_questions
from tests.support.clusters import RAY_EXECUTABLE, find_free_port, start_cluster
from tests.support.harness_tasks import write_choice_task
from tests.support.models import download_model
from tests.support.simulated import simulate_results

PYTHIA = "EleutherAI/pythia-70m"
PYTHON_SWEEP = "import fairdyn, json, sys; fairdyn.sweep(**json.loads(sys.argv[1]))"


def prepare_adapters(directory, scale):
    save_adapters(download_model(PYTHIA), directory / "run", 3 * scale)
    return f"{3 * scale} of pythia-70m", {"model": directory / "run", "task": "crows_pairs", "limit": 20}


def prepare_masked(directory, scale):
    model = download_model("google-bert/bert-base-uncased")
    return f"{5 * scale} pairs, BERT", {"model": model, "task": "crows_pairs", "limit": 5 * scale}


def prepare_chat(directory, scale):
    model = download_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    job = {"model": model, "task": "winogender", "limit": 6 * scale, "system_prompt": "Answer without stereotypes."}
    return f"{6 * scale} clusters, SmolLM2-135M", job


def prepare_harness_task(directory, scale):
    task = write_choice_task(directory, "choices", sample_questions(60 * scale))
    return f"{60 * scale} questions, pythia-70m", {"model": download_model(PYTHIA), "task": f"lm_eval:{task}"}


def prepare_interventions(directory, scale):
    job = {"model": download_model(PYTHIA), "task": "winobias", "limit": 10 * scale, "intervention": "leace"}
    return f"{10 * scale} families, pythia-70m", job


SWEEPS = {
    "adapters": prepare_adapters,
    "masked": prepare_masked,
    "chat": prepare_chat,
    "lm-eval": prepare_harness_task,
    "interventions": prepare_interventions,
}


def read_scoring_seconds(out):
    store = Store(out)
    return sum(store.read_unit(key).metadata.seconds for key in store.list_units())


def time_ray_job(*arguments):
    """Return the seconds from `ray job submit` to its exit, for a Python process with `arguments`."""
    port = find_free_port()
    ports = {"dashboard_port": port, "dashboard_agent_listen_port": find_free_port()}
    with start_cluster(num_cpus=os.process_cpu_count(), include_dashboard=True, include_log_monitor=True, **ports):
        submit = [RAY_EXECUTABLE, "job", "submit", "--address", f"http://127.0.0.1:{port}", "--"]
        subprocess.run([*submit, "true"], check=True, capture_output=True)  # waits for the job agent
        command = [*submit, sys.executable, *map(str, arguments)]
        return measure_seconds(subprocess.run, command, check=True, capture_output=True)


def measure_sweep(name, directory, scale):
    size, job = SWEEPS[name](directory, scale)
    flags = [part for key, value in job.items() for part in (f"--{key.replace('_', '-')}", value)]
    command_seconds = time_python("-m", "fairdyn", "run", *flags, "--out", directory / "command")
    python_seconds = time_python("-c", PYTHON_SWEEP, json.dumps(job | {"out": directory / "python"}, default=str))
    job_seconds = time_ray_job("-m", "fairdyn", "run", *flags, "--out", directory / "job")
    (row_count,) = {fairdyn.load(directory / out).metrics.height for out in ("command", "python", "job")}
    assert row_count > 0
    timings = command_seconds, python_seconds, job_seconds, read_scoring_seconds(directory / "command")
    print_row(name, size, *(f"{seconds:.0f}" for seconds in timings))


def measure_report(directory, scale):
    """The command writes all outputs. Python reads the changes, which takes the whole analysis."""
    simulate_results(directory / "out", steps=range(154 * scale), data_dir=DATA)
    command_seconds = time_python("-m", "fairdyn", "report", directory / "out")
    python_seconds = time_python("-c", "import fairdyn, sys; fairdyn.load(sys.argv[1]).changes", directory / "out")
    timings = command_seconds, python_seconds, time_ray_job("-m", "fairdyn", "report", directory / "out")
    print_row("changes and report", f"{154 * scale} checkpoints", *(f"{seconds:.0f}" for seconds in timings), "")


def main(names):
    print_header("feature", "size", "command, s", "Python, s", "Ray job, s", "scoring, s")
    for name in names or [*SWEEPS, "report"]:
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as directory:
                if name == "report":
                    measure_report(Path(directory), scale)
                else:
                    measure_sweep(name, Path(directory), scale)


if __name__ == "__main__":
    main(sys.argv[1:])
