"""Coverage and width of 95% intervals in seeded simulations.

python -m tests.benchmarks.intervals [STUDY_COUNT]
"""

import sys
from itertools import product

import numpy as np

from tests.support import simulated_rates as rates

SEED = 2030


def print_summary(label, coverages):
    """Print one row for a grid of settings. Widths are compared where the bootstrap t interval covers 93%."""
    actual = [coverage.actual for coverage in coverages]
    bootstrap = [coverage.bootstrap for coverage in coverages]
    ratios = [coverage.width_ratio for coverage in coverages if coverage.bootstrap >= 0.93]
    widths = f"{np.median(ratios):.2f}, {max(ratios):.2f}" if ratios else ""
    cells = label, len(coverages), f"{min(actual):.1%}, {np.median(actual):.1%}", f"{min(bootstrap):.0%}", widths
    print("|", " | ".join(map(str, cells)), f"| {sum(ratio > 1.3 for ratio in ratios)} of {len(ratios)} |", flush=True)


def list_group_patterns(group_count):
    """Return the relative effects when one group, every other group, or all groups by degrees are biased."""
    return np.eye(group_count)[0], np.arange(group_count) % 2, np.linspace(0, 1, group_count)


def main(study_count):
    rng = np.random.default_rng(SEED)
    print("| quantity | settings | coverage: least, median | bootstrap t: least | width: median, most | over 1.3x |")
    settings = product((0.01, 0.03, 0.1, 0.3, 0.5), (20, 35, 100, 1000))
    print_summary("rate", [rates.simulate_rate(rng, *setting, study_count) for setting in settings])
    settings = product((0.01, 0.1, 0.4), (20, 100), (10,), (0.05, 0.3))
    print_summary("clustered rate", [rates.simulate_clustered_rate(rng, *setting, study_count) for setting in settings])

    rate_pairs = (0.01, 0.01), (0.05, 0.05), (0.1, 0.02), (0.4, 0.4), (0.7, 0.4)
    for label, metric in (
        ("difference of rates", rates.RATE_GAP),
        ("absolute difference of rates", rates.define_spread(2)),
        ("ratio of rates", rates.RATE_RATIO),
    ):
        settings = product(rate_pairs, ((20, 20), (24, 1000), (300, 300)))
        print_summary(label, [rates.simulate_group_rates(rng, metric, *setting, study_count) for setting in settings])

    for group_count in (2, 7, 20):
        patterns = list_group_patterns(group_count)
        for label, simulate, sizes, effects in (
            ("spread", rates.simulate_spread, (80,), (0.15, 0.5, 2.0)),
            ("equalized odds", rates.simulate_equalized_odds, (20, 150), (0.08, 0.5)),
        ):
            for kind, true_effects in (
                ("fair", [np.zeros(group_count)]),
                ("biased", [effect * pattern for effect, pattern in product(effects, patterns)]),
            ):
                coverages = [simulate(rng, *setting, study_count) for setting in product(true_effects, sizes)]
                print_summary(f"{label}, {group_count} groups, {kind}", coverages)

    print("\n| variance comes from | correlation of neighbors | intervals | bands |")
    for (label, deviations), autocorrelation in product(
        {"families": (1, 0.01), "both": (1, 0.16), "seeds": (0.3, 1)}.items(), (0.0, 0.9)
    ):
        intervals, bands = rates.simulate_crossed_coverage(rng, *deviations, autocorrelation, study_count)
        print(f"| {label} | {autocorrelation} | {intervals:.1%} | {bands:.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
