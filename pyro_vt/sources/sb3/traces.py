"""Noticing whether a model was trained under ``VecNormalize``.

An archive has no flag for it, and the statistics are a separate pickle. It leaves three traces:

- ``_last_obs`` is normalised, so it may lie outside the observation space.
- ``_last_original_obs`` is that same observation before normalising, where otherwise it is the one a
  step earlier. So the two are far apart.
- Adam's second moments for the first layer, over those for its bias, give each input's mean square,
  which normalising makes about one.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gs

from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.models import Features
from pyro_vt.sources.sb3.archive import DAMAGE, LARGEST_MEMBER, Archive
from pyro_vt.sources.sb3.spaces import top_parts

UNIT_SIZE = (0.55, 2.0)
"""The sizes of input, as Adam's moments show them, that pass for normalised."""

JUMP = 0.25
"""The least difference between the last two observations that is taken for more than one step."""

DRIFT = 3.0
"""The most standard deviations by which later statistics of the same training may move an observation."""

_STATISTICS = r"(?<![a-z])(?:(?:vec)?norm(?:ali[sz](?:e|er|ation))?|vec|env|stats|statistics)(?![a-z])"


def sign_of_normalisation(archive: Archive, spaces: Spaces) -> str | None:
    """Say what suggests that a plain network was trained on normalised observations, if anything does."""
    if (statistics := _statistics_beside(archive.path)) is not None:
        return f"{statistics.name} lies beside it"
    if (found := _last_observations(archive, spaces)) is None:
        return None
    last, original = found
    # Some environments overstep their own bounds, but then the raw observation does too.
    outside, raw_outside = (((x < spaces.low - 1e-3) | (x > spaces.high + 1e-3)).any(0) for x in found)
    if (outside & ~raw_outside).any():
        return "its last observation lies outside its observation space"
    sizes = _input_sizes(archive, _in_boxes(spaces))
    unit = sizes is not None and ((sizes > UNIT_SIZE[0]) & (sizes < UNIT_SIZE[1])).all()
    if unit and (abs(last - original).max(1) > JUMP).all():
        return "its inputs all had unit size, and its last observation is far from the raw one"
    return None


def contradicts(archive: Archive, spaces: Spaces, features: Features) -> bool:
    """Say whether `features` take the last raw observation away from the one that the model saw."""
    if (found := _last_observations(archive, spaces)) is None:
        return False
    last, original = found
    applied = features(torch.as_tensor(original).float()).numpy()
    with_them, without = (abs(x - last)[:, _in_boxes(spaces)].max(initial=0) for x in (applied, original))
    return bool(with_them > np.clip(without, JUMP, DRIFT))


def _statistics_beside(path: Path) -> Path | None:
    """Find a pickle named for normalising and for this archive, or for none if there is no other archive."""

    def words(name: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", re.sub(_STATISTICS, " ", name.lower())))

    alone = len(list(path.parent.glob("*.zip"))) == 1
    for file in sorted(path.parent.glob("*.pkl")):
        own = words(file.stem)
        if "norm" in file.stem.lower() and (own == words(path.stem) or (alone and not own)):
            return file
    zoo = path.parent / path.stem / "vecnormalize.pkl"
    return zoo if zoo.is_file() else None


def _in_boxes(spaces: Spaces) -> Array:
    """Say which inputs come from a Box, the only kind of space that is ever normalised."""
    return np.concatenate(
        [np.full(gs.flatdim(part), isinstance(part, gs.Box)) for part in top_parts(spaces).values()]
    )


def _last_observations(archive: Archive, spaces: Spaces) -> tuple[Array, Array] | None:
    """Return the last observations as the model saw them and raw, each ``(environments, inputs)``.

    Inputs that come from no Box are left at zero.
    """
    rows, parts = archive.data["n_envs"], top_parts(spaces).values()

    def numbers(buffer: bytes, part: gs.Space[Any]) -> Array:
        if not isinstance(part, gs.Box):
            return np.zeros((rows, gs.flatdim(part)))
        width = len(buffer) // (rows * gs.flatdim(part))  # Normalising turns any type into floats.
        values = np.frombuffer(buffer, part.dtype if width == np.dtype(part.dtype).itemsize else f"f{width}")
        return values.reshape(rows, gs.flatdim(part)).astype(float)

    try:
        last, original = (
            np.hstack([numbers(*pair) for pair in zip(archive.buffers(name), parts, strict=True)])
            for name in ("_last_obs", "_last_original_obs")
        )
    except (ValueError, TypeError):  # It has not been trained, or stores them in some other way.
        return None
    return last, original


def _input_sizes(archive: Archive, inputs: Array) -> Array | None:
    """Estimate the root mean square of those `inputs` that vary, if the optimiser kept second moments."""
    try:
        state = archive.tensors("policy.optimizer.pth")["state"]
        matrix, bias = state[0]["exp_avg_sq"], state[1]["exp_avg_sq"]
        if 4 * matrix.numel() > LARGEST_MEMBER or 4 * bias.numel() > LARGEST_MEMBER:
            return None
        sizes = (matrix.sum(0) / bias.sum()).sqrt().numpy()[inputs]
    except (ValueError, *DAMAGE):
        return None
    return sizes[sizes > 1e-6]
