"""Handing over to a network what the linear correction has no capacity for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_vt.inference.adam import Adam
from pyro_vt.models import CorrectedQ, Stretch, value_of

UPDATES, BATCH, STEP_SIZE = 200, 128, 3e-3
HELD_OUT, SPAN = 8, 32
"""One in this many spans of this many consecutive transitions judges the network, and does not train it."""
ENOUGH = 0.95
"""The network changes only if that cuts the held-out squared error to this share."""


def hand_over(
    q: CorrectedQ, stretch: Stretch, residual: Tensor, generators: Sequence[torch.Generator], oldest: int = 0
) -> None:
    """Teach each run's network the `residual` ``(runs, n)`` of its targets, if there is a pattern in it.

    The transitions run from the row `oldest` round to the one before it.
    """
    network, runs = q.network, len(residual)
    outputs = network.actions * (network.hidden[-1] + 1)
    if q.network_weights is None:
        start = torch.Generator().manual_seed(0)
        q.network_weights = network.initial(start).to(residual).repeat(runs, 1)
        q.network_weights[:, :-outputs] *= q.width**0.5  # The features have unit length, not unit entries.
        q.network_weights[:, -outputs:] = 0
    wanted = residual + stretch.bases[..., -1]
    size = wanted.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-20)
    units = torch.ones_like(q.network_weights)
    units[:, -outputs:] = size
    weights, wanted = (q.network_weights / units).requires_grad_(), wanted / size

    each_run = torch.arange(runs, device=residual.device).unsqueeze(-1)

    def error(rows: Tensor) -> Tensor:
        values = network(weights, stretch.features[each_run, rows])
        return (value_of(values, stretch.action.gather(1, rows)) - wanted.gather(1, rows)).square().mean(-1)

    rows = torch.arange(residual.shape[1], device=residual.device)
    judging = rows // SPAN % HELD_OUT == 0
    rows = rows.roll(-oldest)
    training, held_out = rows[~judging], rows[judging].expand(runs, -1)
    draws = [
        torch.randint(len(training), (UPDATES, BATCH), generator=g, device=rows.device) for g in generators
    ]
    before, adam = error(held_out), Adam(weights, STEP_SIZE)
    with torch.enable_grad():
        for update, batch in enumerate(training[torch.stack(draws, dim=1)]):
            adam.lr = STEP_SIZE * min(2 * (1 - update / UPDATES), 1)
            adam.step(torch.autograd.grad(error(batch).sum(), weights)[0])
    better = (error(held_out) < ENOUGH * before).unsqueeze(-1)
    q.network_weights = torch.where(better, weights.detach() * units, q.network_weights)
