"""Which of a file's columns plays which part in a transition."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from pyro_vt.logs.columns import folded, position

Names = Hashable | Sequence[Hashable]

OPTIONAL = ("episode", "time", "terminated", "truncated")
"""Parts that a column takes by bearing their name."""
NUMERIC = ("obs", "next_obs", "action", "reward", "duration", "time")
ROLES = (*NUMERIC, "episode", "terminated", "truncated", "allowed")


def as_list(names: Names) -> list[Hashable]:
    """Accept one column's name or several."""
    if isinstance(names, Mapping):
        raise ValueError(f"Columns are given as a list, in the order of the space, got {names}.")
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
    for role in ("action", "reward"):
        try:
            position(header, whole[role])
        except ValueError as error:
            raise ValueError(f"{error} Say which column is the {role} ({role}= or --{role}).") from None
    taken = set(map(folded, named(whole)))
    left = {folded(name): name for name in header if folded(name) not in taken and name.strip()}
    whole = {role: left.pop(role) for role in OPTIONAL if role in left} | whole
    if "obs" not in whole:
        whole["obs"] = _observation([name for key, name in left.items() if not key.startswith("next_")])
    successors = [left.get(f"next_{folded(name)}") for name in as_list(whole["obs"])]
    return ({"next_obs": successors} if all(successors) else {}) | whole


def _observation(left: list[str]) -> list[str]:
    """Take the columns that are left for the observation, if their names say in which order."""
    if len(left) == 1:
        return left
    if not left:
        raise ValueError("No column is left to be the observation.")
    by_name, stem = {folded(name): name for name in left}, re.sub(r"\d+$", "", folded(left[0]))
    for first in (0, 1):
        numbered = [f"{stem}{first + index}" for index in range(len(left))]
        if set(numbered) == by_name.keys():
            return [by_name[name] for name in numbered]
    raise ValueError(
        "Say which columns make the observation, in the order of the space (obs= or --obs). "
        f"These are left: {','.join(left)}"
    )


def space_order(names: Sequence[Hashable], labels: Sequence[str]) -> list[int]:
    """Find the logged number for each entry of an observation.

    They are taken in order, unless all are named after a Dict's keys, which Gymnasium may have sorted.

    Args:
        names: The column of each logged number.
        labels: The space's `Spaces.labels`.
    """
    keys = [folded(re.sub(r"\[\d+\]$", "", label)) for label in labels]
    stems = [x if x in keys else re.sub(r"[\W_]*\d+\W*$", "", x) for x in map(folded, names)]
    if any(keys) and sorted(stems) == sorted(keys):
        places = np.empty(len(keys), int)
        places[np.argsort(keys, kind="stable")] = np.argsort(stems, kind="stable")
        return places.tolist()
    for name, stem, key in zip(names, stems, keys, strict=True):
        if stem and stem in keys and stem != key:
            raise ValueError(
                f"The column {name!r} is in the place of {key!r}. List obs in the order {', '.join(labels)}."
            )
    return list(range(len(keys)))
