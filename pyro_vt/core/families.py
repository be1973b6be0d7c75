"""The built-in task families: a TOML description each, and the source sets that go with them."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyro_vt.core.settings import require_known

FOLDER = Path(__file__).parents[1] / "families"


def names() -> list[str]:
    """List the built-in families."""
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def describe(name: str) -> dict[str, Any]:
    """Return a built-in family's description, with the family that it extends filled in."""
    require_known(name, names(), "family")
    return extended(tomllib.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8")))


def extended(description: Mapping[str, Any]) -> dict[str, Any]:
    """Lay a description's keys over those of the built-in family named by its ``extends``."""
    own = dict(description)
    return describe(own.pop("extends")) | own if "extends" in own else own


def settings_for(tables: Mapping[str, Mapping[str, Any]], method: str) -> dict[str, Any]:
    """Merge, in order, the tables whose space-separated headings include `method`."""
    chosen = [table for heading, table in tables.items() if method in heading.split()]
    return {key: value for table in chosen for key, value in table.items()}


def preset_settings(family: str | None, method: str) -> dict[str, Any]:
    """Return the settings that a built-in family gives a method; nothing for any other family."""
    if family is None or family not in names():
        return {}
    return settings_for(describe(family).get("settings", {}), method)
