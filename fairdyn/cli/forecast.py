"""What `fairdyn plan` prints: what a job would download, hold, take and cost."""

import os
import sys

from fairdyn.cli.terminal import print_table
from fairdyn.config.job import Job
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.precision import resolve_precision
from fairdyn.core.work import Unit
from fairdyn.execution import cost_estimate, scoring_rate
from fairdyn.execution.cluster_check import NodeAssignment, check_cluster, compute_max_download_bytes, uses_gpus
from fairdyn.execution.cluster_file import ClusterFile
from fairdyn.execution.distributed.inventory import NodeSpec
from fairdyn.execution.distributed.placement import (
    compute_gpu_count,
    count_parameters,
    count_worker_cpus,
    estimate_requirements,
)
from fairdyn.execution.planner import Plan
from fairdyn.execution.units import format_requests_key
from fairdyn.storage.catalog import Catalog

_REFERENCE_GPU_GB = 16


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB"


class Forecast:
    """Plans `job` without downloading weights. `cluster_file` is the cluster to check it against, if any."""

    def __init__(self, job: Job, cluster_file: ClusterFile | None) -> None:
        self._job, self._cluster_file, self._plan = job, cluster_file, Plan(job)
        self._checkpoints = self._plan.list_checkpoints()
        self._on_gpu = uses_gpus(job.cluster, cluster_file) if cluster_file else job.cluster.device != "cpu"
        self._precision = self._get_precision(self._on_gpu)
        self._work = self._plan.find_missing_units(self._checkpoints, self._precision)
        self._work_by_model: dict[str, list[tuple[Checkpoint, list[Unit]]]] = {}
        for checkpoint, units in self._work:
            self._work_by_model.setdefault(checkpoint.model, []).append((checkpoint, units))
        self._kinds = {checkpoint.kind for checkpoint in self._checkpoints}
        self._token_counts = {
            format_requests_key(task.key, kind): scoring_rate.estimate_token_count(task, kind)
            for task in self._plan.tasks
            for kind in self._kinds & task.supported_kinds
        }
        self._catalog = Catalog(self._plan.store) if self._plan.store and self._plan.earlier_runs else None
        self._errors: list[str] = []
        self._warnings: list[str] = []

    def print(self) -> int:
        """Print the forecast. Return 1 if the job could not score what it plans, else 0."""
        self._print_models()
        self._print_tasks()
        self._print_downloads()
        if all(checkpoint.excluded for checkpoint in self._checkpoints):
            self._errors.append("nothing would be scored: every checkpoint is excluded")
        elif not self._work:
            print("Every unit of this job is stored already.")
        if self._cluster_file:
            self._print_cluster(self._cluster_file)
        elif self._work:
            self._print_single_node_hours()
        sys.stdout.flush()
        for label, messages in (("Warning", self._warnings), ("Error", self._errors)):
            for message in messages:
                print(f"{label}: {message}", file=sys.stderr)
        return 1 if self._errors else 0

    def _get_precision(self, on_gpu: bool) -> str:
        return self._plan.get_known_precision() or resolve_precision(self._job.precision, on_gpu)

    def _get_rate(self, on_gpu: bool, node: NodeSpec) -> scoring_rate.ScoringRate:
        """Return the rate of one worker on `node`."""
        stored_rate = self._catalog and scoring_rate.measure_stored_rate(
            self._catalog, self._token_counts, self._get_precision(on_gpu), on_gpu
        )
        core_count = count_worker_cpus(node, gpu_count=0, settings=self._job.cluster)
        return stored_rate or scoring_rate.get_default_rate(on_gpu, core_count)

    def _print_models(self) -> None:
        gpu_gb = self._job.cluster.gpu_memory_gb or _REFERENCE_GPU_GB
        headings = ["model", "checkpoints", "excluded", "to score", "parameters", "download", "GPU memory"]
        if not self._cluster_file:
            headings.append(f"GPUs of {gpu_gb:g} GB")
        rows = []
        for model in dict.fromkeys(checkpoint.model for checkpoint in self._checkpoints):
            checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.model == model]
            work = self._work_by_model.get(model, [])
            requirements = estimate_requirements(checkpoints, self._precision, on_gpu=True)
            row = (
                model,
                len(checkpoints),
                sum(bool(checkpoint.excluded) for checkpoint in checkpoints),
                len(work),
                f"{max(map(count_parameters, checkpoints)) / 1e6:,.0f}M",
                format_gigabytes(cost_estimate.count_download_bytes(work)),
                format_gigabytes(requirements.gpu_memory_bytes),
                f"{compute_gpu_count(requirements, gpu_gb * 1e9):g}",
            )
            rows.append(row[: len(headings)])
        print_table(headings, rows)
        for checkpoint in self._checkpoints:
            if reason := checkpoint.excluded or checkpoint.note:
                label = "Excluded" if checkpoint.excluded else "Kept"
                print(f"{label}: {checkpoint.model} {checkpoint.revision}: {reason}")

    def _print_tasks(self) -> None:
        limit = f", limited to {self._job.limit} clusters" if self._job.limit else ""
        for task in self._plan.tasks:
            keys = (format_requests_key(task.key, kind) for kind in self._kinds & task.supported_kinds)
            token_count = max((self._token_counts[key] for key in keys), default=0)
            print(f"Task {task.name}: {len(task.items):,} items, about {token_count:,.0f} tokens to compute{limit}")
        if self._cluster_file or self._plan.get_known_precision():
            print(f"Precision: {self._precision}")
        else:
            print(f"Precision: {self._precision} on GPU, {self._get_precision(on_gpu=False)} on CPU")

    def _print_downloads(self) -> None:
        disk_gb = self._job.cluster.disk_gb
        max_bytes = compute_max_download_bytes([checkpoint for checkpoint, _ in self._work])
        print(
            f"Download: {format_gigabytes(cost_estimate.count_download_bytes(self._work))}. "
            f"Scratch disk: {format_gigabytes(max_bytes)} a checkpoint, within a budget of {disk_gb:g} GB a node."
        )
        if max_bytes > disk_gb * 1e9:
            self._errors.append(
                f"one checkpoint takes {format_gigabytes(max_bytes)}, and cluster.disk_gb is {disk_gb:g}"
            )

    def _print_single_node_hours(self) -> None:
        settings = self._job.cluster
        local_node = NodeSpec("local", cpus=os.process_cpu_count() or 1, gpus=0, memory_bytes=None)
        for device, on_gpu in (("GPU", True), ("CPU worker", False)):
            if settings.device == ("cpu" if on_gpu else "cuda"):
                continue
            rate = self._get_rate(on_gpu, local_node)
            hours = sum(
                cost_estimate.estimate_hours(work, self._token_counts, rate, settings)
                for work in self._work_by_model.values()
            )
            duration = f"{hours:.1f} hours" if hours >= 1 else f"{max(60 * hours, 0.1):.1f} minutes"
            print(f"Estimate on one {device}: {duration}, at {rate.source}.")
        print(
            f"Assumed: {settings.download_mb_per_second:g} MB/s a node (cluster.download_mb_per_second), overlapped "
            "with scoring. Divide by the number of nodes, or pass --cluster."
        )

    def _print_cluster(self, cluster_file: ClusterFile) -> None:
        checkpoints = {model: [checkpoint for checkpoint, _ in work] for model, work in self._work_by_model.items()}
        check = check_cluster(checkpoints, self._precision, self._job.cluster, cluster_file)
        self._errors += check.errors
        self._warnings += check.warnings
        has_exclusions = any(checkpoint.excluded for checkpoint in self._checkpoints)
        if has_exclusions and cluster_file.retry_count and not self._job.expect_exclusions:
            self._errors.append(
                f"excluded checkpoints make the job exit with status 1, so KubeRay would rebuild the cluster "
                f"{cluster_file.retry_count} times and fail; set expect_exclusions = true in the job"
            )
        if check.assignments:
            self._print_assignments(check.assignments, cluster_file.max_node_count or 1)

    def _print_assignments(self, assignments: dict[str, NodeAssignment], max_node_count: int) -> None:
        settings = self._job.cluster
        nodes = {assignment.node.name: assignment.node for assignment in assignments.values()}
        rates = {name: self._get_rate(self._on_gpu, node) for name, node in nodes.items()}
        hours_by_model, rows = {}, []
        for model, assignment in assignments.items():
            node, work = assignment.node, self._work_by_model[model]
            hours_by_model[model] = cost_estimate.estimate_hours(
                work, self._token_counts, rates[node.name], settings, assignment.device_count
            )
            gpu_size = (
                f" of {node.gpu_memory_bytes / 1e9:g} GB" if assignment.gpu_count and node.gpu_memory_bytes else ""
            )
            sizes = map(format_gigabytes, (assignment.host_memory_bytes, assignment.scratch_bytes))
            rows.append(
                (model, node.name, f"{assignment.gpu_count:g}{gpu_size}", *sizes, f"{hours_by_model[model]:.2f}")
            )
        print_table(("model", "node type", "GPUs", "host memory", "scratch disk", "node hours"), rows)

        max_node_count = min(max_node_count, settings.max_workers, len(self._work))
        cost = cost_estimate.estimate_cost(hours_by_model, assignments, max_node_count, settings)
        price = "set cluster.node_usd_per_hour for the cost" if cost.usd is None else f"about ${cost.usd:,.2f}"
        print(
            f"Estimate: {cost.elapsed_hours:.2f} hours on {cost.node_count} nodes, "
            f"{cost.node_hours:.2f} node hours; {price}."
        )
        for name, node in nodes.items():
            node_price = cost_estimate.get_node_price(node, settings)
            price = f", for an assumed ${node_price:.2f} an hour (cluster.node_usd_per_hour)" if node_price else ""
            print(f"{name} scores at {rates[name].source}{price}.")
        print(
            f"Also assumed: {settings.download_mb_per_second:g} MB/s a node (cluster.download_mb_per_second), "
            f"overlapped with scoring; {cost_estimate.NODE_START_MINUTES} minutes to start a node; "
            f"${cost_estimate.HEAD_USD_PER_HOUR:.2f} an hour for the head; no preemption; "
            "no charge for disks or traffic."
        )
