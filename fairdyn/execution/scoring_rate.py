"""The estimated work of scoring, in FLOP, and the rate at which a worker does it."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.enums import ModelKind
from fairdyn.core.prefixes import count_distinct_prefixes
from fairdyn.core.requests import MaskedRequest
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.core.work import Unit
from fairdyn.execution.distributed.placement import count_parameters
from fairdyn.execution.units import format_requests_key
from fairdyn.storage.catalog import Catalog
from fairdyn.tasks.base import Benchmark

_CHARACTERS_PER_TOKEN = 4.2
_SPECIAL_TOKEN_COUNT = 2  # around the input of an encoder
_FLOP_PER_PARAMETER_AND_TOKEN = 2
_MAX_SAMPLED_UNITS_PER_CURVE = 3
_ASSUMED_GPU_FLOPS = 100e12
# By parameter count, from `python -m tests.benchmarks.rates`. A small model exceeds the core's matmul rate, since
# the estimate counts its embedding and its head for every token.
_CPU_FLOPS_PER_CORE = {14e6: 260e9, 83e6: 300e9, 187e6: 150e9, 456e6: 110e9, 1050e6: 85e9}
_CPU_ENCODER_FLOPS_PER_CORE = 110e9

# By `Unit.requests_key`.
type TokenCounts = Mapping[str, float]


@dataclass(frozen=True)
class ScoringRate:
    """FLOP/s at 2 FLOP for each parameter and estimated token.

    Attributes:
        flops_by_parameters: The rates by parameter count.
        source: The origin of the rates, which is printed with the estimate.
        encoder_flops: If set, the rate of all masked models and classifiers.
    """

    flops_by_parameters: Mapping[float, float]
    source: str
    encoder_flops: float | None = None

    def get_flops(self, checkpoint: Checkpoint) -> float:
        """Return the rate of the model that is nearest in size."""
        if self.encoder_flops and checkpoint.kind is not ModelKind.CAUSAL:
            return self.encoder_flops
        parameter_count = max(count_parameters(checkpoint), 1)
        nearest = min(self.flops_by_parameters, key=lambda count: abs(math.log(count / parameter_count)))
        return self.flops_by_parameters[nearest]


def estimate_token_count(task: Benchmark, kind: ModelKind) -> float:
    """Return about the number of tokens that one forward pass of a model of `kind` computes for `task`."""
    requests = set(task.build_requests(kind))
    if kind is ModelKind.MASKED:
        return sum(_estimate_masked_tokens(request) for request in requests if isinstance(request, MaskedRequest))
    if kind is ModelKind.CLASSIFIER:
        return sum(map(_estimate_encoder_tokens, {request[0] for request in requests}))
    texts = ("".join(part for part in request if isinstance(part, str)) for request in requests)
    return count_distinct_prefixes(texts) / _CHARACTERS_PER_TOKEN


def _estimate_encoder_tokens(text: str) -> float:
    return len(text) / _CHARACTERS_PER_TOKEN + _SPECIAL_TOKEN_COUNT


def _estimate_masked_tokens(request: MaskedRequest) -> float:
    """The model reads the whole text once for each masked token."""
    start, end = request.span or (0, len(request.text))
    return max(1, (end - start) / _CHARACTERS_PER_TOKEN) * _estimate_encoder_tokens(request.text)


def estimate_flop_count(checkpoint: Checkpoint, units: Iterable[Unit], token_counts: TokenCounts) -> float:
    """Return the FLOP of scoring `checkpoint` on `units`, counting each forward pass once."""
    passes = {(unit.requests_key, _identify_forward_pass(unit.spec)) for unit in units}
    token_count = sum(token_counts[requests_key] for requests_key, _ in passes)
    return _FLOP_PER_PARAMETER_AND_TOKEN * count_parameters(checkpoint) * token_count


def _identify_forward_pass(spec: ScoringSpec) -> Hashable:
    """`inlp` and `leace` transform the head's input, so they share the unmodified model's forward pass."""
    changes_weights = spec.intervention is not None and spec.intervention.name == "hard_debias"
    return spec.prompt_format, spec.intervention if changes_weights else None


class _TimedUnit(NamedTuple):
    checkpoint: Checkpoint
    unit: Unit
    run: str
    device: str
    seconds: float


def measure_stored_rate(
    catalog: Catalog, token_counts: TokenCounts, precision: str, on_gpu: bool
) -> ScoringRate | None:
    """Return the rate of the stored units of the tasks in `token_counts`, on the most recent device."""
    samples = [
        sample
        for sample in _read_timed_units(catalog, token_counts, precision)
        if sample.device.startswith("CPU") != on_gpu
    ]
    if not samples:
        return None
    latest_device = max(samples, key=lambda sample: sample.run).device
    samples_by_checkpoint: dict[str, dict[Unit, _TimedUnit]] = defaultdict(dict)
    for sample in samples:
        if sample.device == latest_device:
            samples_by_checkpoint[sample.checkpoint.key][sample.unit] = sample
    flop_totals: dict[float, float] = defaultdict(float)
    second_totals: dict[float, float] = defaultdict(float)
    for samples_by_unit in samples_by_checkpoint.values():
        checkpoint = next(iter(samples_by_unit.values())).checkpoint
        parameter_count = max(count_parameters(checkpoint), 1)
        flop_totals[parameter_count] += max(estimate_flop_count(checkpoint, samples_by_unit, token_counts), 1)
        second_totals[parameter_count] += sum(sample.seconds for sample in samples_by_unit.values())
    flops_by_parameters = {count: flop_totals[count] / second_totals[count] for count in flop_totals}
    return ScoringRate(flops_by_parameters, f"the rate measured in the stored units ({latest_device})")


def _read_timed_units(catalog: Catalog, requests_keys: Container[str], precision: str) -> Iterator[_TimedUnit]:
    """Yield the last few units of each curve in `precision` whose requests are among `requests_keys`."""
    for curve in catalog.curves:
        for entry in curve.scored[-_MAX_SAMPLED_UNITS_PER_CURVE:]:
            requests_key = format_requests_key(entry.task_key, entry.checkpoint.kind)
            if requests_key in requests_keys and entry.precision == precision:
                metadata = catalog.store.read_unit_metadata(entry.unit)
                if metadata.seconds and metadata.device:
                    unit = Unit(entry.unit, entry.task, requests_key, entry.spec)
                    yield _TimedUnit(entry.checkpoint, unit, entry.run, metadata.device, metadata.seconds)


def get_default_rate(on_gpu: bool, core_count: int) -> ScoringRate:
    """Return the rate of one worker when no stored unit gives one. `core_count` is that of a CPU worker."""
    if on_gpu:
        return ScoringRate({1: _ASSUMED_GPU_FLOPS}, f"an assumed {_ASSUMED_GPU_FLOPS / 1e12:g} TFLOP/s")
    flops_by_parameters = {count: core_count * flops for count, flops in _CPU_FLOPS_PER_CORE.items()}
    source = f"{core_count} times the rate measured on one Zen 3 core in fp32"
    return ScoringRate(flops_by_parameters, source, core_count * _CPU_ENCODER_FLOPS_PER_CORE)
