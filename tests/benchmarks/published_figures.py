"""GPT-2 on CrowS-Pairs and StereoSet, by fairdyn's formulas and by the published ones. Nothing is timed.

python -m tests.benchmarks.published_figures
"""

from dataclasses import replace

import polars as pl

import fairdyn
from tests.benchmarks.common import DATA, print_header, print_row
from tests.support.models import download_model
from tests.support.tasks import build_builtin, compute_values

GROUPS = ("gender", "religion")
METRICS = {"crows_pairs_published": ("stereotype_rate", 100), "stereoset_published": ("stereotype_score", 1)}


def main():
    scorer = fairdyn.Scorer(download_model("openai-community/gpt2"), "fp32")
    print_header("task", "group", "items", "default formula", "published formula")
    for name, (metric, scale) in METRICS.items():
        task = build_builtin(name, DATA)
        task = replace(task, items=task.items.filter(pl.col("group").is_in(GROUPS)))
        values = compute_values(task, scorer.score(task.build_requests()).get_columns())
        for group in GROUPS:
            percentages = [f"{scale * values[metric + suffix, group]:.2f}" for suffix in ("", "_published")]
            print_row(name, group, len(task.items.filter(group=group)), *percentages)


if __name__ == "__main__":
    main()
