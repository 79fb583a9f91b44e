"""The job files and cluster files that come with fairdyn."""

import json
from importlib import metadata

import jsonschema
import pytest
import yaml

from fairdyn.config.job import load_job
from fairdyn.tasks.registry import get_builtin_tasks
from tests.support.clusters import REPOSITORY


def load_cluster_file(name):
    return yaml.safe_load((REPOSITORY / f"cluster/{name}.yaml").read_text())


def test_job_files_are_valid():
    jobs = {path.name: load_job(path) for path in REPOSITORY.glob("jobs/*.toml")}
    assert jobs["pythia-all.toml"].expect_exclusions
    for name, job in jobs.items():
        task_names = {task for task in job.tasks if isinstance(task, str)}
        assert job.out and job.tasks and task_names <= get_builtin_tasks().keys(), name


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_launcher_file_follows_rays_schema_and_keeps_authentication(cloud):
    config = load_cluster_file(cloud)
    schema_path = metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(config, json.loads(schema_path.read_text()))
    head, worker = config["available_node_types"].values()
    assert worker["min_workers"] == 0 and "spot" in str(worker).lower() and "spot" not in str(head).lower()
    assert config["auth_mode"] == "token" and "0.0.0.0" not in str(config)
    if cloud == "aws":
        assert head["node_config"]["SecurityGroupIds"] and worker["node_config"]["SecurityGroupIds"]
    else:
        for node_type in (head, worker):
            disk_type = node_type["node_config"]["disks"][0]["initializeParams"]["diskType"]
            assert disk_type.startswith(f"zones/{config['provider']['availability_zone']}/")


def test_rayjob_retries_shuts_down_and_keeps_authentication():
    spec = load_cluster_file("rayjob")["spec"]
    assert spec["backoffLimit"] > 0 and spec["shutdownAfterJobFinishes"]
    assert spec["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert spec["rayClusterSpec"]["workerGroupSpecs"][0]["minReplicas"] == 0


def test_rayjob_selects_an_on_demand_head_and_the_declared_gpu():
    cluster = load_cluster_file("rayjob")["spec"]["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    assert cluster["headGroupSpec"]["template"]["spec"]["nodeSelector"] == {"karpenter.sh/capacity-type": "on-demand"}
    gpu_name = workers["template"]["spec"]["nodeSelector"]["karpenter.k8s.aws/instance-gpu-name"]
    assert f"accelerator_type:{gpu_name.upper()}" in workers["rayStartParams"]["resources"]
