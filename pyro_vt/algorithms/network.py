"""A new network for an environment's spaces."""

import numpy as np

from pyro_vt.core.spaces import Spaces
from pyro_vt.models import MLP, Features, RadialGrid, Standardised


def new_network(
    spaces: Spaces, hidden: tuple[int, ...] | None, grid: int | None = None, *, scale_inputs: bool = True
) -> MLP:
    """Build an architecture with one output for each action.

    Args:
        spaces: The environment's spaces.
        hidden: Widths of the hidden layers: empty for a linear function, None for two of 64.
        grid: Put this many radial features along each axis of a bounded observation.
        scale_inputs: Otherwise, map bounded observations to [-1, 1].
    """
    bounded = (spaces.high > spaces.low) & (np.maximum(-spaces.low, spaces.high) < 1e6)
    low, high = np.where(bounded, spaces.low, -1.0), np.where(bounded, spaces.high, 1.0)
    features = Features(spaces.inputs)
    if grid is not None:
        if not bounded.all():
            raise ValueError(
                f"grid needs finite bounds on every observation, got {spaces.observation_space}."
            )
        features = RadialGrid(spaces.inputs, tuple(low.tolist()), tuple(high.tolist()), grid)
    elif scale_inputs and spaces.inputs == spaces.size:  # One-hot inputs are best left sparse.
        centre, scale = (high + low) / 2, (high - low) / 2
        features = Standardised(spaces.inputs, tuple(centre.tolist()), tuple(scale.tolist()))
    hidden = (64, 64) if hidden is None else hidden
    return MLP(features, hidden, spaces.actions, bias=bool(hidden) or grid is None)
