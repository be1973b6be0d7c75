"""``VecNormalize``: noticing that a model was trained under it, and applying its statistics.

An archive has no flag for it, and the statistics are a separate pickle. It leaves three traces:

- ``_last_obs`` is normalised, so it may lie outside the observation space.
- ``_last_original_obs`` is that same observation before normalising, where otherwise it is the one a
  step earlier. So the two are far apart.
- Adam's second moments for the first layer, over those for its bias, give each input's mean square,
  which normalising makes about one.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gs

from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.models import Standardised
from pyro_vt.sources.sb3.archive import DAMAGE, LARGEST_MEMBER, Archive

UNIT_SIZE = (0.55, 2.0)
"""The sizes of input, as Adam's moments show them, that pass for normalised."""

JUMP = 0.25
"""The least difference between the last two observations that is taken for more than one step."""


def sign_of_normalisation(archive: Archive, spaces: Spaces) -> str | None:
    """Say what suggests that a plain network was trained on normalised observations, if anything does."""
    path = archive.path
    model, _, steps = path.stem.removesuffix("_steps").rpartition("_")
    # The names that CheckpointCallback and the RL Zoo give.
    for statistics in (f"{model}_vecnormalize_{steps}_steps.pkl", f"{path.stem}/vecnormalize.pkl"):
        if (path.parent / statistics).is_file():
            return f"{statistics} lies beside it"
    last, original = (
        archive.floats(name, archive.data["n_envs"], spaces.size)
        for name in ("_last_obs", "_last_original_obs")
    )
    if last is None or original is None or spaces.size != spaces.inputs:
        return None
    # Some environments overstep their own bounds, but then the raw observation does too.
    outside, raw_outside = (
        ((x < spaces.low - 1e-3) | (x > spaces.high + 1e-3)).any(0) for x in (last, original)
    )
    if (outside & ~raw_outside).any():
        return "its last observation lies outside its observation space"
    sizes = _input_sizes(archive)
    unit = sizes is not None and ((sizes > UNIT_SIZE[0]) & (sizes < UNIT_SIZE[1])).all()
    if unit and (abs(last - original).max(1) > JUMP).all():
        return "its inputs all had unit size, and its last observation is far from the raw one"
    return None


def _input_sizes(archive: Archive) -> Array | None:
    """Estimate each varying input's root mean square, if the optimiser kept second moments."""
    try:
        state = archive.tensors("policy.optimizer.pth")["state"]
        matrix, bias = state[0]["exp_avg_sq"], state[1]["exp_avg_sq"]
        if 4 * matrix.numel() > LARGEST_MEMBER or 4 * bias.numel() > LARGEST_MEMBER:
            return None
        sizes = (matrix.sum(0) / bias.sum()).sqrt().numpy()
    except (ValueError, *DAMAGE):
        return None
    return sizes[sizes > 1e-6]


def standardiser(statistics: Any, spaces: Spaces) -> tuple[Standardised | None, float]:
    """Turn a ``VecNormalize``, or a mapping of its numbers, into a feature map and the values' scale."""
    given = dict(statistics) if isinstance(statistics, Mapping) else _numbers_of(statistics)
    if unknown := given.keys() - {"mean", "var", "clip", "epsilon", "return_var"}:
        raise ValueError(f"normalisation takes mean, var, clip, epsilon and return_var, not {min(unknown)!r}")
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
