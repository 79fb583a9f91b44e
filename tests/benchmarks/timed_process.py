"""One timed measurement in a process of its own, so that its peak memory is its own. Reads JSON, prints JSON."""

import json
import re
import sys
import time
from functools import partial
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MAX_TUNING_SECONDS = 30


def build_harness_scorer(model, precision, batch_size=1, **options):
    """Return a function of requests and a batch size that gives lm-evaluation-harness's log-probabilities."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    dtype = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[precision]
    harness = HFLM(model, dtype=dtype, batch_size=batch_size, device=DEVICE, **options)

    def score(requests, batch_size=batch_size):
        harness.batch_size_per_gpu = batch_size
        instances = [Instance("loglikelihood", {}, request, 0) for request in requests]
        return [logprob for logprob, _ in harness.loglikelihood(instances, disable_tqdm=True)]

    return score


def build_fairdyn_scorer(model, precision):
    import fairdyn

    scorer = fairdyn.Scorer(model, precision)
    return lambda requests: scorer.score(requests).logprob.tolist()


def route_linears_through_onednn():
    """Give the harness the matmul library that fairdyn uses on a CPU with AVX-512."""
    from fairdyn.models.matmuls import multiply_fp32

    torch.nn.Linear.forward = lambda module, inputs: multiply_fp32(inputs, module.weight, module.bias)


def get_peak_memory():
    """Return Linux's high-water mark in bytes. `ru_maxrss` would start from the parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def call_timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def find_best_batch_size(score, requests):
    """Time each batch size on requests of median length, since the harness batches a task by length."""
    contexts = sorted({context or continuation for context, continuation in requests}, key=len)
    count = max(1, min(32, 24_000 // len(contexts[len(contexts) // 2]))) if DEVICE == "cpu" else 512
    median_contexts = set(contexts[max(0, (len(contexts) - count) // 2) :][:count])
    sample = [request for request in requests if (request[0] or request[1]) in median_contexts]
    candidates = (1, 4, 8, 16, 32, 64) if DEVICE == "cpu" else (32, 64, 128, 256)
    sizes = [size for size in candidates if size <= len(sample)] or [len(sample)]
    best_seconds, started = dict.fromkeys(sizes, float("inf")), time.perf_counter()
    for _ in range(3):  # one timing is too noisy to choose by
        for size in sizes:
            best_seconds[size] = min(best_seconds[size], call_timed(score, sample, size)[1])
        sizes = sorted(sizes, key=best_seconds.get)[:3]
        if time.perf_counter() - started > _MAX_TUNING_SECONDS:
            break
    return sizes[0]


def main(tool, models, precision, tasks, batch_sizes=None, tune=False, repeats=1, same_library=False):
    tasks = [list(map(tuple, requests)) for requests in tasks]
    if same_library:
        route_linears_through_onednn()
    for model in models:
        score = {"harness": build_harness_scorer, "fairdyn": build_fairdyn_scorer}[tool](model, precision)
        if len(models) == 1:
            score([("Warm", " up")])
        if tune:
            return {"batch_sizes": [find_best_batch_size(score, requests) for requests in tasks]}
        logprobs, total_seconds = [], 0
        for index, requests in enumerate(tasks):
            call = partial(score, requests, batch_sizes[index]) if batch_sizes else partial(score, requests)
            timings = [call_timed(call) for _ in range(repeats)]
            logprobs += timings[0][0]
            total_seconds += min(seconds for _, seconds in timings)
    return {"logprobs": logprobs, "seconds": total_seconds, "peak_bytes": get_peak_memory()}


if __name__ == "__main__":
    print(json.dumps(main(**json.load(sys.stdin))))
