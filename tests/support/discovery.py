"""Checkpoint directories for tests of discovery, which hashes weight files and never loads them."""

import json
import os
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from fairdyn.checkpoints.discovery import ModelDiscovery
from fairdyn.checkpoints.hub_access import Access
from fairdyn.config.job import Model

CONFIG = {"model_type": "gpt_neox", "architectures": ["GPTNeoXForCausalLM"], "hidden_size": 8, "num_hidden_layers": 1}
TOKENIZER_FILES = {"tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}
INDEX = "model.safetensors.index.json"


def encode_json(value):
    return json.dumps(value).encode()


def build_weights(seed):
    return save({"weight": np.full(4, seed, np.float32)})


def build_model_files(seed, **config):
    return {"config.json": encode_json(CONFIG | config), "model.safetensors": build_weights(seed), **TOKENIZER_FILES}


def build_shard_files(seed, shard_count, name_format="model-{:05d}-of-{:05d}.safetensors"):
    """Return shards and their index."""
    names = [name_format.format(number, shard_count) for number in range(1, shard_count + 1)]
    shards = {name: build_weights(100 * seed + index) for index, name in enumerate(names)}
    return shards | {INDEX: encode_json({"weight_map": {f"tensor{index}": name for index, name in enumerate(names)}})}


def build_adapter_files(seed, base, **config):
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base and str(base)} | config
    return {"adapter_config.json": encode_json(settings), "adapter_model.safetensors": build_weights(seed)}


def write_files(directory, files, age_seconds=0):
    """Write `files` with a modification time of `age_seconds` ago, and return `directory`."""
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        modified_ns = time.time_ns() - int(age_seconds * 1e9)
        os.utime(path, ns=(modified_ns, modified_ns))
    return Path(directory)


def write_run(directory, names):
    """Write one checkpoint with distinct weights for each of `names`."""
    for seed, name in enumerate(names):
        write_files(Path(directory, name), build_model_files(seed))
    return Path(directory)


def open_discovery(path, sidecars=None, **settings):
    return ModelDiscovery(Model(path=path, **settings), Access(), {} if sidecars is None else sidecars)


def discover(path, **settings):
    """Return the checkpoints of `path` by revision."""
    checkpoints = open_discovery(path, **settings).list_checkpoints("run")
    return {checkpoint.revision: checkpoint for checkpoint in checkpoints}


def list_usable_steps(checkpoints):
    return {revision: checkpoint.step for revision, checkpoint in checkpoints.items() if not checkpoint.excluded}
