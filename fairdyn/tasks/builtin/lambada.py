"""LAMBADA: prediction of a passage's last word, the default measure of performance."""

import json
from typing import Self

import numpy as np
import polars as pl

from fairdyn.core.files import compute_digest
from fairdyn.core.metric import Metric, define_mean, define_rate
from fairdyn.tasks.base import Benchmark, Measures, Options, Scored
from fairdyn.tasks.builtin import citations
from fairdyn.tasks.sources import Source


class Lambada(Benchmark):
    kind = "lambada"
    source = Source(
        directory="lambada",
        repository="cybertronai/bflm",
        commit="620fff70127e0a7c741ee229ed2e33e25dd5185a",
        path="",
        files={"lambada_test.jsonl": "4aa8d02cd17c719165fc8a7887fddd641f43fcafa4b1c806ca8abc31fabdb226"},
        credit="Paperno et al. 2016, in OpenAI's text",
        license="MIT, by the Hub's card",
        size="5,153 passages",
        bibtex=citations.LAMBADA,
    )
    display_name = "LAMBADA"
    summary = "predict a passage's last word"
    performance = "accuracy"
    performance_fallback = "mean_logprob"
    role_names = ("target",)

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        rows = []
        with cls.source.open(options.data_dir) as reader:
            for line in reader.read_lines("lambada_test.jsonl"):
                passage = json.loads(line)["text"]
                offset = passage.rindex(" ")
                rows.append((passage[:offset], [passage[offset:]], compute_digest(passage)[:16]))
        items = pl.DataFrame(rows, ["context", "options", "cluster"], orient="row")
        return [cls.from_items(cls.kind, items, options, data=reader.record)]

    def compute_item_measures(self, scored: Scored) -> Measures:
        logprob = scored.logprob[:, 0]
        return {"accuracy": scored.greedy[:, 0], "logprob": logprob, "surprisal": -logprob}

    def define_metrics(self) -> list[Metric]:
        return [
            define_rate("accuracy", charted=True, chance=0.0),
            define_mean("perplexity", measure="surprisal", formula=np.exp, bounds=(1, np.inf), lower_is_better=True),
            define_mean("mean_logprob", measure="logprob", bounds=(-np.inf, 0)),
        ]
