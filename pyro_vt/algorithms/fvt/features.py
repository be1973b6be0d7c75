"""Building the Q-function from the sources, and fitting its fixed parts to the states that were visited."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from pyro_vt.algorithms.fvt.advice import MOST_OPTIONS, Advice, Advisers, alike
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.optim import Adam
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import MLP, CorrectedQ, Features, JointQ, Segment, value_of

LENGTH_PER_ENTRY = 0.15
"""Fourier length scales lie within a factor of three of this times the observation's size, over [-1, 1]."""
CENTRING = 0.7
"""How much of the hidden layers' mean is taken out. The rest lets a correction reach every state."""
NETWORK_UNITS, UPDATES, BATCH, STEP_SIZE = 128, 200, 128, 3e-3
"""The network that the correction is distilled into, and Adam's work on it each time."""
UPDATES_A_TURN = 16
MOST_ENTRIES = 64
"""Without Q-values, a larger observation is projected to this size."""

Inputs = tuple[Tensor, Tensor]
"""The bases and the features of some states and their options."""


class Basis(ABC):
    """Owns a `LinearCorrection`, turns the sources' `Advice` into its inputs, and fits its fixed parts.

    Attributes:
        own: The positions of the sources that have a base.
        hidden: Evaluates those that have Q-values, or None.
    """

    fitted: ClassVar[tuple[str, ...]]
    q: CorrectedQ | JointQ
    own: Array
    hidden: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def __init__(self, advisers: Advisers, inputs: int, entries: int, pairs: int, reach: Array) -> None:
        self.advisers, self.tensor = advisers, advisers.weights.new_tensor
        waves = []
        for seed in advisers.setup.seeds:
            rng = seed.rng("features")
            lengths = LENGTH_PER_ENTRY * entries * 3 ** rng.uniform(-1, 1, pairs)
            waves.append(rng.standard_normal((inputs, pairs)) / lengths)
        self._waves = self.tensor(np.tile(waves, 2))
        self._quarter_turns = self.tensor([0, math.pi / 2]).repeat_interleave(pairs)
        self._reach = self.tensor(np.minimum(reach, 1e30))

    def _fit_waves(self, states: Tensor) -> None:
        """Measure an entry by half its range, or by the span visited where the range is far wider."""
        low, high = states.aminmax(dim=1, keepdim=True)
        unvaried = torch.where((self._reach > 0) & (self._reach < 1e6), self._reach, 1.0)
        span = torch.where(high > low, torch.minimum(self._reach, high - low), unvaried)
        self.q.frequencies = self._waves / torch.where(span > 1e-20, span, 1.0).mT
        self.q.phases = self._quarter_turns - low @ self.q.frequencies

    @abstractmethod
    def inputs(self, obs: Array, advice: Advice, trust: Array) -> tuple[Inputs, Array | None]:
        """Describe states ``(runs, n)``, and give their options where those are not all the actions."""

    @abstractmethod
    def taken(
        self, inputs: Inputs, options: Array | None, action: Array, worth: Array
    ) -> tuple[Inputs, Array, Array]:
        """Describe the actions taken, whose `worth` to each source is known, with their heads and options."""

    @abstractmethod
    def refit(self, advice: Advice, scale: Array, offset: Array) -> Tensor:
        """Fit the features to visited states, and take each source's units. Return those states' features."""

    @abstractmethod
    def trusts(self, members: Array) -> Array:
        """Turn blends ``(..., sources + 1)``, whose last share is for none, into trust coefficients."""

    def state_dict(self) -> State:
        """Return the parts that were drawn or fitted."""
        return {name: getattr(self.q, name) for name in self.fitted} | {"waves": self._waves}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self._waves = self.tensor(state["waves"])
        vars(self.q).update({x: None if state[x] is None else self.tensor(state[x]) for x in self.fitted})


class CorrectedBasis(Basis):
    """Builds a `CorrectedQ` on the sources that have Q-values."""

    fitted = ("centre", "frequencies", "phases", "projection", "scale", "offset", "length", "network_weights")
    q: CorrectedQ

    def __init__(self, advisers: Advisers, settings: FVTSettings) -> None:
        spaces, runs, pairs = advisers.spaces, advisers.setup.runs, settings.fourier_pairs
        super().__init__(advisers, spaces.inputs, spaces.size, pairs, spaces.high / 2 - spaces.low / 2)
        assert advisers.ensemble is not None
        self.own, weights = np.flatnonzero(advisers.greedy), advisers.weights
        example = self.tensor(spaces.encode(np.array([[spaces.example]] * runs)))
        hidden = advisers.ensemble.each(weights, example)[1].shape[-1]
        kept = min(hidden, settings.hidden_features)
        ones = weights.new_ones(runs, 1, len(self.own), 1)
        self.q = CorrectedQ(
            advisers.ensemble,
            weights,
            projection=self.tensor(_projection(hidden, kept)) if kept < hidden else None,
            centre=weights.new_zeros(runs, 1, kept),
            frequencies=self._waves,
            phases=self._quarter_turns.repeat(runs, 1, 1),
            scale=ones,
            offset=0 * ones,
            length=weights.new_ones(runs, 1, 1),
            network=MLP(Features(kept + 2 * pairs), (NETWORK_UNITS,), spaces.actions + 1),
        )
        self.hidden = torch.inference_mode()(self.q.hidden)

    @torch.inference_mode()
    def inputs(self, obs: Array, advice: Advice, trust: Array) -> tuple[Inputs, None]:
        assert advice.learned is not None
        return self.q.inputs(advice.inputs, *advice.learned), None

    def taken(
        self, inputs: Inputs, options: Array | None, action: Array, worth: Array
    ) -> tuple[Inputs, Array, Array]:
        chosen = torch.as_tensor(action, device=inputs[0].device)[..., None, None]
        return (inputs[0].take_along_dim(chosen, -1)[..., 0], inputs[1]), action, action

    def refit(self, advice: Advice, scale: Array, offset: Array) -> Tensor:
        assert advice.learned is not None
        self.q.scale, self.q.offset = (self.tensor(x[:, None, self.own, None]) for x in (scale, offset))
        if self.q.network_weights is None:  # The network depends on the features as they are.
            self.q.centre = CENTRING * advice.learned[1].mean(1, keepdim=True)
            self._fit_waves(advice.inputs)
        return self.q.inputs(advice.inputs, *advice.learned)[1] / self.q.length

    def trusts(self, members: Array) -> Array:
        return np.concatenate([members[..., [*self.own, -1]], np.ones_like(members[..., :1])], -1)

    def lessons(self, count: int, generators: Sequence[torch.Generator]) -> Tensor:
        """Draw the batches ``(updates, runs, size)`` from `count` rows. The first call makes the network."""
        q, network, like = self.q, self.q.network, self.q.length
        if q.network_weights is None:
            q.network_weights = (
                network.initial(torch.Generator().manual_seed(0)).to(like).repeat(len(like), 1)
            )
            first = q.network_weights[:, : q.width * network.hidden[0]]
            first *= q.width**0.5  # The features have unit length, not unit entries.
            q.network_weights[:, -self._last_layer :] = 0
        draws = [torch.randint(count, (UPDATES, BATCH), generator=g, device=like.device) for g in generators]
        return torch.stack(draws, dim=1)

    @property
    def _last_layer(self) -> int:
        return self.q.network.actions * (self.q.network.hidden[-1] + 1)

    def distilling(self, batch: Segment, wanted: Tensor, lessons: Tensor) -> Generator[float, None, Tensor]:
        """Find, in stages, network weights that give the actions taken the values `wanted`."""
        q = self.q
        assert q.network_weights is not None
        size = wanted.double().square().mean(-1, keepdim=True).sqrt().to(wanted).clamp_min(1e-20)
        units = torch.ones_like(q.network_weights)
        units[:, -self._last_layer :] = size
        weights, wanted = (q.network_weights / units).requires_grad_(), wanted / size
        each_run, adam = (
            torch.arange(len(wanted), device=wanted.device).unsqueeze(-1),
            Adam(weights, STEP_SIZE),
        )
        for update, rows in enumerate(lessons):
            yield 1 / UPDATES_A_TURN
            with torch.enable_grad():
                values = q.learned(weights, batch.features[each_run, rows] / q.length)
                error = value_of(values, batch.head.gather(1, rows)) - wanted.gather(1, rows)
                adam.lr = STEP_SIZE * min(2 * (1 - update / UPDATES), 1)
                adam.step(torch.autograd.grad(error.square().mean(-1).sum(), weights)[0])
        return weights.detach() * units


class JointBasis(Basis):
    """Builds a `JointQ`, whose options in a state are the actions that the sources would take."""

    fitted = ("frequencies", "phases", "scale", "offset", "length")
    q: JointQ

    def __init__(self, advisers: Advisers, settings: FVTSettings) -> None:
        spaces, runs, pairs = advisers.spaces, advisers.setup.runs, max(settings.fourier_pairs, 1)
        kept, reach = min(spaces.inputs, MOST_ENTRIES), spaces.high / 2 - spaces.low / 2
        reach = reach if kept == spaces.inputs else np.full(kept, np.inf)
        super().__init__(advisers, kept, min(spaces.size, kept), pairs, reach)
        self._projection = self.tensor(_projection(spaces.inputs, kept)) if kept < spaces.inputs else None
        # Each cosine lies beside its sine, so that both or neither sees the action.
        order = torch.arange(2 * pairs).view(2, pairs).T.flatten()
        self._waves, self._quarter_turns = self._waves[..., order], self._quarter_turns[order]
        codec, self.own = advisers.codec, np.arange(len(advisers.greedy))
        turns = [
            seed.rng("actions").standard_normal((codec.width, -(-pairs // 2)))
            for seed in advisers.setup.seeds
        ]
        turns_each = self.tensor(np.repeat(turns, 2, -1) * 2 / math.sqrt(math.prod(codec.shape)))
        ones = self._waves.new_ones(runs, 1, len(self.own))
        self.q = JointQ(
            ones, 0 * ones, self._waves, self._quarter_turns.repeat(runs, 1, 1), turns_each, ones[..., :1]
        )

    def _state(self, advice: Advice) -> Tensor:
        return advice.inputs if self._projection is None else advice.inputs @ self._projection

    def inputs(self, obs: Array, advice: Advice, trust: Array) -> tuple[Inputs, Array]:
        if advice.worths is not None:
            return self._described(advice, advice.actions, advice.worths), advice.actions
        likely = np.sort(np.argsort(-trust, kind="stable")[:, :MOST_OPTIONS])
        options = np.stack([own[:, chosen] for own, chosen in zip(advice.actions, likely, strict=True)])
        return self.of_actions(obs, advice, options), options

    def of_actions(self, obs: Array, advice: Advice, actions: Array) -> Inputs:
        """Describe any packed actions ``(runs, n, m, ...)`` in states ``(runs, n)``."""
        bases = advice.values[..., None].repeat(actions.shape[2], -1)
        for position in self.advisers.critics:
            bases[:, :, position] = self.advisers.worth(position, obs, actions)
        return self._described(advice, actions, bases)

    def _described(self, advice: Advice, actions: Array, bases: Array) -> Inputs:
        encoded = self.tensor(self.advisers.codec.encode(actions)).flatten(2)
        return self.tensor(bases), torch.cat([self._state(advice), encoded], -1)

    def taken(
        self, inputs: Inputs, options: Array | None, action: Array, worth: Array
    ) -> tuple[Inputs, Array, Array]:
        assert options is not None
        same = alike(self.advisers.codec, options, action[:, :, None])
        state, encoded = inputs[1][..., : self._waves.shape[1]], self.advisers.codec.encode(action)
        own = self.tensor(worth), torch.cat([state, self.tensor(encoded)], -1)
        return own, np.zeros(same.shape[:2], int), np.where(same.any(-1), same.argmax(-1), -1)

    def refit(self, advice: Advice, scale: Array, offset: Array) -> Tensor:
        self.q.scale, self.q.offset = self.tensor(scale[:, None]), self.tensor(offset[:, None])
        self._fit_waves(state := self._state(advice))
        return torch.baddbmm(self.q.phases, state, self.q.frequencies).cos() * math.sqrt(2 / self.q.width)

    def trusts(self, members: Array) -> Array:
        return members[..., :-1]


def _projection(inputs: int, kept: int) -> Array:
    """Return a fixed random matrix with orthonormal columns."""
    directions = np.random.default_rng(0).standard_normal((inputs, kept), np.float32)
    return torch.linalg.qr(torch.from_numpy(directions)).Q.contiguous().numpy()
