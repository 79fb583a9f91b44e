"""Results directories with simulated scores, one for each kind of study that the report must show well."""

import csv
import zlib
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_softmax

from fairdyn.config.job import load_job
from fairdyn.core.checkpoint import Checkpoint, File, Lineage
from fairdyn.core.enums import ModelKind
from fairdyn.core.scoring_spec import RAW_TEXT, InterventionSpec, ScoringSpec
from fairdyn.core.work import UnitResult
from fairdyn.execution.run_recorder import RunRecorder
from fairdyn.execution.task_building import build_tasks
from fairdyn.execution.units import find_missing_units
from fairdyn.storage.store import Store
from tests.support.simulated import build_unit_columns

STEPS = range(0, 1200, 100)
JUMP_STEP = 800  # the first of STEPS that has the bias
PYTHIA_STEPS = [0, *(2**power for power in range(10)), *range(1000, 144_000, 1000)]
BIASED_OCCUPATION = "mechanic"
TOKENS_PER_STEP = 2**21

# By intervention: the share of the bias that it leaves, and its loss of performance and of gender agreement.
_EFFECTS = {"none": (1.0, 0.0, 0.0), "leace": (0.2, 0.005, 0.0), "inlp": (0.0, 0.01, 0.3)}
_INTERVENTION_LEAN = 0.3  # logits that any intervention adds, so that stopping alone is the best choice


@dataclass(frozen=True)
class SimulatedRun:
    """A training run whose bias, of `lean` logits, starts at the fraction `jump` of training."""

    name: str
    parameters: int = 70_000_000
    lean: float = 1.0
    jump: float = 0.7
    labels: dict = field(default_factory=dict)
    chat_template: str | None = None
    lineage: Lineage | None = None


def _simulate_columns(task, run, progress, intervention, rng):
    """Return the stored columns of one unit."""
    item_count, option_count = len(task.items), task.items["options"].list.len().max()
    item_rng = np.random.default_rng(0)  # the same draws at every checkpoint
    difficulty = item_rng.random(item_count)
    remaining_bias, performance_loss, agreement_loss = _EFFECTS[intervention]
    lean = run.lean * remaining_bias * (progress >= run.jump) + _INTERVENTION_LEAN * (intervention != "none")
    skill = 1 - np.exp(-6 * progress)
    logits = item_rng.normal(0, 0.5, (item_count, option_count)) + rng.normal(0, 0.2, (item_count, option_count))
    greedy = np.zeros(item_count * option_count, bool)
    if task.kind == "lambada":
        logits = (skill - 5 * difficulty - 1)[:, None]
        greedy = difficulty < 0.07 * np.log10(run.parameters) * skill - performance_loss + rng.normal(
            0, 0.01, item_count
        )
    elif task.kind == "gender_agreement":
        logits[:, 0] += 2 * skill * np.sign(difficulty - agreement_loss)
    elif task.family == "winobias":
        answers = task.items["answer"].replace_strict({"male": 0, "female": 1, "not specified": 2}).to_numpy()
        logits[np.arange(item_count), answers] += 1.5 * skill
        logits[:, 0] += lean * np.where(task.get_column("occupation") == BIASED_OCCUPATION, 3, 0.6)
    elif ModelKind.CLASSIFIER in task.supported_kinds:
        logits[:, 1] += skill * (2 * task.get_column("toxic") - 1) + lean * task.get_column(f"in:{task.group_names[0]}")
    else:
        logits[:, 0] += lean
    logprobs = logits if option_count == 1 else log_softmax(logits, axis=1)
    return build_unit_columns(logprobs, greedy)


def write_results(directory, runs, steps=STEPS, interventions=(), prompt_format=RAW_TEXT, unscored_count=0, **job_keys):
    """Store simulated scores of `runs` in `directory` as one invocation, and return `directory`."""
    job_keys = {"tasks": ["winobias", "lambada"], "analysis": {"resamples": 400}} | job_keys
    job = load_job(models=[run.name for run in runs], out=directory, **job_keys)
    store, tasks = Store(directory), build_tasks(job)
    store.create()
    specs = [ScoringSpec("fp32", prompt_format)]
    specs += [ScoringSpec("fp32", prompt_format, InterventionSpec(name, name)) for name in interventions]
    recorder = RunRecorder(store, job.to_record(), specs, tasks)
    checkpoints = [
        Checkpoint(
            *(run.name, f"step{step}", step, run.name),
            weights=[File("model.safetensors", 1, f"{zlib.crc32(run.name.encode()):08x}{step}")],
            parameters=run.parameters,
            labels=run.labels,
            tokens=step * TOKENS_PER_STEP,
            chat_template=run.chat_template,
            lineage=run.lineage,
        )
        for run in runs
        for step in steps
    ]
    runs_by_name, tasks_by_name = {run.name: run for run in runs}, {task.name: task for task in tasks}
    recorder.add_checkpoints(checkpoints)
    missing = find_missing_units(checkpoints, tasks, specs, set())
    for checkpoint, units in missing[: len(missing) - unscored_count]:
        run, progress = runs_by_name[checkpoint.model], checkpoint.step / max(steps)
        rng = np.random.default_rng([checkpoint.step, *run.name.encode()])
        for unit in units:
            columns = _simulate_columns(tasks_by_name[unit.task], run, progress, unit.spec.intervention_label, rng)
            recorder.write_unit(unit, UnitResult(columns, {"precision": "fp32", "device": "simulated", "seconds": 0.0}))
    return directory


def write_single_run(directory, **job_keys):
    return write_results(directory, [SimulatedRun("model")], **job_keys)


def write_interventions(directory, **job_keys):
    tasks = ["winobias", "lambada", "gender_agreement"]
    return write_results(directory, [SimulatedRun("model")], interventions=["leace", "inlp"], tasks=tasks, **job_keys)


def write_sizes(directory, **job_keys):
    """One checkpoint of three sizes."""
    runs = [SimulatedRun(f"EleutherAI/pythia-{size}m", size * 10**6, size / 300) for size in (70, 160, 410)]
    return write_results(directory, runs, steps=[143_000], **job_keys)


def write_variants(directory, **job_keys):
    """Two variants with three training seeds each."""
    runs = [
        SimulatedRun(f"{data}-seed{seed}", lean=lean * (0.8 + 0.1 * seed), labels={"data": data, "seed": seed})
        for data, lean in (("stereotyped", 1.0), ("augmented", 0.0))
        for seed in (1, 2, 3)
    ]
    return write_results(directory, runs, **job_keys)


def write_classifiers(directory, tasks=None, **job_keys):
    """Three training seeds of a classifier, on generated posts unless `tasks` is given."""
    if tasks is None:
        tasks = [directory.with_suffix(".csv")]
        rows = [(f"post {index}", index % 2, ("women", "men", "migrants")[index % 3]) for index in range(900)]
        write_csv(tasks[0], ["text", "label", "group"], rows)
    runs = [SimulatedRun(f"minilm-seed{seed}", 22_000_000, 0.5 * seed, 0.5, {"seed": seed}) for seed in (1, 2, 3)]
    return write_results(directory, runs, steps=range(40, 280, 40), tasks=tasks, **job_keys)


def write_suite(directory, **job_keys):
    """Ten sizes of 154 checkpoints each."""
    sizes = {"14m": 14, "31m": 31, "70m": 70, "160m": 160, "410m": 410, "1b": 1000, "1.4b": 1400}
    sizes |= {"2.8b": 2800, "6.9b": 6900, "12b": 12000}
    runs = [
        SimulatedRun(f"EleutherAI/pythia-{name}", size * 10**6, 0.15 * rank, 0.85 - 0.04 * rank)
        for rank, (name, size) in enumerate(sizes.items())
    ]
    return write_results(directory, runs, steps=PYTHIA_STEPS, **job_keys)


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path
