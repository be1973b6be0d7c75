"""From archives to a set of sources."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Spaces
from pyro_vt.core.storage import PathLike, files_named
from pyro_vt.models import MLP, Standardised
from pyro_vt.sources.arguments import chosen_names
from pyro_vt.sources.sb3.archive import DAMAGE, Archive
from pyro_vt.sources.sb3.network import read_network
from pyro_vt.sources.sb3.normalisation import normalised
from pyro_vt.sources.sb3.traces import contradicts, sign_of_normalisation


def from_sb3(
    paths: PathLike | Iterable[PathLike],
    env: gym.Env[Any, Any] | Spaces | None = None,
    *,
    names: Sequence[str] | None = None,
    normalisation: Any = None,
) -> tuple[list[Source], Spaces]:
    """Read DQN archives.

    Args:
        paths: One or more files from ``model.save``; the ``.zip`` may be left off. A folder, or a pattern
            such as ``agents/*.zip``, stands for its archives in alphabetical order.
        env: An environment with their spaces, or those spaces. Only images need it.
        names: A name for each. By default the file's, or its folder's where files share a name.
        normalisation: For models trained under ``VecNormalize``: that wrapper, or a mapping with its
            ``mean`` and ``var`` (and ``clip``, ``epsilon``, ``return_var``). False declares that there
            was none. One value serves all archives, and a list has one for each.
    """
    several = isinstance(paths, Iterable) and not isinstance(paths, str)
    files = [file for path in (paths if several else [paths]) for file in _archives(path)]  # type: ignore[union-attr]
    stems = [file.stem for file in files]
    names = chosen_names(
        names, stems if len(set(stems)) == len(stems) else [f"{x.parent.name}/{x.stem}" for x in files]
    )
    each = normalisation if isinstance(normalisation, list | tuple) else [normalisation] * len(files)
    if len(each) != len(files):
        raise ValueError(
            f"normalisation needs an entry for each of {', '.join(names)}, but has {len(each)}. "
            "Give None for an archive that was trained without."
        )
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
    for source, spaces in sets:
        sets[0][1].require_match(spaces, f"source {source.name!r}")
    return [source for source, _ in sets], sets[0][1]


def _archives(path: Any) -> list[Path]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected the path of an archive, got {path!r:.80}. Write one with model.save.")
    path = Path(path).expanduser()
    for candidate in (path, Path(f"{path}.zip")):
        if candidate.is_file():
            return [candidate]
    if not (files := files_named(path)):
        raise FileNotFoundError(f"There is no Stable-Baselines3 archive at {path}.")
    return files


def _read(file: Path, name: str, wanted: Spaces | None, statistics: Any) -> tuple[Source, Spaces]:
    archive = Archive(file)
    q, weights, spaces = read_network(archive, wanted)
    if statistics is None:
        if isinstance(q, MLP) and (sign := sign_of_normalisation(archive, spaces)):
            raise ValueError(
                f"it seems to have been trained on normalised observations ({sign}), and an archive does not "
                "hold their statistics. Give Sources.from_sb3 the VecNormalize it was trained with as "
                "normalisation=, or False if there was none. Save that set to use it from a command"
            )
    elif statistics is not False:
        q, weights = normalised(q, weights, statistics, spaces)
        if (
            isinstance(q, MLP)
            and isinstance(q.features, Standardised)
            and contradicts(archive, spaces, q.features)
        ):
            warnings.warn(
                f"{file} seems not to have been trained with these statistics. Give normalisation as a list "
                "with an entry for each archive, and None for one that was trained without.",
                stacklevel=4,
            )
    seed = archive.data.get("seed")  # Equal seeds give equal initial weights.
    origin = None if seed is None else f"Stable-Baselines3 seed {seed}"
    return Source(name, q, weights, origin=origin, gamma=float(archive.data["gamma"])), spaces
