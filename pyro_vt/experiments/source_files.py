"""Sources as configurations and commands name them: built-in sets, files and patterns."""

import os
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyro_vt.core import families
from pyro_vt.core.spaces import Spaces
from pyro_vt.core.storage import files_named

if TYPE_CHECKING:
    from pyro_vt.sources.sets import Sources


def expanded(part: str | os.PathLike[str]) -> list[str]:
    """Give a built-in set's name as it is, and a file, a pattern or a folder of archives as paths."""
    if part in families.names():
        return [str(part)]
    path = Path(part).expanduser().resolve()
    return sorted(map(os.path.realpath, files_named(path))) or [str(path)]


def load_sources(parts: Sequence[Any], spaces: Callable[[], Spaces | None] = lambda: None) -> "Sources":
    """Join sets, built-in sets by name, our files, and Stable-Baselines3 archives for those `spaces`."""
    from pyro_vt.sources.sets import Sources

    items = [x for part in parts for x in (expanded(part) if isinstance(part, str | os.PathLike) else [part])]
    sets = []
    for archives, alike in groupby(items, lambda x: isinstance(x, str) and x.lower().endswith(".zip")):
        if archives:
            sets.append(Sources.from_sb3(list(alike), spaces()))
            continue
        for item in alike:
            if isinstance(item, str):
                item = Sources.builtin(item) if item in families.names() else Sources.load(item)
            if not isinstance(item, Sources):
                raise ValueError(
                    f"sources are a vt.Sources, a built-in set's name or files, got {item!r:.80}."
                )
            sets.append(item)
    return Sources.joined(sets)
