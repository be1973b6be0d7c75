"""Settings that are the user's code. They are stored as fingerprints, and asked for again on loading."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_CODE = "$code"


def without_code(value: Any) -> Any:
    """Replace classes, functions, objects and import paths in a setting by their fingerprints.

    An object can offer its own ``fingerprint`` string. Otherwise its name stands for it.
    """
    if isinstance(value, Mapping):
        return {key: without_code(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_code(item) for item in value]
    if isinstance(value, str):
        return {_CODE: value.rpartition(":")[2]} if ":" in value else value
    if isinstance(value, np.generic):
        return without_code(value.item())
    if value is None or isinstance(value, bool | int | float):
        return value
    named = getattr(value, "func", value)  # A functools.partial goes by the function it wraps.
    return {_CODE: getattr(value, "fingerprint", None) or getattr(named, "__name__", type(named).__name__)}


def with_code(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Put the user's code back into stored settings, checking that it is what was saved."""
    needed = {name for name, value in stored.items() if _holds_code(value)}
    if extra := sorted(given.keys() - needed):
        raise ValueError(f"The saved agent takes no {extra[0]}=: its settings are stored with it.")
    for name in sorted(needed):
        if name not in given:
            raise ValueError(
                f"The agent was built with your own {name}. Pass it again: load(..., {name}=...)."
            )
        if without_code(given[name]) != stored[name]:
            raise ValueError(
                f"This {name} is not the one that the agent was built with: "
                f"{without_code(given[name])} against {stored[name]}."
            )
    return {**stored, **given}


def _holds_code(value: Any) -> bool:
    """Find fingerprints, and import paths too: a file must never get one imported."""
    if isinstance(value, Mapping):
        return _CODE in value or any(map(_holds_code, value.values()))
    if isinstance(value, list):
        return any(map(_holds_code, value))
    return isinstance(value, str) and ":" in value
