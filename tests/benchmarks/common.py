"""What the benchmarks share."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

DATA = Path(os.environ["FAIRDYN_DATA_DIR"]) if os.environ.get("FAIRDYN_DATA_DIR") else None


def measure_seconds(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def time_python(*arguments):
    """Return the seconds that a Python process with `arguments` takes, from start to exit."""
    return measure_seconds(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


def measure_cpu_matmul_rate():
    """Return the best fp32 FLOP/s on large matmuls, with the faster of torch's libraries."""
    from fairdyn.models.matmuls import multiply_fp32

    rates = []
    for size in (1024, 2048):
        left, right = torch.randn(2, size, size)
        matmuls = [partial(torch.mm, left, right.T), partial(multiply_fp32, left, right)]
        rates += [2 * size**3 / measure_seconds(matmul) for matmul in matmuls * 20]
    return max(rates)


def count_useful_flops(config, encoded):
    """Count the layers' and the head's matmuls once for each distinct prefix; in the last layer, only what is read."""
    from fairdyn.batching.packing import pack_requests

    trees = [tree for pack in pack_requests(encoded, 10**9) for tree in pack.trees]
    node_count = sum(len(tree.tokens) for tree in trees)
    scored_count = sum(len(tree.scored_nodes) for tree in trees)
    width = config.hidden_size
    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    key_value_weights = 2 * width * width * key_heads // config.num_attention_heads
    mlp_width = getattr(config, "intermediate_size", None) or 4 * width
    layer_weights = 2 * width**2 + key_value_weights + (3 if config.model_type == "llama" else 2) * width * mlp_width
    weights_per_node = (config.num_hidden_layers - 1) * layer_weights + key_value_weights
    weights_per_scored_node = layer_weights - key_value_weights + width * config.vocab_size
    return 2 * (node_count * weights_per_node + scored_count * weights_per_scored_node)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
