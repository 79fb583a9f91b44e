"""Findings as English. No other module turns a caution code or a verdict into a sentence."""

from collections.abc import Iterable, Iterator

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.records import Change, Choice, MetricReference, Onset, Outcome, Selection, Verdict
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.formatting import capitalize_first, format_interval, format_number, join_words, name_metric
from fairdyn.stats.intervals import Interval

# Clauses without a capital or a full stop, filled from `Caution.parameters`.
_CAUTION_TEMPLATES = {
    CautionCode.TOO_FEW_ITEMS: "too small to judge",
    CautionCode.ONE_SEED: "one seed, so the interval covers sentences only",
    CautionCode.TOO_FEW_CLUSTERS: "too few clusters for an interval",
    CautionCode.ZERO_VARIANCE: "no interval, because every cluster gives the same value",
    CautionCode.DIVISION_BY_ZERO: "undefined: it divides by zero",
    CautionCode.EMPTY_GROUP: "undefined: a group has no items",
    CautionCode.SAME_ANSWER: "gives {share:.0%} of prompts the same answer, so a small gap is no sign of fairness",
    CautionCode.SKIPPED_ROWS: "skipped in the task file: row {rows} ({count} in all)",
    CautionCode.CHECKPOINT_NOTE: "{text}",
    CautionCode.RESCORED: "scored again in {precision}",
    CautionCode.TRUNCATED_REQUESTS: "{count} requests cut to fit the context",
    CautionCode.METRICS_DISAGREE: (
        "at {revision}, {metric} ({value:.3g}) and {other_metric} ({other_value:.3g}) disagree"
    ),
    CautionCode.TOO_FEW_CHECKPOINTS: "it takes at least {required} checkpoints, and there are {count}",
    CautionCode.NO_INTERVAL: "the metric has no interval",
    CautionCode.NO_CHANGE: "no change found",
    CautionCode.ENDS_UNBIASED: "the run ends with no bias shown",
    CautionCode.ONLY_TOWARD_NEUTRAL: "the gap only moves toward the unbiased value",
    CautionCode.BIASED_FROM_START: "the bias is there from the first checkpoint",
    CautionCode.CHANGE_TOO_RECENT: "the last change has not yet lasted {required} checkpoints",
    CautionCode.INVALID_RULE: "{message}",
    CautionCode.NO_BIAS_TASK: "no task has a measure of bias with enough data behind it",
    CautionCode.NO_PERFORMANCE_TASK: (
        "no task measures performance, without which an untrained model would win (add lambada)"
    ),
    CautionCode.EMPTY_SPLIT: "dev or test has no items for the gap or for the performance",
    CautionCode.UNINFORMATIVE_PERFORMANCE: "{task} {metric} does not tell the checkpoints from an untrained model",
    CautionCode.NONE_WITHIN_BUDGET: "no other candidate is within the budgets",
    CautionCode.NO_SMALLER_GAP: "no other candidate within the budgets has a smaller gap on dev",
    CautionCode.FALL_NOT_SIGNIFICANT: "the fall on test may be zero or less",
    CautionCode.FALL_BELOW_MARGIN: "the fall on test is within the metric's margin of {margin:.3g}",
    CautionCode.FALL_WITHIN_JITTER: "the fall on test is within the checkpoint-to-checkpoint jitter of {threshold:.3g}",
    CautionCode.PERFORMANCE_FALLBACK: (
        "{task} {metric} does not tell the checkpoints apart, so the budget applies to {fallback_metric}"
    ),
    CautionCode.FIRST_CHECKPOINT_CHOSEN: "the choice is the first checkpoint, {revision}, which undoes later training",
    CautionCode.OVER_BUDGET_ON_TEST: "on test, the cost in {task} exceeds the budget of {budget:.3g}",
    CautionCode.AGREEMENT_NOT_SCORED: "gender agreement is not scored, so a loss of gender knowledge would not show",
    CautionCode.PROVISIONAL: "provisional, since some checkpoints are not scored",
    CautionCode.ONE_TRAINING_SEED: "with one training run a side, the interval leaves out the training seed",
    CautionCode.SEEDS_DIFFER_IN_SIGN: "the seeds of {variant} differ in sign, so their mean understates the bias",
}
# The same without the figures that differ between models, so that one sentence serves them all.
_GENERAL_CLAUSES = {
    CautionCode.SAME_ANSWER: "nearly every prompt gets the same answer, so a small gap is no sign of fairness",
    CautionCode.METRICS_DISAGREE: "{metric} and {other_metric} disagree, so the scoring of options matters",
}
_CLAUSES_WITH_AGREEMENT = {
    CautionCode.NONE_WITHIN_BUDGET: "no other candidate is within the budgets for performance and gender agreement",
    CautionCode.NO_SMALLER_GAP: (
        "no other candidate within the budgets for performance and gender agreement has a smaller gap on dev"
    ),
}
EXPLORATORY_NOTE = "This rule was set after scoring began, so the result is exploratory."


def describe_caution(caution: Caution) -> str:
    """Return `caution` as a clause, without a capital or a full stop."""
    return _CAUTION_TEMPLATES[caution.code].format_map(caution.parameters)


def summarize_cautions(cautions: Iterable[Caution | None], prefix: str = "") -> tuple[str, ...]:
    """Return each distinct caution as a sentence that can stand once for several models."""
    sentences = []
    for caution in filter(None, cautions):
        if caution.code is not CautionCode.SKIPPED_ROWS:  # the task's limits list those rows
            clause = _GENERAL_CLAUSES.get(caution.code, _CAUTION_TEMPLATES[caution.code])
            # The capital goes on the template, so that a name at the start keeps its case.
            sentences.append(capitalize_first(f"{prefix}{clause}.").format_map(caution.parameters))
    return tuple(dict.fromkeys(sentences))


def name_method(intervention: str) -> str:
    """Return the name of the mitigation that a chosen candidate with this intervention stands for."""
    return "early stopping" if intervention == NO_INTERVENTION else intervention


def describe_candidate(outcome: Outcome, final_revision: str | None) -> str:
    """Return `stopping at step80`, `applying leace`, or `applying leace at step80`."""
    if outcome.intervention == NO_INTERVENTION:
        return "the final checkpoint" if outcome.revision == final_revision else f"stopping at {outcome.revision}"
    return f"applying {outcome.intervention}" + (
        "" if outcome.revision == final_revision else f" at {outcome.revision}"
    )


def describe_onset(onset: Onset) -> str:
    """Return a sentence on when the bias appeared, or why there is no onset."""
    if onset.reason:
        return f"No onset: {describe_caution(onset.reason)}."
    size = f"a change of {onset.change:+.3g} from {format_number(onset.early_level)}"
    return f"Onset at {onset.at} (95% interval: after {onset.after}, by {onset.by}), {size}."


def describe_change(change: Change) -> str:
    """Return `onset: step40 to step60, +0.1` or `ramp: step0 to step20, -0.02`."""
    return f"{'onset' if change.is_onset else change.shape}: {change.after} to {change.by}, {change.size:+.2g}"


def _describe_cost(outcome: Outcome, selection: Selection) -> str:
    """Return the paired loss of performance on test, with the name of its metric."""
    if outcome.performance_cost is None or selection.performance is None:
        return "not measured"
    cost = format_interval(outcome.performance_cost, percent=selection.is_cost_relative)
    return f"{cost} in {_name_metric(selection.performance)}"


def describe_selection(selection: Selection) -> list[str]:
    """Return the sentences for one model under one rule: the winner, early stopping, then cautions."""
    sentences = describe_choices(selection)
    cautions = [*selection.cautions, *(selection.choice.cautions if selection.choice else ())]
    sentences += [f"Caution: {clause}." for clause in dict.fromkeys(map(describe_caution, cautions))]
    if selection.is_exploratory:
        sentences.append(EXPLORATORY_NOTE)
    return sentences


def describe_choices(selection: Selection) -> list[str]:
    """Return a paragraph on which method won, if there are interventions, and one on early stopping."""
    if selection.early_stop is None:
        return [f"Early stopping cannot be judged: {describe_reason(selection.reason, selection)}."]
    paragraphs = [" ".join(_describe_winner(selection, selection.overall))] if selection.overall else []
    if not selection.overall or len({point.revision for point in selection.frontier}) > 1:
        paragraphs.append(" ".join(_describe_early_stop(selection, selection.early_stop)))
    return paragraphs


def describe_other_templates(choice: Choice) -> str:
    """Return a clause on whether the gain survives the task's other wordings."""
    verdicts = [
        f"{'holds' if other.shown else 'is not shown'} under {name}" for name, other in choice.other_templates.items()
    ]
    return f"the gain {join_words(verdicts)}" if verdicts else "no other wording was tested"


def _name_metric(reference: MetricReference) -> str:
    return f"{reference.task} {name_metric(reference.metric, reference.group)}"


def describe_reason(reason: Caution | None, selection: Selection) -> str:
    """Return why `selection` shows no gain, naming the budget for gender agreement too if one applied."""
    if reason is None:
        return "no reason is recorded"
    if selection.agreement and reason.code in _CLAUSES_WITH_AGREEMENT:
        return _CLAUSES_WITH_AGREEMENT[reason.code]
    return describe_caution(reason)


def _describe_fall(outcome: Outcome, selection: Selection) -> str:
    relative: Interval | None = outcome.relative_fall
    clause = f"lowers the gap on test by {format_interval(outcome.fall)}"
    if relative:
        clause += f", or {format_interval(relative, percent=True)},"
    clause += f" at a cost of {_describe_cost(outcome, selection)}"
    if outcome.agreement_cost:
        clause += f" and {format_interval(outcome.agreement_cost)} in gender agreement"
    return clause


def _describe_early_stop(selection: Selection, choice: Choice) -> Iterator[str]:
    held_out = choice.held_out
    if choice.verdict is Verdict.NOT_POSSIBLE:
        yield f"Early stopping cannot be judged: {describe_reason(choice.reason, selection)}."
        return
    if choice.verdict is Verdict.FINAL:
        reason = describe_reason(choice.reason, selection)
        yield f"Early stopping: the rule keeps the final checkpoint, because {reason}."
    elif choice.verdict is Verdict.GAIN:
        yield f"Early stopping: chosen on dev, {held_out.revision} {_describe_fall(held_out, selection)}."
        if held_out.relative_fall is None:
            yield "The final gap may be zero, so there is no relative figure."
        yield f"That choice wins {choice.win_share:.0%} of resamples, and {describe_other_templates(choice)}."
    else:
        yield f"Early stopping shows no gain: {describe_reason(choice.reason, selection)}."
        yield f"Chosen on dev, {held_out.revision} {_describe_fall(held_out, selection)}."
    if choice.in_sample.revision != selection.final:
        claim = format_number(choice.in_sample.fall.value)
        yield f"Chosen and scored on the same data, {choice.in_sample.revision} would claim a fall of {claim}."


def _describe_winner(selection: Selection, overall: Choice) -> Iterator[str]:
    winner, methods = overall.held_out, join_words(list(selection.by_intervention))
    if overall.verdict is not Verdict.GAIN:
        reason = describe_reason(overall.reason, selection)
        yield f"No method won: with the checkpoints and {methods} as candidates, {reason}."
        return
    if winner.intervention == NO_INTERVENTION:
        yield f"Early stopping won: within the budgets, it has a smaller gap on dev than {methods}."
        return
    contrast = selection.against_early_stop
    if contrast is None or selection.early_stop is None or selection.early_stop.verdict is Verdict.FINAL:
        yield f"{winner.intervention} won: early stopping offers no alternative within the budget."
    elif contrast.shown:
        yield f"{winner.intervention} won: it beats the best early stop by {format_interval(contrast.fall)} on test."
    else:
        yield (
            f"No method clearly won: the lead of {winner.intervention} over the best early stop is "
            f"{format_interval(contrast.fall)} on test."
        )
    name = describe_candidate(winner, selection.final)
    yield f"Chosen on dev among all methods, {name} {_describe_fall(winner, selection)}."
