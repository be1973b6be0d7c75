"""What can be read off an environment without stepping it: its wrappers, its task and its position."""

import hashlib
from typing import Any

import gymnasium as gym
import numpy as np

LONGEST_MARKED = 1_024
"""Longer arrays and lists among an environment's attributes do not count toward its position."""


def layers(env: gym.Env[Any, Any]) -> list[gym.Env[Any, Any]]:
    """List an environment's wrappers from the outside in, then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def time_limit(env: gym.Env[Any, Any]) -> int | None:
    """Return the most steps that an episode can last, if a TimeLimit wrapper sets that."""
    limits = [x._max_episode_steps for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit)]
    return min(limits, default=None)


def plain_keywords(env: gym.Env[Any, Any]) -> dict[str, Any]:
    """Return the numbers, strings and lists of them that `gymnasium.make` was given."""
    keywords = env.spec.kwargs if env.spec else {}
    return {k: np.asarray(v).tolist() for k, v in keywords.items() if _is_plain(v) and k != "render_mode"}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, str | int | float) for item in value)
    return isinstance(value, str | int | float | np.number)


def described(env: gym.Env[Any, Any]) -> dict[str, Any]:
    """Say which task an environment is, as far as its registration or its class tells."""
    return {"name": env.spec.id if env.spec else type(env.unwrapped).__name__, "task": plain_keywords(env)}


def position(env: gym.Env[Any, Any]) -> str:
    """Digest an environment's position: its random generator, its count of steps and its numeric attributes.

    One that was never seeded makes itself a generator here, so it matches only itself and its copies.
    """
    generator = env.unwrapped.np_random.bit_generator.state
    elapsed = [x._elapsed_steps for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit)]
    reset = [x.has_reset for x in layers(env) if isinstance(x, gym.wrappers.OrderEnforcing)]
    numbers = sorted((name, x) for name, value in vars(env.unwrapped).items() if (x := _numbers(value)))
    return hashlib.sha256(repr((generator, elapsed, reset, numbers)).encode()).hexdigest()[:16]


def _numbers(value: Any) -> list[float]:
    """List the numbers that a value directly holds."""
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist() if value.size <= LONGEST_MARKED else ()
    items = value if isinstance(value, list | tuple) and len(value) <= LONGEST_MARKED else [value]
    return [
        x.item() if isinstance(x, np.generic) else x for x in items if isinstance(x, int | float | np.number)
    ]
