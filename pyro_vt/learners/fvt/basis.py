"""Building a `CorrectedQ` from sources, and scaling its features to the states that have been visited."""

import math

import numpy as np
import torch
from torch import Tensor

from pyro_vt.core.learner import Setup
from pyro_vt.learners.fvt.settings import FVTSettings
from pyro_vt.models import MLP, CorrectedQ, Ensemble, Features

LENGTH_PER_ENTRY = 0.2
"""Fourier length scales lie within a factor of three of this times the observation's size, over [-1, 1]."""
RICH_ENOUGH = 64
"""Linear sources with this many features were given them to represent their tasks: none are added."""
NETWORK_UNITS = 128


class Basis:
    """Owns a `CorrectedQ`, and changes its fixed parts as the visited states call for."""

    _FITTED = ("centre", "frequencies", "phases", "projection", "network_weights")

    def __init__(self, setup: Setup, settings: FVTSettings) -> None:
        spaces, runs, device = setup.spaces, setup.runs, setup.device
        sources = Ensemble(tuple(source.q for source in setup.sources[0]), "mean")
        weights = torch.stack([torch.cat([x.weights for x in own]) for own in setup.sources]).to(device)
        example = torch.as_tensor(spaces.encode(spaces.example), device=device).expand(runs, 1, -1)
        hidden = sources.each(weights, example)[1].shape[-1]
        linear = all(isinstance(q, MLP) and not q.hidden for q in sources.members)
        self._designed = linear and hidden >= RICH_ENOUGH
        kept, pairs = min(hidden, settings.hidden_features), 0 if self._designed else settings.fourier_pairs
        projection = None
        if kept < hidden:
            directions = np.random.default_rng(0).standard_normal((hidden, kept), np.float32)
            projection = torch.linalg.qr(torch.as_tensor(directions, device=device)).Q.contiguous()

        waves = []
        for seed in setup.seeds:
            rng = seed.rng("features")
            lengths = LENGTH_PER_ENTRY * spaces.size * 3 ** rng.uniform(-1, 1, pairs)
            waves.append(np.tile(rng.standard_normal((spaces.inputs, pairs)) / lengths, 2))
        self._waves = weights.new_tensor(np.stack(waves))
        self._quarter_turns = weights.new_tensor([0, math.pi / 2]).repeat_interleave(pairs)
        self._reach = weights.new_tensor(np.minimum(spaces.high / 2 - spaces.low / 2, 1e30))
        network = MLP(Features(kept + 2 * pairs), (NETWORK_UNITS,), spaces.actions)
        centre, phases = weights.new_zeros(runs, 1, kept), self._quarter_turns.repeat(runs, 1, 1)
        self.q = CorrectedQ(sources, weights, projection, centre, self._waves, phases, network)
        self._scale_waves(example)

    def rescale(self, obs: Tensor) -> None:
        """Fit the features to visited states ``(runs, n, inputs)``."""
        if not self._designed:
            self.q.centre = self.q.hidden(obs)[1].mean(1, keepdim=True)
            self._scale_waves(obs)

    def _scale_waves(self, obs: Tensor) -> None:
        """Measure each entry by half its range, or by the span visited where the range is far wider."""
        low, high = obs.aminmax(dim=1, keepdim=True)
        unvaried = torch.where((self._reach > 0) & (self._reach < 1e6), self._reach, 1.0)
        unit = torch.where(high > low, torch.minimum(self._reach, high - low), unvaried)
        self.q.frequencies = self._waves / torch.where(unit > 1e-20, unit, 1.0).mT
        self.q.phases = self._quarter_turns - low @ self.q.frequencies

    def state_dict(self) -> dict[str, Tensor | None]:
        """Return the parts that were drawn or fitted."""
        return {name: getattr(self.q, name) for name in self._FITTED} | {"waves": self._waves}

    def load_state_dict(self, state: dict[str, Tensor | None]) -> None:
        """Restore `state_dict`."""
        tensors = {name: x if x is None else self._waves.new_tensor(x) for name, x in state.items()}
        self._waves = tensors.pop("waves")  # type: ignore[assignment]
        vars(self.q).update(tensors)
