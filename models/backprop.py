"""Gradients of squared TD errors in closed form, for linear functions and ReLU networks.

They equal what autograd gives for `bellman`'s errors, with a fraction of its operations and passes
over memory. Activations are ``(groups * draws, units, n)`` throughout, as in `MLP.activations`.
"""

import math
from typing import TypeGuard

import torch
from torch import Tensor

from .bellman import Batch, Criterion, less_gain, masked, one_step_error
from .qfunctions import MLP, Layers, QFunction

CACHED_NUMBERS = 2**19
"""On a CPU, runs go through the network in blocks of about this many activations."""
FEW_PRODUCTS, MANY_ACTIVATIONS = 16, 2**15
"""`_shallow_gradient` pays up to this many inputs times actions, and from this many activations."""


def has_closed_form(q: QFunction) -> TypeGuard[MLP]:
    """Say whether this module can differentiate `q`."""
    return type(q) is MLP and (q.activation == "relu" or not q.hidden)


def mellow_td_gradient(
    q: MLP, weights: Tensor, batch: Batch, *, gamma: float, kappa: float, psi: float, criterion: Criterion
) -> tuple[Tensor, Tensor]:
    """Compute `mellow_td_error`, and the gradient of half its sum of squares.

    Args:
        q: The architecture.
        weights: Shape ``(groups, draws, size)``.
        batch: Transitions ``(groups, n)``, shared by each group's draws.
        gamma: The discount.
        kappa: Sharpness of the mellowmax.
        psi: Scales the gradient through the target.
        criterion: As for `one_step_error`.

    Returns:
        Errors ``(groups, draws, n)``, and a gradient like `weights`.
    """
    (groups, draws, _), n = weights.shape, batch.reward.shape[-1]
    block = max(CACHED_NUMBERS // (2 * n * (q.features.size + draws * (sum(q.hidden) + q.actions))), 1)
    if block < groups and weights.is_cpu:
        block = math.ceil(groups / math.ceil(groups / block))
        pieces = [
            mellow_td_gradient(
                q, weights[rows], batch.take(rows), gamma=gamma, kappa=kappa, psi=psi, criterion=criterion
            )
            for rows in (slice(start, start + block) for start in range(0, groups, block))
        ]
        errors, gradients = zip(*pieces, strict=True)
        return torch.cat(errors), torch.cat(gradients)

    layers = q.layers(weights)
    *activations, values = q.activations(layers, _both_inputs(q, batch))
    q_now, q_next = values.view(groups, draws, q.actions, 2, n).unbind(-2)
    log_count: float | Tensor = math.log(q.actions)
    if batch.next_allowed is not None:
        allowed = batch.next_allowed.mT.unsqueeze(1)
        q_next, log_count = masked(q_next, allowed), allowed.sum(-2, keepdim=True).to(values.dtype).log()
    best = q_next.amax(-2, keepdim=True)
    terms = (q_next - best).mul_(kappa).clamp_min_(-50.0).exp_()
    total = terms.sum(-2, keepdim=True)
    v_next = best.add_(total.log().sub_(log_count), alpha=1 / kappa)
    taken, continues = _taken(q, batch, values).unsqueeze(1), batch.continues.view(groups, 1, 1, n)
    gamma = 1.0 if criterion == "average" else gamma
    error = torch.addcmul(batch.reward.view(groups, 1, 1, n), continues, v_next, value=gamma)
    error.sub_((q_now * taken).sum(-2, keepdim=True))
    if criterion == "average":
        error = less_gain(error, None if batch.duration is None else batch.duration.view(groups, 1, 1, n))

    slope = taken.neg_() * error
    if psi:
        slope = torch.cat([slope, terms.mul_((error * continues).mul_(gamma * psi).div_(total))], dim=-1)
    gradient = _gradient(q, layers, activations, slope.view(groups * draws, q.actions, -1))
    return error.view(groups, draws, n), gradient.view(groups, draws, -1)


def double_td_gradient(
    q: MLP, layers: Layers, frozen: Layers, batch: Batch, *, gamma: float, criterion: Criterion
) -> tuple[Tensor, Tensor]:
    """Compute `double_td_error` ``(runs, n)``, and the gradient of half its sum of squares."""
    n = batch.reward.shape[-1]
    *activations, values = q.activations(layers, _both_inputs(q, batch))
    judging = q.activations(frozen, activations[0].narrow(-1, n, n))[-1]
    q_now, choosing = values.chunk(2, dim=-1)
    if batch.next_allowed is not None:
        choosing = masked(choosing, batch.next_allowed.mT)
    v_next = judging.gather(1, choosing.max(1, keepdim=True).indices).squeeze(1)
    taken = _taken(q, batch, values)
    error = one_step_error(batch, (q_now * taken).sum(1), v_next, gamma=gamma, criterion=criterion)
    return error, _gradient(q, layers, activations, taken.mul_(error.neg().unsqueeze(1)))


def _both_inputs(q: MLP, batch: Batch) -> Tensor:
    """Give the features of the states and then of the next states, ``(groups, features, 2 * n)``."""
    return q.features(torch.cat([batch.obs.mT, batch.next_obs.mT], dim=-1).mT).mT


def _taken(q: MLP, batch: Batch, like: Tensor) -> Tensor:
    """Mark the actions taken with ones, ``(groups, actions, n)``."""
    groups, n = batch.action.shape
    return like.new_zeros(groups, q.actions, n).scatter_(1, batch.action.unsqueeze(1), 1.0)


def _gradient(q: MLP, layers: Layers, activations: list[Tensor], slope: Tensor) -> Tensor:
    """Pull a slope in the first values ``(count, actions, n)`` back to the weights ``(count, size)``."""
    count, _, n = slope.shape
    if n < activations[0].shape[-1]:
        activations = [x.narrow(-1, 0, n) for x in activations]
    shallow = len(q.hidden) == 1 and q.bias and q.actions * (q.features.size + 1) <= FEW_PRODUCTS
    if shallow and activations[1].numel() >= MANY_ACTIVATIONS:
        return _shallow_gradient(layers, activations, slope)
    pieces = []
    for layer in reversed(range(len(layers))):
        x = activations[layer]
        if q.bias:
            pieces.append(slope.sum(-1))
        pieces.append(torch.bmm(slope if layer else slope.view(x.shape[0], -1, n), x.mT).view(count, -1))
        if layer:
            slope = torch.ops.aten.threshold_backward.default(torch.bmm(layers[layer][0].mT, slope), x, 0)
    return torch.cat(pieces[::-1], dim=-1)


def _shallow_gradient(layers: Layers, activations: list[Tensor], slope: Tensor) -> Tensor:
    """Do the same for one hidden layer, which this overwrites, in two passes over it instead of five.

    Given which units are active, the values are bilinear in the two layers. So both gradients follow
    from one sum per unit, action and input: of the slope times the input, where the unit is active.
    """
    ((first, bias), (second, _)), (x, hidden) = layers, activations
    (count, actions, n), groups, units = slope.shape, x.shape[0], hidden.shape[1]
    assert bias is not None
    x = torch.nn.functional.pad(x, (0, 0, 0, 1), value=1.0)
    products = slope.view(groups, -1, 1, n) * x.unsqueeze(1)
    sums = torch.bmm(products.view(count, -1, n), hidden.gt_(0).mT).view(count, actions, -1, units)
    inner = (sums * second.unsqueeze(2)).sum(1)
    outer = (sums * torch.cat([first, bias], dim=-1).view(count, 1, units, -1).mT).sum(2)
    return torch.cat([inner[:, :-1].mT.flatten(1), inner[:, -1], outer.flatten(1), slope.sum(-1)], dim=-1)
