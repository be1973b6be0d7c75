"""From archives to a set of sources."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from pyro_vt.core.spaces import Spaces
from pyro_vt.core.storage import PathLike
from pyro_vt.models import MLP
from pyro_vt.sources.sb3.archive import DAMAGE, Archive
from pyro_vt.sources.sb3.network import read_network, with_statistics
from pyro_vt.sources.sb3.normalisation import sign_of_normalisation, standardiser
from pyro_vt.sources.sources import Source, Sources, chosen_names


def from_sb3(
    paths: PathLike | Iterable[PathLike],
    env: gym.Env[Any, Any] | Spaces | None = None,
    *,
    names: Sequence[str] | None = None,
    normalisation: Any = None,
) -> Sources:
    """Read DQN archives.

    Args:
        paths: One or more files from ``model.save``. The ``.zip`` may be left off.
        env: An environment with their spaces, or those spaces. Only images need it.
        names: A name for each. By default the file's, or its folder's where files share a name.
        normalisation: For models trained under ``VecNormalize``: that wrapper, or a mapping with its
            ``mean`` and ``var`` (and ``clip``, ``epsilon``, ``return_var``). False declares that there
            was none. One value serves all archives, and a list has one for each.
    """
    files = [_existing(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    stems = [file.stem for file in files]
    names = chosen_names(
        names, stems if len(set(stems)) == len(stems) else [f"{x.parent.name}/{x.stem}" for x in files]
    )
    each = normalisation if isinstance(normalisation, list | tuple) else [normalisation] * len(files)
    if len(each) != len(files):
        raise ValueError(f"There are {len(files)} archives but {len(each)} entries in normalisation.")
    wanted, sets = None if env is None else Spaces.of(env), []
    for file, name, statistics in zip(files, names, each, strict=True):
        try:
            sets.append(_read(file, name, wanted, statistics))
        except ValueError as error:
            raise ValueError(f"Cannot use {file} as a source: {str(error).rstrip('.')}.") from None
        except DAMAGE as error:
            raise ValueError(
                f"Cannot use {file} as a source: it is truncated, damaged or in another format ({error!r})."
            ) from error
    return Sources.joined(sets)


def _existing(path: PathLike) -> Path:
    for candidate in (Path(path), Path(f"{path}.zip")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no Stable-Baselines3 archive at {path}.")


def _read(file: Path, name: str, wanted: Spaces | None, statistics: Any) -> Sources:
    archive = Archive(file)
    q, weights, spaces = read_network(archive, wanted)
    if statistics is None:
        if isinstance(q, MLP) and (sign := sign_of_normalisation(archive, spaces)):
            raise ValueError(
                f"it seems to have been trained on normalised observations ({sign}), and an archive does not "
                "hold their statistics. Pass the VecNormalize it was trained with as normalisation=, or "
                '{"mean": ..., "var": ...}. If there was none, pass normalisation=False'
            )
    elif statistics is not False:
        features, reward_scale = standardiser(statistics, spaces)
        q = with_statistics(q, features)
        *_, (actions, width), _ = q.blocks.values()
        weights[-actions * (width + 1) :] *= reward_scale
    seed = archive.data.get("seed")  # Equal seeds give equal initial weights.
    origin = None if seed is None else f"Stable-Baselines3 seed {seed}"
    return Sources([Source(name, q, weights, origin=origin)], spaces, float(archive.data["gamma"]))
