"""The runs' environments, stepped together, with everything they return checked and copied."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from pyro_vt.core.environments import position
from pyro_vt.core.learner import NO_ACTION, Steps
from pyro_vt.core.seeds import Seed
from pyro_vt.core.spaces import LARGEST, Array, Spaces
from pyro_vt.core.storage import State

_FLAGS = (False, True, None)


def checked_step(
    spaces: Spaces,
    reward: Any,
    next_obs: Any,
    terminated: Any,
    truncated: Any,
    duration: Any,
    next_allowed: Any,
) -> tuple[float, Array, bool, bool, float, Array | None]:
    """Check what followed an action, returning it in the order of `Steps`."""
    try:
        reward = float(reward if isinstance(reward, float | int) else np.asarray(reward).item())
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"The reward must be one number, got {reward!r:.80}.") from None
    if not abs(reward) <= LARGEST:
        raise ValueError(f"The reward is {reward}, but must be finite and within {LARGEST}.")
    if not 0 < duration < math.inf:
        raise ValueError(f"The duration must be positive and finite, got {duration}.")
    if terminated not in _FLAGS or truncated not in _FLAGS:
        raise ValueError(
            f"terminated and truncated must be true or false, got {terminated!r:.80} and {truncated!r:.80}."
        )
    # Where no action follows, none need be legal.
    ended = terminated or (truncated and not np.any(next_allowed))
    mask = None if next_allowed is None or ended else spaces.mask(next_allowed)
    return reward, spaces.pack(next_obs), bool(terminated), bool(truncated), float(duration), mask


def require_choice(actions: Array | int) -> None:
    """Raise if a learner could not choose."""
    if NO_ACTION in actions if isinstance(actions, np.ndarray) else actions == NO_ACTION:
        raise ValueError(
            "The action values here are not finite, so no action was chosen. "
            "Scale the observations and rewards down, or lower the step size."
        )


def stack_steps(spaces: Spaces, obs: Array, actions: Array, outcomes: Sequence[tuple[Any, ...]]) -> Steps:
    """Join each run's `checked_step` into arrays."""
    *columns, masks = zip(*outcomes, strict=True)
    return Steps._make((obs, actions, *map(np.array, columns), _stack_masks(spaces, masks)))


def _stack_masks(spaces: Spaces, masks: Sequence[Array | None]) -> Array | None:
    for mask in masks:
        if mask is not None:
            return np.array([np.ones(spaces.actions, bool) if one is None else one for one in masks])
    return None


class World:
    """One environment per run. Episode `k` of a run is reset with a seed from ``(seed, run, k)``.

    Args:
        envs: The environments.
        spaces: Their common spaces.
        seeds: The runs' seeds.
        purpose: Names the stream of reset seeds, so that evaluation never shares training's.
    """

    def __init__(
        self, envs: Sequence[gym.Env[Any, Any]], spaces: Spaces, seeds: Sequence[Seed], purpose: str = "reset"
    ) -> None:
        self.envs, self.spaces, self.seeds, self.purpose = envs, spaces, seeds, purpose
        self.episodes = [0] * len(seeds)
        self.obs: list[Array | None] = [None] * len(seeds)  # None between episodes.
        self.masks: list[Array | None] = [None] * len(seeds)
        self._marks: list[str] = []

    def look(self) -> tuple[Array, Array | None]:
        """Return the current observations and masks, first resetting runs that are between episodes."""
        for run, current in enumerate(self.obs):
            if current is None:
                self._reset(run)
        return np.array(self.obs), _stack_masks(self.spaces, self.masks)

    def _reset(self, run: int) -> None:
        seed = self.seeds[run].integer(self.purpose, self.episodes[run])
        obs, info = self.envs[run].reset(seed=seed)
        self.episodes[run] += 1
        self.masks[run] = self.spaces.mask(info["action_mask"]) if "action_mask" in info else None
        self.obs[run] = self.spaces.pack(obs)

    def step(self, obs: Array, actions: Array) -> Steps:
        """Take an action in each environment, from the observations that `look` gave."""
        outcomes = [self._step(run, action) for run, action in enumerate(actions.tolist())]
        return stack_steps(self.spaces, obs, np.maximum(actions, 0), outcomes)  # A failed run has no action.

    def _step(self, run: int, action: int) -> tuple[Any, ...]:
        self.obs[run] = None  # Should the step fail, the environment's state is unknown.
        require_choice(action)
        next_obs, reward, terminated, truncated, info = self.envs[run].step(action + self.spaces.first_action)
        duration, mask = info.get("duration", 1.0), info.get("action_mask")
        outcome = checked_step(self.spaces, reward, next_obs, terminated, truncated, duration, mask)
        self.follow(run, outcome)
        return outcome

    def follow(self, run: int, outcome: tuple[Any, ...]) -> None:
        """Move a run to where a `checked_step` ended."""
        _, next_obs, terminated, truncated, _, mask = outcome
        self.obs[run], self.masks[run] = (None, None) if terminated or truncated else (next_obs, mask)

    def pause(self) -> None:
        """Note where each environment stands, for `resume`."""
        self._marks = [position(env) for env in self.envs]

    def forget(self) -> None:
        """Note that no environment stands where `obs` says, so that `resume` drops their episodes."""
        self._marks = []

    def resume(self) -> None:
        """Drop the episode of each environment that no longer stands where `pause` left it."""
        for run, env in enumerate(self.envs):
            if self._marks[run : run + 1] != [position(env)]:
                self.obs[run] = None

    def state_dict(self) -> State:
        """Return the position in each episode. The environments themselves are not stored."""
        return {"episodes": self.episodes, "obs": self.obs, "masks": self.masks, "marks": self._marks}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.episodes, self.obs, self.masks = state["episodes"], state["obs"], state["masks"]
        self._marks = state["marks"]
        if any(obs is not None and self.spaces.check(obs).shape != (self.spaces.size,) for obs in self.obs):
            raise ValueError("its last observation does not fit its spaces")
