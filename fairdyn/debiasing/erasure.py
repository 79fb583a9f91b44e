"""INLP (Ravfogel et al. 2020) and LEACE (Belrose et al. 2023): affine maps that erase an attribute from states."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fairdyn.core.errors import CheckpointError

# Components below this share of the largest variance are fp32 rounding noise, as along LayerNorm's constant axis.
_MIN_RELATIVE_VARIANCE = 1e-10
# The ridge penalty of INLP's classifier, as a multiple of the mean variance of a coordinate.
_INLP_RIDGE = 0.1
# INLP stops below this correlation of its classifier's output with the labels: an accuracy of 0.504 for two classes.
_CHANCE_CORRELATION = 0.01


@dataclass(frozen=True, eq=False)
class Eraser:
    """The affine map `hidden - (hidden - mean) @ readout @ update.T`.

    Attributes:
        mean: The mean of the fitting states [hidden_size], which the map leaves unchanged.
        readout: The directions that measure the attribute [hidden_size, rank].
        update: The directions along which it is subtracted [hidden_size, rank].
    """

    mean: Tensor
    readout: Tensor
    update: Tensor

    @property
    def rank(self) -> int:
        return self.readout.shape[1]

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return `hidden` [..., hidden_size] with the attribute erased, in its own dtype."""
        mean, readout, update = (tensor.to(hidden) for tensor in (self.mean, self.readout, self.update))
        return hidden - (hidden - mean) @ readout @ update.T


@dataclass(frozen=True, eq=False)
class StateStatistics:
    """First and second moments of labelled states, in float64 and in the basis of their principal components.

    Both methods are diagonal solves in this basis, so all variants of a checkpoint share one decomposition.

    Attributes:
        mean: The mean state [hidden_size].
        components: The principal components with non-zero variance [hidden_size, rank].
        variances: The variance along each component [rank].
        cross_covariance: The covariance of each component with whitened class indicators [rank, class_count - 1].
    """

    mean: Tensor
    components: Tensor
    variances: Tensor
    cross_covariance: Tensor

    @property
    def mean_variance(self) -> Tensor:
        return self.variances.sum() / len(self.mean)

    @classmethod
    def from_states(cls, states: Tensor, labels: Tensor) -> Self:
        """Compute the statistics of `states` [n, hidden_size] with the class indices `labels` [n]."""
        if not states.isfinite().all():
            raise CheckpointError("the hidden states on the fit corpus are not finite")
        mean = states.double().mean(0)
        normalizer = (len(states) - 1) ** 0.5
        centered = (states.double() - mean) / normalizer
        components, variances = _compute_principal_components(centered)
        indicators = torch.nn.functional.one_hot(labels.to(states.device)).double()[:, 1:]
        whitened_indicators = torch.linalg.qr(indicators - indicators.mean(0)).Q
        return cls(mean, components, variances, components.T @ (centered.T @ whitened_indicators))

    def build_eraser(self, readout: Tensor, update: Tensor) -> Eraser:
        """Return the eraser whose directions are `readout` and `update` in the basis of the components."""
        return Eraser(self.mean, self.components @ readout, self.components @ update)


def _compute_principal_components(centered: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvectors and non-zero eigenvalues of `centered.T @ centered`, from the smaller Gram matrix."""
    is_wide = centered.shape[0] < centered.shape[1]
    variances, vectors = torch.linalg.eigh(centered @ centered.T if is_wide else centered.T @ centered)
    is_kept = variances > variances[-1] * _MIN_RELATIVE_VARIANCE
    variances, vectors = variances[is_kept], vectors[:, is_kept]
    return (centered.T @ vectors / variances.sqrt() if is_wide else vectors), variances


def fit_leace(statistics: StateStatistics, shrinkage: float) -> Eraser:
    """Return the least-squares eraser under the covariance `(1 - shrinkage) * S + shrinkage * mean_variance * I`.

    Every `shrinkage` makes the class means equal. At 1, the map is the orthogonal projection of their differences.
    """
    scale = ((1 - shrinkage) * statistics.variances + shrinkage * statistics.mean_variance).sqrt()[:, None]
    basis, singular_values, _ = torch.linalg.svd(statistics.cross_covariance / scale, full_matrices=False)
    basis = basis[:, singular_values**2 > _MIN_RELATIVE_VARIANCE]
    return statistics.build_eraser(basis / scale, basis * scale)


def fit_inlp(statistics: StateStatistics, max_directions: int | None = None) -> Eraser:
    """Fit a linear classifier, project out its direction around the mean, and repeat.

    The classifier is ridge regression on the class indicators. Its closed form is a smooth function of the states,
    so an export reproduces the directions of a sweep. With more than two classes, an iteration removes the most
    predictive direction. Iteration ends after `max_directions`, or earlier once the classifier is at chance.
    """
    rank = len(statistics.variances)
    scale = (statistics.variances + _INLP_RIDGE * statistics.mean_variance).sqrt()[:, None]
    directions = statistics.cross_covariance[:, :0]
    for _ in range(min(max_directions or rank, rank)):
        # A classifier on projected states is one whose weights are orthogonal to the removed directions.
        constraints = torch.linalg.qr(directions / scale).Q
        whitened_weights = _project_out(statistics.cross_covariance / scale, constraints)
        basis, correlations, _ = torch.linalg.svd(whitened_weights, full_matrices=False)
        if correlations[0] < _CHANCE_CORRELATION:
            break
        direction = _project_out(basis[:, :1] / scale, directions)
        directions = torch.cat([directions, direction / direction.norm()], dim=1)
    return statistics.build_eraser(directions, directions)


def _project_out(vectors: Tensor, orthonormal_basis: Tensor) -> Tensor:
    return vectors - orthonormal_basis @ (orthonormal_basis.T @ vectors)
