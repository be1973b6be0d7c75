"""Draws from the belief about dynamics, as environments in which policies can be rolled out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from pyro_vt.algorithms.fvt.sparse import Functions
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State

Reward = Callable[[Any, Any, Any], float]
"""The user's own reward, of one raw observation, action and next observation."""
Actor = Callable[[Array, int], Array]
"""Gives packed actions for packed observations ``(draws, n, size)``, at the given step of a rollout."""

MOST_CHOICES = 32
"""With more choices than this, a categorical action is known to the model only by its position."""


def is_one_hot(spaces: Spaces) -> bool:
    """Say whether actions are categorical, and few enough to have an input each."""
    codec = spaces.action_codec
    return codec.example.dtype.kind != "f" and codec.width <= MOST_CHOICES


def inputs_of(spaces: Spaces, obs: Array, action: Array) -> Array:
    """Describe observations and actions. Categorical actions count both as ordered and as one-hot."""
    codec = spaces.action_codec
    parts = [spaces.encode(obs), codec.levels(action)]
    if is_one_hot(spaces):
        parts.append(codec.encode(action))
    return np.concatenate(parts, -1, dtype=np.float32)


class Rollout(NamedTuple):
    """Imagined steps, along a first axis. The next two are the draws, and the rows in each.

    Attributes:
        obs: The packed observations, including the last.
        action: The packed actions.
        reward: The expected reward, if the task has not ended before.
        alive: The probability that it has not, at each observation.
    """

    obs: Array
    action: Array
    reward: Array
    alive: Array

    def earned(self, gamma: float = 1.0) -> Array:
        """Add up the discounted rewards, ``(draws, n)``."""
        return np.tensordot(gamma ** np.arange(len(self.reward)), self.reward * self.alive[:-1], 1)


@dataclass(frozen=True)
class Simulator:
    """A fitted model that no longer changes. Its first draw is the mean, and the rest are opposed pairs.

    Attributes:
        spaces: The task's.
        reward: The user's own, or None.
        change: In the observation.
        payoff: The reward.
        ending: The log odds of termination, or None if there has been none.
        bonus: What a step that terminates earns beyond the model's reward.
        residuals: The errors in some real changes, from which noise is drawn.
        bounds: The least and the greatest observation, and last reward, that are imagined.
        circles: Pairs of entries that have always been the cosine and the sine of an angle, ``(2, pairs)``.
        places: Some real observations.
        limits: What was allowed in each of them, if actions were ever limited.
    """

    spaces: Spaces
    reward: Reward | None
    change: Functions
    payoff: Functions
    ending: Functions | None
    bonus: float
    residuals: Array
    bounds: Array
    circles: Array
    places: Array
    limits: Array | None

    @property
    def draws(self) -> int:
        """How many it holds."""
        return len(self.change.linear)

    def take(self, draws: Any) -> Simulator:
        """Select some draws."""
        return replace(self, change=self.change.take(draws), payoff=self.payoff.take(draws))

    def some(self, rng: np.random.Generator, count: int) -> Simulator:
        """Select so many draws at random, in their pairs."""
        first = 2 * rng.permutation(self.draws // 2)[: count // 2] + 1
        return self.take(np.append(first, first + 1))

    def state_dict(self) -> State:
        """Return its arrays."""
        own = {field.name: getattr(self, field.name) for field in fields(self)[2:]}
        return {name: list(x) if isinstance(x, Functions) else x for name, x in own.items()}

    @classmethod
    def from_state(cls, state: State, spaces: Spaces, reward: Reward | None) -> Simulator:
        """Rebuild it from `state_dict`."""
        own: State = {name: Functions(*x) if isinstance(x, list) else x for name, x in state.items()}
        return cls(spaces, reward, **own)

    def noise(self, rng: np.random.Generator, steps: int, rows: int = 1) -> Array:
        """Draw noise for a rollout. With one row, every row of a draw meets the same."""
        return self.residuals[rng.integers(len(self.residuals), size=(steps, self.draws, rows))]

    def allowed(self, obs: Array) -> Array | None:
        """Guess what is allowed in imagined states, from the nearest real ones."""
        return None if self.limits is None else self.limits[self._nearest(obs)]

    def _nearest(self, obs: Array) -> Array:
        directions, lengths = self._distances
        return (lengths - (obs - self.places[0]) @ directions).argmin(-1)

    def answer(self, code: Callable[..., Array], *obs: Array) -> Array:
        """Put imagined states to what may be the user's code, which may know only states that can occur.

        If it fails, entries that have always been whole are rounded. Failing that, it gets real states.
        """
        with suppress(Exception):
            return code(*obs)
        whole = (self.places == self.places.round()).all(0)
        with suppress(Exception):
            return code(*(np.where(whole, x.round(), x) for x in obs))
        return code(*(self.places[self._nearest(x)] for x in obs))

    @cached_property
    def _distances(self) -> tuple[Array, Array]:
        places = self.places - self.places[0]
        scaled = places / np.maximum(places.var(0), 1e-30)
        return 2 * scaled.T, (scaled * places).sum(1)

    @cached_property
    def _categories(self) -> Array:
        return np.flatnonzero(self.spaces.entries[2])

    def roll_out(self, actor: Actor, start: Array, noise: Array) -> Rollout:
        """Follow `actor` from packed observations ``([draws,] n, size)``, for as long as there is `noise`."""
        spaces, (low, high), actions, causes = self.spaces, self.bounds[:, :-1], list[Array](), []
        obs = np.empty((len(noise) + 1, self.draws, *start.shape[-2:]), np.float32)
        obs[0] = start
        for step, (now, later) in enumerate(pairwise(obs)):
            actions.append(self.answer(lambda x: actor(x, len(actions)), now))
            causes.append(inputs_of(spaces, now, actions[-1]))
            # These two pass over a NaN, so a model that overflows still gives valid observations.
            np.fmin(np.fmax(now + self.change(causes[-1]) + noise[step], low), high, out=later)
            if self.circles.size:  # Small errors would otherwise add up, to where no state lies.
                first, second = (later[..., entries] for entries in self.circles)
                radius = np.hypot(first, second) + 1e-30
                later[..., self.circles[0]], later[..., self.circles[1]] = first / radius, second / radius
            if len(self._categories):
                later[..., self._categories] = np.rint(later[..., self._categories])
        action, arrivals, alive = np.stack(actions), spaces.encode(obs[1:]), np.ones(obs.shape[:-1])
        ends = 0.0 if self.ending is None else expit(_along(self.ending, arrivals))
        alive[1:] = (alive[1:] - ends).cumprod(0)
        if self.reward is not None:
            known = self.answer(partial(known_rewards, self.reward, spaces, action), obs[:-1], obs[1:])
            return Rollout(obs, action, np.where(np.isfinite(known), known, self.bounds[0, -1]), alive)
        reward = _along(self.payoff, np.concatenate([causes, arrivals], -1)).clip(*self.bounds[:, -1])
        return Rollout(obs, action, reward + self.bonus * ends, alive)


def _along(function: Functions, inputs: Array) -> Array:
    """Evaluate one output at every step of ``(steps, draws, n, inputs)``, in pieces that fit the cache."""
    steps, draws, count, size = inputs.shape
    rows = inputs.swapaxes(0, 1).reshape(draws, -1, size)
    pieces = np.array_split(rows, min(steps * draws * count // 512 + 1, rows.shape[1]), 1)
    return np.hstack([function(piece) for piece in pieces]).reshape(draws, steps, count).swapaxes(0, 1)


def known_rewards(reward: Reward, spaces: Spaces, action: Array, obs: Array, next_obs: Array) -> Array:
    """Call the user's reward on packed transitions with any leading axes."""
    codec = spaces.action_codec
    before, after = (spaces.unpack_each(x.reshape(-1, spaces.size)) for x in (obs, next_obs))
    actions = codec.unpack(action.reshape(-1, *codec.shape))
    rewards = list(map(reward, before, actions if codec.shape else actions.tolist(), after, strict=True))
    try:
        return np.array(rewards, float).reshape(obs.shape[:-1])
    except TypeError, ValueError:
        raise ValueError(f"reward must return one number, got {rewards[0]!r:.80}.") from None
