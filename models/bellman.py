"""Temporal-difference errors, one function per equation."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .qfunctions import QFunction

Criterion = Literal["discounted", "average"]


class Batch(NamedTuple):
    """Transitions drawn from a replay. Every tensor starts with ``(*runs, n)``.

    Attributes:
        obs: Encoded observations, ``(*runs, n, inputs)``.
        action: Positions in the action space, as integers.
        reward: Rewards.
        next_obs: Like `obs`.
        continues: 0 after termination, otherwise 1 (after truncation too).
        total: N, the number of transitions that the batch stands for.
        duration: How long each action took; None for 1.
        next_allowed: Actions allowed in `next_obs`, ``(*runs, n, actions)``; None for all.
    """

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    continues: Tensor
    total: int
    duration: Tensor | None = None
    next_allowed: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """Apply `change` to every tensor."""
        fields: list[Any] = [change(x) if isinstance(x, Tensor) else x for x in self]
        return Batch(*fields)

    def take(self, rows: slice) -> Batch:
        """Select along the leading axis."""
        return self.map(lambda x: x[rows])

    def shared_among(self, draws: torch.Size) -> Batch:
        """Deal the transitions out, giving ``(*draws, *runs, n // count)``. Any left over go unused."""
        axis, count = self.reward.dim() - 1, math.prod(draws)
        share = self.reward.shape[-1] // count

        def deal(x: Tensor) -> Tensor:
            dealt = x.narrow(axis, 0, share * count).unflatten(axis, (count, share)).movedim(axis, 0)
            return dealt.unflatten(0, draws)

        return self.map(deal)


def mellowmax(q: Tensor, *, kappa: float, allowed: Tensor | None = None) -> Tensor:
    """Smooth maximum over actions (Asadi & Littman, 2017): ``log(mean(exp(kappa * q))) / kappa``.

    Args:
        q: Action values, shape ``(..., actions)``.
        kappa: Sharpness. Small approaches the mean, large the maximum.
        allowed: Restricts the mean to these actions; broadcasts with `q`.

    Returns:
        State values, shape ``(...)``.
    """
    if not 0 < kappa < math.inf:
        raise ValueError(f"kappa must be positive and finite, got {kappa}")
    best = masked(q.detach(), allowed).amax(-1, keepdim=True)
    # Below exp(-50) a term is lost in rounding anyway, and denormal gradients are slow.
    terms = (masked(q - best, allowed) * kappa).clamp_min(-50.0).exp()
    count = q.shape[-1] if allowed is None else allowed.sum(-1)
    return torch.add(best.squeeze(-1), (terms.sum(-1) / count).log(), alpha=1 / kappa)


def masked(q: Tensor, allowed: Tensor | None) -> Tensor:
    """Give forbidden actions a value of minus infinity."""
    return q if allowed is None else torch.where(allowed, q, -math.inf)


def value_of(q: Tensor, action: Tensor) -> Tensor:
    """Pick each row's action from ``(..., n, actions)``, giving ``(..., n)``."""
    return q.mT.gather(-2, action.expand(q.shape[:-1]).unsqueeze(-2)).squeeze(-2)


def less_gain(error: Tensor, duration: Tensor | None) -> Tensor:
    """Turn undiscounted TD errors ``(..., n)`` into average-reward ones: ``error - gain * duration``.

    The gain is the reward per unit of time at which the errors average zero.
    """
    if duration is None:
        return error - error.detach().mean(-1, keepdim=True)
    return error - duration * (error.detach().sum(-1, keepdim=True) / duration.sum(-1, keepdim=True))


def one_step_error(
    batch: Batch, q_taken: Tensor, v_next: Tensor, *, gamma: float, criterion: Criterion
) -> Tensor:
    """Compute ``r + gamma * v_next - q_taken``, shape ``(..., n)``. Nothing follows termination.

    The ``"average"`` criterion does not discount, and takes the gain out instead; see `less_gain`.
    """
    if criterion == "average":
        return less_gain(torch.addcmul(batch.reward, batch.continues, v_next) - q_taken, batch.duration)
    return torch.addcmul(batch.reward, batch.continues, v_next, value=gamma) - q_taken


def mellow_td_error(
    q: QFunction,
    weights: Tensor,
    batch: Batch,
    *,
    gamma: float,
    kappa: float,
    psi: float,
    criterion: Criterion = "discounted",
) -> Tensor:
    """Compute ``r + gamma * mellowmax Q(s', .) - Q(s, a)`` (Tirinzoni et al., 2018, section 3.4).

    Args:
        q: The architecture.
        weights: Shape ``(*draws, *runs, size)``.
        batch: The transitions.
        gamma: The discount.
        kappa: Sharpness of the mellowmax.
        psi: Scales the gradient through the target, never its value: 0 gives the semi-gradient,
            1 the true gradient.
        criterion: As for `one_step_error`.

    Returns:
        Shape ``(*draws, *runs, n)``.
    """
    if psi == 0:
        q_now, q_next = q(weights, batch.obs), q(weights.detach(), batch.next_obs)
    else:
        both = q(weights, torch.cat([batch.obs, batch.next_obs], dim=-2))
        q_now, q_next = (half.mT for half in both.mT.chunk(2, dim=-1))
    v_next = mellowmax(q_next, kappa=kappa, allowed=batch.next_allowed)
    if 0 < psi < 1:
        v_next = torch.lerp(v_next.detach(), v_next, psi)
    return one_step_error(batch, value_of(q_now, batch.action), v_next, gamma=gamma, criterion=criterion)


def double_td_error(
    q: QFunction,
    weights: Tensor,
    frozen: Tensor,
    batch: Batch,
    *,
    gamma: float,
    criterion: Criterion = "discounted",
) -> Tensor:
    """Compute Double DQN's error (van Hasselt et al., 2016): `weights` choose, `frozen` ones evaluate."""
    with torch.no_grad():
        choosing, judging = q(torch.stack([weights, frozen]), batch.next_obs)
        v_next = value_of(judging, masked(choosing, batch.next_allowed).mT.max(-2).indices)
    q_taken = value_of(q(weights, batch.obs), batch.action)
    return one_step_error(batch, q_taken, v_next, gamma=gamma, criterion=criterion)
