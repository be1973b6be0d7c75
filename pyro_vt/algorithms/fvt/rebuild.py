"""The occasional work over the whole window: teaching the network, refitting features, surveying sources."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_vt.algorithms.fvt.basis import Basis
from pyro_vt.algorithms.fvt.handover import hand_over
from pyro_vt.algorithms.fvt.natural import NaturalGradient
from pyro_vt.algorithms.fvt.window import Window
from pyro_vt.core.replay import Replay
from pyro_vt.core.spaces import Array
from pyro_vt.models import CorrectedQ, Stretch, stretch_of

PIECE = 512
"""Transitions whose inputs are computed at once."""
SAMPLE = 256
"""Visited states that set the scales and the groups."""


def recomputed(q: CorrectedQ, replay: Replay, slots: Array) -> Stretch:
    """Compute the inputs of the transitions in the replay's `slots`."""
    batch = replay.at(slots)
    return stretch_of(batch, q.inputs(batch.obs), q.inputs(batch.next_obs))


def teach(optim: NaturalGradient, generators: Sequence[torch.Generator]) -> None:
    """Train the network on the targets' excess over the sources that they follow."""
    stretch, targets = optim.window.whole()
    trust = optim.guide.trusts.take_along_dim(optim.guide.fitted[:, None, None], 1)
    trusted = (stretch.bases[..., :-1] * trust[..., :-1]).sum(-1)
    hand_over(optim.model.q, stretch, targets - trusted, generators)


def refit_features(basis: Basis, window: Window, replay: Replay) -> Tensor:
    """Scale the features to a sample of the states, bring the window up to date, and return the sample."""
    positions = window.positions
    sample = positions[np.unique(np.linspace(0, len(positions) - 1, SAMPLE).astype(int))]
    obs = replay.at(window.in_replay[sample % window.capacity]).obs
    basis.rescale(obs)
    for piece in np.array_split(positions, -(-len(positions) // PIECE)):
        window.rewrite(piece, recomputed(basis.q, replay, window.in_replay[piece % window.capacity]))
    return obs


def survey(q: CorrectedQ, obs: Tensor) -> list[Array]:
    """Give the values at `obs` of all bases but the network, how unusual each state is, and the gap."""
    bases, features = q.inputs(obs)
    novelty = 1 / (features @ features.mT).clamp_min(0).pow(4).sum(-1).clamp_min(0.1)
    return [x.cpu().numpy() for x in (bases[:, :, :-1], novelty, _action_gap(bases[:, :, :-2]))]


def _action_gap(values: Tensor) -> Tensor:
    """Average how far a source's best action stands above its mean, over ``(runs, n, sources, actions)``."""
    gap = (values.amax(-1) - values.mean(-1)).mean((1, 2))
    return torch.maximum(gap, 1e-5 * values.abs().mean((1, 2, 3))).clamp_min(1e-9)
