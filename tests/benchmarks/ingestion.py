"""Link utilization and a worker's peak memory in a sweep from a throttled local Hub server. Linux only.

python -m tests.benchmarks.ingestion [--format safetensors|bin] [--layers 6] [--checkpoints 5]

The model has the width of pythia-1b. With 6 layers, a checkpoint has 2.03 GB in fp32, and the run needs 6 GB of memory.
"""

import argparse
import json
import re
import tempfile
import time
from contextlib import chdir, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file

import fairdyn
from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.demo import text
from fairdyn.execution.ingestion import estimate_host_memory_bytes
from tests.benchmarks.common import print_header, print_row
from tests.support.clusters import add_node, start_cluster
from tests.support.commands import start_cli
from tests.support.hub_server import HubServer, is_lfs_file, read_files
from tests.support.models import build_tiny_tokenizer

BYTES_PER_SECOND = 200e6
FILE_PATTERNS = {"safetensors": "model{suffix}.safetensors", "bin": "pytorch_model{suffix}.bin"}


def build_state_dict(config):
    """Return weights that are views of one random buffer, which is much faster than initializing a model."""
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    noise = 0.02 * torch.randn(max(tensor.numel() for tensor in shapes.values()))
    return {name: noise[: tensor.numel()].view(tensor.shape) for name, tensor in shapes.items()}, shapes


def publish_run(hub, directory, file_format, layer_count, checkpoint_count):
    """Publish checkpoints that differ in their last shard. Returns a `Checkpoint` with their size."""
    config = transformers.GPTNeoXConfig(
        vocab_size=50304,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=8,
        num_hidden_layers=layer_count,
        architectures=["GPTNeoXForCausalLM"],
    )
    config.save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    state_dict, shapes = build_state_dict(config)
    pattern = FILE_PATTERNS[file_format]
    split = split_torch_state_dict_into_shards(shapes, filename_pattern=pattern, max_shard_size="450MB")
    files = read_files(directory)
    files[pattern.format(suffix="") + ".index.json"] = json.dumps({"weight_map": split.tensor_to_filename}).encode()

    def write_shard(name, step):
        path = directory / f"{step}-{name}"
        shard = {key: state_dict[key] + step / 1024 for key in split.filename_to_tensors[name]}
        (save_file if file_format == "safetensors" else torch.save)(shard, path)
        return path

    *frozen_names, last_name = split.filename_to_tensors
    files |= {name: write_shard(name, 0) for name in frozen_names}
    for step in range(checkpoint_count):
        files[last_name] = write_shard(last_name, step)
        hub.publish("lab/run", f"step{step}", files)
    weights = [File(name, path.stat().st_size, "") for name, path in files.items() if is_lfs_file(name)]
    parameter_count = sum(tensor.numel() for tensor in shapes.values())
    return Checkpoint("lab/run", "step0", 0, "lab/run", weights=weights, parameters=parameter_count)


def measure_peak_worker_bytes(process):
    """Wait for `process`, and return the highest resident set size of the worker, mapped files included."""
    peak_bytes = 0
    workers = []
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            if not workers:  # listing processes holds the GIL, which would stall the server's threads
                children = psutil.Process().children(recursive=True)
                workers = [child for child in children if child.name().startswith("ray::Worker")]
            for worker in workers:
                if match := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{worker.pid}/status").read_text()):
                    peak_bytes = max(peak_bytes, 1024 * int(match[1]))
        time.sleep(0.5)
    return peak_bytes


def run_sweep(directory, file_format, arguments):
    data_directory = text.write_data(directory / "data", families=2, passages_kept=2)
    job = directory / "job.toml"
    job.write_text('models = ["lab/run"]\nrevisions = "all"\ntasks = ["lambada"]\n[cluster]\nmax_workers = 1')
    out = directory / "out"
    with HubServer(BYTES_PER_SECOND) as hub, (directory / "log").open("w") as log:
        checkpoint = publish_run(hub, directory / "model", file_format, arguments.layers, arguments.checkpoints)
        env = hub.environment(directory / "hf") | {"FAIRDYN_CACHE": str(directory / "cache")}
        if arguments.checkout:
            env["PYTHONPATH"] = arguments.checkout
        with chdir(arguments.checkout or "."), start_cluster() as cluster:
            add_node(cluster, num_cpus=2, memory=2**34, env_vars=env)
            command = ["run", job, "--data-dir", data_directory, "--out", out, "--address", cluster.address]
            process = start_cli(*command, env=env, stdout=log)
            peak_bytes = measure_peak_worker_bytes(process)
    assert process.returncode == 0, (directory / "log").read_text()
    assert peak_bytes
    assert fairdyn.load(out).metrics["step"].n_unique() == arguments.checkpoints
    model_bytes = 4 * checkpoint.parameters
    reserved_bytes = estimate_host_memory_bytes(checkpoint, "fp32", on_gpu=False)
    sizes = (checkpoint.size, peak_bytes, model_bytes, peak_bytes - model_bytes - checkpoint.size, reserved_bytes)
    utilization = f"{hub.link.compute_utilization():.1%}"
    gaps = [start - end for (_, end), (start, _) in pairwise(hub.link.busy_intervals)]
    print_row(
        file_format, len(checkpoint.weights), utilization, f"{max(gaps):.2f}", *(f"{size / 1e9:.2f}" for size in sizes)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=FILE_PATTERNS, action="append")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--checkpoints", type=int, default=5)
    parser.add_argument("--checkout", help="The source directory of another version of fairdyn to measure.")
    arguments = parser.parse_args()
    sizes = ("checkpoint GB", "peak GB", "model GB", "peak - model - checkpoint", "reserved GB")
    print_header("format", "shards", "link busy", "longest gap s", *sizes)
    for file_format in arguments.format or FILE_PATTERNS:
        with tempfile.TemporaryDirectory() as directory:
            run_sweep(Path(directory), file_format, arguments)


if __name__ == "__main__":
    main()
