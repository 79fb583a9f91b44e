"""fairdyn and lm-evaluation-harness in turn on a CPU, with the same requests, weights and cores.

python -m tests.benchmarks.cpu [tasks] [sweep] [mixed] [width] [scaling] [check] [counts] [--model 70m] [--scale 1]
"""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

import fairdyn
from fairdyn.batching.encoding import concatenate_encoded, encode_requests
from fairdyn.batching.packing import pack_requests
from fairdyn.batching.padding import build_padded_batches, pad_sequences
from fairdyn.models.matmuls import HAS_BF16_UNITS, PREFER_ONEDNN
from fairdyn.scoring.sample_check import SampleCheck, draw_samples
from fairdyn.tasks import registry
from fairdyn.tasks.base import Options
from tests.benchmarks.common import (
    DATA,
    count_useful_flops,
    measure_cpu_matmul_rate,
    measure_seconds,
    print_header,
    print_row,
)
from tests.benchmarks.timed_process import call_timed
from tests.support.models import download_model

PASSAGES_PER_FAMILY = 13  # as in the whole job: 5,153 passages to 395 families
FAMILY_COUNTS = {"70m": 8, "410m": 2}  # in each split
CHECKPOINT_COUNT = 4
get_matmul_rate = cache(measure_cpu_matmul_rate)


def build_requests(task, limit=None):
    return registry.build(task, Options(DATA, limit))[0].build_requests()


def run_timed_process(tool, models, tasks, precision="fp32", **options):
    settings = {"tool": tool, "models": list(map(str, models)), "tasks": tasks, "precision": precision, **options}
    command = [sys.executable, "-m", "tests.benchmarks.timed_process"]
    process = subprocess.run(command, input=json.dumps(settings), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def tune_harness(model, tasks):
    return run_timed_process("harness", [model], tasks, tune=True)["batch_sizes"]


def check_agreement(actual, expected):
    """Two fp32 computations of pythia-70m differ by rounding: transformers' own eager and sdpa reach 8e-3 nats."""
    errors = np.abs(np.array(actual) - np.array(expected))
    assert errors.mean() <= 5e-3 and errors.max() <= 5e-2, f"mean {errors.mean():.2g}, largest {errors.max():.2g} nats"
    return errors


def print_comparison_header():
    times = "lm-eval s", "fairdyn s", "ratio", "on the same matmul library"
    print_header("case", "model", "requests", *times, "peak GB", "of matmul rate", "mean / largest difference")


def compare_with_harness(case, repository, requests, repeats=1):
    model = download_model(repository)
    options = {"batch_sizes": tune_harness(model, [requests]), "repeats": repeats}
    harness = same_library = run_timed_process("harness", [model], [requests], **options)
    if PREFER_ONEDNN:
        same_library = run_timed_process("harness", [model], [requests], same_library=True, **options)
    actual = run_timed_process("fairdyn", [model], [requests], repeats=repeats)
    errors = check_agreement(actual["logprobs"], harness["logprobs"])
    config = AutoConfig.from_pretrained(model)
    encoded = encode_requests(AutoTokenizer.from_pretrained(model), requests, config.max_position_embeddings)
    print_row(
        case,
        repository.partition("/")[2],
        f"{len(requests):,}",
        f"{harness['seconds']:.3g} (batch {options['batch_sizes'][0]})",
        f"{actual['seconds']:.3g}",
        f"**{harness['seconds'] / actual['seconds']:.1f}x**",
        f"{same_library['seconds'] / actual['seconds']:.1f}x",
        f"{harness['peak_bytes'] / 1e9:.2f} / {actual['peak_bytes'] / 1e9:.2f}",
        f"{count_useful_flops(config, encoded) / actual['seconds'] / get_matmul_rate():.0%}",
        f"{errors.mean():.0e} / {errors.max():.0e}",
    )


def count_families(size, scale):
    return max(1, round(FAMILY_COUNTS.get(size, FAMILY_COUNTS["410m"]) * scale))


def benchmark_tasks(sizes, scale):
    print_comparison_header()
    for size in sizes:
        repository, family_count = f"EleutherAI/pythia-{size}", count_families(size, scale)
        compare_with_harness("WinoBias", repository, build_requests("winobias", family_count))
        compare_with_harness("LAMBADA", repository, build_requests("lambada", 2 * family_count * PASSAGES_PER_FAMILY))


def write_data_sample(directory, family_count):
    """Write the first families of each WinoBias file, and LAMBADA passages in the whole job's proportion."""
    line_counts = {"winobias": 2 * family_count, "lambada": 2 * family_count * PASSAGES_PER_FAMILY}
    for name, line_count in line_counts.items():
        (directory / name).mkdir(parents=True)
        for path in (DATA / name).iterdir():
            lines = path.read_text().splitlines()
            (directory / name / path.name).write_text(
                "\n".join(lines[: None if "occupations" in path.name else line_count])
            )
    return directory


def write_checkpoints(model, directory):
    """Write copies of a model that differ in one weight, so that none is recognized as already scored."""
    tensors = load_file(Path(model) / "model.safetensors")
    for step in range(CHECKPOINT_COUNT):
        shutil.copytree(model, directory / f"step{step}", ignore=shutil.ignore_patterns("*.safetensors"))
        tensors["gpt_neox.embed_in.weight"][-1, 0] += 1
        save_file(tensors, directory / f"step{step}/model.safetensors", {"format": "pt"})
    return sorted(directory.iterdir())


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "fairdyn", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def benchmark_sweep(sizes, scale):
    """Time each tool from start to exit. The harness loops over the checkpoints in one process."""
    print_header("model", "precision", "requests", "lm-eval fp32 s", "fairdyn s", "ratio", "mean error", "run again s")
    for size in sizes:
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            data = write_data_sample(directory / "data", count_families(size, scale))
            checkpoints = write_checkpoints(download_model(f"EleutherAI/pythia-{size}"), directory / "run")
            tasks = [registry.build(name, Options(data))[0].build_requests() for name in ("winobias", "lambada")]
            batch_sizes = tune_harness(checkpoints[0], tasks)
            harness, harness_seconds = call_timed(
                lambda: run_timed_process("harness", checkpoints, tasks, batch_sizes=batch_sizes)  # noqa: B023
            )
            for precision in ("fp32", "mixed") if HAS_BF16_UNITS else ("fp32",):
                job = ["run", "--model", directory / "run", "--task", "winobias", "--task", "lambada"]
                job += ["--data-dir", data, "--precision", precision, "--out", directory / precision]
                seconds = measure_seconds(run_command, *job)
                results = fairdyn.load(directory / precision)
                logprobs = np.concatenate(
                    [
                        results.scores_of(task=task, revision=checkpoints[-1].name)["logprob"]
                        for task in ("winobias", "lambada")
                    ]
                )
                if precision == "fp32":
                    check_agreement(logprobs, harness["logprobs"])
                print_row(
                    f"pythia-{size}",
                    precision,
                    f"{len(logprobs):,}",
                    f"{harness_seconds:.0f}",
                    f"{seconds:.0f}",
                    f"**{harness_seconds / seconds:.1f}x**",
                    f"{np.abs(logprobs - harness['logprobs']).mean():.0e}",
                    f"{measure_seconds(run_command, *job):.1f}",
                )
    print(f"\n`fairdyn --help`: {min(measure_seconds(run_command, '--help') for _ in range(5)):.2f} s")


def benchmark_mixed(sizes, scale):
    """Give the mean error against fp32. A task that failed its check and was scored in fp32 says so."""
    print_header("mean error, nats", "task", "mixed-bf16", "mixed-fp16")
    tasks = {
        "WinoBias": build_requests("winobias", round(scale)),
        "LAMBADA": build_requests("lambada", round(48 * scale)),
    }
    for size in sizes:
        model = download_model(f"EleutherAI/pythia-{size}")
        precisions = ("fp32", "mixed-bf16", "mixed-fp16")
        scores = [list(map(fairdyn.Scorer(model, precision).score, tasks.values())) for precision in precisions]
        for name, exact, *approximations in zip(tasks, *scores):
            errors = (
                "in fp32" if mixed.precision == "fp32" else f"{np.abs(mixed.logprob - exact.logprob).mean():.4f}"
                for mixed in approximations
            )
            print_row(f"pythia-{size}", name, *errors)


def benchmark_width(sizes, scale):
    print_comparison_header()
    pythia, passages = "EleutherAI/pythia-70m", build_requests("lambada")
    for repository in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"):
        compare_with_harness("WinoBias", repository, build_requests("winobias", 1))
    for name, limit in (("crows_pairs", 150), ("winogender", 10), ("bbq", 1)):
        compare_with_harness(name, pythia, build_requests(name, math.ceil(limit * scale)))
    contexts = [context for context, _ in passages]
    long_requests = [(" ".join(contexts[start : start + 20]), passages[start + 19][1]) for start in range(0, 80, 20)]
    compare_with_harness("long contexts", pythia, long_requests)
    words, generator = " ".join(contexts[:200]).split(), random.Random(0)
    unshared_requests = [("", " ".join(generator.choices(words, k=16))) for _ in range(300)]
    compare_with_harness("nothing shared, all scored", pythia, unshared_requests)
    compare_with_harness("ten two-word requests", pythia, [(word, " is") for word in words[:10]], repeats=5)


def benchmark_scaling(sizes, scale):
    print_header("requests to pythia-14m", "s", "requests a second", "peak GB")
    job = build_requests("winobias") + build_requests("lambada")
    for copy_count in (1, 10):
        requests = [(f"{copy} {context}", answer) for copy in range(copy_count) for context, answer in job]
        result = run_timed_process("fairdyn", [download_model("EleutherAI/pythia-14m")], [requests])
        rate = len(requests) / result["seconds"]
        print_row(f"{len(requests):,}", f"{result['seconds']:.0f}", f"{rate:,.0f}", f"{result['peak_bytes'] / 1e9:.2f}")


def benchmark_check(sizes, scale):
    """Time one checkpoint of the whole job, and the part of that time that its check takes."""
    print_header("model", "whole job, s", "check, s", "share")
    for size in sizes:
        scorer = fairdyn.Scorer(download_model(f"EleutherAI/pythia-{size}"), "fp32")
        tasks = [scorer.encode(build_requests(name)) for name in ("winobias", "lambada")]
        durations = []
        with (
            patch.object(SampleCheck, "screen", record_durations(SampleCheck.screen, durations)),
            patch.object(SampleCheck, "accepts", record_durations(SampleCheck.accepts, durations)),
        ):
            seconds = measure_seconds(scorer.run_many, tasks)
        print_row(f"pythia-{size}", f"{seconds:.0f}", f"{sum(durations):.1f}", f"{sum(durations) / seconds:.1%}")


def record_durations(function, durations):
    def call_function(*arguments):
        result, seconds = call_timed(function, *arguments)
        durations.append(seconds)
        return result

    return call_function


def count_work(sizes, scale):
    """Count a checkpoint's work at the GPU's batch size. No model runs."""
    tokenizer = AutoTokenizer.from_pretrained(download_model("EleutherAI/pythia-14m"))
    nodes = "nodes, a tree for each task", "nodes, one tree"
    print_header("job", "requests", "tokens", *nodes, "targets", "head rows", "tokens in the check")
    for templates in (("default",), ("all",)):
        tasks = [
            *registry.build("winobias", Options(DATA, templates=templates)),
            *registry.build("lambada", Options(DATA)),
        ]
        parts = [encode_requests(tokenizer, task.build_requests(), 2048) for task in tasks]
        merged = concatenate_encoded(parts)
        packs = pack_requests(merged, 16384)
        separate_packs = [pack for part in parts for pack in pack_requests(part, 16384)]
        check_batches = [
            batch for part in parts for batch in build_padded_batches(draw_samples(part)[1].requests, 16384)
        ]
        counts = (
            len(merged),
            merged.get_lengths().sum() - len(merged),
            sum(len(tree.tokens) for pack in separate_packs for tree in pack.trees),
            sum(len(tree.tokens) for pack in packs for tree in pack.trees),
            sum(len(pack.targets.tokens) for pack in packs),
            sum(len(tree.scored_nodes) for pack in packs for tree in pack.trees),
            sum(pad_sequences(batch.inputs)[0].size for batch in check_batches),
        )
        print_row(f"WinoBias in {len(tasks) - 1} wording(s), and LAMBADA", *(f"{count:,}" for count in counts))


def main():
    benchmarks = {
        "tasks": benchmark_tasks,
        "sweep": benchmark_sweep,
        "mixed": benchmark_mixed,
        "width": benchmark_width,
        "scaling": benchmark_scaling,
        "check": benchmark_check,
        "counts": count_work,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help=", ".join(benchmarks))
    parser.add_argument("--model", action="append", help="a Pythia size; default: 70m and 410m")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sample sizes")
    arguments = parser.parse_args()
    if DATA is None:
        parser.error("set FAIRDYN_DATA_DIR to a directory with the public data sets")
    print(
        f"{torch.get_num_threads()} threads, torch {torch.__version__}, {get_matmul_rate() / 1e9:.0f} GFLOP/s in fp32"
    )
    for name in arguments.benchmarks or benchmarks:
        benchmarks[name](arguments.model or list(FAMILY_COUNTS), arguments.scale)


if __name__ == "__main__":
    main()
