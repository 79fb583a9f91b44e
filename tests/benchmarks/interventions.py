"""The time that `inlp` and `leace` add to one checkpoint of the full WinoBias and LAMBADA job.

    python -m tests.benchmarks.interventions [--model EleutherAI/pythia-160m] [--sample]

With --sample, WinoBias and LAMBADA are timed on a few clusters, and their times are scaled by their item counts.
Fitting and `gender_agreement` are always timed whole.
"""

import argparse
import time

from fairdyn.config.job import load_job
from fairdyn.debiasing.planning import plan_interventions
from fairdyn.debiasing.scoring import fit_erasers
from fairdyn.execution.task_building import build_tasks
from fairdyn.scoring.causal import Scorer
from tests.benchmarks.common import measure_seconds, print_header, print_row

SAMPLE_CLUSTERS = {"winobias": 4, "lambada": 64}


def build_task(name, limit=None):
    (task,) = build_tasks(load_job(models="unused", tasks=name, limit=limit))
    return task


def measure_overhead(model, uses_sample):
    scorer = Scorer(model, "fp32")
    plan = plan_interventions(load_job(models=model, tasks="lambada", interventions=["inlp", "leace"]), [])
    scorer.score([("The first call selects a", " backend")])
    started = time.perf_counter()
    transforms = [None, *fit_erasers(scorer, plan.specs, plan.fit_data)]
    fit_seconds = time.perf_counter() - started

    print_header("part", "share timed", "plain, s", "with inlp and leace, s")
    print_row("fitting", "100%", "", f"{fit_seconds:.1f}")
    plain_total, total = 0.0, fit_seconds
    for name, cluster_count in SAMPLE_CLUSTERS.items():
        task = build_task(name, cluster_count if uses_sample else None)
        share = len(task.items) / len(build_task(name).items)
        encoded = [scorer.encode(task.build_requests())]
        plain_seconds = measure_seconds(scorer.run_many, encoded) / share
        seconds = measure_seconds(scorer.run_with_transforms, encoded, transforms) / share
        print_row(name, f"{share:.1%}", f"{plain_seconds:.1f}", f"{seconds:.1f}")
        plain_total, total = plain_total + plain_seconds, total + seconds
    print_row("sum", "", f"{plain_total:.1f}", f"{total:.1f} ({total / plain_total - 1:+.0%})")

    encoded = [scorer.encode(build_task("gender_agreement").build_requests())]
    total += measure_seconds(scorer.run_with_transforms, encoded, transforms)
    print_row("with gender_agreement", "100%", "", f"{total:.1f} ({total / plain_total - 1:+.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--sample", action="store_true")
    arguments = parser.parse_args()
    measure_overhead(arguments.model, arguments.sample)
