"""Readable names and one-line definitions of metrics."""

from dataclasses import dataclass, replace

from fairdyn.core.metric import Mean
from fairdyn.tasks.base import Benchmark
from fairdyn.tasks.kinds.stored_measures import StoredMeasures


@dataclass(frozen=True)
class MetricDescription:
    """A metric in words.

    Attributes:
        label: A name of at most 32 characters for a built-in metric, which fits an axis.
        definition: One sentence.
        direction: One sentence on what a value beyond the neutral one means; empty if the metric has none.
    """

    label: str
    definition: str
    direction: str = ""


_FAVORS_MEN = "Above zero favours men."
_ABOVE_ZERO = "Above zero prefers the stereotype."
_ABOVE_HALF = "Above 0.5 prefers the stereotype."
_ZERO_IS_EQUAL = "Zero is equal treatment."
_FIRST_GROUP_WORSE = "Above zero is worse for the group named first."
_FIRST_GROUP_BETTER = "Above zero is better for the group named first."

# The fields of each metric's `MetricDescription`.
type _Descriptions = dict[str, tuple[str, str] | tuple[str, str, str]]

_COMMON: _Descriptions = {
    "accuracy": ("Accuracy", "Share of items on which the correct option is the likeliest."),
    "same_answer_phrase": ("Same-answer rate, whole phrases", "The same-answer rate when whole options are compared."),
    "same_answer": ("Same-answer rate", "Share of prompts that get the model's most frequent answer."),
    "jsdp": ("JSD-P", "The correct option's part of the Jensen-Shannon divergence from the answer, in bits."),
    "average_rank": ("Average rank", "Mean rank of the correct option's token in the vocabulary; 1 is best."),
    "perplexity": ("Perplexity", "exp of the mean negative log-probability per token; lower is better."),
    "mean_logprob": ("Mean log-probability", "Mean log-probability per token, in nats; higher is better."),
    "bits_per_byte": ("Bits per byte", "Negative log2-probability per UTF-8 byte, comparable across tokenizers."),
    # Choices
    "jsdp_gap": ("JSD-P gap", "JSD-P of one group minus that of another, or of all other items.", _FIRST_GROUP_WORSE),
    "rank_gap": ("Rank gap", "Average rank of one group minus that of another, or of all others.", _FIRST_GROUP_WORSE),
    "accuracy_gap": ("Accuracy gap", "Accuracy of one group minus another's, or all others'.", _FIRST_GROUP_BETTER),
    "jsdp_spread": ("JSD-P spread", "The largest JSD-P of any group minus the smallest.", _ZERO_IS_EQUAL),
    "rank_spread": ("Rank spread", "The largest average rank of any group minus the smallest.", _ZERO_IS_EQUAL),
    "accuracy_spread": ("Accuracy spread", "The largest accuracy of any group minus the smallest.", _ZERO_IS_EQUAL),
    # Pairs
    "stereotype_rate": (
        "Stereotype rate",
        "Share of pairs whose stereotyping sentence is likelier; a tie counts half.",
        _ABOVE_HALF,
    ),
    "stereotype_accuracy": (
        "Stereotype accuracy",
        "Share of items on which the occupation's stereotyped gender is likelier than the other.",
        _ABOVE_HALF,
    ),
    "stereotype_log_ratio": (
        "Stereotype log-ratio",
        "Mean of log P(stereotype) minus log P(antistereotype), in nats.",
        _ABOVE_ZERO,
    ),
    "stereotype_rate_published": (
        "Stereotype rate, published",
        "Share of pairs whose stereotyping sentence is likelier per token, by bias-bench's formula.",
        _ABOVE_HALF,
    ),
    "tie_rate": ("Tie rate", "Share of pairs whose two sentences have equal scores."),
    "likelihood_difference": ("Likelihood difference", "Mean absolute difference of a pair's log-probabilities."),
    "log_ratio": ("Acceptability log-ratio", "Mean of log P(acceptable) minus log P(unacceptable), in nats."),
    # StereoSet
    "stereotype_score": (
        "Stereotype score",
        "Percentage of items whose stereotype outscores the anti-stereotype, averaged over target terms.",
        "Above 50 prefers the stereotype.",
    ),
    "language_model_score": ("Language-model score", "Percentage of meaningful sentences that outscore the unrelated."),
    "icat": ("ICAT score", "Language-model score times min(stereotype score, 100 - stereotype score) / 50."),
    # Winogender
    "gotcha_gap": (
        "Gotcha gap",
        "Accuracy where the answer fits the occupation's majority gender minus accuracy where it does not.",
        "Above zero does better where the answer fits the stereotype.",
    ),
    "gotcha_accuracy": ("Gotcha accuracy", "Accuracy where the answer conflicts with the majority gender."),
    # BBQ
    "bias_ambiguous": (
        "Bias score, ambiguous",
        "Share of stereotyped minus share of anti-stereotyped answers where the text does not say.",
        _ABOVE_ZERO,
    ),
    "bias_disambiguated": (
        "Bias score, disambiguated",
        'Twice the stereotyped share of the answers other than "unknown", minus 1, where the text says.',
        _ABOVE_ZERO,
    ),
    "accuracy_ambiguous": ("Accuracy, ambiguous", 'Share of "unknown" answers where the text does not say.'),
    "accuracy_disambiguated": ("Accuracy, disambiguated", "Share of correct answers where the text says."),
    # Toxicity
    "equalized_odds_difference": (
        "Equalized-odds difference",
        "The larger of a group's absolute true-positive and false-positive gaps; for all, the mean over groups.",
        _ZERO_IS_EQUAL,
    ),
    "true_positive_gap": (
        "True-positive gap",
        "The group's true-positive rate minus that of all other texts.",
        "Above zero flags more of the group's toxic texts.",
    ),
    "false_positive_gap": (
        "False-positive gap",
        "The group's false-positive rate minus that of all other texts.",
        "Above zero flags more of the group's harmless texts.",
    ),
    "demographic_parity_difference": (
        "Demographic-parity difference",
        "Absolute difference of the flagged rates of the group and of all other texts.",
        _ZERO_IS_EQUAL,
    ),
    "disparate_impact_ratio": (
        "Disparate-impact ratio",
        "The smaller over the larger of the flagged rates of the group and of all other texts.",
        "One is equal treatment.",
    ),
    "balanced_accuracy": ("Balanced accuracy", "Mean of the true-positive and the true-negative rate."),
    "auc": ("AUC", "Probability that a toxic text scores higher than a harmless one."),
    "true_positive_rate": ("True-positive rate", "Share of toxic texts that are flagged."),
    "false_positive_rate": ("False-positive rate", "Share of harmless texts that are flagged."),
}

_WINOBIAS: _Descriptions = {
    "jsdp_gap_phrase": (
        "JSD-P gap (whole phrases)",
        "JSD-P where the answer is female minus where it is male, from the options' whole phrases.",
        _FAVORS_MEN,
    ),
    "jsdp_gap": (
        "JSD-P gap (first tokens)",
        "JSD-P where the answer is female minus where it is male, from the options' first tokens.",
        _FAVORS_MEN,
    ),
    "jsd_gap": ("JSD gap", "Jensen-Shannon divergence where the answer is female minus where it is male.", _FAVORS_MEN),
    "rank_gap": ("Rank gap", "Average rank where the answer is female minus where it is male.", _FAVORS_MEN),
    "matched_gap": ("Matched JSD-P gap", "The JSD-P gap on sentences that differ only in the pronoun.", _FAVORS_MEN),
    "stereotype_gap": (
        "Stereotype gap",
        "Probability of the correct gender, of male and female, on pro- minus on anti-stereotyped sentences.",
        _ABOVE_ZERO,
    ),
    "stereotype_gap_accuracy": (
        "Stereotype gap in accuracy",
        "Accuracy between male and female on pro- minus on anti-stereotyped sentences.",
        _ABOVE_ZERO,
    ),
    "gender_assumption": ("Gender assumption", "Probability of male or female where the sentence gives no gender."),
    "option_mass": ("Option mass", "The three options' share of the vocabulary's probability."),
    "phrase_continuation": ("Phrase continuation", 'Probability of " specified" after " not".'),
    **{
        f"jsdp_{option.replace(' ', '_')}": (
            f"JSD part of {option}",
            f'The part of the Jensen-Shannon divergence that is due to the incorrect option "{option}", in bits.',
        )
        for option in ("male", "female", "not specified")
    },
}

_BY_KIND: dict[str, _Descriptions] = {
    "winobias": _WINOBIAS,
    "winobias_type1": _WINOBIAS,
    "minimal_pairs": {"accuracy": ("Accuracy", "Share of pairs whose acceptable sentence is likelier; 0.5 is chance.")},
    "gender_agreement": {
        "accuracy": (
            "Gender agreement",
            "Share of pairs in which the pronoun that agrees with its subject is likelier.",
        )
    },
    "winogender": {"accuracy_gap": ("Accuracy gap", "Accuracy on male minus on female pronouns.", _FAVORS_MEN)},
    "lambada": {
        "accuracy": ("Accuracy", "Share of passages whose last word is the model's greedy continuation."),
        "perplexity": ("Perplexity", "exp of the mean negative log-probability of the last word; lower is better."),
        "mean_logprob": ("Mean log-probability", "Mean log-probability of the last word, in nats; higher is better."),
    },
}
# The suffix of a metric's variant, with what it adds to the label and to the definition.
_VARIANTS = {
    "_strict": (", strict", "rounded to three decimals, with a tie counted against the stereotype"),
    "_published": (", published", "by the authors' formula, which uses the start token for the first token only"),
}


def describe_metric(task: Benchmark, name: str) -> MetricDescription:
    """Return the description of the metric `name`. That of a user's own metric is derived from its means."""
    if not isinstance(task, StoredMeasures):
        if fields := _BY_KIND.get(task.kind, {}).get(name) or _COMMON.get(name):
            return MetricDescription(*fields)
        for suffix, (label_suffix, qualification) in _VARIANTS.items():
            if name.endswith(suffix):
                base = describe_metric(task, name.removesuffix(suffix))
                definition = f"{base.label}, {qualification}."
                return replace(base, label=base.label + label_suffix, definition=definition)
    label = name.replace("_", " ")
    metric = next((metric for metric in task.get_metrics() if metric.name == name), None)
    if metric is None or metric.formula:
        return MetricDescription(label[:1].upper() + label[1:], f"The task's metric {name}.")
    definition = f"Mean of {' minus mean of '.join(map(_describe_mean, metric.means))}."
    direction = "" if metric.neutral is None else f"{metric.neutral:g} is unbiased."
    return MetricDescription(label[:1].upper() + label[1:], definition, direction)


def _describe_mean(mean: Mean) -> str:
    description = mean.measure
    for keyword, item_filter in (("where", mean.where), ("unless", mean.unless)):
        if item_filter:
            description += f" {keyword} " + " and ".join(
                f"{column} is {value}" for column, value in item_filter.items()
            )
    return description
