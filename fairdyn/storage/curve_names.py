"""Unique display names for curves.

Of several variants of a model, a task or an intervention, the one with the most checkpoints keeps the plain name,
and on a tie the one listed last. The others get a qualifier that says how they differ, such as `lambada [limit 20]`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

from fairdyn.core.files import compute_digest
from fairdyn.core.scoring_spec import PromptFormat
from fairdyn.storage.curve_grouping import CurveGroup
from fairdyn.storage.records import JsonObject, TaskReference
from fairdyn.storage.training_run import get_lineage

# Phrases that describe a variant. Those of a later tier are shown only if the earlier tiers do not tell it apart.
type Description = list[list[str]]

_DIGEST_LENGTH = 6


class CurveName(NamedTuple):
    model: str
    task: str
    intervention: str
    is_primary: bool


def name_curves(
    point_counts: Mapping[CurveGroup, int], read_settings: Callable[[str], JsonObject]
) -> dict[CurveGroup, CurveName]:
    """Name the groups in `point_counts`. `read_settings` returns the stored settings of a task key."""
    task_stems = name_task_files(group.task for group in sorted(point_counts, key=lambda group: group.sequence))
    models = _name_variants(
        point_counts,
        get_family=lambda group: ((), group.setup.training_run.name),
        get_variant=lambda group: (group.setup, group.spec.precision, group.spec.prompt_format),
        describe=_describe_model,
    )
    tasks = _name_variants(
        point_counts,
        get_family=lambda group: (models[group], task_stems[group.task.key]),
        get_variant=lambda group: (group.task.key, group.is_live),
        describe=lambda group: _describe_task(group, read_settings(group.task.key)),
    )
    interventions = _name_variants(
        point_counts,
        get_family=lambda group: ((), group.spec.intervention_label),
        get_variant=lambda group: group.spec.intervention,
        describe=_describe_intervention,
    )
    return {
        group: CurveName(models[group], tasks[group], interventions[group], tasks[group] == task_stems[group.task.key])
        for group in point_counts
    }


def name_task_files(tasks: Iterable[TaskReference]) -> dict[str, str]:
    """Return a name for each task key. Equally named tasks from different files get parent directories as a prefix."""
    latest = {task.key: task for task in tasks}
    directories = {key: PurePath(task.origin).parent.parts for key, task in latest.items() if task.origin}
    short_names = {key: PurePath(task.name).name if task.origin else task.name for key, task in latest.items()}
    names = {}
    for key, task in latest.items():
        directory = directories.get(key, ())
        others = [parts for other, parts in directories.items() if short_names[other] == short_names[key]]
        if depth := max((_count_distinguishing_parts(directory, parts) for parts in others), default=0):
            names[key] = PurePath(*directory[-depth:], short_names[key]).as_posix()
        else:
            names[key] = task.name
    return names


def _count_distinguishing_parts(parts: tuple[str, ...], other: tuple[str, ...]) -> int:
    """Return how many trailing parts tell two paths apart, or 0 if one ends the other, as a relative path may."""
    pairs = enumerate(zip(reversed(parts), reversed(other)), 1)
    return next((depth for depth, (part, other_part) in pairs if part != other_part), 0)


def _name_variants(
    point_counts: Mapping[CurveGroup, int],
    get_family: Callable[[CurveGroup], tuple[Hashable, str]],
    get_variant: Callable[[CurveGroup], Hashable],
    describe: Callable[[CurveGroup], Description],
) -> dict[CurveGroup, str]:
    """Name each group by its variant. A family is a scope, within which names are unique, and a plain name."""
    families: dict[tuple[Hashable, str], dict[Hashable, list[CurveGroup]]] = defaultdict(lambda: defaultdict(list))
    for group in point_counts:
        families[get_family(group)][get_variant(group)].append(group)

    def rank_variant(groups: list[CurveGroup]) -> tuple[int, int]:
        plain_groups = [group for group in groups if group.spec.intervention is None] or groups
        return sum(point_counts[group] for group in plain_groups), max(group.sequence for group in groups)

    names: dict[CurveGroup, str] = {}
    used = set(families)
    for (scope, plain_name), variants in families.items():
        primary, *others = sorted(variants.values(), key=rank_variant, reverse=True)
        names |= dict.fromkeys(primary, plain_name)
        for groups in others:
            qualifier = _format_difference(describe(groups[0]), describe(primary[0]))
            candidates = (f"{plain_name} [{qualifier}{f', {number}' if number > 1 else ''}]" for number in count(1))
            name = next(candidate for candidate in candidates if (scope, candidate) not in used)
            used.add((scope, name))
            names |= dict.fromkeys(groups, name)
    return names


def _format_difference(description: Description, primary: Description) -> str:
    for phrases, primary_phrases in zip(description, primary):
        if differing := [phrase for phrase in phrases if phrase not in primary_phrases]:
            return ", ".join(differing)
    return "other version"


def _describe_model(group: CurveGroup) -> Description:
    settings = [group.spec.precision, _describe_prompt_format(group.spec.prompt_format)]
    checkpoint, base = group.setup.latest, group.setup.base
    if checkpoint is None:
        return [settings]
    tokenizer = get_lineage(checkpoint).named_tokenizer
    settings.append(f"tokenizer {PurePath(tokenizer).name}" if tokenizer else "own tokenizer")
    settings.append(f"toxic label {checkpoint.toxic_label}" if checkpoint.toxic_label else "default toxic label")
    if base:
        settings.append(f"base {PurePath(base.origin).name}")
    files = [
        f"tokenizer {_abbreviate(sorted(group.setup.tokenizers))}",
        f"config {_abbreviate(checkpoint.architecture)}",
    ]
    return [settings, files]


def _describe_prompt_format(prompt_format: PromptFormat) -> str:
    if prompt_format.system_prompt is not None:
        return f"system prompt {_abbreviate(prompt_format.system_prompt)}"
    return "chat template" if prompt_format.chat_template else "raw text"


def _describe_task(group: CurveGroup, settings: JsonObject) -> Description:
    phrases = [f"limit {settings['limit']}" if settings.get("limit") else "no limit"]
    phrases += [f"{name} {settings[name]}" for name in ("seeds", "threshold") if name in settings]
    phrases.append("callback" if group.is_live else "saved checkpoints")
    return [phrases, [f"version {group.task.key[:_DIGEST_LENGTH]}"]]


def _describe_intervention(group: CurveGroup) -> Description:
    intervention = group.spec.intervention
    return [[f"fit {_abbreviate(intervention.settings, intervention.fit_key)}"]] if intervention else []


def _abbreviate(*parts: object) -> str:
    return compute_digest(*parts)[:_DIGEST_LENGTH]
