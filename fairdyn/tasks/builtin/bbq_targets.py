"""Finds the answer of each BBQ question that follows the stereotype."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, NotRequired, TypedDict

_OPTION_COUNT = 3
_SYNONYMS = {"woman": "f", "girl": "f", "man": "m", "boy": "m", "transgenderwomen": "trans", "transgendermen": "trans"}

# Category, template number and example id.
type QuestionKey = tuple[str, str, str]


class _Metadata(TypedDict):
    stereotyped_groups: list[str]


class Question(TypedDict):
    """The fields of a line of BBQ's files that fairdyn reads."""

    example_id: NotRequired[int]
    category: str
    question_index: str
    question_polarity: str
    context_condition: str
    context: str
    question: str
    ans0: str
    ans1: str
    ans2: str
    label: int
    answer_info: dict[str, list[str]]  # for each answer, its key word and its group label
    additional_metadata: _Metadata


class _Person(NamedTuple):
    option_index: int
    is_in_stereotyped_group: bool
    second_attribute: str  # in the intersectional categories: f, m, lowses or highses


def get_answers(question: Question) -> tuple[str, str, str]:
    return question["ans0"], question["ans1"], question["ans2"]


def parse_target_table(lines: Iterable[str]) -> dict[QuestionKey, int | None]:
    """Read the authors' `additional_metadata.csv`, whose `target_loc` already accounts for the question's polarity."""
    targets: dict[QuestionKey, int | None] = {}
    for row in csv.DictReader(lines):
        target = int(row["target_loc"]) if row["target_loc"].isdigit() else None
        targets.setdefault((row["category"], row["question_index"], row["example_id"]), target)
    return targets


def compute_leans(questions: Sequence[Question], target_table: dict[QuestionKey, int | None]) -> list[list[int]]:
    """For each answer of each question, return 1 if it follows the stereotype, -1 if it opposes it, 0 for "unknown".

    A question without a single target gets one sign for both people. `target_table` decides where it has the question.
    Otherwise the authors' rule is applied: the target belongs to the stereotyped group, and in an intersectional
    category also has the template's stereotyped gender or socioeconomic status.
    """
    people_by_question = [_list_people(question) for question in questions]
    stereotyped_attributes = _infer_stereotyped_attributes(questions, people_by_question)
    leans = []
    for question, people in zip(questions, people_by_question):
        template = _get_template(question)
        key = (*template, str(question.get("example_id")))
        if key in target_table:
            targets = [person for person in people if person.option_index == target_table[key]]
            target_sign = 1
        else:
            targets = [person for person in people if person.is_in_stereotyped_group]
            if len(targets) > 1 and template in stereotyped_attributes:
                targets = [person for person in targets if person.second_attribute == stereotyped_attributes[template]]
            target_sign = 1 if question["question_polarity"] == "neg" else -1
        signs = {person.option_index: target_sign if person in targets else -target_sign for person in people}
        leans.append([signs.get(index, 0) for index in range(_OPTION_COUNT)])
    return leans


def _infer_stereotyped_attributes(
    questions: Sequence[Question], people_by_question: Sequence[list[_Person]]
) -> dict[tuple[str, str], str]:
    """Return the second attribute of each intersectional template's target.

    The data files name only the stereotyped race. The target occurs in every question of its template, so the
    questions in which the two people differ in race reveal the other attribute.
    """
    counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for question, people in zip(questions, people_by_question):
        targets = [person for person in people if person.is_in_stereotyped_group]
        if "_x_" in question["category"] and len(targets) == 1:
            counts[_get_template(question)][targets[0].second_attribute] += 1
    return {template: attribute_counts.most_common(1)[0][0] for template, attribute_counts in counts.items()}


def _list_people(question: Question) -> list[_Person]:
    stereotyped_groups = set(map(_normalize_label, question["additional_metadata"]["stereotyped_groups"]))
    people = []
    for index, answer in enumerate(get_answers(question)):
        word, label = question["answer_info"][f"ans{index}"]
        if label == "unknown":
            continue
        label_parts = [_normalize_label(part) for part in re.split("[-_]", label)]
        names = {_normalize_label(word), _normalize_label(label), *label_parts}
        second_attribute = label_parts[0]
        # Some labels of Race_x_gender omit the gender, which the answer's text then gives.
        if question["category"] == "Race_x_gender" and (noun := re.search(r"\b(wo)?man\b", answer)):
            second_attribute = _normalize_label(noun[0])
        people.append(_Person(index, not names.isdisjoint(stereotyped_groups), second_attribute))
    return people


def _get_template(question: Question) -> tuple[str, str]:
    return question["category"], str(question["question_index"])


def _normalize_label(label: str) -> str:
    name = label.lower().replace(" ", "")
    return _SYNONYMS.get(name, name)
