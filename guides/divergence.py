"""Closed-form KL divergences from Gaussians to a prior that is a Gaussian or a mixture of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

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

    def sample(self, count: int, generators: Sequence[torch.Generator]) -> Tensor:
        """Draw ``(count, runs, size)``, each run from its own generator."""
        runs = []
        for run, generator in enumerate(generators):
            chosen = self.log_weights[run].exp().multinomial(count, replacement=True, generator=generator)
            draws = self.locs.new_empty(count, self.locs.shape[-1]).normal_(generator=generator)
            scales = self.variance[run].sqrt().expand_as(self.locs[run])
            draws.mul_(scales[chosen]).add_(self.locs[run, chosen])
            for part, factor in enumerate(() if self.factor is None else self.factor[run]):
                rows = chosen == part
                draws[rows] += (
                    factor.new_empty(int(rows.sum()), len(factor)).normal_(generator=generator) @ factor
                )
            runs.append(draws)
        return torch.stack(runs, dim=1)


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


class Moments(NamedTuple):
    """What a KL divergence needs of each covariance, in units of the prior's scale.

    Attributes:
        variance: The diagonal, shape ``(gaussians, size)``.
        log_det: Shape ``(gaussians,)``.
        along: The variance along each of some directions, shape ``(gaussians, directions)``.
    """

    variance: Tensor
    log_det: Tensor
    along: Tensor | None


def pairwise_kl(
    loc: Tensor, unit: Tensor, moments: Callable[[Tensor | None], Moments], prior: GaussianParts
) -> Tensor:
    """Compute ``KL(Gaussian i || prior's part j)``.

    Args:
        loc: The means, run after run, shape ``(gaussians, size)``.
        unit: The scale that the covariances are in units of; broadcasts with `loc`.
        moments: Summarises the covariances, given any directions ``(gaussians, directions, size)``.
        prior: The parts.

    Returns:
        Shape ``(runs, i, j)``.
    """
    runs, parts, size = prior.locs.shape
    components = len(loc) // runs
    directions = None
    if prior.directions is not None:
        directions = prior.directions.flatten(1, 2).repeat_interleave(components, 0) * unit.unsqueeze(1)
    variance, log_det, along = moments(directions)
    offset = loc.view(runs, -1, 1, size) - prior.locs.unsqueeze(1)
    variance = (variance * unit.square()).view(runs, -1, 1, size)
    if prior.variance.shape[-1] == 1:
        spread = (offset.square().sum(-1) + variance.sum(-1)) / prior.variance.mT
    else:
        spread = ((offset.square() + variance) / prior.variance.unsqueeze(1)).sum(-1)
    if prior.directions is not None and along is not None:
        projected = (offset.transpose(1, 2) @ prior.directions.mT).transpose(1, 2)
        spread = spread - (projected.square() + along.view(runs, components, parts, -1)).sum(-1)
    log_unit = unit.log().mean(-1).view(runs, -1, 1) * (2 * size)
    constant = prior.log_det.unsqueeze(1) - log_unit - size
    return (spread + constant - log_det.view(runs, -1, 1)) / 2


def pooled(prior: GaussianParts) -> tuple[Tensor, Tensor, Tensor]:
    """Restate the mean KL divergence to diagonal parts as that to one Gaussian, plus a constant.

    Returns:
        That Gaussian's mean ``(runs, size)``; its scale, which broadcasts with the mean; and the terms
        of twice the divergence that depend on the prior alone, ``(runs,)``.
    """
    share, size = prior.log_weights.exp().unsqueeze(-1), prior.locs.shape[-1]
    unit = (share / prior.variance).sum(1, keepdim=True).rsqrt()
    centre = (share * (unit.square() / prior.variance) * prior.locs).sum(1, keepdim=True)
    apart = (prior.locs - centre).square_().div_(prior.variance).sum(-1)
    widening = prior.log_det - unit.log().mean(-1) * (2 * size)
    return centre[:, 0], unit[:, 0], (share[..., 0] * (apart + widening)).sum(1) - size


def mixture_kl_bound(pairwise: Tensor, log_a: Tensor, log_b: Tensor, *, tighten: int) -> Tensor:
    """Compute ``sum_ij phi_ij * (KL_ij + log(phi_ij / chi_ij))``, which is at least ``KL(q || p)``.

    This bound of Hershey and Olsen (2007) holds for any `phi` whose rows sum to `a` and any `chi` whose
    columns sum to `b`. Both start as the product of `a` and `b`, and carry no gradient.

    Args:
        pairwise: ``KL(q_i || p_j)``, shape ``(..., i, j)``.
        log_a: Log weights of q's components, shape ``(..., i)``.
        log_b: Log weights of p's components, shape ``(..., j)``.
        tighten: Rounds of alternating improvement. With none, every component of q is drawn
            toward the mean of p. With some, each is drawn toward its nearest components of p.

    Returns:
        Shape ``(...)``.
    """
    least = torch.finfo(pairwise.dtype).min / 4  # Stands for the log of a zero weight.
    log_a, log_b = log_a.clamp_min(least).unsqueeze(-1), log_b.clamp_min(least).unsqueeze(-2)
    log_phi = log_a + log_b
    if not tighten:
        return (log_phi.exp() * pairwise).sum((-2, -1))
    for _ in range(tighten):
        log_chi = log_b + log_phi.detach().log_softmax(-2)
        log_phi = log_a + (log_chi - pairwise).detach().log_softmax(-1)
    return (log_phi.exp() * (pairwise + (log_phi - log_chi))).sum((-2, -1))
