"""Each Triton kernel against the library's way to compute the same values, on real trees of the job.

python -m tests.benchmarks.gpu_kernels [410m 6.9b ...] [--requests FILE]
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AutoTokenizer
from triton.testing import do_bench

from fairdyn.batching.encoding import encode_requests
from fairdyn.batching.packing import pack_requests
from fairdyn.models.kernels.attention import attend_over_tree
from fairdyn.models.kernels.layer_norm import apply_two_layer_norms
from fairdyn.models.kernels.reduction import reduce_scaled_logits
from fairdyn.models.kernels.rotary import rotate_in_place
from fairdyn.models.reduction import reduce_logits
from fairdyn.models.tree_attention import TreeAttention
from tests.benchmarks.common import print_header, print_row
from tests.benchmarks.gpu import PYTHIA_SHAPES, load_requests
from tests.support.models import PYTHIA, download_model

NODE_COUNT = 16384


def print_comparison(name, shape, kernel, alternatives):
    kernel_ms = do_bench(kernel, return_mode="median")
    for alternative_name, alternative in alternatives.items():
        alternative_ms = do_bench(alternative, return_mode="median")
        times = f"{kernel_ms:.3f}", alternative_name, f"{alternative_ms:.3f}", f"{alternative_ms / kernel_ms:.2f}x"
        print_row(name, shape, *times)


def attend_with_split_flex(query, key, value, block_mask):
    """FlexAttention with the kernel's precision: the three fp16 terms are concatenated along the head."""
    query_high, key_high = query.half(), key.half()
    queries = torch.cat([(query - query_high).half(), query_high, query_high], -1)
    keys = torch.cat([key_high, (key - key_high).half(), key_high], -1)
    options = {"BLOCK_M": 64, "BLOCK_N": 64, "num_stages": 1}
    scale = query.shape[-1] ** -0.5
    return flex_attention(queries, keys, value.half(), block_mask=block_mask, scale=scale, kernel_options=options)


def compare_attention(shape, task_name, tree):
    width, _, head_count = PYTHIA_SHAPES[shape]
    node_count = len(tree.tokens)
    qkv = torch.randn(NODE_COUNT, head_count, 3, width // head_count, device="cuda").permute(2, 1, 0, 3)
    subtree_ends = torch.zeros(NODE_COUNT, dtype=torch.int32, device="cuda")
    subtree_ends[:node_count] = torch.from_numpy(tree.subtree_ends)
    block_mask = create_block_mask(
        lambda _batch, _head, query, key: (key <= query) & (query < subtree_ends[key]),
        *(None, None, NODE_COUNT, NODE_COUNT),
        BLOCK_SIZE=64,
    )
    inputs, torch_attention = qkv[:, :, :node_count], TreeAttention(tree, use_kernel=False)
    flex = torch.compile(attend_with_split_flex, dynamic=False, options={"emulate_precision_casts": True})
    print_comparison(
        f"attention, {task_name}",
        shape,
        lambda: attend_over_tree(tree, *inputs, None, torch.float16, torch.float16),
        {
            "FlexAttention": lambda: flex(*qkv[:, None], block_mask),
            "SDPA on blocks": lambda: torch_attention.attend(*inputs, None),
        },
    )


def compare_layer_norms(shape):
    width = PYTHIA_SHAPES[shape][0]
    inputs, offset = torch.randn(NODE_COUNT, width, device="cuda"), torch.randn(width, device="cuda")
    norms = nn.LayerNorm(width, device="cuda"), nn.LayerNorm(width, device="cuda")

    @torch.compile(dynamic=False)
    def normalize(inputs):
        normalized = nn.functional.layer_norm(inputs + offset, (width,))
        return [(normalized * norm.weight + norm.bias).half() for norm in norms]

    print_comparison(
        "layer norms",
        shape,
        lambda: apply_two_layer_norms(inputs, offset, norms, (torch.float16, torch.float16)),
        {"torch.compile": lambda: normalize(inputs)},
    )


def compare_rotary(shape):
    width, _, head_count = PYTHIA_SHAPES[shape]
    head_size = width // head_count
    qkv = torch.randn(NODE_COUNT, head_count, 3, head_size, device="cuda")
    bias = torch.randn_like(qkv[0])
    angles = torch.rand(NODE_COUNT, head_size // 8, device="cuda").repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()

    @torch.compile(dynamic=False)
    def rotate(columns):
        values = columns + bias[:, :2, : head_size // 4]
        first, second = values.chunk(2, -1)
        columns.copy_(values * cos[:, None, None] + torch.cat([-second, first], -1) * sin[:, None, None])

    columns = qkv[:, :, :2, : head_size // 4]
    print_comparison(
        "rotary", shape, lambda: rotate_in_place(qkv, bias, cos, sin), {"torch.compile": lambda: rotate(columns)}
    )


def compare_reduction():
    logits, scales = torch.randn(2560, 50304, device="cuda"), torch.ones(2560, 1, device="cuda")
    rows = torch.arange(5120, device="cuda") // 2
    tokens = torch.randint_like(rows, 50277)
    compiled = torch.compile(lambda: reduce_logits(logits * scales, rows, tokens, 50277), dynamic=False)
    print_comparison(
        "head reduction",
        "all",
        lambda: reduce_scaled_logits(logits, scales, None, rows, tokens, 50277),
        {"torch.compile": compiled},
    )


def build_sample_trees(tasks):
    tokenizer = AutoTokenizer.from_pretrained(download_model(PYTHIA))
    samples = (encode_requests(tokenizer, requests[:count], 2048) for requests, count in zip(tasks, (9000, 300)))
    return {
        name: pack_requests(sample, NODE_COUNT)[0].trees[0] for name, sample in zip(("WinoBias", "LAMBADA"), samples)
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["410m", "6.9b"], help=", ".join(PYTHIA_SHAPES))
    parser.add_argument("--requests", type=Path, help="a JSON file of the requests, which is written if it is missing")
    arguments = parser.parse_args()
    trees = build_sample_trees(load_requests(arguments.requests))
    print_header("kernel", "shape", "Triton ms", "alternative", "its ms", "ratio")
    compare_reduction()
    for shape in arguments.shapes:
        compare_layer_norms(shape)
        compare_rotary(shape)
        for task_name, tree in trees.items():
            compare_attention(shape, task_name, tree)


if __name__ == "__main__":
    main()
