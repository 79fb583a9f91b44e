"""The `[cluster]` table of a job."""

from typing import Literal

from fairdyn.config.schema import Amount, Count, Section


class Cluster(Section):
    """Where and how checkpoints are scored. None of these settings enters a unit's key.

    Attributes:
        device: `auto` uses GPUs if the cluster has any, or its autoscaler can launch any.
        max_workers: The most actors at once.
        cpus_per_worker: By default up to 4, or with a GPU the same share of the node's CPUs as of its GPUs.
        gpu_memory_gb: The memory of one GPU. By default workers measure it.
        batch_tokens: The tokens of one forward pass.
        disk_gb: The scratch space for downloads on each node.
        stall_seconds: A worker that makes no progress for this long is replaced.
        wait_seconds: How long to wait for a node that can hold a model, while the autoscaler launches none.
        download_mb_per_second: The download rate of one node, for `fairdyn plan`.
        node_usd_per_hour: The price of one worker node, for `fairdyn plan --cluster`.
    """

    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_workers: Count = 64
    cpus_per_worker: Count | None = None
    gpu_memory_gb: Amount | None = None
    batch_tokens: Count | None = None
    disk_gb: Amount = 100
    stall_seconds: Amount = 900
    wait_seconds: Amount = 900
    download_mb_per_second: Amount = 300
    node_usd_per_hour: Amount | None = None
