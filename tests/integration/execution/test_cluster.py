"""A real Ray cluster of several nodes, which die, drain, or lack a usable device."""

import json
import os
import re
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import ray
import torch
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

from fairdyn.core.errors import FairdynError
from fairdyn.execution.distributed import compat, local_ray
from fairdyn.execution.distributed.cluster_monitor import ClusterMonitor
from fairdyn.execution.distributed.placement import ResourceRequest
from fairdyn.execution.distributed.pool import build_actor_options
from fairdyn.execution.distributed.session import Session
from fairdyn.storage.store import Store
from tests.support.clusters import add_node, find_descendants, preempt_node, start_cluster
from tests.support.commands import invoke_cli, list_unit_files, run_cli, start_cli, wait_for_exit, wait_until
from tests.support.hub_server import EGRESS_LIMIT_MESSAGE, read_files
from tests.support.models import build_tiny_model, save_model

CHECKPOINT_COUNT = 12


@pytest.fixture(scope="module")
def cluster():
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return [read_files(save_model(build_tiny_model(step), directory / str(step))) for step in range(CHECKPOINT_COUNT)]


@pytest.fixture
def build_command(hub, model_files, cluster, data, tmp_path):
    """Publish a run on `hub`. The fixture's function gives the arguments that sweep it, with `[cluster]` settings."""
    for step, files in enumerate(model_files):
        hub.publish("lab/run", f"step{step}", files)

    def build_command(settings=""):
        job = (
            f'models = ["lab/run"]\nrevisions = "all"\ntasks = ["lambada"]\ndata_dir = "{data}"\n[cluster]\n{settings}'
        )
        (tmp_path / "job.toml").write_text(job)
        return "run", tmp_path / "job.toml", "--out", tmp_path / "out", "--address", cluster.address

    return build_command


@contextmanager
def use_node(cluster, **options):
    node = add_node(cluster, env_vars={"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}, **options)
    try:
        yield node
    finally:
        preempt_node(cluster, node)


def list_workers():
    return find_descendants(os.getpid(), "ray::Worker")


def test_sweep_survives_its_node_and_its_driver(cluster, hub, build_command, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_worker_niceness", raising=False)
    output_directory, log_path = tmp_path / "out", tmp_path / "log"
    command, environment = build_command(), hub.environment(tmp_path / "hf")
    download_gate = threading.Event()
    hub.on_download = lambda: len(hub.list_weight_downloads()) <= 2 or download_gate.wait(300)

    with use_node(cluster), log_path.open("w") as log_file:
        driver = start_cli(*command, env=environment, stdout=log_file)
        wait_until(lambda: list_unit_files(output_directory) and len(hub.list_weight_downloads()) > 2)
        assert [worker.nice() for worker in list_workers()] == [psutil.Process().nice()]
    wait_until(lambda: "goes back in the queue" in log_path.read_text())
    wait_until(lambda: get_cluster_status(cluster.address).resource_demands.ray_task_actor_demand)
    driver.kill()
    driver.wait()
    wait_until(lambda: not get_cluster_status(cluster.address).resource_demands.ray_task_actor_demand)
    kept_files = list_unit_files(output_directory)
    assert 0 < len(kept_files) < CHECKPOINT_COUNT

    download_gate.set()
    with use_node(cluster, num_cpus=2):
        wait_for_exit(start_cli(*command, env=environment))
        wait_until(lambda: not list_workers())
    unit_files = list_unit_files(output_directory)
    assert kept_files.items() <= unit_files.items() and len(unit_files) == CHECKPOINT_COUNT
    store = Store(output_directory)
    thread_counts = {
        re.search(r"threads: (\d+)", store.read_unit_metadata(key).device)[1] for key in store.list_units()
    }
    assert thread_counts == {"1", "2"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose torch has no GPU")
def test_worker_with_an_unusable_device_downloads_nothing(cluster, hub, build_command, tmp_path):
    with use_node(cluster, num_gpus=1):
        output = run_cli(*build_command(), env=hub.environment(tmp_path / "hf"), status=1)
    assert "in mixed-fp16" in output and "The sweep stopped early: no worker can use its device" in output
    assert hub.requests and not hub.list_weight_downloads()
    assert "no worker can use its device" in invoke_cli("status", tmp_path / "out", status=1)


def test_http_402_ends_the_sweep_with_the_servers_message(cluster, hub, build_command, tmp_path):
    hub.faults.append(["GET", "safetensors", 402, 1000])
    with use_node(cluster):
        output = run_cli(*build_command(), env=hub.environment(tmp_path / "hf"), status=1)
    (error_line,) = [line for line in output.splitlines() if line.startswith("The sweep stopped early")]
    assert EGRESS_LIMIT_MESSAGE in error_line and 1 <= len(hub.list_weight_downloads()) <= 3


def test_checkpoint_that_kills_its_workers_fails_on_the_third_crash(cluster, hub, build_command, tmp_path):
    def kill_busy_workers():
        statuses = [json.loads(path.read_text()) for path in tmp_path.glob("out/status/*.json")]
        for worker in list_workers():
            with suppress(psutil.NoSuchProcess):
                if any(status["running"] and status["time"] > worker.create_time() + 1 for status in statuses):
                    worker.kill()
        time.sleep(0.2)
        return driver.poll() is not None

    hub.faults.append(["GET", "safetensors", 300.0, 1000])  # no worker finishes before it is killed
    with use_node(cluster):
        driver = start_cli(*build_command(), "--revisions", "step0", env=hub.environment(tmp_path / "hf"))
        wait_until(kill_busy_workers, 300)
    assert "3 workers were lost on it" in wait_for_exit(driver, 1)


def test_model_that_fits_no_node_fails_after_wait_seconds(cluster, hub, build_command, tmp_path):
    command = build_command('device = "cuda"\nwait_seconds = 1')
    output = run_cli(*command, env=hub.environment(tmp_path / "hf"), status=1)
    assert "no node of this cluster can hold it: it needs 0.25 GPUs" in output


def test_ray_honors_node_constraints_and_reports_draining_nodes(cluster):
    """The contract of `compat` and of `build_actor_options` with a live cluster."""
    gpu_options = {"num_gpus": 1, "resources": {"accelerator_type:A100": 1}}
    with (
        use_node(cluster, **gpu_options) as first,
        use_node(cluster, **gpu_options) as second,
        Session(cluster.address) as session,
    ):
        session.connect()
        monitor = ClusterMonitor(is_fixed=False)
        state = monitor.read_state()
        assert {node.name: node.gpu_type for node in state.worker_specs} == dict.fromkeys(
            (first.node_id, second.node_id), "A100"
        )
        assert (state.node_types, state.draining_node_ids, state.is_launching) == (None, frozenset(), False)
        assert [node["NodeID"] for node in ray.nodes() if compat.HEAD_NODE_RESOURCE in node["Resources"]] == [
            cluster.head_node.node_id
        ]

        @ray.remote
        class Probe:
            def get_node_id(self):
                return ray.get_runtime_context().get_node_id()

        actors = []
        for excluded, expected in ((first, second), (second, first)):
            request = ResourceRequest(0.25, 0.25, 10**6, True, "A100", frozenset({excluded.node_id, "0" * 56}))
            actors.append(Probe.options(**build_actor_options(request)).remote())
            assert ray.get(actors[-1].get_node_id.remote(), timeout=120) == expected.node_id

        reason = DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
        GcsClient(cluster.address).drain_node(first.node_id, reason, "spot notice", 2**62)
        wait_until(lambda: monitor.read_state().draining_node_ids == {first.node_id})


def test_private_symbols_of_ray_exist():
    from ray._private import ray_constants

    assert all(callable(getattr(compat.Node, name)) for name in compat.AUXILIARY_PROCESS_STARTERS)
    assert 1 <= compat.count_detected_cpus() <= os.cpu_count()
    for name in ("ENABLE_RAY_CLUSTER", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER"):
        value = getattr(ray_constants, name)
        with compat.override_constant(name, not value):
            assert getattr(ray_constants, name) is not value
        assert getattr(ray_constants, name) is value


def test_failed_start_of_local_ray_is_repeated_and_then_explained(monkeypatch, caplog):
    monkeypatch.setattr(local_ray, "_HEAD_MODULE", "fairdyn.absent_module")
    monkeypatch.setattr(local_ray.log, "handlers", [caplog.handler])
    monkeypatch.setattr(local_ray.log, "propagate", False)
    with pytest.raises(FairdynError, match=r"Ray did not start in 3 attempts: .*No module named fairdyn.absent_module"):
        local_ray.LocalRay().wait_for_address()
    assert caplog.text.count("trying again") == 2
