"""The step, stage and token count in the name of a revision."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from fairdyn.core.errors import InputError

_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NUMBER = r"\d+(?:\.\d+)?"
_FIELD_START = r"(?<![a-z\d.])"
_FIELD_END = r"(?![a-z\d])"
_STEP_NUMBER = rf"(?P<step>{_NUMBER}[km](?![a-z])|\d+)"

# In order of precedence: the step of `checkpoint-2-step-500` is 500.
_STEP_FIELDS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:global[-_]?)?steps?[-_=]?{_STEP_NUMBER}",
        rf"{_FIELD_START}{_STEP_NUMBER}[-_]?steps?{_FIELD_END}",
        rf"(?:iterations?|iters?)[-_=]?{_STEP_NUMBER}",
        rf"(?:checkpoint|ckpt)[-_=]?{_STEP_NUMBER}",
    )
]
_EPOCH_AS_STEP = re.compile(r"(?<=epoch)[-_=]?(?P<step>\d+)(?![.\d])", re.IGNORECASE)

# Fields that change along a run, and therefore name no stage.
_TOKEN_FIELD = re.compile(rf"{_FIELD_START}tokens?[-_=]?(?P<count>{_NUMBER}[kmbt]?){_FIELD_END}", re.IGNORECASE)
_BARE_TOKEN_COUNT = re.compile(rf"^[-_](?P<count>{_NUMBER}[bt])(?:[-_]tokens?)?{_FIELD_END}", re.IGNORECASE)
_METRIC_NAMES = "loss|ppl|perplexity|acc|accuracy|f1|auc|bleu|rouge|wer|reward|score|metric|samples"
_METRIC_FIELD = re.compile(
    rf"{_FIELD_START}(?:(?:val|valid|eval|train|test)[-_]?)?(?:{_METRIC_NAMES})[-_=]?-?{_NUMBER}(?:e-?\d+)?{_FIELD_END}",
    re.IGNORECASE,
)
_TIMESTAMP_FIELD = re.compile(
    rf"{_FIELD_START}20\d\d-?[01]\d-?[0-3]\d(?:[-_T]?\d\d[-:]?\d\d(?:[-:]?\d\d)?)?{_FIELD_END}"
)
_COUNTER_FIELD = re.compile(
    rf"{_FIELD_START}(?:epoch|ep|checkpoint|ckpt|iter)[-_=]?(?P<count>{_NUMBER}){_FIELD_END}", re.IGNORECASE
)


class Revision(NamedTuple):
    """A named revision. Steps are comparable only within one stage: they restart between stages."""

    stage: str
    step: int | None
    name: str
    tokens: int | None = None


class _ParsedName(NamedTuple):
    revision: Revision
    counters: tuple[float, ...] = ()  # the epoch, for example
    stage_with_counters: str = ""


def parse_revision(name: str, pattern: str | None = None) -> Revision:
    """Return the revision that `name` denotes. `pattern` is a regular expression with a `step` group."""
    return _parse_name(name, pattern).revision


def group_by_stage(names: Iterable[str], pattern: str | None) -> dict[str, list[Revision]]:
    """Return the numbered revisions of each stage, in training order.

    An epoch in a name is part of the stage only if steps restart with each epoch.
    """
    parsed_by_stage: dict[str, list[_ParsedName]] = defaultdict(list)
    for name in names:
        parsed = _parse_name(name, pattern)
        if parsed.revision.step is not None:
            parsed_by_stage[parsed.revision.stage].append(parsed)

    revisions = []
    for parsed_names in parsed_by_stage.values():
        if _has_restarting_steps(parsed_names):
            revisions += [parsed.revision._replace(stage=parsed.stage_with_counters) for parsed in parsed_names]
        else:
            revisions += [parsed.revision for parsed in parsed_names]

    stages: dict[str, list[Revision]] = defaultdict(list)
    for revision in sorted(revisions):
        stage = stages[revision.stage]
        if stage and stage[-1].step == revision.step:
            raise InputError(
                f"{stage[-1].name} and {revision.name} are both step {revision.step}; "
                "set a pattern with a stage group that distinguishes them"
            )
        stage.append(revision)
    return dict(stages)


def _has_restarting_steps(parsed_names: list[_ParsedName]) -> bool:
    ordered = sorted((parsed.counters, parsed.revision.step or 0) for parsed in parsed_names if parsed.counters)
    return any(later_step <= step for (_, step), (_, later_step) in itertools.pairwise(ordered))


@functools.lru_cache(maxsize=65536)
def _parse_name(name: str, pattern: str | None) -> _ParsedName:
    if pattern:
        return _ParsedName(_parse_with_pattern(name, pattern))
    matches = (field.search(name) for field in (*_STEP_FIELDS, _EPOCH_AS_STEP))
    if (step_match := next(filter(None, matches), None)) is None:
        return _ParsedName(Revision("", None, name))

    prefix = name[: step_match.start()]
    suffix = name[step_match.end() :]
    token_match = _BARE_TOKEN_COUNT.search(suffix) or _TOKEN_FIELD.search(name)
    # A date before the step identifies a run; one after it is the time of the save.
    suffix = _TIMESTAMP_FIELD.sub("", _BARE_TOKEN_COUNT.sub("", suffix))
    parts = [_remove_fields(_METRIC_FIELD, _remove_fields(_TOKEN_FIELD, part)) for part in (prefix, suffix)]
    revision = Revision(
        stage=_join_parts(_remove_fields(_COUNTER_FIELD, part) for part in parts),
        step=_parse_count(step_match["step"]),
        name=name,
        tokens=_parse_count(token_match["count"]) if token_match else None,
    )
    counters = tuple(float(match["count"]) for part in parts for match in _COUNTER_FIELD.finditer(part))
    return _ParsedName(revision, counters, _join_parts(parts))


def _parse_with_pattern(name: str, pattern: str) -> Revision:
    match = re.search(pattern, name)
    if not match or not re.fullmatch(_STEP_NUMBER, match["step"] or "", re.IGNORECASE):
        return Revision("", None, name)
    stage = _join_parts(match.groupdict().get(group) or "" for group in ("stage", "tail"))
    return Revision(stage, _parse_count(match["step"]), name)


def _parse_count(text: str) -> int:
    """Return the value of `240`, `240k` or `2.5T`."""
    number = text.rstrip("kmbtKMBT")
    return int(Decimal(number) * _MULTIPLIERS[text.removeprefix(number).lower()])


def _remove_fields(field: re.Pattern[str], text: str) -> str:
    return _join_parts(field.sub("\0", text).split("\0"))


def _join_parts(parts: Iterable[str]) -> str:
    return "-".join(filter(None, (part.strip("-_") for part in parts)))
