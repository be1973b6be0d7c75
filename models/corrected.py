"""A Q-function built on the sources' outputs, plus a learned correction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .qfunctions import MLP, Ensemble, QFunction

FOURIER_SHARE = 0.28
"""The share of the features' squared length that the Fourier features take, where there are any."""
ADVANTAGE_SHARE = 0.3
"""Scales the network's output for each action against its output for the state, so it learns that first."""
MOST_HIDDEN, FEWEST_ROWS = 2**20, 64
"""Observations go through the sources in pieces of about this many hidden values, but no fewer rows."""


@dataclass(eq=False)
class CorrectedQ(QFunction):
    """``Q(s, a) = trust . bases(s, a) + correction[a] . features(s)``, linear in its weights.

    The *bases* are each source's action values; then the sources' mean state value, which prefers no
    action; and last a network over the features, which holds what the linear correction cannot.
    The *features* join the sources' last hidden layers, centred and scaled to unit length, with random
    Fourier features of the observation. Tensors have a leading ``runs`` axis.

    Attributes:
        sources: The sources' architectures.
        source_weights: Their weights, end to end.
        projection: Shrinks the hidden layers, ``(hidden, kept)``, for all runs; None to keep them whole.
        centre: Subtracted from the projected hidden layers, ``(runs, 1, kept)``.
        frequencies: Of the Fourier features, ``(runs, inputs, count)``; the count may be zero.
        phases: Likewise, ``(runs, 1, count)``.
        network: The architecture of the last base, with an output for each action and one for the state.
        network_weights: Its weights; None while it is still zero.
    """

    sources: Ensemble
    source_weights: Tensor
    projection: Tensor | None
    centre: Tensor
    frequencies: Tensor
    phases: Tensor
    network: MLP
    network_weights: Tensor | None = None

    @property
    def actions(self) -> int:  # type: ignore[override]
        return self.sources.actions

    @property
    def bases(self) -> int:
        """The number of bases: the sources and two more."""
        return len(self.sources.members) + 2

    @property
    def width(self) -> int:
        """The number of features."""
        return self.network.features.size

    @property
    def blocks(self) -> dict[str, tuple[int, ...]]:
        return {"trust": (self.bases,), "correction": (self.actions, self.width)}

    def hidden(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Give the sources' values ``(runs, n, sources, actions)`` and hidden layers ``(runs, n, kept)``."""
        if self.projection is not None:
            rows = max(MOST_HIDDEN // (obs.shape[0] * self.projection.shape[0]), FEWEST_ROWS)
            if obs.shape[1] > rows:
                each = zip(*map(self.hidden, obs.split(rows, dim=1)), strict=True)
                values, hidden = (torch.cat(pieces, dim=1) for pieces in each)
                return values, hidden
        values, hidden = self.sources.each(self.source_weights, obs)
        return values, hidden if self.projection is None else hidden @ self.projection

    def inputs(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Give the bases ``(runs, n, bases, actions)`` and the features ``(runs, n, width)``."""
        values, hidden = self.hidden(obs)
        features = torch.nn.functional.normalize(hidden - self.centre, dim=-1)
        if count := self.phases.shape[-1]:
            waves = torch.baddbmm(self.phases, obs, self.frequencies).cos()
            shares = math.sqrt(1 - FOURIER_SHARE), math.sqrt(2 * FOURIER_SHARE / count)
            features = torch.cat([features * shares[0], waves * shares[1]], dim=-1)
        state_value = values.amax(-1).mean(-1)[..., None, None].expand(-1, -1, -1, self.actions)
        if self.network_weights is None:
            learned = torch.zeros_like(state_value)
        else:
            learned = self.learned(self.network_weights, features).unsqueeze(-2)
        return torch.cat([values, state_value, learned], dim=-2), features

    def learned(self, network_weights: Tensor, features: Tensor) -> Tensor:
        """Give the network's action values ``(runs, n, actions)``."""
        outputs = self.network(network_weights, features)
        return torch.add(outputs[..., -1:], outputs[..., :-1], alpha=ADVANTAGE_SHARE)

    def combine(self, weights: Tensor, bases: Tensor, features: Tensor) -> Tensor:
        """Give values ``(*draws, runs, n, actions)`` from `inputs` and weights ``(*draws, runs, size)``."""
        runs, n = features.shape[:2]
        trust, correction = (
            weights.reshape(-1, runs, self.size).transpose(0, 1).tensor_split([self.bases], -1)
        )
        draws = trust.shape[1]
        values = torch.bmm(correction.reshape(runs, -1, self.width), features.mT)
        trusted = torch.bmm(trust, bases.permute(0, 2, 3, 1).reshape(runs, self.bases, -1))
        values = (values.view(runs, draws, -1) + trusted).view(runs, draws, self.actions, n)
        return values.transpose(0, 1).view(*weights.shape[:-1], self.actions, n).mT

    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        return self.forward(weights, obs)[0]

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        groups, n = math.prod(obs.shape[:-2]), obs.shape[-2]
        bases, features = self.inputs(obs.reshape(len(self.centre), -1, obs.shape[-1]))
        bases, features = (x.reshape(groups, n, *x.shape[2:]) for x in (bases, features))
        shown = features.view(*obs.shape[:-1], self.width).expand(*weights.shape[:-1], n, self.width)
        return self.combine(weights, bases, features), shown

    def of_run(self, run: int) -> "CorrectedQ":
        """Return a copy that holds one run's tensors alone."""
        tensors = {
            name: x for name, x in vars(self).items() if isinstance(x, Tensor) and name != "projection"
        }
        return replace(self, **{name: x[run, None].clone() for name, x in tensors.items()})  # type: ignore[arg-type]

    def spec(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return tensors | {"kind": "Corrected", "sources": self.sources.spec(), "network": self.network.spec()}

    @staticmethod
    def from_spec(spec: Mapping[str, Any], sources: QFunction) -> "CorrectedQ":
        """Rebuild a Q-function from its description, and its sources' architectures from theirs."""
        assert isinstance(sources, Ensemble)
        names = spec.keys() - {"kind", "sources", "network"}
        tensors: dict[str, Any] = {x: None if spec[x] is None else torch.as_tensor(spec[x]) for x in names}
        return CorrectedQ(sources, network=MLP.from_spec(spec["network"]), **tensors)
