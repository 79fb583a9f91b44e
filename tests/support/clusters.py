"""Ray clusters of several nodes on this machine, with the loopback-only settings of fairdyn's own local Ray.

`ray.cluster_utils.AutoscalingCluster` is never used: it runs `ray stop --force`, which ends every Ray on the machine.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fairdyn.execution.distributed.local_ray import build_private_environment, create_short_directory
from fairdyn.execution.distributed.session import override_environment

AUTH_TOKEN = "0123456789abcdef" * 4
OBJECT_STORE_BYTES = 2**27
REPOSITORY = Path(__file__).parents[2]
RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
_FAST_HEALTH_CHECK = {
    "health_check_period_ms": 300,
    "health_check_initial_delay_ms": 0,
    "health_check_failure_threshold": 3,
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def find_descendants(process_id, title):
    """Return the live descendants of a process whose command line contains `title`."""
    matches = []
    for process in psutil.Process(process_id).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if title in " ".join(process.cmdline()[:1]):
                matches.append(process)
    return matches


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def use_private_environment(**variables):
    """Yield Ray's HOME. The environment of this process and its children points to it meanwhile."""
    from fairdyn.execution.distributed import compat

    home = create_short_directory()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = build_private_environment(home, AUTH_TOKEN) | {"PATH": path, "RAY_TMPDIR": str(home)} | variables
    try:
        with override_environment(environment):
            compat.reset_auth_token_cache()
            yield home
    finally:
        shutil.rmtree(home, ignore_errors=True)


@contextmanager
def start_cluster(**head_options):
    """Yield a `ray.cluster_utils.Cluster` whose head has no CPUs."""
    with use_private_environment(RAY_AUTH_MODE="token"):
        from ray.cluster_utils import Cluster

        defaults = {"num_cpus": 0, "include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
        defaults |= {"object_store_memory": OBJECT_STORE_BYTES, "_system_config": _FAST_HEALTH_CHECK}
        cluster = Cluster(initialize_head=True, head_node_args=defaults | head_options)
        try:
            yield cluster
        finally:
            for node in cluster.list_all_nodes():
                kill_process_tree(psutil.Process(node.all_processes["raylet"][0].process.pid))
                node.kill_all_processes(check_alive=False, allow_graceful=False)
            cluster.global_state.disconnect()


def add_node(cluster, **options):
    """Add a node with its own temporary directory: nodes that share one overwrite each other's job files."""
    directory = tempfile.mkdtemp(prefix="n", dir=os.environ["RAY_TMPDIR"])
    defaults = {"num_cpus": 1, "object_store_memory": OBJECT_STORE_BYTES, "memory": 2**33, "include_log_monitor": False}
    return cluster.add_node(temp_dir=directory, **defaults | options)


def preempt_node(cluster, node):
    """Kill a node with all its processes. Removing only its raylet would leave its actors answering for a while."""
    kill_process_tree(psutil.Process(node.all_processes["raylet"][0].process.pid))
    cluster.remove_node(node, allow_graceful=False)


@dataclass
class AutoscaledCluster:
    """A head under Ray's v2 autoscaler. Launches are pending until the file `capacity_path` exists."""

    process: subprocess.Popen
    address: str
    dashboard_port: int
    home: Path
    config_path: Path
    capacity_path: Path

    def list_worker_raylets(self):
        """The fake provider starts worker nodes inside the autoscaler, so they are not children of `ray start`."""
        return [raylet for raylet in find_descendants(self.process.pid, "raylet") if raylet.ppid() != self.process.pid]


@contextmanager
def start_autoscaled_cluster(worker_resources, max_workers, **variables):
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    from tests.support.commands import wait_until

    variables |= {
        "PYTHONPATH": str(REPOSITORY),
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_AUTH_MODE": "token",
        "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
        "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
    }
    with use_private_environment(**variables) as home:
        port, dashboard_port = find_free_port(), find_free_port()
        config_path, capacity_path = home / "autoscaler.json", home / "capacity"
        config = {
            "cluster_name": "test",
            "max_workers": max_workers,
            "idle_timeout_minutes": 0.1,
            "provider": {
                "type": "external",
                "module": "tests.support.spot_provider.SpotProvider",
                "gcs_address": f"127.0.0.1:{port}",
                "capacity_path": str(capacity_path),
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": FAKE_HEAD_NODE_TYPE,
            "available_node_types": {
                FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "spot": {"resources": worker_resources, "node_config": {}, "max_workers": max_workers},
            },
        }
        for phase in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
            config[f"{phase}_commands"] = []
        config |= {"auth": {}, "file_mounts": {}, "cluster_synced_files": []}
        config_path.write_text(json.dumps(config))
        flags = {
            "port": port,
            "include-dashboard": "true",  # otherwise Ray starts without it if it is slow
            "dashboard-port": dashboard_port,
            "dashboard-agent-listen-port": find_free_port(),
            "ray-client-server-port": find_free_port(),
            "min-worker-port": 0,
            "max-worker-port": 0,
            "num-cpus": 0,
            "object-store-memory": OBJECT_STORE_BYTES,
            "autoscaling-config": config_path,
            "system-config": json.dumps(_FAST_HEALTH_CHECK),
        }
        command = [RAY_EXECUTABLE, "start", "--head", "--block", *(f"--{name}={flags[name]}" for name in flags)]
        log_path = home / "start.log"
        with log_path.open("w") as log_file:
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(command, stdout=log_file, stderr=subprocess.STDOUT, env=environment)
        try:
            wait_until(lambda: "Ray runtime started" in log_path.read_text() or process.poll() is not None, 300)
            assert process.poll() is None, log_path.read_text()
            yield AutoscaledCluster(process, f"127.0.0.1:{port}", dashboard_port, home, config_path, capacity_path)
        finally:
            with suppress(psutil.NoSuchProcess):
                kill_process_tree(psutil.Process(process.pid))
            process.wait()
