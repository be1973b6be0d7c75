"""How far a task is from the sources, in the two forms of Theorem 2 of Tirinzoni et al. (2018)."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_vt.models import gaussian_prior
from pyro_vt.theory.mdp import Array


def gaussian_distance(
    target: ArrayLike | Tensor, sources: ArrayLike | Tensor, *, jitter: float = 1e-4, squared: bool = False
) -> Array:
    """Compute the Mahalanobis distance from a task's weights to the mean of GVT's prior.

    Args:
        target: The task's optimal weights, shape ``(..., size)``.
        sources: The sources' weights, shape ``(..., sources, size)``. Leading axes broadcast.
        jitter: What the prior adds to each variance.
        squared: Give the square, which is what enters the KL divergence. The theorem prints the norm.

    Returns:
        Shape ``(...)``.
    """
    weights, known = _checked(target, sources, "jitter", jitter)
    prior = gaussian_prior(known, jitter=jitter)
    square = 2 * (prior.log_prob(prior.mean) - prior.log_prob(weights)).clamp_min(0)
    return (square if squared else square.sqrt()).numpy()[()]


def softmin_distance(
    target: ArrayLike | Tensor, sources: ArrayLike | Tensor, *, bandwidth: float = 1e-5, squared: bool = False
) -> Array:
    """Compute the smoothed distance to the nearest source that governs MGVT (the paper's equation 5).

    With ``d_j`` the Euclidean distance to source ``j``, it is
    ``sum_j softmax(-d / (2 bandwidth))_j d_j / bandwidth``.

    Args:
        target: The task's optimal weights, shape ``(..., size)``.
        sources: The sources' weights, shape ``(..., sources, size)``. Leading axes broadcast.
        bandwidth: The variance of each of the prior's components.
        squared: Square each ``d_j``, as the KL divergence does. The theorem prints the norm.

    Returns:
        Shape ``(...)``.
    """
    weights, known = _checked(target, sources, "bandwidth", bandwidth)
    squares = (weights.unsqueeze(-2) - known).square().sum(-1)
    scaled = (squares if squared else squares.sqrt()) / bandwidth
    return ((-scaled / 2).softmax(-1) * scaled).sum(-1).numpy()[()]


def _checked(target: object, sources: object, name: str, variance: float) -> tuple[Tensor, Tensor]:
    """Return both as float64 tensors, refusing arguments that have no distance."""
    weights, known = (
        torch.from_numpy(np.array(x.detach().cpu().numpy() if isinstance(x, Tensor) else x, dtype=np.float64))
        for x in (target, sources)
    )
    if known.dim() < 2 or not known.numel() or weights.shape[-1:] != known.shape[-1:]:
        raise ValueError(
            "target must have shape (..., size) and sources (..., sources, size), with at least one source; "
            f"got {tuple(weights.shape)} and {tuple(known.shape)}"
        )
    np.broadcast_shapes(weights.shape[:-1], known.shape[:-2])
    if not (weights.isfinite().all() and known.isfinite().all()):
        raise ValueError("target and sources must hold finite weights")
    if not 0 < variance < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {variance}")
    return weights, known
