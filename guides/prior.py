"""A traced prior, restated as the Gaussians that closed-form KL divergences need."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, distributions


@dataclass(frozen=True)
class GaussianParts:
    """A mixture whose components have covariance ``diag(variance) + factor.mT @ factor``.

    Their precision is ``diag(1 / variance) - directions.mT @ directions``. A Gaussian is a mixture
    of one. Any axis of `variance` has length one where it would only repeat itself.

    Attributes:
        log_weights: Shape ``(runs, parts)``.
        locs: Shape ``(runs, parts, size)``.
        variance: Broadcasts with `locs`.
        log_det: Of each covariance, shape ``(runs, parts)``.
        factor: Shape ``(runs, parts, rank, size)``, or None for diagonal covariances.
        directions: Like `factor`.
    """

    log_weights: Tensor
    locs: Tensor
    variance: Tensor
    log_det: Tensor
    factor: Tensor | None = None
    directions: Tensor | None = None

    @classmethod
    def of(cls, prior: distributions.Distribution) -> Self | None:
        """Restate a Gaussian or a mixture of Gaussians over vectors; None for anything else."""
        runs, size = prior.batch_shape.numel(), prior.event_shape.numel()
        logits = None
        if isinstance(prior, distributions.MixtureSameFamily):
            logits, prior = prior.mixture_distribution.logits, prior.component_distribution
        if (moments := _covariance(prior)) is None:
            return None
        variance, factor = moments
        locs = prior.mean.reshape(runs, -1, size)
        parts = locs.shape[1]
        log_weights = (
            locs.new_zeros(runs, 1) if logits is None else logits.reshape(-1, parts).expand(runs, -1)
        )
        variance = variance.expand_as(prior.mean).reshape(runs, parts, size)
        log_det = variance.log().sum(-1)
        for axis in (1, 2):
            if not variance.requires_grad and (variance == variance.narrow(axis, 0, 1)).all():
                variance = variance.narrow(axis, 0, 1).clone()
        if factor is None:
            return cls(log_weights, locs, variance, log_det)
        factor = factor.mT.reshape(runs, parts, -1, size)
        # Woodbury's identity, in float64 because the factor can dwarf the diagonal.
        scaled = factor.double() / variance.unsqueeze(-2)
        identity = torch.eye(factor.shape[-2], device=locs.device)
        root = torch.linalg.cholesky(scaled @ factor.double().mT + identity)
        directions = torch.linalg.solve_triangular(root, scaled, upper=False).to(locs.dtype).contiguous()
        log_det = log_det + 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1).to(locs.dtype)
        return cls(log_weights, locs, variance, log_det, factor, directions)


def centre_and_spread(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate a Gaussian's mean and deviation along the first axis by quantiles, which heavy tails spare."""
    ranks = [round(level * (len(draws) - 1)) for level in (0.1587, 0.5, 0.8413)]
    low, middle, high = draws.sort(0).values[ranks]
    return middle, (high - low) / 2


def _covariance(gaussian: distributions.Distribution) -> tuple[Tensor, Tensor | None] | None:
    """Split a Gaussian's covariance into a diagonal and a factor ``(..., size, rank)``."""
    if isinstance(gaussian, distributions.Independent) and isinstance(
        gaussian.base_dist, distributions.Normal
    ):
        return gaussian.variance, None
    if isinstance(gaussian, distributions.LowRankMultivariateNormal):
        return gaussian.cov_diag, gaussian.cov_factor
    if isinstance(gaussian, distributions.MultivariateNormal):
        covariance = gaussian.covariance_matrix.double()
        floor = torch.linalg.eigvalsh(covariance.detach())[..., :1] / 2
        rest = covariance - torch.diag_embed(floor.expand(covariance.shape[:-1]))
        return floor.to(gaussian.loc), torch.linalg.cholesky(rest).to(gaussian.loc)
    return None
