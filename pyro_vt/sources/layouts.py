"""From spaces to the layouts that Torch modules see, and observations to try modules on."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor

from pyro_vt.core.spaces import Spaces
from pyro_vt.models import Layout


def layout_of(space: gym.Space[Any]) -> Layout:
    """Describe the structure of a space's observations."""
    if isinstance(space, gs.Dict | gs.Tuple):
        keys = tuple(space.keys()) if isinstance(space, gs.Dict) else ()
        return Layout(
            parts=tuple(map(layout_of, space.values() if isinstance(space, gs.Dict) else space)), keys=keys
        )
    categories: tuple[range, ...] = ()
    if isinstance(space, gs.Discrete | gs.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, gs.Discrete) else space.nvec)
        categories = tuple(map(range, np.ravel(space.start), np.ravel(space.start) + counts))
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
