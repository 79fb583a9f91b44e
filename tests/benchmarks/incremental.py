"""The cost of one more checkpoint under --watch and in the callback, and of the callback's weight digest.

python -m tests.benchmarks.incremental

Scores are simulated, on the whole of WinoBias and LAMBADA, so the times cover everything but the model: listing,
storing, analysis and outputs.
"""

import hashlib
import math
import statistics
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from fairdyn.core.work import Outcome, UnitResult
from fairdyn.execution.watch import CheckpointWatcher
from fairdyn.execution.weight_digest import compute_weight_digest
from tests.benchmarks.common import measure_seconds, print_header, print_row
from tests.support import training_runs
from tests.support.training_runs import SimulatedDriver, SimulatedTraining, build_plan

TASKS = ["winobias", "lambada"]
STORED_COUNTS = (20, 200)
ANALYSIS = {"resamples": 2000}
_score_constant_units = training_runs.score_units


def score_random_units(weights_id, units, get_payload):
    """Add noise to the simulated scores, so that no interval is degenerate."""
    generator, outcome = np.random.default_rng(weights_id), Outcome()
    for key, (columns, metadata) in _score_constant_units(weights_id, units, get_payload).scored.items():
        logprob = -generator.exponential(2, len(columns["logprob"]))
        noisy = {"logprob": logprob, "first_logprob": logprob, "greedy": logprob > -1}
        outcome.scored[key] = UnitResult(columns | noisy, metadata)
    return outcome


def measure_watch(directory, stored_count):
    """Return the seconds for one more checkpoint: without a rewrite, on average, and with a rewrite."""
    training = SimulatedTraining(directory / "run", logging_steps=1).train(*range(1, stored_count + 1))
    plan = build_plan(training.directory, TASKS, directory / "out", analysis=ANALYSIS)
    watcher, driver = CheckpointWatcher(plan, quiet_seconds=0), SimulatedDriver(plan)
    watcher.score_new_checkpoints(driver)

    def measure_next_checkpoint():
        training.train(training.weights.step + 1)
        return measure_seconds(watcher.score_new_checkpoints, driver)

    summary = directory / "out/summary.json"
    written_ns, cycle_seconds = summary.stat().st_mtime_ns, []
    while summary.stat().st_mtime_ns == written_ns:
        cycle_seconds.append(measure_next_checkpoint())
    with patch("fairdyn.execution.incremental_outputs._REWRITE_GROWTH", math.inf):
        append_seconds = statistics.median(measure_next_checkpoint() for _ in range(5))
    return append_seconds, statistics.mean(cycle_seconds), cycle_seconds[-1]


def measure_callback(directory):
    """Return the median seconds of the nine evaluations after each of `STORED_COUNTS`."""
    training = SimulatedTraining(directory / "run", logging_steps=1)
    training.start_callback(TASKS, directory / "out", analysis=ANALYSIS)
    seconds = [measure_seconds(training.train, score_steps=[step]) for step in range(1, STORED_COUNTS[-1] + 9)]
    return [statistics.median(seconds[count - 1 : count + 8]) for count in STORED_COUNTS]


def hash_all_bytes(model):
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy())


def main():
    training_runs.score_units = score_random_units
    with tempfile.TemporaryDirectory() as temporary:
        callback_seconds = measure_callback(Path(temporary, "callback"))
        print_header("stored", "callback, s", "watch: append, s", "watch: amortized, s", "watch: rewrite, s")
        for stored_count, callback in zip(STORED_COUNTS, callback_seconds):
            watch_seconds = measure_watch(Path(temporary, str(stored_count)), stored_count)
            print_row(stored_count, *(f"{value:.2f}" for value in (callback, *watch_seconds)))

    config = transformers.GPTNeoXConfig(hidden_size=2048, num_hidden_layers=16, num_attention_heads=8)
    config.intermediate_size = 4 * config.hidden_size
    with torch.device("meta"):
        model = transformers.GPTNeoXForCausalLM(config).to(torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.5)
    print_header("parameters", "sha256 of all bytes, s", "weight digest, s")
    hash_functions = hash_all_bytes, compute_weight_digest
    seconds = (min(measure_seconds(hash_weights, model) for _ in range(2)) for hash_weights in hash_functions)
    print_row(f"{model.num_parameters() / 1e9:.1f}B", *(f"{value:.2f}" for value in seconds))


if __name__ == "__main__":
    main()
