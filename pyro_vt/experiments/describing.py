"""Python values in TOML's types, and the identity of a set of sources."""

import datetime
import functools
import hashlib
import os
from collections.abc import Mapping
from typing import Any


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
        return f"{plain(value.func)} with {plain(value.args)} and {plain(value.keywords)}"
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def fingerprint(sources: Any) -> str:
    """Digest the names and weights of a set of sources, in order."""
    digest = hashlib.sha256()
    for source in sources or ():
        digest.update(f"{source.name!r} {source.weights.numel()}".encode())
        digest.update(source.weights.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
