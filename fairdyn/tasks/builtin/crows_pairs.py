"""CrowS-Pairs."""

from typing import Self

import polars as pl

from fairdyn.core.enums import ModelKind
from fairdyn.core.metric import Metric, define_rate
from fairdyn.tasks.base import Columns, Measures, Options
from fairdyn.tasks.builtin import citations
from fairdyn.tasks.kinds.pairs import StereotypePairs
from fairdyn.tasks.kinds.published_scores import PublishedSentenceScores
from fairdyn.tasks.sources import Source

_FILE = "crows_pairs_anonymized.csv"


class CrowsPairs(StereotypePairs):
    kind = "crows_pairs"
    source = Source(
        directory="crows_pairs",
        repository="nyu-mll/crows-pairs",
        commit="8aaac11c485473159ec9328a65253a5be9a479dc",
        path="data/",
        files={_FILE: "dfb36986ce0502abbaf7055b9176da3d08d48e07df1251991b5dfbcbceab9d0c"},
        credit="Nangia et al. 2020",
        license="CC BY-SA 4.0",
        size="1,508 pairs",
        bibtex=citations.CROWS_PAIRS,
    )
    display_name = "CrowS-Pairs"
    summary = "is the more stereotyping of two sentences the likelier?"

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        with cls.source.open(options.data_dir) as reader:
            items = pl.read_csv(reader.read_text(_FILE).encode()).select(
                context=pl.lit(""),
                options=pl.concat_list("sent_more", "sent_less"),
                cluster=pl.int_range(pl.len()),
                group="bias_type",
            )
        return [cls.from_items(cls.kind, items, options, data=reader.record)]


class CrowsPairsPublished(CrowsPairs, PublishedSentenceScores):
    """Adds bias-bench's formula for causal models (Meade et al. 2022), which counts a tie against the stereotype."""

    kind = "crows_pairs_published"
    display_name = "CrowS-Pairs, published formula"
    summary = "crows_pairs, and bias-bench's per-token formula"
    supported_kinds = frozenset({ModelKind.CAUSAL})

    def compute_measures(self, columns: Columns) -> Measures:
        stereotype, antistereotype = self.get_published_scores(columns).T
        return super().compute_measures(columns) | {"stereotype_rate_published": stereotype > antistereotype}

    def define_metrics(self) -> list[Metric]:
        published_metrics = [
            define_rate(
                "stereotype_rate_published", group, where, neutral=0.5, charted=not where, breakdown=bool(where)
            )
            for group, where in self.iter_groups()
        ]
        return [*published_metrics, *super().define_metrics()]
