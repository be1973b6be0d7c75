"""Which of a file's columns plays which part in a transition."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from pyro_vt.logs.columns import folded

Names = Hashable | Sequence[Hashable]

OPTIONAL = ("episode", "time", "terminated", "truncated")
"""Parts that a column takes by bearing their name."""
NUMERIC = ("obs", "next_obs", "action", "reward", "duration", "time")
ROLES = (*NUMERIC, "episode", "terminated", "truncated", "allowed")


def as_list(names: Names) -> list[Hashable]:
    """Accept one column's name or several."""
    listed = [names] if isinstance(names, str | int) else list(names)  # type: ignore[call-overload]
    if not listed:
        raise ValueError("A list of columns must name at least one.")
    return listed


def named(options: Mapping[str, Any], roles: Sequence[str] = ROLES) -> list[Hashable]:
    """List the columns that `options` give to any of `roles`."""
    return [name for role in roles if role in options for name in as_list(options[role])]


def required(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that are None, and add the usual names of the action and the reward."""
    given = {key: value for key, value in options.items() if value is not None}
    return {"action": "action", "reward": "reward", **given}


def completed(options: Mapping[str, Any], header: Sequence[str]) -> dict[str, Any]:
    """Give the parts that `options` leave open to the columns of `header` that are named for them."""
    whole = required(options)
    taken = set(map(folded, named(whole)))
    left = {folded(name): name for name in header if folded(name) not in taken and name.strip()}
    whole = {role: left.pop(role) for role in OPTIONAL if role in left} | whole
    if "obs" not in whole:
        whole["obs"] = [name for key, name in left.items() if not key.startswith("next_")]
        if not whole["obs"]:
            raise ValueError(f"None of the columns {list(header)} is left to be the observation.")
    successors = [left.get(f"next_{folded(name)}") for name in as_list(whole["obs"])]
    return ({"next_obs": successors} if all(successors) else {}) | whole
