"""Configurations as people write them: TOML files, and ``--set`` on the command line."""

import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pyro_vt.core.settings import require_known

MOST_BYTES = 2**20
DEEPEST = 20
"""Levels of tables and lists."""

# Parsing a dotted key takes memory in the square of its parts, so a long one must be found first.
_PART = r"""(?<![\w\\-])(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:{_PART}[ \t]*+\.[ \t]*+){{{DEEPEST}}}")
_HINTS = {
    "\N{NO-BREAK SPACE}": "Replace the no-break space by a plain one.",
    r"=.*\d,\d": "Write decimals with a point.",
    r'".*\\': "Write a path with / or in single quotes.",
    "[\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}]": "Use straight quotes.",
    r"=\s*(True|False|TRUE|FALSE)": "Write true and false in lower case.",
    r"=\s*[A-Za-z]": "Put text in quotes.",
}


def read_toml(path: Path) -> dict[str, Any]:
    """Read a file, naming the line and the likely remedy if it is not TOML."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is larger than a configuration's limit of {MOST_BYTES:,} bytes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8 ({error}). Save it in that encoding.") from None
    try:
        return _loads(text)
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:200] if place else ""
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, line)), "")
        raise ValueError(f"{path} is not valid TOML: {error}. {line and repr(line)} {hint}".strip()) from None


def _loads(text: str) -> dict[str, Any]:
    too_deep = ValueError(f"it nests more than {DEEPEST} levels deep")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [table]
    for _ in range(DEEPEST):
        inside = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for items in inside for x in items if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return table


def read_assignment(assignment: str) -> tuple[list[str], Any]:
    """Split ``a.b=value`` into its keys and its value, which is TOML or else plain text.

    A key that holds a dot or an equals sign goes in double quotes.
    """
    part = r'"[^"]*"|[^".=]+'
    found = re.fullmatch(rf"\s*((?:{part})(?:\.(?:{part})){{0,{DEEPEST}}})\s*=(.*)", assignment, re.DOTALL)
    if not found:
        raise ValueError(f"--set takes key=value, got {assignment!r}.")
    keys, text = [key.strip().strip('"') for key in re.findall(part, found[1])], found[2].strip()
    try:
        return keys, _loads(f"value = {text}")["value"]
    except ValueError:
        return keys, text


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
