"""Q-functions that are the sources' values plus a learned correction, and linear in their weights."""

import math
from abc import abstractmethod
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


class LinearCorrection:
    """``Q(s, a) = trust . bases(s, a) + correction[head(a)] . features(s, a)``.

    The weights are the trust coefficients, then each head's correction. Tensors have a leading ``runs`` axis.

    Attributes:
        bases: The number of trust coefficients.
        heads: The number of separate corrections.
        width: The number of features.
    """

    bases: int
    heads: int
    width: int

    @abstractmethod
    def design(self, bases: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Turn what is stored of the actions taken into bases ``(runs, n, bases)`` and features."""

    @abstractmethod
    def combine(self, weights: Tensor, bases: Tensor, features: Tensor) -> Tensor:
        """Give the values ``(*draws, runs, n, actions)`` of some states' actions, from what is stored."""

    def _by_run(self, weights: Tensor, runs: int) -> tuple[Tensor, ...]:
        """Split ``(*draws, runs, size)`` into trust and correction, each ``(runs, draws, ...)``."""
        return weights.reshape(-1, runs, weights.shape[-1]).transpose(0, 1).tensor_split([self.bases], -1)

    def taken(self, weights: Tensor, bases: Tensor, features: Tensor, head: Tensor) -> Tensor:
        """Give the values ``(draws, runs, n)`` of the actions that `design` describes."""
        trust, correction = self._by_run(weights, len(bases))
        each = torch.bmm(correction.reshape(len(bases), -1, self.width), features.mT)
        each = each.unflatten(1, (-1, self.heads))
        own = each.gather(2, head[:, None, None].expand(-1, each.shape[1], 1, -1))[:, :, 0]
        return torch.baddbmm(own, trust, bases.mT).transpose(0, 1)


@dataclass(eq=False)
class CorrectedQ(LinearCorrection, QFunction):
    """Corrects sources that have Q-values over Discrete actions, with a head for each action.

    The *bases* are each source's action values; then the sources' mean state value, which prefers no
    action; and last a network over the features, which holds what the linear correction cannot.
    The *features* join the sources' last hidden layers, centred and scaled to unit length, with random
    Fourier features of the observation.

    Attributes:
        sources: The sources' architectures.
        source_weights: Their weights, end to end.
        projection: Shrinks the hidden layers, ``(hidden, kept)``, for all runs; None to keep them whole.
        centre: Subtracted from the projected hidden layers, ``(runs, 1, kept)``.
        frequencies: Of the Fourier features, ``(runs, inputs, count)``; the count may be zero.
        phases: Likewise, ``(runs, 1, count)``.
        scale: Converts each source's values to the target's units, ``(runs, 1, sources, 1)``.
        offset: Is then added, likewise.
        length: Of the features, in units of value, ``(runs, 1, 1)``.
        network: The architecture of the last base, with an output for each action and one for the state.
        network_weights: Its weights; None while it is still zero.
    """

    sources: Ensemble
    source_weights: Tensor
    projection: Tensor | None
    centre: Tensor
    frequencies: Tensor
    phases: Tensor
    scale: Tensor
    offset: Tensor
    length: Tensor
    network: MLP
    network_weights: Tensor | None = None

    def __post_init__(self) -> None:
        self.bases, self.width = len(self.sources.members) + 2, self.network.features.size
        self.heads = self.actions = self.sources.actions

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

    def inputs(self, obs: Tensor, values: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Give the bases ``(runs, n, bases, actions)`` and features ``(runs, n, width)``, after `hidden`."""
        features = torch.nn.functional.normalize(hidden - self.centre, dim=-1)
        if count := self.phases.shape[-1]:
            waves = torch.baddbmm(self.phases, obs, self.frequencies).cos()
            shares = math.sqrt(1 - FOURIER_SHARE), math.sqrt(2 * FOURIER_SHARE / count)
            features = torch.cat([features * shares[0], waves * shares[1]], dim=-1)
        values = torch.addcmul(self.offset, self.scale, values)
        state_value = values.amax(-1).mean(-1)[..., None, None].expand(-1, -1, -1, self.actions)
        if self.network_weights is None:
            learned = torch.zeros_like(state_value)
        else:
            learned = self.learned(self.network_weights, features).unsqueeze(-2)
        return torch.cat([values, state_value, learned], dim=-2), features * self.length

    def learned(self, network_weights: Tensor, features: Tensor) -> Tensor:
        """Give the network's action values ``(runs, n, actions)``, from features of unit length."""
        outputs = self.network(network_weights, features)
        return torch.add(outputs[..., -1:], outputs[..., :-1], alpha=ADVANTAGE_SHARE)

    def design(self, bases: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        return bases, features

    def combine(self, weights: Tensor, bases: Tensor, features: Tensor) -> Tensor:
        runs, n = features.shape[:2]
        trust, correction = self._by_run(weights, runs)
        draws = trust.shape[1]
        values = torch.bmm(correction.reshape(runs, -1, self.width), features.mT)
        trusted = torch.bmm(trust, bases.permute(0, 2, 3, 1).reshape(runs, self.bases, -1))
        values = (values.view(runs, draws, -1) + trusted).view(runs, draws, self.actions, n)
        return values.transpose(0, 1).view(*weights.shape[:-1], self.actions, n).mT

    def __call__(self, weights: Tensor, obs: Tensor) -> Tensor:
        return self.forward(weights, obs)[0]

    def forward(self, weights: Tensor, obs: Tensor) -> tuple[Tensor, Tensor]:
        groups, n = math.prod(obs.shape[:-2]), obs.shape[-2]
        rows = obs.reshape(len(self.centre), -1, obs.shape[-1])
        bases, features = self.inputs(rows, *self.hidden(rows))
        shown = (features / self.length).view(*obs.shape[:-1], self.width)
        bases, features = (x.reshape(groups, n, *x.shape[2:]) for x in (bases, features))
        return self.combine(weights, bases, features), shown.expand(*weights.shape[:-1], n, self.width)

    def of_run(self, run: int) -> CorrectedQ:
        """Return a copy that holds one run's tensors alone."""
        own = {name: x for name, x in vars(self).items() if isinstance(x, Tensor) and name != "projection"}
        return replace(self, **{name: x[run, None].clone() for name, x in own.items()})  # type: ignore[arg-type]

    def spec(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return tensors | {"kind": "Corrected", "sources": self.sources.spec(), "network": self.network.spec()}

    @staticmethod
    def from_spec(spec: Mapping[str, Any], sources: QFunction) -> CorrectedQ:
        """Rebuild a Q-function from its description, and its sources' architectures from theirs."""
        assert isinstance(sources, Ensemble)
        names = spec.keys() - {"kind", "sources", "network"}
        tensors: dict[str, Any] = {x: None if spec[x] is None else torch.as_tensor(spec[x]) for x in names}
        return CorrectedQ(sources, network=MLP.from_spec(spec["network"]), **tensors)


@dataclass(eq=False)
class JointQ(LinearCorrection):
    """Values any action of any space, with one head over Fourier features of the state and the action.

    The *bases* are each source's value of the action, in its own units, and zero if it has none. What is
    stored as *features* is the state and then each action, all encoded. So neither needs the sources
    again when the units or the frequencies change.

    Attributes:
        scale: Converts each base to the target's units, ``(runs, 1, bases)``.
        offset: Is then added, likewise.
        frequencies: In the state, ``(runs, inputs, width)``.
        phases: Likewise, ``(runs, 1, width)``.
        action_frequencies: Of the last features, ``(runs, entries, joint)``. The others ignore the action.
        length: Of the features, in units of value, ``(runs, 1, 1)``.
    """

    scale: Tensor
    offset: Tensor
    frequencies: Tensor
    phases: Tensor
    action_frequencies: Tensor
    length: Tensor

    def __post_init__(self) -> None:
        self.bases, self.heads, self.width = self.scale.shape[-1], 1, self.phases.shape[-1]
        self.size = self.bases + self.width

    def _waves(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Give the state's own features ``(runs, n, some)``, and each action ``(..., actions, rest)``."""
        entries, joint = self.action_frequencies.shape[1:]
        state, actions = features.tensor_split([self.frequencies.shape[1]], -1)
        angles = torch.baddbmm(self.phases, state, self.frequencies)
        moved = actions.unflatten(-1, (-1, entries)) @ self.action_frequencies.unsqueeze(1)
        return angles[..., :-joint].cos(), moved.add_(angles[:, :, None, -joint:]).cos_()

    def design(self, bases: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        state, joint = self._waves(features)
        waves = torch.cat([state, joint[:, :, 0]], -1) * (self.length * math.sqrt(2 / self.width))
        return torch.addcmul(self.offset, self.scale, bases), waves

    def combine(self, weights: Tensor, bases: Tensor, features: Tensor) -> Tensor:
        (runs, n, _, actions), (state, joint) = bases.shape, self._waves(features)
        trust, correction = self._by_run(weights, runs)
        correction = correction * (self.length * math.sqrt(2 / self.width))
        level = correction[..., : state.shape[-1]] @ state.mT + trust @ self.offset.mT
        values = correction[..., state.shape[-1] :] @ joint.flatten(1, 2).mT
        values = values + (trust * self.scale) @ bases.transpose(1, 2).flatten(2)
        values = values.unflatten(-1, (n, actions)) + level.unsqueeze(-1)
        return values.transpose(0, 1).reshape(*weights.shape[:-1], n, actions)
