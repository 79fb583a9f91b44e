"""Excludes nodes whose GPUs fail, and detects a cluster in which all of them do. Imports no Ray."""

import logging

from fairdyn.execution.distributed.inventory import NodeInventory

log = logging.getLogger(__name__)

MAX_UNUSABLE_NODES = 3
MAX_FAULTED_CHECKPOINTS = 2


class NodeHealth:
    """Adds to `inventory.excluded_node_ids` from the workers' device checks and CUDA errors."""

    def __init__(self, inventory: NodeInventory) -> None:
        self._inventory = inventory
        self._last_device_error: str | None = None
        self._passed_node_ids: set[str] = set()
        self._succeeded_node_ids: set[str] = set()
        self._faulted_checkpoint_keys: dict[str, set[str]] = {}  # by node, since its last success

    def record_device_check(self, node_id: str, error: str | None) -> None:
        if error is None:
            self._passed_node_ids.add(node_id)
            return
        self._passed_node_ids.discard(node_id)
        self._exclude_node(node_id, error)

    def record_success(self, node_id: str) -> None:
        self._succeeded_node_ids.add(node_id)
        self._faulted_checkpoint_keys.pop(node_id, None)

    def record_device_fault(self, node_id: str, checkpoint_key: str, error: str) -> None:
        """Exclude a node on which different checkpoints cause CUDA errors while another live node scores."""
        checkpoint_keys = self._faulted_checkpoint_keys.setdefault(node_id, set())
        checkpoint_keys.add(checkpoint_key)
        other_node_ids = self._succeeded_node_ids - self._inventory.excluded_node_ids - {node_id}
        if len(checkpoint_keys) >= MAX_FAULTED_CHECKPOINTS and other_node_ids & self._inventory.live_node_ids:
            self._exclude_node(node_id, error)

    def get_abort_reason(self, on_gpu: bool) -> str | None:
        """Return the device error if no device check has passed and more nodes are unlikely to help."""
        if self._last_device_error is None or self._passed_node_ids:
            return None
        state, excluded_node_ids = self._inventory.state, self._inventory.excluded_node_ids
        has_unchecked_node = any(
            node.name not in excluded_node_ids and node.cpus >= 1 and (node.gpus or not on_gpu) for node in state.nodes
        )
        if len(excluded_node_ids) < MAX_UNUSABLE_NODES and (has_unchecked_node or state.is_launching):
            return None
        return f"no worker can use its device: {self._last_device_error}"

    def _exclude_node(self, node_id: str, error: str) -> None:
        self._last_device_error = error
        if node_id not in self._inventory.excluded_node_ids:
            log.warning("Node %s takes no more work: %s", node_id[-8:], error)
            self._inventory.excluded_node_ids.add(node_id)
