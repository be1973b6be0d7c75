"""The upper bound of Hershey and Olsen (2007) on the KL divergence between two mixtures."""

import torch
from torch import Tensor


def mixture_kl_bound(pairwise: Tensor, log_a: Tensor, log_b: Tensor, *, tighten: int) -> Tensor:
    """Compute ``sum_ij phi_ij * (KL_ij + log(phi_ij / chi_ij))``, which is at least ``KL(q || p)``.

    This holds for any `phi` whose rows sum to `a` and any `chi` whose columns sum to `b`. Both
    start as the product of `a` and `b`, and carry no gradient.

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
