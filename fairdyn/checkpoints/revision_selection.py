"""The `revisions` setting: comma-separated terms that select among the revisions of a run."""

import math
import re

from fairdyn.checkpoints.revision_names import Revision, parse_revision
from fairdyn.checkpoints.source import MAIN_REVISION
from fairdyn.core.errors import InputError

_RANGE_TERM = re.compile(r"(?:step)?(?P<first>\d*)(?:-|\.\.|:)(?:step)?(?P<last>\d*)")
_STRIDE_TERM = re.compile(r"every[:= -]?(?P<stride>[1-9]\d*)")


def needs_listing(spec: str, pattern: str | None) -> bool:
    """Return False if `spec` names only revisions without a step, such as `main` or a commit."""
    return any(
        term in ("all", "last")
        or term.isdigit()
        or _RANGE_TERM.fullmatch(term)
        or _STRIDE_TERM.fullmatch(term)
        or parse_revision(term, pattern).step is not None
        for term in _split_terms(spec)
    )


def includes_end_of_training(spec: str) -> bool:
    """Return whether `spec` has no upper bound on the step, and therefore selects a final model that has none."""
    terms = [term for term in _split_terms(spec) if not _STRIDE_TERM.fullmatch(term)]
    ranges = filter(None, map(_RANGE_TERM.fullmatch, terms))
    return not terms or "all" in terms or any(not step_range["last"] for step_range in ranges)


def select_revisions(spec: str, stages: dict[str, list[Revision]], pattern: str | None, model: str) -> list[Revision]:
    """Return the revisions that `spec` selects. A name outside `stages` is returned for the caller to look up."""
    selected: set[Revision] = set()
    unlisted: dict[str, Revision] = {}
    stride = 1
    for term in _split_terms(spec):
        if match := _STRIDE_TERM.fullmatch(term):
            stride = int(match["stride"])
        elif (matching := _match_term(term, stages)) is None:
            name = MAIN_REVISION if term == "all" else term
            unlisted[name] = parse_revision(name, pattern)
        elif matching:
            selected.update(matching)
        else:
            raise InputError(f"{model} has no revision matching {term!r}; {_describe_steps(stages)}")
    if not selected and not unlisted:
        selected = set(_flatten_stages(stages))

    revisions = []
    for stage in stages.values():
        in_stage = [revision for revision in stage if revision in selected]
        last_index = len(in_stage) - 1
        revisions += [revision for index, revision in enumerate(in_stage) if index % stride == 0 or index == last_index]
    if not revisions and not unlisted:
        raise InputError(f"{model} has no revision matching {spec!r}")
    return [*revisions, *unlisted.values()]


def _split_terms(spec: str) -> list[str]:
    return [term.strip() for term in spec.split(",") if term.strip()]


def _flatten_stages(stages: dict[str, list[Revision]]) -> list[Revision]:
    return [revision for stage in stages.values() for revision in stage]


def _match_term(term: str, stages: dict[str, list[Revision]]) -> list[Revision] | None:
    """Return the numbered revisions that `term` selects, or None if it is the name of another revision."""
    numbered = _flatten_stages(stages)
    if named := [revision for revision in numbered if term in ("all", revision.name)]:
        return named
    if term == "last":
        return [stage[-1] for stage in stages.values()]
    if step_range := _RANGE_TERM.fullmatch(f"{term}-{term}" if term.isdigit() else term):
        first_step = int(step_range["first"] or 0)
        last_step = int(step_range["last"]) if step_range["last"] else math.inf
        return [revision for revision in numbered if first_step <= (revision.step or 0) <= last_step]
    return None


def _describe_steps(stages: dict[str, list[Revision]]) -> str:
    numbered = _flatten_stages(stages)
    return f"its steps run from {numbered[0].name} to {numbered[-1].name}" if numbered else "it has no steps"
