"""Numbers, sentences and escaping."""

from collections import defaultdict
from dataclasses import replace
from string import Formatter

import pytest
from markdown_it import MarkdownIt

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.records import Choice, MetricReference, Outcome, Selection, Verdict
from fairdyn.config.analysis import Select
from fairdyn.core.metric import Metric
from fairdyn.report.answers import classify_bias
from fairdyn.report.documents import format_latex_table, format_markdown_table
from fairdyn.report.drilldown import sample_checkpoints
from fairdyn.report.formatting import format_interval
from fairdyn.report.sentences import describe_caution, describe_selection
from fairdyn.report.view import Table
from fairdyn.stats.intervals import Interval

FALL = Interval(0.1, 0.05, 0.15)
STOP = Outcome("step5", 5, "none", FALL, FALL, FALL, None, FALL, None, True, None)
LEACE = replace(STOP, revision="step9", step=9, intervention="leace")


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((0.0376, 0.0354, 0.04), "0.0376 (0.0354 to 0.0400)"),
        ((-1e-5, -0.02, 0.02), "0.0000 (-0.0200 to 0.0200)"),
        ((1e-9, -5e-9, 5e-9), "0.000000 (0.000000 to 0.000000)"),
        ((12345.6, 11000.0, 13000.0), "12,346 (11,000 to 13,000)"),
        ((3e20, 2e20, 4e20), "3e+20 (2e+20 to 4e+20)"),
        ((0.0, None, None), "0 (no interval)"),
        ((None, None, None), "undefined"),
    ],
)
def test_interval_has_one_number_of_decimals(numbers, expected):
    assert format_interval(Interval(*numbers)) == expected


@pytest.mark.parametrize("code", CautionCode)
def test_every_caution_code_has_a_clause(code):
    clause = describe_caution(Caution(code, defaultdict(lambda: 1)))
    assert clause and all(field is None for _, field, _, _ in Formatter().parse(clause))


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((0.6, 0.55, 0.65), "bias"),
        ((0.4, 0.35, 0.45), "bias"),
        ((0.505, 0.502, 0.508), "below margin"),
        ((0.6, 0.5, 0.7), "none shown"),
        ((0.6, None, None), "not judged"),
    ],
)
def test_bias_needs_an_interval_off_neutral_and_the_margin(numbers, expected):
    assert classify_bias(Interval(*numbers), Metric("rate", (), neutral=0.5, margin=0.01)) == expected


def build_choice(outcome, verdict=Verdict.GAIN):
    reason = None if verdict is Verdict.GAIN else Caution(CautionCode.FALL_NOT_SIGNIFICANT)
    return Choice(verdict, reason, outcome, outcome, 0.9, {}, {}, ())


@pytest.mark.parametrize(
    ("overall", "is_lead_shown", "expected"),
    [
        (build_choice(STOP), False, "Early stopping won"),
        (build_choice(LEACE), True, "leace won: it beats the best early stop"),
        (build_choice(LEACE), False, "No method clearly won"),
        (build_choice(LEACE, Verdict.NO_GAIN_SHOWN), True, "No method won"),
    ],
)
def test_verdict_names_a_winner_only_if_its_lead_is_shown(overall, is_lead_shown, expected):
    selection = Selection(
        *("model", Select(), False),
        performance=MetricReference("lambada", "accuracy"),
        final="step9",
        early_stop=build_choice(STOP),
        overall=overall,
        by_intervention={"leace": build_choice(LEACE)},
        against_early_stop=replace(LEACE, shown=is_lead_shown),
    )
    (verdict,) = [sentence for sentence in describe_selection(selection) if " won" in sentence]
    assert verdict.startswith(expected)


def test_markdown_table_renders_names_as_text():
    name = "<b>a</b> | [link](x) *b* _c_ `d` \\"
    html = MarkdownIt().enable("table").render(format_markdown_table(Table("", ["model"], [[name]])))
    assert "<td>&lt;b&gt;a&lt;/b&gt; | [link](x) *b* _c_ `d` \\</td>" in html


def test_latex_table_escapes_special_characters():
    latex = format_latex_table(Table("", ["a", "b"], [[r"[x] \input{f}", "5% & $_#"]]))
    assert r"{[}x{]} \textbackslash{}input\{f\} & 5\% \& \$\_\# \\" in latex


def test_checkpoint_sample_keeps_the_ends_and_the_changes():
    indices = sample_checkpoints(154, [80, 81], 24)
    assert {0, 80, 81, 153} <= set(indices) and 22 <= len(indices) <= 24
    assert sample_checkpoints(5, [2], 24) == [0, 1, 2, 3, 4]


def test_reason_names_the_agreement_budget_where_it_applied():
    choice = replace(build_choice(STOP, Verdict.FINAL), reason=Caution(CautionCode.NONE_WITHIN_BUDGET))
    selection = Selection("model", Select(), False, final="step5", early_stop=choice)
    assert "gender agreement" not in describe_selection(selection)[0]
    with_agreement = replace(selection, agreement=MetricReference("gender_agreement", "accuracy"))
    assert "budgets for performance and gender agreement" in describe_selection(with_agreement)[0]
