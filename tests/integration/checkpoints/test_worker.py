"""The worker and its ingestion pipeline, in this process, with real models and the real Hub client."""

import gc
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import peft
import pytest
import torch

from fairdyn.checkpoints import hub_access
from fairdyn.checkpoints.hub_access import Access
from fairdyn.config.cluster import Cluster
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.core.work import FailureClass, Unit
from fairdyn.execution.distributed.worker import QUEUE_DEPTH, Worker
from fairdyn.execution.evaluator import Evaluator
from fairdyn.execution.ingestion_checks import measure_gpus
from fairdyn.models import weight_reading
from fairdyn.scoring.factory import Scorer
from tests.support.commands import wait_until
from tests.support.discovery import build_model_files, open_discovery
from tests.support.hub_server import EGRESS_LIMIT_MESSAGE, read_files
from tests.support.models import (
    REQUESTS,
    assert_matches,
    build_tiny_model,
    build_tiny_tokenizer,
    compute_reference_scores,
    save_model,
)

UNIT = Unit("unit", "task", "requests", ScoringSpec("fp32"))
TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def unfreeze_garbage_collector():
    """A worker freezes the objects that exist after its imports, which here include those of other tests."""
    yield
    gc.unfreeze()


class WorkerHarness:
    def __init__(self, model, gpus=0, **settings):
        self.payloads = {"requests": REQUESTS}
        self.checkpoints = open_discovery(model, self.payloads, revisions="all").list_checkpoints("run")
        self.worker = Worker(Access(), Cluster(**settings), 1, gpus)

    def evaluate(self, index):
        return self.worker.evaluate_with(self.checkpoints[index], [UNIT], self.payloads.__getitem__)

    def evaluate_concurrently(self, indices):
        with ThreadPoolExecutor(QUEUE_DEPTH) as threads:
            return list(threads.map(self.evaluate, indices))


def publish_run(hub, count, layout="safetensors-sharded", repo_id="lab/run"):
    for step in range(count):
        with tempfile.TemporaryDirectory() as directory:
            hub.publish(repo_id, f"step{step}", read_files(save_model(build_tiny_model(step), directory, layout)))
    return repo_id


def assert_scored_by(outcome, model):
    assert (outcome.failed, outcome.failure_class) == ({}, None)
    expected = compute_reference_scores(model, build_tiny_tokenizer(), REQUESTS)
    assert_matches(SimpleNamespace(**outcome.scored[UNIT.key].columns), expected)


def count_downloaded_checkpoints(hub):
    return len({path.rpartition("/")[0] for path in hub.list_weight_downloads()})


@pytest.mark.parametrize(("layout", "disk_gb"), [("safetensors-sharded", 1), ("bin-sharded", 0.0003)])
def test_concurrent_checkpoints_are_scored_with_their_own_weights(client_hub, layout, disk_gb):
    """The smaller budget holds one checkpoint."""
    harness = WorkerHarness(publish_run(client_hub, 5, layout), disk_gb=disk_gb)
    for seed, outcome in enumerate(harness.evaluate_concurrently(range(5))):
        assert_scored_by(outcome, build_tiny_model(seed))


def test_later_checkpoints_download_during_a_load_and_are_not_mapped(client_hub, monkeypatch):
    harness = WorkerHarness(publish_run(client_hub, 3))
    load, read_tensors = Evaluator.load, weight_reading.read_tensors
    events = []

    def load_after_all_downloads(*arguments):
        wait_until(lambda: count_downloaded_checkpoints(client_hub) == 3, TIMEOUT_SECONDS)
        load(*arguments)
        events.append("loaded")

    def record_mapping(*arguments, **options):
        events.append("mapping")
        return read_tensors(*arguments, **options)

    monkeypatch.setattr(Evaluator, "load", load_after_all_downloads)
    monkeypatch.setattr(weight_reading, "read_tensors", record_mapping)
    assert [outcome.failed for outcome in harness.evaluate_concurrently(range(3))] == [{}] * 3
    assert events == ["mapping", "loaded"] * 3


@pytest.mark.parametrize("layout", ["safetensors-sharded", "bin-sharded"])
def test_first_shard_is_hashed_and_mapped_before_the_last_has_arrived(client_hub, monkeypatch, layout):
    harness = WorkerHarness(publish_run(client_hub, 1, layout))
    last_name = harness.checkpoints[0].weights[-1].name
    is_mapped = threading.Event()
    download_file, prefault_pages = Access.download_file, weight_reading._prefault_pages

    def delay_last_shard(access, remote, *arguments):
        assert remote.file.name != last_name or is_mapped.wait(TIMEOUT_SECONDS)
        return download_file(access, remote, *arguments)

    def record_mapping(tensor):
        is_mapped.set()
        prefault_pages(tensor)

    monkeypatch.setattr(Access, "download_file", delay_last_shard)
    monkeypatch.setattr(weight_reading, "_prefault_pages", record_mapping)
    assert_scored_by(harness.evaluate(0), build_tiny_model(0))


def test_next_download_does_not_wait_for_the_last_hash(client_hub, monkeypatch):
    harness = WorkerHarness(publish_run(client_hub, 2))
    compute_file_sha256 = hub_access.compute_file_sha256

    def hash_after_next_download(path):
        wait_until(lambda: count_downloaded_checkpoints(client_hub) == 2, TIMEOUT_SECONDS)
        return compute_file_sha256(path)

    monkeypatch.setattr(hub_access, "compute_file_sha256", hash_after_next_download)
    assert [outcome.failed for outcome in harness.evaluate_concurrently(range(2))] == [{}] * 2


@pytest.mark.parametrize(
    ("status", "expected_class", "message"),
    [(403, FailureClass.RETRYABLE, "HTTP 403"), (402, FailureClass.ABORT_SWEEP, EGRESS_LIMIT_MESSAGE)],
)
def test_failed_download_is_classified_and_blocks_no_other_checkpoint(client_hub, status, expected_class, message):
    harness = WorkerHarness(publish_run(client_hub, 3))
    client_hub.faults = [["GET", f"{harness.checkpoints[0].commit}/model-00002", status, 1]]
    failed, *others = harness.evaluate_concurrently(range(3))
    assert failed.failure_class is expected_class
    assert message in failed.failed[UNIT.key]
    for seed, outcome in enumerate(others, 1):
        assert_scored_by(outcome, build_tiny_model(seed))


def test_unusable_device_downloads_nothing(client_hub):
    """The worker reserves one GPU more than this machine has."""
    harness = WorkerHarness(publish_run(client_hub, 2), gpus=torch.cuda.device_count() + 1)
    for outcome in harness.evaluate_concurrently(range(2)):
        assert outcome.failure_class is FailureClass.DEVICE_UNUSABLE
        assert "cannot use" in outcome.failed[UNIT.key]
    assert client_hub.list_weight_downloads() == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_measured_gpu_memory_is_the_device_total():
    assert measure_gpus(1) == (torch.cuda.get_device_properties(0).total_memory, torch.cuda.get_device_name(0))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "unknown"},
        {"model_type": "vit"},
        {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
        {"num_attention_heads": 3},
    ],
)
def test_unsupported_architecture_downloads_nothing(client_hub, config):
    for step in range(2):
        client_hub.publish("lab/run", f"step{step}", build_model_files(step, **config))
    first, second = WorkerHarness("lab/run").evaluate_concurrently(range(2))
    assert first.failure_class is FailureClass.MODEL_UNSUPPORTED
    assert first.failed == second.failed
    assert client_hub.list_weight_downloads() == []


@pytest.mark.parametrize(
    ("error", "expected_class"),
    [
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), FailureClass.REPLACE_WORKER),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling gemm"), FailureClass.REPLACE_WORKER),
        (RuntimeError("Triton Error [CUDA]: device-side assert triggered"), FailureClass.REPLACE_WORKER),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), None),
    ],
)
def test_cuda_error_marks_the_worker_for_replacement(client_hub, monkeypatch, error, expected_class):
    harness = WorkerHarness(publish_run(client_hub, 2))

    def raise_error(*_):
        raise error

    monkeypatch.setattr(Scorer, "run_many", raise_error)
    for index in range(2):
        outcome = harness.evaluate(index)
        assert outcome.failure_class is expected_class
        assert str(error) in outcome.failed[UNIT.key]
    assert count_downloaded_checkpoints(client_hub) == (1 if expected_class else 2)


@pytest.mark.parametrize("order", [[3, 0, 1, 2], [0, 1, 2, 3]])
def test_base_is_downloaded_once_for_all_adapters(client_hub, tmp_path, order):
    client_hub.publish("lab/base", "main", read_files(save_model(build_tiny_model(0), tmp_path / "base")))
    models = [build_tiny_model(0)]
    for step in range(1, 4):
        model = build_tiny_model(0)
        model.name_or_path = "lab/base"
        torch.manual_seed(step)
        models.append(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)))
        models[-1].save_pretrained(tmp_path / f"run/checkpoint-{step}", save_embedding_layers=False)
    harness = WorkerHarness(tmp_path / "run")
    for index, outcome in zip(order, harness.evaluate_concurrently(order)):
        assert_scored_by(outcome, models[index].eval())
    assert len(client_hub.list_weight_downloads()) == 1


def test_failed_base_download_is_repeated_for_the_next_adapter(client_hub, tmp_path):
    client_hub.publish("lab/base", "main", read_files(save_model(build_tiny_model(0), tmp_path / "base")))
    model = peft.get_peft_model(build_tiny_model(0), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model.peft_config["default"].base_model_name_or_path = "lab/base"
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    harness = WorkerHarness(tmp_path / "adapter")
    client_hub.faults = [["GET", "safetensors", 403, 1]]
    assert harness.evaluate(1).failure_class is FailureClass.RETRYABLE
    assert_scored_by(harness.evaluate(1), model.eval())
