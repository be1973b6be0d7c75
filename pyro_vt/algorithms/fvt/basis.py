"""Building a `CorrectedQ` from sources, and scaling its features to the states that have been visited."""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.q_learner import sources_of
from pyro_vt.core.learner import Setup
from pyro_vt.models import MLP, CorrectedQ, Ensemble, Features

LENGTH_PER_ENTRY = 0.15
"""Fourier length scales lie within a factor of three of this times the observation's size, over [-1, 1]."""
CENTRING = 0.7
"""How much of the hidden layers' mean is taken out. The rest lets a correction reach every state."""
NETWORK_UNITS = 128


class Basis:
    """Owns a `CorrectedQ`, and changes its fixed parts as the visited states call for."""

    _FITTED = ("centre", "frequencies", "phases", "projection", "network_weights")

    def __init__(self, setup: Setup, settings: FVTSettings, example: Tensor) -> None:
        spaces, runs, pairs = setup.spaces, setup.runs, settings.fourier_pairs
        sources = Ensemble(tuple(source.q_network.q for source in sources_of(setup, 0)), "mean")
        weights = torch.stack([torch.cat([x.weights for x in own]) for own in setup.sources]).to(example)
        hidden = sources.each(weights, example)[1].shape[-1]
        kept, projection = min(hidden, settings.hidden_features), None
        if kept < hidden:
            directions = np.random.default_rng(0).standard_normal((hidden, kept), np.float32)
            projection = torch.linalg.qr(weights.new_tensor(directions)).Q.contiguous()

        waves = []
        for seed in setup.seeds:
            rng = seed.rng("features")
            lengths = LENGTH_PER_ENTRY * spaces.size * 3 ** rng.uniform(-1, 1, pairs)
            waves.append(rng.standard_normal((spaces.inputs, pairs)) / lengths)
        self._waves = weights.new_tensor(np.tile(waves, 2))
        self._quarter_turns = weights.new_tensor([0, math.pi / 2]).repeat_interleave(pairs)
        self._reach = weights.new_tensor(np.minimum(spaces.high / 2 - spaces.low / 2, 1e30))
        network = MLP(Features(kept + 2 * pairs), (NETWORK_UNITS,), spaces.actions + 1)
        centre, phases = weights.new_zeros(runs, 1, kept), self._quarter_turns.repeat(runs, 1, 1)
        self.q = CorrectedQ(sources, weights, projection, centre, self._waves, phases, network)
        self.rescale(example)

    def rescale(self, obs: Tensor) -> None:
        """Fit the features to visited states ``(runs, n, inputs)``, unless the network depends on them."""
        if self.q.network_weights is not None:
            return
        self.q.centre = CENTRING * self.q.hidden(obs)[1].mean(1, keepdim=True)
        # An entry is measured by half its range, or by the span visited where the range is far wider.
        low, high = obs.aminmax(dim=1, keepdim=True)
        unvaried = torch.where((self._reach > 0) & (self._reach < 1e6), self._reach, 1.0)
        span = torch.where(high > low, torch.minimum(self._reach, high - low), unvaried)
        self.q.frequencies = self._waves / torch.where(span > 1e-20, span, 1.0).mT
        self.q.phases = self._quarter_turns - low @ self.q.frequencies

    def state_dict(self) -> dict[str, Tensor | None]:
        """Return the parts that were drawn or fitted."""
        return {name: getattr(self.q, name) for name in self._FITTED} | {"waves": self._waves}

    def load_state_dict(self, state: dict[str, Tensor | None]) -> None:
        """Restore `state_dict`."""
        tensors = {name: x if x is None else self._waves.new_tensor(x) for name, x in state.items()}
        self._waves = tensors.pop("waves")  # type: ignore[assignment]
        vars(self.q).update(tensors)
