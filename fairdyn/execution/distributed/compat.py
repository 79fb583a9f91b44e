"""Every private symbol of Ray that fairdyn uses. Each has a contract test, so that an upgrade fails loudly."""

from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.state import state
from ray._private.utils import get_num_cpus
from ray._raylet import AuthenticationTokenLoader, GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

HEAD_NODE_RESOURCE = "node:__internal_head__"
AUXILIARY_PROCESS_STARTERS = ("start_monitor", "start_api_server", "start_log_monitor")
_RPC_TIMEOUT_SECONDS = 10


def get_draining_node_ids() -> frozenset[str]:
    return frozenset(state.get_draining_nodes())


def count_detected_cpus() -> int:
    """Return the CPUs that Ray detects: those of the cgroup quota or the machine, whatever the affinity mask."""
    return int(get_num_cpus(override_docker_cpu_warning=True))


class AutoscalerClient:
    """Reads the state that Ray's v2 autoscaler reports to the connected cluster."""

    def __init__(self) -> None:
        self._gcs_client = GcsClient(ray.get_runtime_context().gcs_address)

    def count_pending_nodes(self) -> int:
        """Return the nodes that are requested from the cloud or still booting. It is 0 without an autoscaler."""
        reply = GetClusterStatusReply.FromString(self._gcs_client.get_cluster_status(timeout_s=_RPC_TIMEOUT_SECONDS))
        autoscaling_state = reply.autoscaling_state
        requested_count = sum(request.count for request in autoscaling_state.pending_instance_requests)
        return requested_count + len(autoscaling_state.pending_instances)


def reset_auth_token_cache() -> None:
    """Make Ray read its token again. Otherwise a process reads it once, for all clusters."""
    AuthenticationTokenLoader.instance().reset_cache()


def disable_auxiliary_processes() -> None:
    """Make `ray.init` in this process start no autoscaler monitor, dashboard or log monitor.

    A private single-node cluster uses none of them. They cost about 3 CPU-seconds, and `ray.init` waits for the
    dashboard even with `include_dashboard=False`.
    """
    for name in AUXILIARY_PROCESS_STARTERS:
        getattr(Node, name)  # raises AttributeError after a rename
        setattr(Node, name, lambda *args, **kwargs: None)


@contextmanager
def override_constant(name: str, value: bool) -> Iterator[None]:
    """Set a constant that Ray reads from the environment at import, which a program may have done already."""
    previous_value = getattr(ray_constants, name)
    setattr(ray_constants, name, value)
    try:
        yield
    finally:
        setattr(ray_constants, name, previous_value)
