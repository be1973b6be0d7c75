"""Python values in TOML's types, and the identity of a set of sources."""

import datetime
import functools
import hashlib
import os
import sys
from collections.abc import Mapping
from typing import Any

_NO_PATH = "no import path: "


def plain(value: Any) -> Any:
    """Convert to TOML's types: None is left out of tables, and code goes by its import path."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    if isinstance(value, str | bool | int | float | datetime.date | datetime.time):
        return value
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, functools.partial):
        return f"{_NO_PATH}{plain(value.func)} with {plain(value.args)} and {plain(value.keywords)}"
    named = value if hasattr(value, "__qualname__") else type(value)
    module, name = named.__module__, named.__qualname__
    found = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))
    return f"{module}:{name}" if found is value and module != "__main__" else f"{_NO_PATH}{module}:{name}"


def unimportable(value: Any) -> list[str]:
    """List the code that `plain` found no import path for: lambdas, objects, and a script's own."""
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return list(dict.fromkeys(name for item in items for name in unimportable(item)))
    return [value.replace(_NO_PATH, "")] if isinstance(value, str) and value.startswith(_NO_PATH) else []


def fingerprint(sources: Any) -> str:
    """Digest the names and weights of a set of sources, in order."""
    digest = hashlib.sha256()
    for source in sources or ():
        digest.update(f"{source.name!r} {source.weights.numel()}".encode())
        digest.update(source.weights.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
