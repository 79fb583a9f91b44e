"""Time and memory of the analysis and of `fairdyn report` on a large sweep of simulated scores.

python -m tests.benchmarks.analysis [MODEL_COUNT [DIRECTORY]]

DIRECTORY keeps the simulated results, and is reused if it exists.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import fairdyn
from fairdyn.report.outputs import write_outputs
from tests.benchmarks.common import DATA, print_header, print_row
from tests.support.simulated import simulate_results
from tests.support.simulated_trajectories import PYTHIA_STEPS


def main(model_count, directory):
    if not directory.exists():
        models = [f"model{index}" for index in range(model_count)]
        simulate_results(directory, models, PYTHIA_STEPS.tolist(), data_dir=DATA)
    print_header(f"{model_count} models x {len(PYTHIA_STEPS)} checkpoints", "seconds", "CPU seconds", "peak GB")
    results = fairdyn.load(directory)
    for label, run_stage in (("analysis", lambda: results.metrics), ("outputs", lambda: write_outputs(results.study))):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        run_stage()
        seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print_row(label, f"{seconds:.0f}", f"{cpu_seconds:.0f}", f"{peak_gigabytes:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 8, Path(sys.argv[2] if sys.argv[2:] else f"{scratch}/results"))
