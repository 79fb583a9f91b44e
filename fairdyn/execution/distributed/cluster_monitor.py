"""Reads the `ClusterState` of the connected Ray cluster."""

import logging
import time
from pathlib import Path

import ray
from ray.exceptions import RayError

from fairdyn.core.errors import FairdynError, InputError
from fairdyn.execution.cluster_file import parse_cluster_file
from fairdyn.execution.distributed import compat
from fairdyn.execution.distributed.inventory import ClusterState, NodeSpec

log = logging.getLogger(__name__)

_GPU_TYPE_LABEL = "ray.io/accelerator-type"
_LAUNCHER_CONFIG_PATH = "~/ray_bootstrap_config.yaml"
_HEAD_TASK_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.5


class ClusterMonitor:
    """`is_fixed` says that no node can join, as in a private cluster."""

    def __init__(self, is_fixed: bool) -> None:
        self._autoscaler = None if is_fixed else compat.AutoscalerClient()
        self._node_types = () if is_fixed else _read_node_types()

    def read_state(self) -> ClusterState:
        nodes = tuple(
            NodeSpec.from_resources(node["NodeID"], node["Resources"], node["Labels"].get(_GPU_TYPE_LABEL))
            for node in ray.nodes()
            if node["Alive"]
        )
        is_launching = self._autoscaler is not None and self._autoscaler.count_pending_nodes() > 0
        return ClusterState(nodes, self._node_types, compat.get_draining_node_ids(), is_launching)

    def detect_gpus(self, timeout_seconds: float) -> bool:
        """Return whether the cluster has GPUs or can add them, for `device = "auto"`.

        A head alone with unknown node types gives no answer. One pending task for a GPU and one for a CPU then make the
        autoscaler launch a GPU node if it can, and else a CPU node. `timeout_seconds` does not run while it launches.
        """
        state = self.read_state()
        if not state.worker_specs and state.node_types is None:
            state = self._wait_for_first_node(timeout_seconds)
        return any(spec.gpus for spec in state.worker_specs)

    def _wait_for_first_node(self, timeout_seconds: float) -> ClusterState:
        log.info('Waiting for a first worker node, which decides cluster.device = "auto"')
        probe = ray.remote(num_cpus=1)(lambda: None)
        probe_references = [probe.options(num_gpus=1).remote(), probe.remote()]
        deadline = time.monotonic() + timeout_seconds
        try:
            while not (state := self.read_state()).worker_specs:
                if state.is_launching:
                    deadline = time.monotonic() + timeout_seconds
                if time.monotonic() > deadline:
                    raise FairdynError(f"no worker node joined within cluster.wait_seconds ({timeout_seconds:g} s)")
                time.sleep(_POLL_SECONDS)
        finally:
            for reference in probe_references:
                ray.cancel(reference)
        return state


def _read_node_types() -> tuple[NodeSpec, ...] | None:
    """Return the node types in the file that Ray's launcher leaves on the head. Ray publishes them nowhere else."""

    def read_launcher_config() -> str:  # nested, so that Ray sends it by value to a head without fairdyn
        path = Path(_LAUNCHER_CONFIG_PATH).expanduser()
        return path.read_text() if path.is_file() else ""

    head_ids = {node["NodeID"] for node in ray.nodes() if compat.HEAD_NODE_RESOURCE in node["Resources"]}
    try:
        if ray.get_runtime_context().get_node_id() in head_ids:
            text = read_launcher_config()
        else:
            task = ray.remote(num_cpus=0, resources={compat.HEAD_NODE_RESOURCE: 0.001})(read_launcher_config)
            text = ray.get(task.remote(), timeout=_HEAD_TASK_TIMEOUT_SECONDS)
        node_types = parse_cluster_file(text, _LAUNCHER_CONFIG_PATH).worker_types
    except InputError, OSError, RayError:
        return None
    # A type without declared CPUs has whatever resources its nodes turn out to have.
    if not node_types or not all(node_type.spec.cpus for node_type in node_types):
        return None
    return tuple(node_type.spec for node_type in node_types)
