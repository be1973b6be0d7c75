"""Checked settings, with errors that suggest the name that was meant."""

import difflib
import importlib
import numbers
import pkgutil
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import pydantic


class Settings(pydantic.BaseModel):
    """Base of every group of settings: frozen, finite, and closed to unknown keys."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], what: str = "setting") -> Self:
        """Validate `values`, raising a `ValueError` that names the first fault in one line."""
        for key in values:
            require_known(key, cls.model_fields, what)
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"][:1]))
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "missing":
                raise ValueError(f"The {what} {name!r} is required.") from None
            raise ValueError(
                f"Bad {what} {name} = {fault['input']!r}: {message}" if name else message
            ) from None


def require_known(name: str, known: Iterable[str], what: str) -> None:
    """Raise unless `name` is among `known`, suggesting one that is near."""
    names = sorted(known)
    if name in names:
        return
    lower = {str(one).lower(): one for one in names}
    nearest = difflib.get_close_matches(str(name).lower(), lower, n=1)
    guess = f"Did you mean {lower[nearest[0]]!r}? " if nearest else ""
    listing = f"Known: {', '.join(names)}." if names else "There are none."
    raise ValueError(f"Unknown {what} {name!r}. {guess}{listing}")


def table(value: Any, what: str) -> dict[str, Any]:
    """Copy `value`, refusing anything but a table with text for keys."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"{what} must be a table of key = value, got {value!r:.100}.")
    return dict(value)


def recased(value: Any, known: Collection[str], what: str) -> dict[str, Any]:
    """Copy a table, giving the `known` spelling to keys that differ from it only in letter case."""
    spelt: dict[str, Any] = {}
    for key, item in table(value, what).items():
        own = key if key in known or key.lower() not in known else key.lower()
        if own in spelt:
            raise ValueError(f"{what} has the key {own!r} twice, in different letter cases.")
        spelt[own] = item
    return spelt


def known_keys(value: Any, known: Collection[str], what: str) -> dict[str, Any]:
    """Like `recased`, but refuse any other key."""
    spelt = recased(value, known, f"The {what}")
    for key in spelt:
        require_known(key, known, f"{what} key")
    return spelt


def whole(value: Any, name: str, least: int = 1) -> int:
    """Return a count as an `int`. It may be written as a float, such as ``1e4``."""
    if not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r:.80}.")
    return int(value)  # type: ignore[call-overload]


def import_extra(module: str, extra: str) -> Any:
    """Import a module that comes with an optional extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'{error}. Install it with: pip install "pyro-vt[{extra}]"') from error


def import_object(path: str) -> Any:
    """Import ``package.module:name``."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import {path!r} (the form is package.module:name): {error}.") from error
