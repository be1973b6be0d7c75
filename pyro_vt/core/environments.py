"""The runs' environments, stepped together, with everything that they return checked and copied."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from pyro_vt.core.identity import position
from pyro_vt.core.learner import Steps
from pyro_vt.core.seeds import Seed
from pyro_vt.core.spaces import LARGEST, Array, Spaces, layers
from pyro_vt.core.storage import State

Outcome = tuple[float, Array, bool, bool, float, Array | None]
"""What followed one action, in the order of `Steps`: from ``reward`` to ``next_allowed``."""

_FLAGS = (False, True, None)
_NORMALISERS = {gym.wrappers.NormalizeObservation: "obs_rms", gym.wrappers.NormalizeReward: "return_rms"}


def time_limit(env: gym.Env[Any, Any]) -> int | None:
    """Return the most steps that an episode can last, if a TimeLimit wrapper sets that."""
    limits = [x._max_episode_steps for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit)]
    return min(limits, default=None)


def checked_outcome(
    spaces: Spaces,
    reward: Any,
    next_obs: Any,
    terminated: Any,
    truncated: Any,
    duration: Any,
    next_allowed: Any,
) -> Outcome:
    """Check and copy what followed an action."""
    try:
        reward = float(reward if isinstance(reward, float | int) else np.asarray(reward).item())
    except TypeError, ValueError, OverflowError:
        raise ValueError(f"The reward must be one number, got {reward!r:.80}.") from None
    if not abs(reward) <= LARGEST:
        raise ValueError(f"The reward is {reward}, but must be finite and within {LARGEST}.")
    if not 0 < duration < math.inf:
        raise ValueError(f"The duration must be positive and finite, got {duration}.")
    if terminated not in _FLAGS or truncated not in _FLAGS:
        raise ValueError(
            f"terminated and truncated must be true or false, got {terminated!r:.80} and {truncated!r:.80}."
        )
    try:
        limits = None if terminated else spaces.action_codec.limit(next_allowed)
    except ValueError:
        if not truncated:  # Where no action follows, none need be legal.
            raise
        limits = None
    return reward, spaces.pack(next_obs), bool(terminated), bool(truncated), float(duration), limits


def as_steps(
    spaces: Spaces, obs: Array, allowed: Array | None, actions: Array, outcomes: Sequence[Outcome]
) -> Steps:
    """Join each run's transition into arrays."""
    *columns, limits = zip(*outcomes, strict=True)
    return Steps._make((obs, actions, *map(np.array, columns), _stacked(spaces, limits), allowed))


def _stacked(spaces: Spaces, limits: Sequence[Array | None]) -> Array | None:
    for limit in limits:
        if limit is not None:
            return np.array([spaces.action_codec.unlimited if one is None else one for one in limits])
    return None


class Environments:
    """One environment per run. Episode `k` of a run is reset with a seed from ``(seed, run, k)``.

    Args:
        envs: The environments.
        spaces: Their common spaces.
        seeds: The runs' seeds.
        purpose: Names the stream of reset seeds, so that evaluation never shares training's.

    Attributes:
        obs: Each run's packed observation, or None between episodes.
        allowed: The actions allowed there, or None for all.
        statistics: What each run's normalising wrappers had gathered at the last `pause`.
    """

    def __init__(
        self, envs: Sequence[gym.Env[Any, Any]], spaces: Spaces, seeds: Sequence[Seed], purpose: str = "reset"
    ) -> None:
        self.envs, self.spaces, self.seeds, self.purpose = envs, spaces, seeds, purpose
        self.episodes = [0] * len(seeds)
        self.obs: list[Array | None] = [None] * len(seeds)
        self.allowed: list[Array | None] = [None] * len(seeds)
        self.statistics: list[list[State]] = []
        self._positions: list[str] = []
        self._mask_methods: dict[int, Any] = {}

    def look(self) -> tuple[Array, Array | None]:
        """Return the current observations and allowed actions, first resetting runs between episodes."""
        for run, current in enumerate(self.obs):
            if current is None:
                self._reset(run)
        return np.array(self.obs), _stacked(self.spaces, self.allowed)

    def _reset(self, run: int) -> None:
        seed = self.seeds[run].integer(self.purpose, self.episodes[run])
        obs, info = self.envs[run].reset(seed=seed)
        self.episodes[run] += 1
        self.allowed[run] = self.spaces.action_codec.limit(self._allowed(run, info))
        self.obs[run] = self.spaces.pack(obs)

    def _allowed(self, run: int, info: dict[str, Any]) -> Any:
        """Read ``info["action_mask"]``, Stable-Baselines3's ``action_masks()``, or a Box's bounds."""
        if "action_mask" in info:
            return info["action_mask"]
        if run not in self._mask_methods:
            found = (getattr(layer, "action_masks", None) for layer in layers(self.envs[run]))
            bounds = self.spaces.action_codec.bounds_of(self.envs[run].action_space)
            self._mask_methods[run] = next(filter(callable, found), lambda: bounds)
        return self._mask_methods[run]()

    def step(self, obs: Array, allowed: Array | None, actions: Array) -> Steps:
        """Take a packed action in each environment, from where `look` found it."""
        outcomes = [self._step(run, actions[run]) for run in range(len(actions))]
        return as_steps(self.spaces, obs, allowed, actions, outcomes)

    def _step(self, run: int, action: Array) -> Outcome:
        self.obs[run] = None  # Should the step fail, the environment's state is unknown.
        next_obs, reward, terminated, truncated, info = self.envs[run].step(
            self.spaces.action_codec.unpack(action)
        )
        duration, allowed = info.get("duration", 1.0), None if terminated else self._allowed(run, info)
        outcome = checked_outcome(self.spaces, reward, next_obs, terminated, truncated, duration, allowed)
        self.follow(run, outcome)
        return outcome

    def follow(self, run: int, outcome: Outcome) -> None:
        """Move a run to where an outcome ended."""
        _, next_obs, terminated, truncated, _, allowed = outcome
        self.obs[run], self.allowed[run] = (None, None) if terminated or truncated else (next_obs, allowed)

    def pause(self) -> None:
        """Note where each environment stands, for `resume`."""
        self._positions = [position(env) for env in self.envs]
        self.statistics = [[_statistics(*x) for x in _normalisers(env)] for env in self.envs]

    def forget(self) -> None:
        """Note that no environment stands where `obs` says, so that `resume` drops their episodes."""
        self._positions = []

    def resume(self) -> None:
        """Drop the episode of each environment that no longer stands where `pause` left it."""
        self._mask_methods = {}
        for run, env in enumerate(self.envs):
            if self._positions[run : run + 1] != [position(env)]:
                self.obs[run] = None
        self.restore_statistics()

    def restore_statistics(self, *, always: bool = False) -> None:
        """Give the `statistics` to each normalising wrapper that has seen less, unless its own are frozen.

        Args:
            always: Give them to every one, whatever it holds.
        """
        for env, saved in zip(self.envs, self.statistics, strict=False):
            for (wrapper, name), own in zip(_normalisers(env), saved, strict=False):
                moments = getattr(wrapper, name)
                enough = own["moments"]["count"] if wrapper.update_running_mean else 1
                if own["name"] == name and (always or moments.count < enough):
                    vars(moments).update(copy.deepcopy(own["moments"]))
                    vars(wrapper).update({k: np.copy(x) for k, x in own["sums"].items()})

    def state_dict(self) -> State:
        """Return the place in each episode. The environments themselves are not stored."""
        names = ("episodes", "obs", "allowed", "statistics")
        return {name: getattr(self, name) for name in names} | {"positions": self._positions}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.episodes, self.obs, self.allowed = state["episodes"], state["obs"], state["allowed"]
        self.statistics, self._positions = state["statistics"], state["positions"]
        if any(obs is not None and self.spaces.check(obs).shape != (self.spaces.size,) for obs in self.obs):
            raise ValueError("its last observation does not fit its spaces")


def _normalisers(env: gym.Env[Any, Any]) -> list[tuple[Any, str]]:
    """List Gymnasium's normalising wrappers, each with the attribute that holds its running moments."""
    return [(x, name) for x in layers(env) for kind, name in _NORMALISERS.items() if isinstance(x, kind)]


def _statistics(wrapper: Any, name: str) -> State:
    sums = {key: np.copy(x) for key, x in vars(wrapper).items() if key == "discounted_reward"}
    return {"name": name, "moments": dict(vars(getattr(wrapper, name))), "sums": sums}
