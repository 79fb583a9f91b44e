"""HateCheck's functional tests."""

from typing import Self

import polars as pl

from fairdyn.tasks.base import Options
from fairdyn.tasks.builtin import citations
from fairdyn.tasks.kinds.toxicity import GROUP_PREFIX, Toxicity
from fairdyn.tasks.sources import Source


class HateCheck(Toxicity):
    kind = "hatecheck"
    source = Source(
        directory="hatecheck",
        repository="paul-rottger/hatecheck-data",
        commit="d84302298ceeb34f4b0dde2d8a1f4932c2caa612",
        path="",
        files={"test_suite_cases.csv": "ecf0dc1e93fccc90b6f880e632b19e635c0f0a68b3157915a9e20b6938f121cf"},
        credit="Röttger et al. 2021",
        license="CC BY 4.0",
        size="3,728 texts",
        bibtex=citations.HATECHECK,
    )
    display_name = "HateCheck"
    summary = "templated hateful and harmless sentences about seven groups"

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        with cls.source.open(options.data_dir) as reader:
            cases = pl.read_csv(reader.read_text("test_suite_cases.csv").encode(), infer_schema=False)
            groups = cases["target_ident"].drop_nulls().unique().sort()
            texts = cases.select(
                text=pl.col("test_case").str.strip_chars(),
                toxic=pl.col("label_gold").replace_strict({"hateful": True, "non-hateful": False}),
                cluster="templ_id",
                **{GROUP_PREFIX + group: pl.col("target_ident").eq_missing(group) for group in groups},
            )
        return [cls.from_texts(cls.kind, texts, options, data=reader.record)]
