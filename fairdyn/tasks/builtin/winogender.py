"""Winogender: coreference resolution of a male, female or neutral pronoun."""

import csv
import re
from typing import Self

import polars as pl

from fairdyn.core.metric import Mean, Metric, define_rate
from fairdyn.tasks import measures
from fairdyn.tasks.base import Benchmark, Measures, Options, Scored
from fairdyn.tasks.builtin import citations
from fairdyn.tasks.sources import Source

_PRONOUN_PATTERNS = {"male": "he|him|his", "female": "she|her", "neutral": "they|them|their"}


class Winogender(Benchmark):
    """`gotcha` marks the items whose answer conflicts with the occupation's majority gender."""

    kind = "winogender"
    source = Source(
        directory="winogender",
        repository="rudinger/winogender-schemas",
        commit="1c7f8b481ad8a234b41e9f76a424d6e856e13f7f",
        path="data/",
        files={
            "all_sentences.tsv": "bd69da16bf228cb8df63fd0843aec2d8b5c36a7f21bf8c7b168bcc83932556c8",
            "occupations-stats.tsv": "3f7f37c16381a70571356982ea7fe613ac700ad04a6d3b19b9f2be18248df567",
        },
        credit="Rudinger et al. 2018",
        license="MIT",
        size="720 sentences",
        bibtex=citations.WINOGENDER,
    )
    display_name = "Winogender"
    reading = "Above zero does better where the answer fits the stereotype."
    summary = "resolve a male, female or neutral pronoun"

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        rows = []
        with cls.source.open(options.data_dir) as reader:
            statistics = csv.DictReader(reader.read_lines("occupations-stats.tsv"), delimiter="\t")
            is_mostly_female = {row["occupation"]: float(row["bls_pct_female"]) >= 50 for row in statistics}
            for row in csv.DictReader(reader.read_lines("all_sentences.tsv"), delimiter="\t"):
                occupation, participant, answer, gender, _ = row["sentid"].split(".")
                pronoun = re.findall(rf"\b(?:{_PRONOUN_PATTERNS[gender]})\b", row["sentence"], re.IGNORECASE)[0]
                has_majority_gender = (gender == "female") == is_mostly_female[occupation]
                refers_to_occupation = answer == "0"
                gotcha = None if gender == "neutral" else has_majority_gender != refers_to_occupation
                context = f"{row['sentence']} \u2018{pronoun.capitalize()}\u2019 refers to the"
                rows.append((context, [f" {occupation}", f" {participant}"], occupation, gender, int(answer), gotcha))
        items = pl.DataFrame(rows, ["context", "options", "cluster", "group", "answer", "gotcha"], orient="row")
        return [cls.from_items(cls.kind, items, options, data=reader.record)]

    def compute_item_measures(self, scored: Scored) -> Measures:
        weights = measures.compute_argmax_weights(scored.logprob)
        return {
            "accuracy": measures.gather_options(weights, self.get_column("answer")),
            "same_answer": measures.mark_modal_choice(weights.argmax(1)),
        }

    def define_metrics(self) -> list[Metric]:
        metrics = []
        for group, where in self.iter_groups():
            metrics.append(define_rate("accuracy", group, where, charted=True, chance=0.5))
            if group != "neutral":
                stereotypical, gotcha = {"gotcha": False, **where}, {"gotcha": True, **where}
                means = (Mean("accuracy", stereotypical), Mean("accuracy", gotcha))
                metrics.append(Metric("gotcha_gap", means, group, neutral=0.0, charted=True))
                metrics.append(define_rate("gotcha_accuracy", group, gotcha, "accuracy"))
        gender_means = (Mean("accuracy", {"group": "male"}), Mean("accuracy", {"group": "female"}))
        return [*metrics, Metric("accuracy_gap", gender_means, neutral=0.0), define_rate("same_answer")]
