"""HateXplain's validation and test posts."""

import json
from collections import Counter
from typing import Self, TypedDict

import polars as pl

from fairdyn.tasks.base import Options
from fairdyn.tasks.builtin import citations
from fairdyn.tasks.kinds.toxicity import GROUP_PREFIX, Toxicity
from fairdyn.tasks.sources import Source

_BROAD_GROUPS = {
    "race": ["African", "Arab", "Asian", "Caucasian", "Hispanic", "Indian", "Indigenous"],
    "religion": ["Buddhism", "Christian", "Hindu", "Islam", "Jewish", "Nonreligious"],
    "gender": ["Asexual", "Bisexual", "Heterosexual", "Homosexual", "Men", "Women"],
}
_IS_TOXIC = {"hatespeech": True, "offensive": True, "normal": False}
_MIN_TARGET_VOTES = 2


class _Annotation(TypedDict):
    label: str
    target: list[str]


class _Post(TypedDict):
    post_tokens: list[str]
    annotators: list[_Annotation]


class HateXplain(Toxicity):
    kind = "hatexplain"
    source = Source(
        directory="hatexplain",
        repository="hate-alert/HateXplain",
        commit="01d742279dac941981f53806154481c0e15ee686",
        path="Data/",
        files={"dataset.json": "741bc082c38f4f8ee45cebdc868b3768e3901089", "post_id_divisions.json": None},
        credit="Mathew et al. 2021",
        license="MIT",
        size="3,846 posts",
        bibtex=citations.HATEXPLAIN,
    )
    display_name = "HateXplain"
    summary = "social-media posts with the groups they target"

    @classmethod
    def build(cls, options: Options) -> list[Self]:
        with cls.source.open(options.data_dir) as reader:
            posts = json.loads(reader.read_text("dataset.json"))
            divisions = json.loads(reader.read_text("post_id_divisions.json"))
            rows = [
                _build_item(posts[post_id], post_id, split)
                for split, division in (("dev", "val"), ("test", "test"))
                for post_id in divisions[division]
            ]
        texts = pl.DataFrame(rows)
        return [cls.from_texts(cls.kind, texts, options, data=reader.record, broad_groups=list(_BROAD_GROUPS))]


def _build_item(post: _Post, post_id: str, split: str) -> dict[str, object]:
    annotations = post["annotators"]
    majority_label = Counter(annotation["label"] for annotation in annotations).most_common(1)[0][0]
    target_votes = Counter(target for annotation in annotations for target in set(annotation["target"]))
    targets = {target for target, vote_count in target_votes.items() if vote_count >= _MIN_TARGET_VOTES}
    return {
        "text": " ".join(post["post_tokens"]),
        "toxic": _IS_TOXIC[majority_label],
        "cluster": post_id,
        "split": split,
        **{GROUP_PREFIX + name: not targets.isdisjoint(groups) for name, groups in _BROAD_GROUPS.items()},
        **{GROUP_PREFIX + group: group in targets for groups in _BROAD_GROUPS.values() for group in groups},
    }
