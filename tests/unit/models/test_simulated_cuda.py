"""The CUDA branches on torch's fake tensors, which have a device, a shape and a dtype but no values.

An operator raises if its inputs are on different devices, and so does any read of a value by the host. Triton launches
are recorded and not run; tests/integration/models/test_kernels.py checks their values.
"""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

pytest.importorskip("triton")

from fairdyn.batching.encoding import encode_requests
from fairdyn.models import backend_selection, construction
from fairdyn.models.backend import PassContext
from fairdyn.models.construction import allocate_parameters, build_meta_model
from fairdyn.models.matmuls import MatmulMode, ModelMatmuls
from fairdyn.models.thread_pool import BatchThreadPool
from tests.support.models import build_tiny_model, build_tiny_tokenizer

REQUESTS = [(f"{number} the cook", " said that she was late" * 2) for number in range(3)]
BATCH_TOKENS = 8
LAYER_COUNT = 3

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="on fake tensors, torch 2.11's addmm takes out_dtype for beta"
)


class DeviceMonitor(TorchDispatchMode):
    """Records the copies between the host and a GPU, and the storage that operators allocate."""

    def __init__(self):
        super().__init__()
        self.host_copies = []
        self._allocations = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        inputs, outputs = (list(filter(torch.is_tensor, tree_leaves(tree))) for tree in ([arguments, options], result))
        if len({tensor.device.type for tensor in inputs + outputs if tensor.dim() or tensor.is_cuda}) > 1:
            self.host_copies.append(str(operator))
        input_storages = {StorageWeakRef(tensor.untyped_storage()) for tensor in inputs}
        storages = (StorageWeakRef(tensor.untyped_storage()) for tensor in outputs)
        self._allocations += [(str(operator), storage) for storage in storages if storage not in input_storages]
        return result

    def list_live_allocations(self):
        return [operator for operator, storage in self._allocations if not storage.expired()]


@pytest.fixture
def launch_devices(monkeypatch):
    """Simulate CUDA, and return the device of each Triton launch."""
    current_devices, devices = [torch.device("cuda:0")], []

    @contextmanager
    def select_device_of(tensor):
        current_devices.append(tensor.device)
        yield
        current_devices.pop()

    def record_launch(*arguments, **options):
        assert {value.device for value in arguments if torch.is_tensor(value)} == {current_devices[-1]}
        devices.append(current_devices[-1])

    monkeypatch.setattr(torch.cuda, "device_of", select_device_of)
    monkeypatch.setattr("triton.runtime.KernelInterface.__getitem__", lambda kernel, grid: record_launch)
    monkeypatch.setattr(backend_selection, "supports_kernels", lambda device: True)
    return devices


def build_device_map(model, gpu_count):
    """Put the last layer, the last norm and the head on the last GPU."""
    last_layer = f"{model.base_model_prefix}.layers.{LAYER_COUNT - 1}"
    device_map = {}
    for name, module in model.named_modules():
        is_layer = name.rpartition(".")[0].endswith("layers")
        if is_layer or (".layers" not in name and not list(module.children())):
            is_late = name == last_layer or "norm" in name or module is model.get_output_embeddings()
            device_map[name] = gpu_count - 1 if is_late else 0
    return device_map


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize(
    ("gpu_count", "is_large", "mode"),
    [*((1, False, mode) for mode in MatmulMode), (2, True, MatmulMode.HALF), (2, True, MatmulMode.SPLIT)],
)
@pytest.mark.parametrize("model_type", ["gpt_neox", "llama"])
def test_later_checkpoint_copies_nothing_and_keeps_no_allocation(
    launch_devices, monkeypatch, model_type, gpu_count, is_large, mode
):
    monkeypatch.setattr(construction, "keeps_stored_dtype", lambda precision, parameter_count: is_large)
    config, tokenizer = build_tiny_model(0, model_type, num_hidden_layers=LAYER_COUNT).config, build_tiny_tokenizer()
    model = build_meta_model(AutoModelForCausalLM, config, "mixed-fp16")
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), BatchThreadPool(1) as pool:
        model = allocate_parameters(model, build_device_map(model, gpu_count))
        matmuls = ModelMatmuls(model, "mixed-fp16", is_cached=not is_large)

        def score_checkpoint(backend, encoded):
            with DeviceMonitor() as monitor, matmuls.install(mode):
                matmuls.refresh_weights(were_stored_in_fp16=is_large)
                backend.invalidate_weights()
                assert len(backend.score_targets(encoded, [None], PassContext(BATCH_TOKENS, pool, lambda: None))) > 1
            return monitor

        for backend in backend_selection.build_backends(model, len(tokenizer), 64, is_live=False):
            encoded = encode_requests(tokenizer, REQUESTS, 64)
            first, second = score_checkpoint(backend, encoded), score_checkpoint(backend, encoded)
            assert first.host_copies and first.list_live_allocations(), backend.name
            assert second.host_copies == second.list_live_allocations() == [], backend.name
    assert {device.index for device in launch_devices} == set(range(gpu_count))
