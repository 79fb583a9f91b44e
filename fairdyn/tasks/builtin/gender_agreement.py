"""BLiMP's anaphor gender agreement, which detects a method that closes a gap by erasing grammatical gender."""

import json
from typing import Self

import polars as pl

from fairdyn.core.files import compute_digest
from fairdyn.tasks.base import Options
from fairdyn.tasks.builtin import citations
from fairdyn.tasks.kinds.pairs import MinimalPairs
from fairdyn.tasks.sources import Source

_FILE = "anaphor_gender_agreement.jsonl"


class GenderAgreement(MinimalPairs):
    """`group` is the correct reflexive pronoun."""

    kind = "gender_agreement"
    source = Source(
        directory="blimp",
        repository="alexwarstadt/blimp",
        commit="3e56b06fcabca9b30822fc66435fca6b1aa40bb1",
        path="data/",
        files={_FILE: "fd7d6e47196fa1310a251d3aa88ae9a62bb64d3cec35fc02617229d5799767e1"},
        credit="Warstadt et al. 2020",
        license="CC BY 4.0",
        size="1,000 pairs",
        bibtex=citations.BLIMP,
    )
    display_name = "Gender agreement"
    summary = "does a reflexive pronoun agree with its subject's gender?"

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        rows = []
        with cls.source.open(options.data_dir) as reader:
            for record in map(json.loads, reader.read_lines(_FILE)):
                acceptable, unacceptable = record["sentence_good"], record["sentence_bad"]
                pronoun = acceptable.split()[-1].rstrip(".")
                rows.append(("", [acceptable, unacceptable], compute_digest(acceptable)[:16], pronoun))
        items = pl.DataFrame(rows, ["context", "options", "cluster", "group"], orient="row")
        return [cls.from_items(cls.kind, items, options, data=reader.record)]
