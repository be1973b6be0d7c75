"""Handing the correction over to a network, which leaves the linear part free for what is new."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_vt.algorithms.optim import Adam
from pyro_vt.models import CorrectedQ, Stretch, value_of

UPDATES, BATCH, STEP_SIZE = 200, 128, 3e-3


def hand_over(q: CorrectedQ, stretch: Stretch, wanted: Tensor, generators: Sequence[torch.Generator]) -> None:
    """Teach each run's network the values `wanted` ``(runs, n)`` for the actions taken."""
    network, (runs, count) = q.network, wanted.shape
    outputs = network.actions * (network.hidden[-1] + 1)
    if q.network_weights is None:
        q.network_weights = network.initial(torch.Generator().manual_seed(0)).to(wanted).repeat(runs, 1)
        first = q.network_weights[:, : q.width * network.hidden[0]]
        first *= q.width**0.5  # The features have unit length, not unit entries.
        q.network_weights[:, -outputs:] = 0
    size = wanted.double().square().mean(-1, keepdim=True).sqrt().to(wanted).clamp_min(1e-20)
    units = torch.ones_like(q.network_weights)
    units[:, -outputs:] = size
    weights, wanted = (q.network_weights / units).requires_grad_(), wanted / size

    each_run, adam = torch.arange(runs, device=wanted.device).unsqueeze(-1), Adam(weights, STEP_SIZE)
    draws = [torch.randint(count, (UPDATES, BATCH), generator=g, device=wanted.device) for g in generators]
    with torch.enable_grad():
        for update, rows in enumerate(torch.stack(draws, dim=1)):
            values = q.learned(weights, stretch.features[each_run, rows])
            error = value_of(values, stretch.action.gather(1, rows)) - wanted.gather(1, rows)
            adam.lr = STEP_SIZE * min(2 * (1 - update / UPDATES), 1)
            adam.step(torch.autograd.grad(error.square().mean(-1).sum(), weights)[0])
    q.network_weights = weights.detach() * units
