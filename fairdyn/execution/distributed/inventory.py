"""The nodes on which a worker could run, and the memory of their GPUs. Imports no Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

GPU_TYPE_PREFIX = "accelerator_type:"

# The smallest GPU sold under each of Ray's accelerator names. These estimates apply until a worker measures the device.
_ESTIMATED_GPU_MEMORY_GB = {
    "T4": 16,
    "P100": 16,
    "V100": 16,
    "L4": 24,
    "A10": 24,
    "A10G": 24,
    "A30": 24,
    "A100": 40,
    "A100-40G": 40,
    "A100-80G": 80,
    "A40": 48,
    "L40": 48,
    "L40S": 48,
    "H100": 80,
    "H20": 96,
    "H200": 141,
    "B200": 180,
    "RTX-A5000": 24,
    "RTX-A6000": 48,
    "RTX-PRO-6000": 96,
    "GeForce-RTX-3090": 24,
    "GeForce-RTX-4090": 24,
    "GeForce-RTX-5090": 32,
}


@dataclass(frozen=True)
class NodeSpec:
    """The resources of a live node, or of a node type that an autoscaler can launch.

    Attributes:
        name: The node id, or the name of the node type.
        cpus: The logical CPUs.
        gpus: The number of GPUs.
        memory_bytes: Ray's `memory` resource, or None if a node type declares none.
        gpu_types: The accelerator names. A node has two if the detected name (first) differs from the declared name.
        gpu_memory_bytes: The memory of one GPU, or None if it is unknown.
        is_gpu_memory_estimated: Whether `gpu_memory_bytes` is neither measured nor configured.
    """

    name: str
    cpus: float
    gpus: float = 0
    memory_bytes: int | None = None
    gpu_types: tuple[str, ...] = ()
    gpu_memory_bytes: float | None = None
    is_gpu_memory_estimated: bool = True

    @classmethod
    def from_resources(cls, name: str, resources: Mapping[str, float], detected_type: str | None = None) -> NodeSpec:
        """Convert a mapping of Ray resources."""
        gpu_types = [key.removeprefix(GPU_TYPE_PREFIX) for key in resources if key.startswith(GPU_TYPE_PREFIX)]
        gpu_types.sort(key=lambda gpu_type: (gpu_type != detected_type, gpu_type))
        memory_bytes = int(resources["memory"]) if "memory" in resources else None
        return cls(name, resources.get("CPU", 0), resources.get("GPU", 0), memory_bytes, tuple(gpu_types))

    @property
    def gpu_type(self) -> str | None:
        return self.gpu_types[0] if self.gpu_types else None


@dataclass(frozen=True)
class ClusterState:
    """One observation of a cluster.

    Attributes:
        nodes: The live nodes.
        node_types: All node types that can be added: empty for a fixed cluster, and None if they are unknown.
        draining_node_ids: The live nodes that are about to be removed.
        is_launching: Whether the autoscaler has requested nodes that have not joined yet.
    """

    nodes: tuple[NodeSpec, ...] = ()
    node_types: tuple[NodeSpec, ...] | None = None
    draining_node_ids: frozenset[str] = frozenset()
    is_launching: bool = False

    @property
    def worker_specs(self) -> list[NodeSpec]:
        """The nodes and node types that have a CPU for a worker. A head without CPUs is not one of them."""
        return [spec for spec in (*self.nodes, *(self.node_types or ())) if spec.cpus >= 1]


class NodeInventory:
    """Accumulates the observations of a cluster, the measurements of its GPUs, and the nodes to avoid."""

    def __init__(self, configured_gpu_memory_gb: float | None = None) -> None:
        self.state = ClusterState()
        self.live_node_ids: frozenset[str] = frozenset()
        self.excluded_node_ids: set[str] = set()
        self._configured_gpu_memory_gb = configured_gpu_memory_gb
        self._observed_nodes: dict[str, NodeSpec] = {}
        self._measured_bytes: dict[str, int] = {}

    def update(self, state: ClusterState) -> None:
        self.state = state
        self.live_node_ids = frozenset(node.name for node in state.nodes)
        self._observed_nodes |= {node.name: node for node in state.nodes}

    def record_gpu_memory(self, node_id: str, memory_bytes: int) -> None:
        """Keep the smallest measurement of a node, because an actor cannot choose among the node's GPUs."""
        self._measured_bytes[node_id] = min(memory_bytes, self._measured_bytes.get(node_id, memory_bytes))

    def get_node(self, node_id: str) -> NodeSpec | None:
        node = self._observed_nodes.get(node_id)
        return self._resolve_gpu_memory(node) if node else None

    def list_candidates(self) -> list[NodeSpec]:
        """Return the usable nodes and node types. If the types are unknown, dead nodes count as evidence of them."""
        if self.state.node_types is None:
            specs = [node for node in self._observed_nodes.values() if node.cpus >= 1]
        else:
            specs = self.state.worker_specs
        return [self._resolve_gpu_memory(spec) for spec in specs if spec.name not in self.excluded_node_ids]

    @property
    def can_reserve_memory(self) -> bool:
        """Whether an actor may request `memory`: Ray's autoscaler never launches a type that declares none for it."""
        specs = self.state.worker_specs
        return bool(specs) and all(spec.memory_bytes is not None for spec in specs)

    def _resolve_gpu_memory(self, spec: NodeSpec) -> NodeSpec:
        """Use the first of: the configured value, a measurement of this node, one of its GPU type, the estimate."""
        if self._configured_gpu_memory_gb:
            return replace(spec, gpu_memory_bytes=self._configured_gpu_memory_gb * 1e9, is_gpu_memory_estimated=False)
        if spec.name in self._measured_bytes:
            return replace(spec, gpu_memory_bytes=self._measured_bytes[spec.name], is_gpu_memory_estimated=False)
        same_type_bytes = [
            memory_bytes
            for node_id, memory_bytes in self._measured_bytes.items()
            if node_id in self._observed_nodes and spec.gpu_type in (self._observed_nodes[node_id].gpu_types or (None,))
        ]
        if same_type_bytes:
            # One name covers several sizes (A100), so a live node still gets a measurement of its own.
            is_estimated = spec.name in self.live_node_ids
            return replace(spec, gpu_memory_bytes=max(same_type_bytes), is_gpu_memory_estimated=is_estimated)
        estimated_gb = _ESTIMATED_GPU_MEMORY_GB.get(spec.gpu_type or "")
        return replace(spec, gpu_memory_bytes=estimated_gb * 1e9 if estimated_gb else None)
