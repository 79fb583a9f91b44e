"""The checks of the device and of the architecture that a worker makes before it downloads any weights."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fairdyn.core.enums import ModelKind
from fairdyn.core.errors import CheckpointError, FairdynError

# Errors after which every CUDA call of the process may fail. Running out of memory is not among them.
_DEVICE_FAULT = re.compile(
    r"AcceleratorError|CUDA error|CUDA driver error|Triton Error \[CUDA\]|CUDNN_STATUS_EXECUTION"
)
_PROBE_MATRIX_SIZE = 64


class DeviceUnusableError(FairdynError):
    """torch cannot compute on the GPUs that the worker reserved."""


class DeviceFaultError(FairdynError):
    """A CUDA error occurred earlier in this process."""


class ModelUnsupportedError(CheckpointError):
    """transformers cannot build a model from the checkpoint's config."""


class GpuInfo(NamedTuple):
    total_memory_bytes: int
    name: str


def is_device_fault(description: str) -> bool:
    """Return whether an error, given by its type name and message, leaves the CUDA context unusable."""
    return bool(_DEVICE_FAULT.search(description))


def measure_gpus(gpu_count: int) -> GpuInfo:
    """Run a matmul on each of the first `gpu_count` visible GPUs, and return the one with the least memory.

    `torch.cuda.is_available()` is not enough: it is true for a GPU that this build of torch has no kernels for.
    """
    import torch

    gpus = []
    try:
        torch.cuda.init()
        for index in range(gpu_count):
            matrix = torch.ones(_PROBE_MATRIX_SIZE, _PROBE_MATRIX_SIZE, device=f"cuda:{index}")
            (matrix @ matrix).sum().item()
            properties = torch.cuda.get_device_properties(index)
            gpus.append(GpuInfo(properties.total_memory, properties.name))
    except Exception as error:  # a CPU-only build raises AssertionError, and deferred checks have their own type
        cause = str(error).partition("\n")[0]
        raise DeviceUnusableError(
            f"this node has a GPU that torch {torch.__version__} cannot use: {cause.rstrip('.')}. "
            'Install a driver and a torch build that match, or set cluster.device = "cpu"'
        ) from error
    return min(gpus)


def check_architecture(kind: ModelKind, files: Mapping[str, bytes]) -> None:
    """Raise `ModelUnsupportedError` unless a model of `kind` can be built from the config in `files`.

    The model is built on the meta device, which allocates no memory.
    """
    import torch
    import transformers

    auto_classes = {
        ModelKind.CAUSAL: transformers.AutoModelForCausalLM,
        ModelKind.MASKED: transformers.AutoModelForMaskedLM,
        ModelKind.CLASSIFIER: transformers.AutoModelForSequenceClassification,
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        try:
            config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
            with torch.device("meta"):
                auto_classes[kind].from_config(config, trust_remote_code=False)
        except Exception as error:  # configs are validated with many exception types
            # Without the temporary path, the reason is the same for each checkpoint of the model.
            cause = str(error).replace(directory, "MODEL").partition("\n")[0]
            raise ModelUnsupportedError(
                f"transformers {transformers.__version__} cannot build a {kind} model from its config.json: {cause}"
            ) from error
