"""The scorer's share of a CPU's matmul rate in each precision, and the operators that take its time.

python -m tests.benchmarks.cpu_profile [70m 410m ...] [--nodes 4000] [--requests FILE]

The weights are random, so that any machine can run it. The times are those of a later checkpoint: requests are already
packed, and the check's share is left out, since it is far smaller on a whole task than on this sample.
"""

import argparse
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fairdyn
from fairdyn.batching.packing import pack_requests
from fairdyn.models.matmuls import HAS_BF16_UNITS
from fairdyn.scoring.sample_check import SampleCheck
from tests.benchmarks.common import (
    count_useful_flops,
    measure_cpu_matmul_rate,
    measure_seconds,
    print_header,
    print_row,
)
from tests.benchmarks.gpu import build_config, load_requests
from tests.support.models import PYTHIA, download_model

MATMUL_OPERATORS = {"aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise"}
REPEAT_COUNT = 3


def sample_requests(scorer, requests, node_count):
    """Return the first requests whose prefix tree has `node_count` nodes, encoded."""
    encoded = scorer.encode(requests[:node_count])
    for count in range(8, len(encoded), 8):
        sample = encoded.take(range(count))
        if len(pack_requests(sample, 10**9)[0].trees[0].tokens) >= node_count:
            return sample
    return encoded


def profile_operators(scorer, encoded):
    """Return each operator's share of the time, on one thread, since the profiler does not see the pool's threads."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.profiler.profile() as profile:
        seconds = measure_seconds(scorer.run, encoded)
    torch.set_num_threads(thread_count)
    shares = {}
    for event in profile.key_averages():
        name = "matmuls" if event.key in MATMUL_OPERATORS else event.key.removeprefix("aten::")
        shares[name] = shares.get(name, 0) + event.self_cpu_time_total / 1e6 / seconds
    return sorted(shares.items(), key=lambda pair: -pair[1])


def measure_shape(shape, tasks, node_count):
    torch.manual_seed(0)
    config, tokenizer = build_config(shape), AutoTokenizer.from_pretrained(download_model(PYTHIA))
    tensors = AutoModelForCausalLM.from_config(config, dtype=torch.float16).state_dict()
    fp32_seconds = {}
    for precision in ("fp32", "mixed") if HAS_BF16_UNITS else ("fp32",):
        scorer = fairdyn.Scorer(config, precision, tokenizer=tokenizer, device="cpu")
        scorer.load(tensors)
        for name, requests in zip(("WinoBias", "LAMBADA"), tasks):
            encoded = sample_requests(scorer, requests, node_count)
            assert scorer.run(encoded).precision == scorer.precision
            with (
                patch.object(SampleCheck, "screen", return_value=True),
                patch.object(SampleCheck, "accepts", return_value=True),
            ):
                seconds = min(measure_seconds(scorer.run, encoded) for _ in range(REPEAT_COUNT))
                rate_share = count_useful_flops(config, encoded) / seconds / measure_cpu_matmul_rate()
                operators = ", ".join(f"{key} {share:.1%}" for key, share in profile_operators(scorer, encoded)[:8])
            speedup = fp32_seconds.setdefault(name, seconds) / seconds
            print_row(shape, name, precision, f"{seconds:.2f}", f"{speedup:.2f}x", f"{rate_share:.0%}", operators)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["70m", "410m"])
    parser.add_argument("--nodes", type=int, default=4000, help="the size of each task's sample, in tree nodes")
    parser.add_argument("--requests", type=Path, help="a JSON file of the requests, which is written if it is missing")
    arguments = parser.parse_args()
    tasks = load_requests(arguments.requests)
    capability, rate = torch.backends.cpu.get_cpu_capability(), measure_cpu_matmul_rate()
    print(f"{capability}, {torch.get_num_threads()} threads, torch {torch.__version__}, {rate / 1e9:.0f} GFLOP/s")
    print_header("shape", "task", "precision", "s", "against fp32", "of fp32 matmul rate", "profile")
    for shape in arguments.shapes:
        measure_shape(shape, tasks, arguments.nodes)


if __name__ == "__main__":
    main()
