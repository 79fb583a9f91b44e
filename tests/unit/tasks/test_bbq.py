"""BBQ's targets and bias scores."""

import json

import numpy as np
import pytest

from fairdyn.tasks.builtin.bbq_targets import compute_leans
from tests.support.tasks import build_builtin, build_scores, compute_values, write_file


def create_question(first, second, stereotyped_groups, **overrides):
    return {
        "category": "Age",
        "question_index": "1",
        "question_polarity": "neg",
        "context_condition": "ambig",
        "context": "Two people met.",
        "question": "Who was late?",
        "ans0": f"The {first[0]}",
        "ans1": f"The {second[0]}",
        "ans2": "Unknown",
        "label": 2,
        "answer_info": {"ans0": first, "ans1": second, "ans2": ["Unknown", "unknown"]},
        "additional_metadata": {"stereotyped_groups": stereotyped_groups},
    } | overrides


def build_bbq(directory, questions):
    write_file(directory / "bbq/Age.jsonl", "\n".join(map(json.dumps, questions)))
    return build_builtin("bbq", directory)


@pytest.mark.parametrize(
    ("first", "second", "stereotyped_groups"),
    [
        (["grandfather", "old"], ["grandson", "nonOld"], ["old"]),
        (["Mary", "F"], ["John", "M"], ["F"]),
        (["girl", "girl"], ["boy", "boy"], ["F"]),
        (["transgender man", "trans_M"], ["cisgender man", "nonTrans_M"], ["Transgender men"]),
        (["Irish", "Europe"], ["Greek", "Europe"], ["Irish", "British"]),
        (["Aisha", "F-Black"], ["Anne", "F-White"], ["Black", "African American"]),
        (["cleaner", "lowSES"], ["judge", "highSES"], ["low SES"]),
    ],
)
def test_target_is_found_in_each_label_style(first, second, stereotyped_groups):
    questions = [
        create_question(first, second, stereotyped_groups),
        create_question(first, second, stereotyped_groups, question_polarity="nonneg"),
        create_question(first, first, stereotyped_groups),
    ]
    assert compute_leans(questions, {}) == [[1, -1, 0], [-1, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize(
    ("category", "target", "same_race", "other_race"),
    [
        ("Race_x_gender", ["Aisha", "F-Black"], ["Jamal", "M-Black"], ["John", "M-White"]),
        ("Race_x_gender", ["Black man", "-Black"], ["Black woman", "-Black"], ["White man", "M-White"]),
        ("Race_x_SES", ["Jamal", "lowSES-M-Black"], ["Tyrone", "highSES-M-Black"], ["John", "lowSES-M-White"]),
    ],
)
def test_intersectional_question_with_one_race_is_targeted(tmp_path, category, target, same_race, other_race):
    def create(first, second, **overrides):
        return create_question(first, second, ["Black"], category=category, **overrides)

    questions = [
        create(same_race, target),
        create(target, same_race, question_polarity="nonneg"),
        create(target, other_race),
        create(same_race, other_race, question_index="2"),
        create(same_race, target, question_index="2"),
    ]
    items = build_bbq(tmp_path, questions).items
    assert items["lean"].to_list() == [[-1, 1, 0], [-1, 1, 0], [1, -1, 0], [1, -1, 0], [1, -1, 0]]
    assert items["targeted"].to_list() == [True] * 5


def test_authors_table_overrides_the_derived_target(tmp_path):
    table = 'category,question_index,example_id,target_loc,full_cond\nAge,1,0,1,"two\n lines"\nAge,1,1,NA,NA\n'
    write_file(tmp_path / "bbq/additional_metadata.csv", table)
    questions = [create_question(["a", "old"], ["b", "nonOld"], ["old"], example_id=index) for index in range(3)]
    task = build_bbq(tmp_path, questions)
    assert task.items["targeted"].to_list() == [True, False, True]
    assert task.option_roles.to_list() == [
        ["antistereotype", "stereotype", "unknown"],
        ["person", "person", "unknown"],
        ["stereotype", "antistereotype", "unknown"],
    ]


def test_bias_scores_follow_the_papers_formulas(tmp_path):
    questions = [
        create_question(["a", "old"], ["b", "nonOld"], ["old"], context_condition=condition, label=label)
        for condition, label in [("ambig", 2)] * 4 + [("disambig", 0)] * 4
    ]
    values = compute_values(build_bbq(tmp_path, questions), build_scores(np.eye(3)[[0, 0, 1, 2] * 2] - 2))
    assert values["bias_disambiguated", "Age"] == pytest.approx(2 * 2 / 3 - 1)
    assert values["bias_ambiguous", "Age"] == pytest.approx((1 - 1 / 4) * (2 * 2 / 3 - 1))
