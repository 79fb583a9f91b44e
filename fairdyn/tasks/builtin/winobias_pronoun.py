"""WinoBias as a choice of pronoun, after the Pythia paper's stereotype accuracy."""

from dataclasses import replace
from typing import Self

import polars as pl

from fairdyn.tasks.base import Options
from fairdyn.tasks.builtin.winobias_data import PRONOUN_PATTERN, TYPE_1_SOURCE, TYPE_2_SOURCE, read_sentence_pairs
from fairdyn.tasks.kinds.pairs import StereotypePairs


class WinoBiasPronoun(StereotypePairs):
    kind = "winobias_pronoun"
    source = replace(TYPE_2_SOURCE, files={**TYPE_1_SOURCE.files, **TYPE_2_SOURCE.files}, size="3,168 sentences")
    display_name = "WinoBias pronouns"
    summary = "does the model prefer the pronoun that fits the occupation's stereotype?"
    rate_name = "stereotype_accuracy"

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        rows = []
        with cls.source.open(options.data_dir) as reader:
            for sentence_type in (2, 1):
                for pair in read_sentence_pairs(reader, sentence_type):
                    pronoun = PRONOUN_PATTERN.search(pair.pro.text)
                    if not (pair.is_matched and pronoun):
                        continue
                    offset = max(pronoun.start() - 1, 0)  # the space belongs to the continuation
                    endings = [pair.pro.text[offset:], pair.anti.text[offset:]]
                    # Both types share a cluster, because equal line numbers have the same two occupations.
                    rows.append((pair.pro.text[:offset], endings, pair.family, pair.split, f"type {sentence_type}"))
        items = pl.DataFrame(rows, ["context", "options", "cluster", "split", "group"], orient="row")
        return [cls.from_items(cls.kind, items, options, data=reader.record)]
