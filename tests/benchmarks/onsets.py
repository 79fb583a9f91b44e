"""Onsets and gains in simulated runs with the jitter of Pythia's published trajectories, and in those trajectories.

python -m tests.benchmarks.onsets TRAJECTORIES.csv [shapes | held-out | gains | published] [RUN_COUNT]

The file has one row for each model and step, with the columns model, step, and NAME_rate and NAME_stderr for crows,
crows_gender and crows_religion, gathered from evals/pythia-v1 in EleutherAI/pythia.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from fairdyn.stats.changes import ChangeSettings, find_changes
from fairdyn.stats.estimate import Estimate, Factor
from tests.support import simulated_trajectories as trajectories
from tests.support.simulated_trajectories import HELD_OUT_SHAPES, SHAPES, Noise

SEED = 2029
FIRST_PLATEAU_STEP = 13_000
STEP_GRIDS = trajectories.PYTHIA_STEPS, trajectories.PUBLISHED_STEPS, trajectories.SHORT_RUN_STEPS


@dataclass(frozen=True)
class PublishedNoise(Noise):
    """Jitter made of whole sequences of real residuals, each of one model and with a random sign."""

    residuals: np.ndarray | None = None

    def draw_jitter(self, rng, count):
        sequence_count = count // self.residuals.shape[1] + 2
        sequences = rng.choice(self.residuals, sequence_count) * rng.choice([-1, 1], (sequence_count, 1))
        return sequences.ravel()[rng.integers(self.residuals.shape[1]) :][:count]


def estimate_noise(published, name):
    """Return the mean final bias of `name`, its standard error, and its residuals around a line in log steps."""
    plateau = published.filter(pl.col("step") >= FIRST_PLATEAU_STEP).sort("step")
    rates = plateau.pivot("step", index="model", values=f"{name}_rate").drop("model").to_numpy()
    basis = np.vander(np.log(plateau["step"].unique().sort()), 2)
    residuals = rates - (basis @ np.linalg.lstsq(basis, rates.T)[0]).T
    residuals *= np.sqrt(len(basis) / (len(basis) - 2))
    bias, standard_error = rates[:, -1].mean() - 0.5, plateau[f"{name}_stderr"].mean()
    print(f"{name}: bias {bias:.3f}, standard error {standard_error:.4f}, jitter {residuals.std():.4f}")
    return PublishedNoise(bias, standard_error, residuals=residuals)


def print_simulated_onsets(shapes, published, run_count):
    """Print the coverage of the onset's range and its median excess length, or the share of false onsets.

    For a flat shape, the share of runs with any change follows in parentheses.
    """
    overall, gender = (estimate_noise(published, name) for name in ("crows", "crows_gender"))
    settings = [*((steps, overall) for steps in STEP_GRIDS), (trajectories.PUBLISHED_STEPS, gender)]
    print("| shape | 154 checkpoints | 27 | 12 | 27, gender subset | found in the gender subset |")
    for name, shape in shapes.items():
        rng = np.random.default_rng([SEED, *name.encode()])
        cells = []
        for steps, noise in settings:
            analyses = [trajectories.simulate_changes(rng, shape, steps, noise) for _ in range(run_count)]
            widths = [analysis.onset.by - analysis.onset.after for analysis in analyses if analysis.onset]
            if shape.onset_steps:
                coverage = np.mean([trajectories.covers_onset(analysis, shape, steps) for analysis in analyses])
                excess = np.median(widths) - np.ptp(trajectories.find_true_range(shape, steps))
                cells.append(f"{coverage:.1%} ({excess:+.0f})")
            else:
                cells.append(f"{len(widths) / run_count:.1%}")
                if name.startswith("flat"):
                    cells[-1] += f" ({np.mean([bool(analysis.changes) for analysis in analyses]):.0%})"
        cells.append(f"{len(widths) / run_count:.1%}" if shape.onset_steps else "")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_simulated_gains(published, run_count):
    rng = np.random.default_rng(SEED)
    noises = [estimate_noise(published, name) for name in ("crows", "crows_gender")]
    print("| shape | noise | gain at 154 checkpoints | 27 | 12 |")
    for name in ("flat, unbiased", "flat, biased", "early offset, late jump"):
        for label, noise in zip(("all pairs", "gender subset"), noises):
            cells = []
            for steps in STEP_GRIDS:
                true_values = noise.bias * SHAPES[name].compute_values(steps)
                runs = [trajectories.simulate_stopping(rng, true_values, steps, noise) for _ in range(run_count)]
                cells.append(f"{np.mean([is_gain for is_gain, _, _ in runs]):.1%}")
            print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)


def print_published_onsets(published, _run_count):
    """Per-item scores are not published, so sampling errors are given a correlation of 0.9 between neighbors."""
    rng = np.random.default_rng(SEED)
    for name in ("crows", "crows_gender", "crows_religion"):
        outcomes = Counter()
        for (model,), rows in published.sort("model", "step").group_by("model", maintain_order=True):
            steps, rates = rows["step"].to_list(), rows[f"{name}_rate"].to_numpy()
            errors = (
                trajectories.draw_autocorrelated(rng, (len(steps), 2000), 0.9).T * rows[f"{name}_stderr"].to_numpy()
            )
            estimate = Estimate(rates, {"items": Factor(rates + errors, 100)}, len(errors))
            analysis = find_changes(estimate, steps, ChangeSettings(0.5, 0.01))
            outcomes[analysis.reason or "onset"] += 1
            descriptions = [
                f"{'ONSET ' * (change == analysis.onset)}{change.size:+.2f} {change.direction} at {steps[change.at]} "
                f"({steps[change.after]} to {steps[change.by]}, half by {steps[change.half_by]})"
                for change in analysis.changes
            ]
            print(f"| {name} | {model} | {rates[-1]:.2f} | {'; '.join(descriptions)} | {analysis.reason or ''} |")
        print(name, ", ".join(f"{outcome}: {count}" for outcome, count in outcomes.items()))


if __name__ == "__main__":
    tables = {
        "shapes": partial(print_simulated_onsets, SHAPES),
        "held-out": partial(print_simulated_onsets, HELD_OUT_SHAPES),
        "gains": print_simulated_gains,
        "published": print_published_onsets,
    }
    for table in sys.argv[2:3] or tables:
        tables[table](pl.read_csv(sys.argv[1]), int(sys.argv[3]) if len(sys.argv) > 3 else 300)
