"""The sides of a comparison: each variant on one task, at the requested checkpoints."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from fairdyn.analysis.metrics_table import Cautions
from fairdyn.analysis.study import Study
from fairdyn.analysis.variants import ModelRun, align_checkpoints, group_runs
from fairdyn.core.errors import InputError
from fairdyn.core.metric import Metric
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.stats.pooling import PooledMetric, RunTrajectory, pool_runs
from fairdyn.storage.curves import Curve, Entry

logger = logging.getLogger(__name__)

ALL_CHECKPOINTS = "all"


@dataclass(frozen=True)
class RunCurves:
    """One run's curves on one task, by intervention."""

    study: Study
    seed: str
    curves: dict[str, Curve]

    @property
    def plain(self) -> Curve:
        return self.curves[NO_INTERVENTION]


@dataclass(frozen=True)
class Contender:
    """One variant under one intervention. `entries` are its first run's, one for each requested position."""

    variant: str
    run_count: int
    entries: list[Entry]
    metrics: list[PooledMetric]
    bias_cautions: list[list[Cautions]]  # by metric, then by position

    def get_label(self, position: int) -> str:
        entry = self.entries[position]
        intervention = "" if entry.intervention == NO_INTERVENTION else f" + {entry.intervention}"
        seeds = f" ({self.run_count} seeds)" if self.run_count > 1 else ""
        return f"{self.variant}{intervention}{seeds} at {entry.checkpoint.revision}"


def collect_variants(studies: Sequence[Study], task_name: str) -> dict[str, list[RunCurves]]:
    """Return the runs of each variant that were scored on the task as the first run was.

    Raises:
        InputError: If a directory has the task, but only in another version or precision.
    """
    runs: dict[ModelRun, RunCurves] = {}
    seen_units = set()
    baseline: Curve | None = None
    for directory_index, study in enumerate(studies):
        curves = [curve for curve in study.curves if curve.task == task_name]
        differences, has_like_run = [], False
        for plain in (curve for curve in curves if curve.intervention == NO_INTERVENTION):
            baseline = baseline or plain
            if difference := _describe_difference(plain, baseline):
                differences.append(f"{task_name} of {plain.model} and of {baseline.model} was scored {difference}")
                continue
            has_like_run = True
            run = ModelRun.from_curve(plain, directory_index)
            units = tuple(entry.unit for entry in plain.scored)
            if run.seed is not None and (run.model, units) in seen_units:
                continue  # One run that is stored in two directories is not two seeds.
            seen_units.add((run.model, units))
            by_intervention = {curve.intervention: curve for curve in curves if curve.model == plain.model}
            runs[run] = RunCurves(study, run.seed or "", by_intervention)
        if differences and not has_like_run:
            raise InputError(f"{differences[0]}, and such results are never pooled or contrasted")
        for difference in differences:
            logger.warning("Left out: %s.", difference)
    variants = group_runs(list(runs), [study.store.location for study in studies])
    return {name: [runs[run] for run in members] for name, members in variants.items()}


def _describe_difference(curve: Curve, baseline: Curve) -> str | None:
    if curve.spec.precision != baseline.spec.precision:
        return f"in different precisions ({curve.spec.precision}, {baseline.spec.precision})"
    if curve.spec.prompt_format != baseline.spec.prompt_format:
        return "in different prompt formats"
    if curve.task_key != baseline.task_key:
        return "with different data, wording, seeds or limit"
    return None


def locate_checkpoints(variants: dict[str, list[RunCurves]], at: Sequence[str]) -> dict[str, list[list[Entry]]]:
    """Return, for each variant and each of its runs, the plain entry at each distinct position of `at`."""
    runs = [run.plain.scored for members in variants.values() for run in members]
    if ALL_CHECKPOINTS in at:
        if len(at) > 1:
            raise InputError(f"at={ALL_CHECKPOINTS} cannot be combined with other checkpoints, got {', '.join(at)}")
        located = [[entries[index] for index in indices] for entries, indices in zip(runs, align_checkpoints(runs))]
        if not located[0]:
            raise InputError(f"at={ALL_CHECKPOINTS} needs a step that all models were scored at on {runs[0][0].task}")
    else:
        positions = [[_find_entry(entries, position) for entries in runs] for position in at]
        distinct = {tuple(entry.checkpoint.revision for entry in row): row for row in positions}
        located = [list(entries) for entries in zip(*distinct.values())]

    remaining = iter(located)
    by_variant = {name: [next(remaining) for _ in members] for name, members in variants.items()}
    for name, members in by_variant.items():
        for row in zip(*members):
            if len(steps := {entry.checkpoint.step for entry in row}) > 1:
                listed = ", ".join(sorted(map(str, steps)))
                raise InputError(f"the seeds of {name} are at different steps ({listed}); choose one with --at")
    return by_variant


def _find_entry(entries: list[Entry], position: str) -> Entry:
    by_name = {str(entry.checkpoint.step): entry for entry in entries if entry.checkpoint.step is not None}
    by_name |= {"first": entries[0], "last": entries[-1]}
    by_name |= {entry.checkpoint.revision: entry for entry in entries}
    if position not in by_name:
        raise InputError(f"{entries[0].checkpoint.model} has no scored checkpoint {position} on {entries[0].task}")
    return by_name[position]


def build_contenders(
    variant: str, runs: list[RunCurves], plain_entries: list[list[Entry]], metrics: list[Metric], split: str
) -> dict[str, Contender]:
    """Return the variant under each intervention that all of its runs have at all positions."""
    contenders = {}
    for intervention, first_curve in runs[0].curves.items():
        run_entries = []
        for run, positions in zip(runs, plain_entries):
            curve = run.curves.get(intervention)
            scored = curve.scored if curve and curve.spec == first_curve.spec else []
            by_revision = {entry.checkpoint.revision: entry for entry in scored}
            revisions = [entry.checkpoint.revision for entry in positions]
            if all(revision in by_revision for revision in revisions):
                run_entries.append([by_revision[revision] for revision in revisions])
        if len(run_entries) < len(runs):
            continue
        trajectories: list[dict[str, RunTrajectory]] = [{} for _ in metrics]
        cautions: list[list[Cautions]] = [[() for _ in plain_entries[0]] for _ in metrics]
        for run, entries in zip(runs, run_entries):
            series = run.study.build_series(entries)
            for by_seed, by_position, metric in zip(trajectories, cautions, metrics):
                current = series.list_bias_cautions(metric)
                by_position[:] = [earlier or later for earlier, later in zip(by_position, current)]
                by_seed[run.seed] = RunTrajectory.from_measurement(series.measure(metric)[split])
        pooled = [pool_runs(by_seed, metric.neutral, metric.bounds) for by_seed, metric in zip(trajectories, metrics)]
        contenders[intervention] = Contender(variant, len(runs), run_entries[0], pooled, cautions)
    return contenders
