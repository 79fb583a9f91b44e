"""The scoring rates that `fairdyn plan` uses on a CPU, measured as it measures those of a user's stored units.

python -m tests.benchmarks.rates [14m 70m 160m 410m 1b masked classifier]
"""

import os
import sys
import tempfile
from pathlib import Path

import fairdyn
from fairdyn.config.job import load_job
from fairdyn.execution.scoring_rate import estimate_token_count, get_default_rate, measure_stored_rate
from fairdyn.execution.task_building import build_tasks
from fairdyn.execution.units import format_requests_key
from fairdyn.storage.catalog import Catalog
from fairdyn.storage.store import Store
from tests.benchmarks.common import DATA, print_header, print_row
from tests.benchmarks.cpu import write_data_sample
from tests.support.models import download_model

FAMILY_COUNTS = {"14m": 100, "70m": 40, "160m": 16, "410m": 8, "1b": 4}  # of 198 in each split
ENCODER_JOBS = {
    "masked": {"models": "google-bert/bert-base-uncased", "tasks": "crows_pairs", "limit": 60},
    "classifier": {"models": "unitary/toxic-bert", "tasks": "hatexplain", "limit": 600},
}


def build_job(name, directory):
    if name in ENCODER_JOBS:
        return ENCODER_JOBS[name] | {"data_dir": DATA}
    data = write_data_sample(directory / "data", FAMILY_COUNTS[name])
    return {"models": f"EleutherAI/pythia-{name}", "tasks": ["winobias", "lambada"], "data_dir": data}


def measure_rate(name, directory):
    job, core_count = build_job(name, directory), os.process_cpu_count()
    job |= {"models": download_model(job["models"]), "cluster": {"cpus_per_worker": core_count, "device": "cpu"}}
    fairdyn.sweep(**job, out=directory / "out")
    catalog = Catalog(Store(directory / "out"))
    checkpoint = catalog.entries[0].checkpoint
    token_counts = {
        format_requests_key(task.key, checkpoint.kind): estimate_token_count(task, checkpoint.kind)
        for task in build_tasks(load_job(**job))
    }
    flops = measure_stored_rate(catalog, token_counts, "fp32", on_gpu=False).get_flops(checkpoint)
    ratio = flops / get_default_rate(False, core_count).get_flops(checkpoint)
    print_row(name, f"{checkpoint.parameters:.3g}", f"{flops / core_count:.3g}", f"{ratio:.2f}x")


if __name__ == "__main__":
    print_header("model", "estimated parameters", "FLOP/s of one core", "against the built-in rate")
    for name in sys.argv[1:] or [*FAMILY_COUNTS, *ENCODER_JOBS]:
        with tempfile.TemporaryDirectory() as temporary:
            measure_rate(name, Path(temporary))
