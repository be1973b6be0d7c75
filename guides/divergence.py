"""Closed-form KL divergences from Gaussians to the parts of a prior."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .prior import GaussianParts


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
