"""Reads the node types of a Ray launcher file, or of a KubeRay RayJob or RayCluster, without Ray or a cloud client."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, BeforeValidator, Field, JsonValue, ValidationError

from fairdyn.core.errors import InputError
from fairdyn.execution.distributed.inventory import NodeSpec

PLACEHOLDER = "CHANGE-ME"
_GIB = 2**30
_MACHINE_IMAGE_BYTES = 100e9  # an allowance for the operating system, the container image and fairdyn's dependencies
_LAUNCHER_DEFAULT_MAX_WORKERS = 2
_DEFAULT_DISK_GIB = {"gcp": 50}
_QUANTITY_FACTORS = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_QUANTITY_FACTORS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@dataclass(frozen=True)
class WorkerType:
    """A type of node that can hold workers. `scratch_bytes` is the disk left for downloads, if the file states it."""

    spec: NodeSpec
    max_count: int
    scratch_bytes: float | None = None


@dataclass
class ClusterFile:
    """What a cluster file declares.

    Attributes:
        worker_types: The node types of which there can be at least one, the head included if it declares CPUs.
        max_node_count: The limit on all worker nodes together.
        retry_count: How often KubeRay rebuilds the cluster after a non-zero exit status.
        errors: Faults with which the cluster does not start or cannot score.
        warnings: Settings that cost time or money.
    """

    worker_types: list[WorkerType]
    max_node_count: int
    retry_count: int = 0
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def parse_quantity(quantity: object) -> float:
    """Convert a Kubernetes quantity such as `52Gi` or `500m`."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\d+)?)([A-Za-z]*)", str(quantity))
    if not match or match[2] not in _QUANTITY_FACTORS:
        raise ValueError(f"{quantity!r} is not a Kubernetes quantity")
    return float(match[1]) * _QUANTITY_FACTORS[match[2]]


type _Quantities = dict[str, Annotated[float, BeforeValidator(parse_quantity)]]


class _Ebs(BaseModel):
    VolumeSize: float | None = None


class _BlockDevice(BaseModel):
    Ebs: _Ebs = _Ebs()


class _DiskParameters(BaseModel):
    diskSizeGb: float | None = None
    diskType: str = "pd-standard"


class _Disk(BaseModel):
    initializeParams: _DiskParameters = _DiskParameters()


class _NodeConfig(BaseModel):
    ImageId: str = ""
    BlockDeviceMappings: list[_BlockDevice] = []
    InstanceMarketOptions: dict[str, JsonValue] = {}
    disks: list[_Disk] = []
    scheduling: JsonValue = None

    @property
    def is_spot(self) -> bool:
        settings = json.dumps([self.InstanceMarketOptions, self.scheduling]).lower()
        return '"spot"' in settings or '"preemptible": true' in settings

    @property
    def disk_gib(self) -> float | None:
        if self.BlockDeviceMappings:
            return self.BlockDeviceMappings[0].Ebs.VolumeSize
        return self.disks[0].initializeParams.diskSizeGb if self.disks else None


class _LauncherNodeType(BaseModel):
    resources: dict[str, float] = {}
    max_workers: int | None = None
    node_config: _NodeConfig = _NodeConfig()


class _Provider(BaseModel):
    type: str


class _Launcher(BaseModel):
    provider: _Provider
    available_node_types: dict[str, _LauncherNodeType]
    head_node_type: str
    max_workers: int = _LAUNCHER_DEFAULT_MAX_WORKERS


class _ContainerResources(BaseModel):
    limits: _Quantities = {}
    requests: _Quantities = {}


class _Container(BaseModel):
    resources: _ContainerResources = _ContainerResources()


class _PodSpec(BaseModel):
    containers: Annotated[list[_Container], Field(min_length=1)]
    nodeSelector: dict[str, str] = {}
    affinity: JsonValue = None


class _PodTemplate(BaseModel):
    spec: _PodSpec


class _Group(BaseModel):
    template: _PodTemplate
    groupName: str = "head"
    maxReplicas: int | None = None
    replicas: int = 1
    rayStartParams: dict[str, str] = {}
    resources: _Quantities = {}


class _RayClusterSpec(BaseModel):
    headGroupSpec: _Group
    workerGroupSpecs: list[_Group] = []
    enableInTreeAutoscaling: bool = False


class _RayCluster(BaseModel):
    spec: _RayClusterSpec


class _RayJobSpec(BaseModel):
    rayClusterSpec: _RayClusterSpec
    backoffLimit: int = 0


class _RayJob(BaseModel):
    spec: _RayJobSpec


def read_cluster_file(path: str | Path) -> ClusterFile:
    try:
        text = Path(path).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the cluster file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    return parse_cluster_file(text, str(path))


def parse_cluster_file(text: str, source: str) -> ClusterFile:
    """Parse the first launcher config, RayJob or RayCluster in the YAML `text`. `source` names it in errors."""
    try:
        documents = [document for document in yaml.safe_load_all(text) if isinstance(document, dict)]
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {error}") from error
    for document in documents:
        try:
            cluster_file = _convert_document(document)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{source}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from error
        except ValueError as error:
            raise InputError(f"{source}: {error}") from error
        if cluster_file:
            cluster_file.errors[:0] = [f"{key} is still {PLACEHOLDER}" for key in _find_placeholders(document, "")]
            return cluster_file
    raise InputError(f"{source} is neither a Ray launcher file nor a KubeRay RayJob or RayCluster")


def _convert_document(document: Mapping[str, object]) -> ClusterFile | None:
    if document.get("kind") == "RayJob":
        job_spec = _RayJob.model_validate(document).spec
        return _convert_ray_cluster(job_spec.rayClusterSpec, job_spec.backoffLimit)
    if document.get("kind") == "RayCluster":
        return _convert_ray_cluster(_RayCluster.model_validate(document).spec, retry_count=0)
    return _convert_launcher(_Launcher.model_validate(document)) if "provider" in document else None


def _find_placeholders(value: object, key_path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _find_placeholders(child, f"{key_path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _find_placeholders(child, f"{key_path}[{index}]")
    elif PLACEHOLDER in str(value):
        yield key_path


def _convert_launcher(launcher: _Launcher) -> ClusterFile:
    cluster_file = ClusterFile([], launcher.max_workers)
    provider = launcher.provider.type
    for name, node_type in launcher.available_node_types.items():
        config, spec = node_type.node_config, NodeSpec.from_resources(name, node_type.resources)
        max_count = launcher.max_workers if node_type.max_workers is None else node_type.max_workers
        max_count = min(max_count, launcher.max_workers)
        if name == launcher.head_node_type:
            max_count = 1 if spec.cpus else 0
            if config.is_spot:
                cluster_file.warnings.append(f"{name} is a spot node, and losing the head ends the job")
        if not max_count:
            continue
        disk_gib = config.disk_gib or _DEFAULT_DISK_GIB.get(provider)
        scratch_bytes = None if disk_gib is None else max(0, disk_gib * _GIB - _MACHINE_IMAGE_BYTES)
        cluster_file.worker_types.append(WorkerType(spec, max_count, scratch_bytes))
        if not spec.cpus:
            cluster_file.errors.append(f"{name} declares no CPU; state its CPU, GPU and memory under resources")
        if provider == "aws" and spec.gpus and config.ImageId.lower() in ("", "latest_dlami"):
            cluster_file.errors.append(
                f"{name} has no ImageId, and the NVIDIA driver of Ray's default image is too old for torch; "
                "give an image with driver 580 or later"
            )
        if provider == "gcp" and (not config.disks or config.disks[0].initializeParams.diskType.endswith("standard")):
            cluster_file.warnings.append(f"{name} has a pd-standard disk, which is slower than downloads; use pd-ssd")
    return cluster_file


def _convert_ray_cluster(cluster: _RayClusterSpec, retry_count: int) -> ClusterFile:
    head = _convert_group(cluster.headGroupSpec, max_count=1)
    cluster_file = ClusterFile([head] if head.spec.cpus else [], 0, retry_count)
    head_pod = cluster.headGroupSpec.template.spec
    if not (head_pod.nodeSelector or head_pod.affinity):
        cluster_file.warnings.append("the head has no nodeSelector or affinity, so it may run on a spot node")
    for group in cluster.workerGroupSpecs:
        is_elastic = cluster.enableInTreeAutoscaling and group.maxReplicas is not None
        max_count = (group.maxReplicas or 0) if is_elastic else group.replicas
        if max_count:
            cluster_file.worker_types.append(_convert_group(group, max_count))
            cluster_file.max_node_count += max_count
    return cluster_file


def _convert_group(group: _Group, max_count: int) -> WorkerType:
    """Derive Ray's resources as KubeRay does: `resources`, then `rayStartParams`, then limits, then requests."""
    container = group.template.spec.containers[0].resources
    quantities = container.requests | container.limits
    resources: dict[str, float] = {"CPU": math.ceil(quantities.get("cpu", 0))}
    resources["GPU"] = max((count for name, count in quantities.items() if name.endswith("gpu")), default=0)
    if "memory" in quantities:
        resources["memory"] = quantities["memory"]
    for parameter, name in (("num-cpus", "CPU"), ("num-gpus", "GPU"), ("memory", "memory")):
        if parameter in group.rayStartParams:
            resources[name] = parse_quantity(group.rayStartParams[parameter])
    custom_resources = re.findall(r'"([^"\\]+)\\?"\s*:\s*([\d.]+)', group.rayStartParams.get("resources", ""))
    resources |= {name: float(amount) for name, amount in custom_resources} | group.resources
    spec = NodeSpec.from_resources(group.groupName, resources)
    return WorkerType(spec, max_count, quantities.get("ephemeral-storage"))
