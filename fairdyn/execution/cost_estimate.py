"""The hours and the cost of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fairdyn.config.cluster import Cluster
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.work import Unit
from fairdyn.execution.cluster_check import NodeAssignment
from fairdyn.execution.distributed.inventory import NodeSpec
from fairdyn.execution.scoring_rate import ScoringRate, TokenCounts, estimate_flop_count

NODE_START_MINUTES = 15  # to boot, pull the image and install fairdyn, and to idle before termination
HEAD_USD_PER_HOUR = 0.2

# Assumed spot prices of one GPU with its share of a node. They are not quotes: set cluster.node_usd_per_hour.
_ASSUMED_GPU_USD_PER_HOUR = {"T4": 0.3, "L4": 0.5, "A10G": 0.6, "L40S": 1.3, "A100": 2.0, "A100-40G": 2.0}
_ASSUMED_GPU_USD_PER_HOUR |= {"A100-80G": 2.5, "H100": 3.0, "H200": 4.0}

type Work = Sequence[tuple[Checkpoint, list[Unit]]]


@dataclass(frozen=True)
class CostEstimate:
    """`usd` is None if a node type has no configured or assumed price."""

    node_count: int
    node_hours: float
    elapsed_hours: float
    usd: float | None


def count_download_bytes(work: Work) -> int:
    """Return the bytes to download, with the base of adapters counted once."""
    downloads = {checkpoint.base.key: checkpoint.base for checkpoint, _ in work if checkpoint.base}
    downloads |= {checkpoint.key: checkpoint for checkpoint, _ in work}
    return sum(checkpoint.download_bytes for checkpoint in downloads.values())


def estimate_hours(
    work: Work, token_counts: TokenCounts, rate: ScoringRate, settings: Cluster, device_count: int = 1
) -> float:
    """Return the hours of one node for one model. Downloading overlaps scoring, so the slower of the two counts.

    `device_count` is the number of workers that score at `rate` on the node.
    """
    scoring_seconds = sum(
        estimate_flop_count(checkpoint, units, token_counts) / rate.get_flops(checkpoint) for checkpoint, units in work
    )
    download_seconds = count_download_bytes(work) / (settings.download_mb_per_second * 1e6)
    return max(scoring_seconds / device_count, download_seconds) / 3600


def get_node_price(node: NodeSpec, settings: Cluster) -> float | None:
    """Return the US dollars for one hour of `node`."""
    if settings.node_usd_per_hour:
        return settings.node_usd_per_hour
    gpu_price = _ASSUMED_GPU_USD_PER_HOUR.get(node.gpu_type or "")
    return gpu_price * node.gpus if gpu_price else None


def estimate_cost(
    hours_by_model: Mapping[str, float], assignments: Mapping[str, NodeAssignment], max_nodes: int, settings: Cluster
) -> CostEstimate:
    """Spread the node hours evenly over at most `max_nodes` nodes, each of which also pays for its start."""
    hours_by_type: dict[str, float] = {}
    for model, assignment in assignments.items():
        hours_by_type[assignment.node.name] = hours_by_type.get(assignment.node.name, 0) + hours_by_model[model]
    worker_types = {assignment.node.name: assignment.worker_type for assignment in assignments.values()}
    node_counts = {name: min(worker_type.max_count, max_nodes) for name, worker_type in worker_types.items()}
    node_count = min(sum(node_counts.values()), max_nodes)
    start_hours = NODE_START_MINUTES / 60

    slowest_type_hours = max(hours / node_counts[name] for name, hours in hours_by_type.items())
    elapsed_hours = start_hours + max(slowest_type_hours, sum(hours_by_type.values()) / node_count)
    paid_hours = {name: hours + start_hours * node_counts[name] for name, hours in hours_by_type.items()}
    prices = {name: get_node_price(worker_type.spec, settings) for name, worker_type in worker_types.items()}
    usd = None
    if all(prices.values()):
        worker_usd = sum(hours * (prices[name] or 0) for name, hours in paid_hours.items())
        usd = worker_usd + elapsed_hours * HEAD_USD_PER_HOUR
    return CostEstimate(node_count, sum(paid_hours.values()), elapsed_hours, usd)
