"""Behaviour cloning: a small network that takes the actions that it was shown."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from pyro_vt.algorithms.optim import Adam
from pyro_vt.core.source import Network
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.models import MLP, Standardised, value_of

HIDDEN, BATCH, STEP_SIZE = (64, 64), 128, 1e-2
MOST_UPDATES = 3_000
"""There is one of Adam's steps for each example, up to this many."""
SHARPNESS = 100.0
"""Log odds of choosing an action for each standard deviation of the values by which it leads."""


@torch.enable_grad()
def imitate(spaces: Spaces, obs: Array, actions: Array, values: Array | None = None) -> Network:
    """Fit a policy to packed `actions` in packed `obs`.

    For a Box it follows their median, which stray actions do not move. Given the `values` of some Discrete
    actions, it is a Q-function that is greedy in them.
    """
    codec: Any = spaces.action_codec
    encoded, generator = spaces.encode(obs), torch.Generator().manual_seed(0)
    spread = encoded.std(0, float)
    features = Standardised(
        spaces.inputs, tuple(encoded.mean(0, float).tolist()), tuple(np.where(spread > 0, spread, 1).tolist())
    )
    network, continuous = MLP(features, HIDDEN, codec.width, "silu"), actions.dtype.kind == "f"
    inputs = torch.tensor(encoded)
    wanted = torch.tensor(codec.encode(actions))
    # A Box's outputs are learned in the part of its range that was used, which may be a small one.
    middle, reach = (wanted.amax(0) + wanted.amin(0)) / 2, (wanted.amax(0) - wanted.amin(0)) / 2
    centre, unit = (
        (0.0, 1.0) if values is None else (values.mean(), max(values.std(), 1e-6 * abs(values).max()))
    )
    weights, updates = network.initial(generator).requires_grad_(), int(np.clip(len(obs), 100, MOST_UPDATES))
    adam = Adam(weights, STEP_SIZE)
    for update, rows in enumerate(torch.randint(len(obs), (updates, BATCH), generator=generator)):
        outputs = network(weights, inputs[rows])
        if continuous:  # An output beyond a bound is as good as one at it.
            errors = outputs - (wanted[rows] - middle) / reach.clamp_min(1e-9)
            loss = (
                torch.where((wanted[rows].abs() >= 1) & (errors * wanted[rows] > 0), 0, errors).abs().mean()
            )
        else:
            logits = outputs * (1 if values is None else SHARPNESS**0.5)
            loss = torch.stack(
                [functional.cross_entropy(logits[:, x], wanted[rows][:, x]) for x in codec.parts]
            ).sum()
        if values is not None:
            own = value_of(outputs, torch.from_numpy(actions[rows])) / SHARPNESS**0.5
            loss = loss + functional.mse_loss(
                own, torch.from_numpy((values[rows] - centre) / (unit or 1)).float()
            )
        adam.lr = STEP_SIZE * (1 - update / updates)
        adam.step(torch.autograd.grad(loss, weights)[0])
    scale, shift = np.full(codec.width, unit / SHARPNESS**0.5 or 1), np.full(codec.width, centre)
    if continuous:
        scale, shift = codec.reach * reach.numpy(), codec.centre + codec.reach * middle.numpy()
    weights = weights.detach()
    matrix, bias = weights[-codec.width * (HIDDEN[-1] + 1) :].split([codec.width * HIDDEN[-1], codec.width])
    matrix.view(codec.width, -1).mul_(torch.tensor(scale)[:, None])
    bias.mul_(torch.tensor(scale)).add_(torch.tensor(shift))
    return Network(network, weights)
