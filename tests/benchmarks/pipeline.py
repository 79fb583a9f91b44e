"""What the driver costs: its CPU time for each checkpoint, and its memory over a long sweep.

python -m tests.benchmarks.pipeline [CHECKPOINTS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from fairdyn.demo import text
from tests.support.commands import list_unit_files, start_cli, wait_for_exit
from tests.support.hub_server import read_files
from tests.support.models import build_tiny_model, save_model

MODEL_COUNT = 8
TASKS = ("winobias", "lambada")


def write_checkpoints(directory, checkpoint_count):
    """Write copies of one tiny model that differ in the low bits of one weight, so that each has its own hash."""
    files = read_files(save_model(build_tiny_model(), directory / "tiny"))
    weights = files["model.safetensors"]
    for step in range(checkpoint_count):
        step_directory = directory / f"run{step % MODEL_COUNT}/step{step}"
        step_directory.mkdir(parents=True)
        files["model.safetensors"] = weights[:-4] + step.to_bytes(2, "little") + weights[-2:]
        for name, content in files.items():
            (step_directory / name).write_bytes(content)


def main(directory, checkpoint_count):
    write_checkpoints(directory, checkpoint_count)
    data_directory = text.write_data(directory / "data", families=2, passages_kept=8)
    flags = [f"--model={path}" for path in sorted(directory.glob("run*"))] + [f"--task={task}" for task in TASKS]
    output_directory = directory / "out"
    driver = start_cli(
        "run", *flags, "--data-dir", data_directory, "--out", output_directory, stdout=subprocess.DEVNULL
    )
    process, memory_samples = psutil.Process(driver.pid), []
    while (done_count := len(list_unit_files(output_directory)) // len(TASKS)) < checkpoint_count:
        assert driver.poll() is None, "the sweep ended early"
        if done_count >= checkpoint_count // 10:
            memory_samples.append(process.memory_info().rss)
        time.sleep(0.2)
    cpu_seconds = sum(process.cpu_times()[:2])
    wait_for_exit(driver)
    print("| checkpoints | driver CPU each, with start-up and planning | driver memory at 10% | at the end |")
    print("|---|---|---|---|")
    memory_cells = f"{memory_samples[0] / 1e6:.0f} MB | {memory_samples[-1] / 1e6:.0f} MB"
    print(f"| {checkpoint_count:,} | {1000 * cpu_seconds / checkpoint_count:.1f} ms | {memory_cells} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 1232)
