"""Ray's own autoscaler: its scheduler on the shipped cluster files, and a whole job under its fake provider."""

import copy
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from safetensors.torch import load_file, save

from fairdyn.config.job import load_job
from fairdyn.execution.cluster_file import read_cluster_file
from fairdyn.execution.distributed.pool import build_actor_options
from tests.support.clusters import RAY_EXECUTABLE, REPOSITORY, kill_process_tree, start_autoscaled_cluster
from tests.support.commands import assert_same_results, list_unit_files, run_cli, wait_for_exit, wait_until
from tests.support.hub_server import read_files
from tests.support.models import PYTHIA, download_model
from tests.support.scheduling import PYTHIA_PARAMETERS, SchedulerHarness, build_items

CHECKPOINT_COUNT = 6
WAIT_SECONDS = 8


def load_autoscaling_config(path, remove_memory):
    """Return the node types as Ray's own code derives them from a cluster file."""
    document = yaml.safe_load(path.read_text())
    if document.get("kind") == "RayJob":
        metadata = {"name": "fairdyn", "namespace": "default"}
        document = _derive_autoscaling_config_from_ray_cr(
            {"metadata": metadata, "spec": document["spec"]["rayClusterSpec"]}
        )
    for node_type in document["available_node_types"].values() if remove_memory else ():
        node_type["resources"].pop("memory", None)
    return AutoscalingConfig(copy.deepcopy(document), skip_content_hash=True)


@pytest.mark.parametrize(
    ("name", "are_types_known", "remove_memory"),
    [
        ("aws", True, False),
        ("gcp", True, False),
        ("rayjob", False, False),  # KubeRay leaves no config on the head
        ("gcp", True, True),  # as in a user's own file
        ("gcp", False, True),
    ],
)
def test_rays_scheduler_launches_a_node_for_every_pythia_size(name, are_types_known, remove_memory, tmp_path):
    path = REPOSITORY / f"cluster/{name}.yaml"
    config = load_autoscaling_config(path, remove_memory)
    if remove_memory:
        path = tmp_path / "cluster.yaml"
        path.write_text(config.dump())
    (worker_type,) = read_cluster_file(path).worker_types
    expected_resources = config.get_node_resources(worker_type.spec.name)
    assert worker_type.spec == worker_type.spec.from_resources(worker_type.spec.name, expected_resources)
    job = load_job(REPOSITORY / "jobs/pythia-all.toml")
    assert [model.path.rpartition("-")[2] for model in job.models] == list(PYTHIA_PARAMETERS)

    for size in PYTHIA_PARAMETERS:
        harness = SchedulerHarness(node_types=(worker_type.spec,) if are_types_known else None, **dict(job.cluster))
        harness.add(build_items(size))
        (request,) = harness.pending.values()
        options = build_actor_options(request)
        bundle = {"CPU": options["num_cpus"], "GPU": options["num_gpus"], "memory": options.get("memory")}
        bundle = {key: value for key, value in bundle.items() if value} | options.get("resources", {})
        reply = ResourceDemandScheduler().schedule(
            SchedulingRequest(
                disable_launch_config_check=True,
                node_type_configs=config.get_node_type_configs(),
                max_num_nodes=config.get_max_num_nodes(),
                resource_requests=ResourceRequestUtil.group_by_count([ResourceRequestUtil.make(bundle)]),
            )
        )
        launches = [(launch.instance_type, launch.count) for launch in reply.to_launch]
        assert launches == [(worker_type.spec.name, 1)] and not reply.infeasible_resource_requests, size


def publish_pythia_run(hub):
    """Publish pythia-14m with different noise at each step."""
    directory = Path(download_model(PYTHIA))
    sidecars, tensors = read_files(directory, "*.json"), load_file(directory / "model.safetensors")
    for step in range(CHECKPOINT_COUNT):
        generator = torch.Generator().manual_seed(step)
        noisy_tensors = {
            name: tensor + (0.01 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
            if name.endswith("mlp.dense_h_to_4h.weight")
            else tensor
            for name, tensor in tensors.items()
        }
        hub.publish("lab/pythia", f"step{step}", sidecars | {"model.safetensors": save(noisy_tensors)})


def build_documented_command(dashboard_port, job_name, output_directory):
    """Return the `ray job submit` line of docs/cloud.md for this cluster and job, waiting for its end."""
    (line,) = [
        line for line in (REPOSITORY / "docs/cloud.md").read_text().splitlines() if line.startswith("ray job su")
    ]
    command = shlex.split(line.replace("8265", str(dashboard_port)).replace(" --no-wait", ""))
    command[0] = RAY_EXECUTABLE
    index = command.index("fairdyn")
    command[index : index + 1] = [sys.executable, "-m", "fairdyn"]  # this checkout, whichever is installed
    command[command.index("jobs/pythia-all.toml")] = job_name
    command[command.index("--out") + 1] = str(output_directory)
    return command


def test_submitted_job_scales_up_survives_preemption_and_scales_to_zero(hub, public_data, tmp_path):
    publish_pythia_run(hub)
    project_directory, output_directory, log_path = tmp_path / "project", tmp_path / "out", tmp_path / "log"
    project_directory.mkdir()
    job_path = project_directory / "job.toml"
    job_path.write_text(
        f'models = ["lab/pythia"]\nrevisions = "all"\ntasks = ["winobias", "lambada"]\nlimit = 4\n'
        f'data_dir = "{public_data}"\n[cluster]\nwait_seconds = {WAIT_SECONDS}\n'
    )
    environment = hub.environment(tmp_path / "hf")
    run_cli("run", job_path, "--out", tmp_path / "undisturbed", env=environment)

    hub.requests.clear()
    download_gate = threading.Event()
    hub.on_download = lambda: len(hub.list_weight_downloads()) <= 2 or download_gate.wait(300)
    resources = {"CPU": 1, "object_store_memory": 2**27}
    with start_autoscaled_cluster(resources, max_workers=1, **environment) as cluster, log_path.open("w") as log_file:
        command = build_documented_command(cluster.dashboard_port, job_path.name, output_directory)
        submission = subprocess.Popen(command, cwd=project_directory, stdout=log_file, stderr=subprocess.STDOUT)

        def wait_while_running(condition):
            wait_until(lambda: condition() or submission.poll() is not None, 300)
            assert submission.poll() is None, log_path.read_text()

        # The first node comes later than wait_seconds allows, and the driver knows no node types, as under KubeRay.
        wait_while_running(lambda: "Waiting for a first worker node" in log_path.read_text())
        time.sleep(1.5 * WAIT_SECONDS)
        assert not cluster.list_worker_raylets()
        cluster.capacity_path.touch()

        wait_while_running(lambda: list_unit_files(output_directory) and len(hub.list_weight_downloads()) > 2)
        (first_raylet,) = cluster.list_worker_raylets()
        kill_process_tree(first_raylet)
        wait_while_running(lambda: "goes back in the queue" in log_path.read_text())
        download_gate.set()
        wait_for_exit(submission)
        assert "6/6 checkpoints, " in log_path.read_text()
        wait_until(lambda: not cluster.list_worker_raylets())

        # With the launcher's file on the head, the driver knows the node types, and does not wait for an absent one.
        shutil.copy(cluster.config_path, cluster.home / "ray_bootstrap_config.yaml")
        job_path.write_text(job_path.read_text().replace(f"wait_seconds = {WAIT_SECONDS}", 'device = "cuda"'))
        output = run_cli("run", job_path, "--out", tmp_path / "gpu", "--address", cluster.address, status=1)
        assert "no node of this cluster can hold it" in output and "wait_seconds" not in output
    assert len(hub.list_weight_downloads()) > CHECKPOINT_COUNT  # work was really lost
    assert_same_results(output_directory, tmp_path / "undisturbed")
