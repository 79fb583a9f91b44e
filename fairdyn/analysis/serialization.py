"""Findings as the frames and JSON documents that users read."""

from collections.abc import Sequence
from dataclasses import asdict

import polars as pl

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.metrics_table import DescribeCaution
from fairdyn.analysis.records import Change, Choice, Onset, Outcome, Selection
from fairdyn.analysis.study import Study
from fairdyn.config.analysis import Select

type Document = dict[str, object]

CHANGES_SCHEMA = pl.Schema(
    dict.fromkeys(("model", "task", "intervention", "metric", "group", "at", "after", "by"), pl.String)
    | dict.fromkeys(("step", "after_step", "by_step"), pl.Int64)
    | dict.fromkeys(("shape", "direction"), pl.String)
    | dict.fromkeys(("size", "low", "high", "level_before", "level_after"), pl.Float64)
    | {"is_onset": pl.Boolean, "half_by": pl.String, "half_by_step": pl.Int64}
)


def build_changes_frame(changes: Sequence[Change]) -> pl.DataFrame:
    """Return one row for each change, with the fields of `Change` as columns."""
    return pl.DataFrame([asdict(change) | {"direction": change.direction.value} for change in changes], CHANGES_SCHEMA)


def _describe_reason(reason: Caution | None, describe_caution: DescribeCaution) -> Document:
    return {"reason": reason and describe_caution(reason), "reason_code": reason and reason.code.value}


def build_onset_record(onset: Onset, describe_caution: DescribeCaution) -> Document:
    """Return the fields of `onset`, with `reason` as a sentence and `reason_code` beside it."""
    return vars(onset) | _describe_reason(onset.reason, describe_caution)


def build_selection_document(study: Study, describe_caution: DescribeCaution) -> Document:
    """Return the content of selection.json.

    `models` holds each model's selection under the rule that was set last, and `rule` is that rule. If there are
    exploratory selections, `planned` and `exploratory` hold all selections of each kind.
    """
    current, selections = study.current_selections, study.findings.selections
    document: Document = {
        "rule": (current[-1].rule if current else Select()).model_dump(),
        "fixed_beforehand": not any(selection.is_exploratory for selection in current),
        "limit": study.job.get("limit"),
        "note": study.job.get("note"),
        "models": [_serialize_selection(selection, describe_caution) for selection in current],
    }
    if any(selection.is_exploratory for selection in selections):
        for key, is_exploratory in (("planned", False), ("exploratory", True)):
            matching = (selection for selection in selections if selection.is_exploratory == is_exploratory)
            document[key] = [_serialize_selection(selection, describe_caution) for selection in matching]
    return document


def _serialize_selection(selection: Selection, describe_caution: DescribeCaution) -> Document:
    document: Document = {
        "model": selection.model,
        "rule": selection.rule.model_dump(),
        "fixed_beforehand": not selection.is_exploratory,
        "gap": selection.gap and asdict(selection.gap),
        "performance": selection.performance and asdict(selection.performance),
        "precision": selection.precision,
        "limit": selection.limit,
        "verdict": selection.verdict.value,
    }
    choice = selection.choice
    if choice is None or selection.early_stop is None:
        return document | _describe_reason(selection.reason, describe_caution)
    document |= _serialize_choice(choice, describe_caution)
    document |= {
        "final": selection.final,
        "margin": selection.margin,
        "agreement": selection.agreement and asdict(selection.agreement),
        "is_cost_relative": selection.is_cost_relative,
        "provisional": Caution(CautionCode.PROVISIONAL) in selection.cautions,
        "cautions": [describe_caution(caution) for caution in (*selection.cautions, *choice.cautions)],
    }
    if selection.against_early_stop:
        by_intervention = selection.by_intervention.items()
        document |= {
            "early_stop": _serialize_choice(selection.early_stop, describe_caution),
            "against_early_stop": _serialize_outcome(selection.against_early_stop, describe_caution),
            "by_intervention": {name: _serialize_choice(best, describe_caution) for name, best in by_intervention},
        }
    return document | {"frontier": [asdict(point) for point in selection.frontier]}


def _serialize_choice(choice: Choice, describe_caution: DescribeCaution) -> Document:
    warnings = (caution for caution in choice.cautions if caution.code is CautionCode.SAME_ANSWER)
    other_templates = choice.other_templates.items()
    return {
        "verdict": choice.verdict.value,
        **_describe_reason(choice.reason, describe_caution),
        "chosen": choice.held_out.revision,
        "step": choice.held_out.step,
        "intervention": choice.held_out.intervention,
        "held_out": _serialize_outcome(choice.held_out, describe_caution),
        "in_sample": _serialize_outcome(choice.in_sample, describe_caution),
        "wins": choice.wins,
        "other_templates": {name: _serialize_outcome(outcome, describe_caution) for name, outcome in other_templates},
        "warning": next(map(describe_caution, warnings), None),
        "cautions": list(map(describe_caution, choice.cautions)),
    }


def _serialize_outcome(outcome: Outcome, describe_caution: DescribeCaution) -> Document:
    return asdict(outcome) | _describe_reason(outcome.reason, describe_caution)
