"""From spaces to the layouts that Torch modules see, and observations to try modules on."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor

from pyro_vt.core.spaces import Spaces, entries, parts_of
from pyro_vt.models import Layout


def layout_of(space: gym.Space[Any]) -> Layout:
    """Describe the structure of a space's observations."""
    if parts := parts_of(space):
        keys = tuple(parts) if isinstance(space, gs.Dict) else ()
        return Layout(parts=tuple(map(layout_of, parts.values())), keys=keys)
    low, high, categorical = entries(space)
    categories = tuple(map(range, low[categorical].astype(int), high[categorical].astype(int) + 1))
    return Layout(tuple(map(int, space.shape or ())), categories)


def probes(spaces: Spaces, count: int, scale: float | None = None) -> Tensor:
    """Draw encoded observations ``(count, inputs)``, the same ones on every call.

    They lie within the bounds, or if `scale` is given, within that of zero whatever the bounds.
    """
    layout = layout_of(spaces.observation_space)
    if scale is None:
        low = np.where(spaces.low > -1e6, spaces.low, np.minimum(spaces.high, 1) - 2)
        high = np.where(spaces.high < 1e6, spaces.high, np.maximum(low, -1) + 2)
    else:
        low, high = np.full(spaces.inputs, -scale), np.full(spaces.inputs, scale)
    draws = np.random.default_rng(0).uniform(low, high, (count, spaces.inputs))
    return layout.encode(layout.decode(torch.as_tensor(draws)))
