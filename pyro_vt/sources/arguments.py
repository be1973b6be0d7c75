"""The forms in which users name new sources, and hand over their modules."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from pyro_vt.core.storage import PathLike, files_named

Modules = nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module]


def chosen_names(given: Sequence[str] | None, defaults: Sequence[str]) -> Sequence[str]:
    """Return one name for each new source."""
    if not defaults:
        raise ValueError("A set of sources needs at least one member.")
    if given is not None and (isinstance(given, str) or len(given) != len(defaults)):
        raise ValueError(
            f"names must be a list with one for each of the {len(defaults)} sources, got {given!r}."
        )
    return [str(name) for name in given or defaults]


def named_files(
    paths: PathLike | Iterable[PathLike], names: Sequence[str] | None, suffix: str, kind: str, writer: str
) -> tuple[list[Path], Sequence[str]]:
    """Expand paths, folders and patterns, and name each file with as many folders as tell them apart."""
    files = []
    for given in paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"Expected the path of a file, got {given!r:.80}. Write one with {writer}.")
        path = Path(given).expanduser()
        found = [x for x in (path, Path(f"{path}{suffix}")) if x.is_file()][:1] or files_named(path, suffix)
        if not found:
            raise FileNotFoundError(f"There is no {kind} at {path}.")
        files += found
    parts = [file.absolute().with_suffix("").parts for file in files]
    depth = 1
    while len({x[-depth:] for x in parts}) < len(set(parts)):
        depth += 1
    return files, chosen_names(names, ["/".join(x[-depth:]) for x in parts])


def module_list(modules: Modules) -> list[nn.Module]:
    """Accept one module, several, or a mapping to them."""
    if isinstance(modules, Mapping):
        modules = modules.values()
    several = isinstance(modules, nn.ModuleList) or (
        isinstance(modules, Iterable) and not isinstance(modules, nn.Module)
    )
    found: list[Any] = list(modules) if several else [modules]  # type: ignore[arg-type]
    for module in found:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"Expected instances of torch.nn.Module, got {module!r:.80}. "
                "Of a Stable-Baselines3 DQN, pass model.q_net."
            )
    return found
