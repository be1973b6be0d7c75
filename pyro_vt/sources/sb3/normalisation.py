"""The statistics of a ``VecNormalize``, as a feature map."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor

from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.models import MLP, ConvNet, Standardised
from pyro_vt.sources.sb3.network import BY_HAND


def normalised(
    q: MLP | ConvNet, weights: Tensor, statistics: Any, spaces: Spaces
) -> tuple[MLP | ConvNet, Tensor]:
    """Make a network take raw observations, and give values in the units of raw rewards."""
    features, reward_scale = _standardiser(statistics, spaces)
    if features is not None:
        if isinstance(q, ConvNet):
            raise ValueError(
                f"normalised observations that hold images are not read. {BY_HAND}, "
                "inside a module that normalises"
            )
        q = replace(q, features=features)
    *_, (actions, width), _ = q.blocks.values()
    last = actions * (width + 1)
    return q, torch.cat([weights[:-last], weights[-last:] * reward_scale])


def _standardiser(statistics: Any, spaces: Spaces) -> tuple[Standardised | None, float]:
    """Turn a ``VecNormalize``, or a mapping of its numbers, into a feature map and the values' scale."""
    given = dict(statistics) if isinstance(statistics, Mapping) else _numbers_of(statistics)
    if unknown := given.keys() - {"mean", "var", "clip", "epsilon", "return_var"}:
        raise ValueError(
            f"normalisation takes mean, var, clip, epsilon and return_var, not {min(unknown)!r}. "
            "Where archives differ, give a list with an entry for each"
        )
    epsilon = given.get("epsilon", 1e-8)
    reward_scale = float(np.sqrt(given["return_var"] + epsilon)) if "return_var" in given else 1.0
    if "mean" not in given and "var" not in given:
        return None, reward_scale
    mean, var = _flat(given.get("mean"), spaces, 0.0), _flat(given.get("var"), spaces, 1 - epsilon)
    if not (np.isfinite(mean + var).all() and (var + epsilon > 0).all()):
        raise ValueError("normalisation needs finite means and positive variances")
    centre, scale = tuple(mean.tolist()), tuple(np.sqrt(var + epsilon).tolist())
    return Standardised(spaces.inputs, centre, scale, given.get("clip", 10.0)), reward_scale


def _numbers_of(wrapper: Any) -> dict[str, Any]:
    if not hasattr(wrapper, "norm_obs"):
        raise ValueError(
            f"normalisation must be a VecNormalize, a mapping with mean and var, or False, got {wrapper!r}. "
            "A statistics file is a pickle: if you trust it, open it with VecNormalize.load"
        )
    numbers = {"clip": wrapper.clip_obs, "epsilon": wrapper.epsilon}
    if wrapper.norm_reward:
        numbers["return_var"] = wrapper.ret_rms.var
    for name in ("mean", "var") if wrapper.norm_obs else ():
        moments = wrapper.obs_rms
        by_key = isinstance(moments, Mapping)
        numbers[name] = (
            {k: getattr(x, name) for k, x in moments.items()} if by_key else getattr(moments, name)
        )
    return numbers


def _flat(values: Any, spaces: Spaces, neutral: float) -> Array:
    """Lay statistics out as the inputs are. A Dict's categorical entries need none."""
    space = spaces.observation_space
    if isinstance(space, gs.Dict) and isinstance(values, Mapping):
        values = np.concatenate(
            [
                np.ravel(values.get(key, []))
                if isinstance(part, gs.Box)
                else np.full(gs.flatdim(part), neutral)
                for key, part in space.items()
            ]
        )
    if values is None or np.size(values) != spaces.inputs:
        raise ValueError(f"normalisation needs a mean and a var for every number in {space}")
    return np.ravel(values).astype(float)
