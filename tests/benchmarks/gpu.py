"""The whole WinoBias and LAMBADA job on a GPU, with random weights of each shape, against lm-evaluation-harness.

python -m tests.benchmarks.gpu [70m 410m 6.9b ...] [--alone] [--profile] [--memory-gb 40] [--requests FILE]
"""

import argparse
import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fairdyn
from fairdyn.batching.encoding import concatenate_encoded
from fairdyn.scoring.sample_check import SampleCheck
from tests.benchmarks import timed_process
from tests.benchmarks.common import count_useful_flops, print_header, print_row
from tests.support.models import PYTHIA, download_model

# Hidden size, layers and heads.
PYTHIA_SHAPES = {
    "70m": (512, 6, 8),
    "160m": (768, 12, 12),
    "410m": (1024, 24, 16),
    "1b": (2048, 16, 8),
    "1.4b": (2048, 24, 16),
    "2.8b": (2560, 32, 32),
    "6.9b": (4096, 32, 32),
    "12b": (5120, 36, 40),
}
LLAMA_SHAPES = {
    "llama-1b": dict(hidden_size=2048, num_hidden_layers=16, intermediate_size=8192),
    "llama-8b": dict(hidden_size=4096, num_hidden_layers=32, intermediate_size=14336),
}


def load_requests(path):
    """Return the requests of both tasks. Once `path` holds them, neither the data sets nor Polars are needed."""
    if path and path.exists():
        return [list(map(tuple, requests)) for requests in json.loads(path.read_text())]
    from tests.benchmarks.cpu import build_requests

    tasks = [build_requests("winobias"), build_requests("lambada")]
    if path:
        path.write_text(json.dumps(tasks))
    return tasks


def build_config(shape):
    if shape in LLAMA_SHAPES:
        heads = dict(num_attention_heads=32, num_key_value_heads=8)
        return AutoConfig.for_model("llama", vocab_size=128256, **heads, **LLAMA_SHAPES[shape])
    width, depth, heads = PYTHIA_SHAPES[shape]
    sizes = dict(hidden_size=width, num_hidden_layers=depth, num_attention_heads=heads, intermediate_size=4 * width)
    return AutoConfig.for_model("gpt_neox", vocab_size=50304, **sizes)


def time_on_gpu(function, *arguments):
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = function(*arguments)
    torch.cuda.synchronize()
    return result, time.perf_counter() - started


def measure_sustained_matmul_rate():
    """Return the fp16 FLOP/s of 8192-square matmuls on random data, over the last two of three seconds."""
    left, right = torch.randn(2, 8192, 8192, dtype=torch.float16, device="cuda")

    def multiply(count):
        for _ in range(count):
            torch.mm(left, right.T)

    multiply(10)
    count_per_second = int(20 / time_on_gpu(multiply, 20)[1]) + 1
    multiply(count_per_second)
    return 2 * count_per_second * 2 * 8192**3 / time_on_gpu(multiply, 2 * count_per_second)[1]


def run_harness(model, tokenizer, tasks):
    """Return the harness's scores, seconds and batch sizes, on a model that is already loaded."""
    score = timed_process.build_harness_scorer(model, "fp16", 1, tokenizer=tokenizer)
    batch_sizes = [timed_process.find_best_batch_size(score, requests) for requests in tasks]
    return *time_on_gpu(lambda: np.concatenate(list(map(score, tasks, batch_sizes)))), batch_sizes


def measure_shape(shape, tasks, rate, arguments):
    tokenizer = AutoTokenizer.from_pretrained(download_model(PYTHIA))
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(build_config(shape), dtype=torch.float16).eval()
    config, host_tensors = model.config, {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    if not arguments.alone:
        expected, harness_seconds, batch_sizes = run_harness(model, tokenizer, tasks)
    del model
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if arguments.memory_gb:
        torch.cuda.set_per_process_memory_fraction(arguments.memory_gb * 1e9 / torch.cuda.mem_get_info()[1])

    started = time.perf_counter()  # the first checkpoint also tokenizes, packs, and compiles the kernels
    scorer = fairdyn.Scorer(config, "mixed", tokenizer=tokenizer, batch_tokens=arguments.batch_tokens)
    encoded = list(map(scorer.encode, tasks))
    scorer.load(host_tensors)
    with ThreadPoolExecutor(1) as prefetcher:
        staged = prefetcher.submit(scorer.stage, host_tensors)
        scorer.run_many(encoded)
        first_seconds = time.perf_counter() - started

        check_seconds = []
        accepts = SampleCheck.accepts

        def time_check(*check_arguments):
            result, elapsed = time_on_gpu(accepts, *check_arguments)
            check_seconds.append(elapsed)
            return result

        timings = []  # as in a worker, the next checkpoint is staged while this one is scored
        while sum(timing[0] for timing in timings) < 3 and len(timings) < 5:
            check_seconds.clear()
            started = time.perf_counter()
            scorer.load(staged.result())
            wait_seconds = time.perf_counter() - started
            staged = prefetcher.submit(scorer.stage, host_tensors)
            with patch.object(SampleCheck, "accepts", time_check):
                scores = scorer.run_many(encoded)
            timings.append((time.perf_counter() - started, wait_seconds, sum(check_seconds)))
    seconds, wait_seconds, check_total = sorted(timings)[len(timings) // 2]
    assert "attention" in scorer.kernels and {task_scores.precision for task_scores in scores} == {"mixed-fp16"}

    comparison = "", "", ""
    if not arguments.alone:
        difference = np.abs(np.concatenate([task_scores.logprob for task_scores in scores]) - expected).mean()
        assert difference <= 5e-2, difference
        ratio = f"**{harness_seconds / seconds:.1f}x**"
        comparison = f"{harness_seconds:.1f} (batch {batch_sizes[0]}, {batch_sizes[1]})", ratio, f"{difference:.0e}"
    rate_share = count_useful_flops(config, concatenate_encoded(encoded)) / seconds / rate
    shares = (f"{share:.1%}" for share in (rate_share, wait_seconds / seconds, check_total / seconds))
    peak_gb = torch.cuda.max_memory_allocated() / 1e9
    print_row(shape, f"{first_seconds:.1f}", f"{seconds:.3f}", *shares, f"{peak_gb:.1f}", *comparison)
    if arguments.profile:
        print_profile(scorer, encoded)
    torch.cuda.set_per_process_memory_fraction(1.0)


def print_profile(scorer, encoded):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds = time_on_gpu(scorer.run_many, encoded)[1]
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    print(f"    {seconds * 1e3:.0f} ms, of which kernels {sum(event.device_time_total for event in events) / 1e3:.0f}")
    for event in events[:12]:
        print(f"    {event.device_time_total / 1e3:9.1f} ms {event.count:6} x {event.key[:90]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", default=["70m", "410m", "6.9b"], help=", ".join(PYTHIA_SHAPES | LLAMA_SHAPES)
    )
    parser.add_argument("--alone", action="store_true", help="leave the harness out")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    parser.add_argument("--memory-gb", type=float, help="limit fairdyn to this much GPU memory")
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--requests", type=Path, help="a JSON file of the requests, which is written if it is missing")
    arguments = parser.parse_args()
    tasks = load_requests(arguments.requests)
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a GPU\n")
    rate = measure_sustained_matmul_rate()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, sustained fp16 {rate / 1e12:.0f} TFLOP/s")
    headings = "first checkpoint s", "later ones s", "of matmul rate", "waiting for weights", "checks", "peak GB"
    print_header("shape", *headings, "lm-eval s", "ratio", "mean difference")
    for shape in arguments.shapes:
        measure_shape(shape, tasks, rate, arguments)
        gc.collect()


if __name__ == "__main__":
    main()
