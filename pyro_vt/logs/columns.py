"""A log's columns: the part that each plays, and its cells as checked numbers. Refusals name the row."""

import math
import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pandas as pd

from pyro_vt.core.actions import ROUNDING
from pyro_vt.core.settings import require_known
from pyro_vt.core.spaces import LARGEST, Array

Names = Hashable | Sequence[Hashable]

USUAL_NAMES = {
    "action": "action actions act",
    "reward": "reward rewards rew",
    "terminated": "terminated terminateds terminal terminals termination terminations is_terminal",
    "truncated": "truncated truncateds truncation truncations timeout timeouts time_limit_truncated",
    "done": "done dones is_done is_last episode_terminals episode_end episode_ends end_of_episode",
    "first": "episode_start episode_starts is_first new_episode",
    "episode": "episode episodes episode_id episode_ids episode_index episode_idx episode_number episode_num "
    "episode_no eps_id ep_id ep trajectory trajectory_id traj_id",
    "time": "time timestamp timestamps datetime times ts",
    "date": "date",
    "step": "step steps t timestep timesteps step_id step_index frame_index",
    "allowed": "action_mask action_masks",
    "obs": "obs observation observations state states",
    "next_obs": "next_obs new_obs obs_next next_observation next_observations next_state next_states "
    "new_state final_obs final_observation terminal_observation",
}
"""The names by which a column takes a part. ``done`` is an end of either kind, and ``first`` a start."""
ROLES = (*USUAL_NAMES, "duration")
_SEVERAL = ("obs", "next_obs", "action", "allowed")  # Parts that numbered columns can share.
_MISSING = ["", "nan", "NaN", "None", "null", "NULL", "NA", "<NA>", "NaT"]
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_ARRAY_SYNTAX = re.compile(
    r"\b(?:dtype|device|shape)=(?:\([^()]*\)|[^,)]*)|\b(?:[aA]rray|tensor|list|np\.\w{1,9})\(|[][(){},;]"
)
_KEY = re.compile(r"""['"]([^'"]+)['"]\s*:""")


def folded(name: object) -> str:
    """Return the form in which names are compared: no letter case or outer space, one spelling of accents."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def bare(name: object) -> str:
    """Keep only a name's letters and digits, so that ``Episode ID`` is ``episode_id``."""
    return re.sub(r"[\W_]+", "", folded(name))


def usual_names(*roles: str) -> list[str]:
    """List the `bare` names that columns have in these parts."""
    return [bare(name) for role in roles for name in USUAL_NAMES[role].split()]


def position(header: Iterable[Hashable], name: Hashable) -> int:
    """Find a column by its exact name, or failing that by its `folded` one."""
    names = list(header)
    found = [index for index, own in enumerate(names) if own == name]
    found = found or [index for index, own in enumerate(names) if folded(own) == folded(name)]
    if not found:
        require_known(str(name), map(str, names), "column")
    if len(found) > 1:
        raise ValueError(f"The log has {len(found)} columns called {name!r}. Rename all but one.")
    return found[0]


def as_list(names: Names) -> list[Hashable]:
    """Accept one column's name or several."""
    if isinstance(names, Mapping):
        raise ValueError(f"Columns are given as a list, in the order of the space, got {names}.")
    listed = [names] if isinstance(names, str | int | np.integer) else list(names)  # type: ignore[call-overload]
    if not listed:
        raise ValueError("A list of columns must name at least one.")
    return listed


def _declined(names: Any) -> bool:
    return names is False or (isinstance(names, str) and not names)


def named(options: Mapping[str, Any], roles: Sequence[str] = ROLES) -> list[Hashable]:
    """List the columns that `options` give to any of `roles`."""
    given = (options.get(role) for role in roles)
    return [name for names in given if names is not None and not _declined(names) for name in as_list(names)]


def roles_of(header: Iterable[Hashable], options: Mapping[str, Any]) -> dict[str, Any]:
    """Give each part the columns that `options` name, or else those that have its usual names."""
    header = list(header)
    roles = {role: options[role] for role in ROLES if named(options, [role])}
    settled = {role for role in ROLES if options.get(role) is not None}
    if _declined(options.get("time")):
        settled |= {"date", "step"}
    if _declined(options.get("terminated")) or _declined(options.get("truncated")):
        settled.add("done")
    taken = set(map(folded, named(roles)))
    left = {
        x: bare(x)
        for x in header
        if folded(x) not in taken and not re.fullmatch(r"(unnamed: \d+)?", folded(x))
    }
    for role in USUAL_NAMES:
        if role not in settled and role != "next_obs" and (found := _called(left, usual_names(role), role)):
            roles[role] = found if len(found) > 1 else found[0]
            left = {name: key for name, key in left.items() if name not in found}
    for role in ("action", "reward"):
        try:
            for name in as_list(roles.setdefault(role, role)):
                position(header, name)
        except ValueError as error:
            raise ValueError(f"{error} Say which column is the {role} ({role}= or --{role}).") from None
    if "obs" not in roles:
        roles["obs"] = _observation({x: key for x, key in left.items() if not key.startswith("next")})
    if "next_obs" not in settled and (found := _successor(left, as_list(roles["obs"]))):
        roles["next_obs"] = found
    return roles


def _called(left: Mapping[Hashable, str], stems: Iterable[str], role: str) -> list[Hashable]:
    """Find the column with the first of these `bare` names that occurs, or columns numbered after it."""
    by_key = {key: name for name, key in left.items()}
    for stem in stems:
        if stem in by_key:
            return [stem if stem in left else by_key[stem]]
        numbers = sorted(
            int(x[1]) for key in by_key if (x := re.fullmatch(rf"{stem}(0|[1-9]\d{{0,8}})", key))
        )
        enough = role in _SEVERAL and len(numbers) > (role == "obs")
        if enough and numbers[0] < 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
            return [by_key[f"{stem}{number}"] for number in numbers]
    return []


def _observation(left: Mapping[Hashable, str]) -> list[Hashable]:
    """Take the columns that are left for the observation, if their names say in which order."""
    stems = {key.rstrip("0123456789") for key in left.values()}
    if len(found := list(left)) == 1 or len(found := _called(left, stems, "obs")) == len(left) > 0:
        return found
    raise ValueError(
        "Say which columns make the observation, in the order of the space (obs= or --obs). "
        f"These are left: {','.join(map(str, left)) or 'none'}"
    )


def _successor(left: Mapping[Hashable, str], obs: Sequence[Hashable]) -> list[Hashable]:
    by_name = {folded(name): name for name in left}
    namesakes = [by_name.get(f"next_{folded(name)}") for name in obs]
    if None not in namesakes:
        return list(namesakes)
    usual = bare(obs[0]).rstrip("0123456789") in usual_names("obs")
    found = _called(left, usual_names("next_obs"), "next_obs")
    return found if usual and len(found) == len(obs) else []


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


def column(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return a column, with no space around its text."""
    cells = frame.iloc[:, position(frame.columns, name)]
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    return cells.str.strip() if _is_text(cells) else cells


def _is_text(cells: pd.Series) -> bool:
    return pd.api.types.infer_dtype(cells) == "string"


def empty(cells: pd.Series) -> Array:
    """Say which cells hold nothing."""
    return np.array(cells.isna() | (_is_text(cells) and cells.isin(_MISSING)), bool)


def refuse(cells: pd.Series, bad: Any, why: str) -> None:
    """Raise for the first cell that is `bad`."""
    if np.any(bad):
        row = int(np.argmax(bad))
        (value,) = cells.iloc[[row]].tolist()
        raise ValueError(f"The column {cells.name!r} has {value!r:.80} in row {cells.index[row]}, {why}.")


def require(cells: pd.Series, missing: Array) -> None:
    """Raise for the first cell that is needed and `missing`."""
    if missing.any():
        raise ValueError(
            f"The column {cells.name!r} is empty in row {cells.index[missing.argmax()]}, or NaN. Fill the "
            "cell, or drop the row and name a time column so that the gap breaks the chain."
        )


def by_key(cells: pd.Series) -> list[pd.Series]:
    """Split a column of dictionaries, or of their text, into a column for each key. Others stay whole."""
    first = cells.iloc[int(empty(cells).argmin())]
    if isinstance(first, str) and _KEY.search(first):
        pieces = (_KEY.split(str(cell))[1:] for cell in cells)
        records = [dict(zip(x[::2], x[1::2], strict=True)) for x in pieces]
    elif isinstance(first, Mapping):
        records = [dict(cell) if isinstance(cell, Mapping) else {} for cell in cells]
    else:
        return [cells]
    return [part for _, part in pd.json_normalize(records).set_axis(cells.index).items()]


def numbers(cells: pd.Series, needed: Any = True) -> Array:
    """Return finite numbers, shape ``(rows, width)``. The width is 1 unless the cells hold arrays.

    True and yes are 1, and false and no are 0. An empty cell gives zeros unless its row is `needed`.
    """
    missing = empty(cells)
    require(cells, missing & needed)
    if missing.all():
        return np.zeros((len(cells), 1))
    filled = cells[~missing] if missing.any() else cells
    refuse(filled, cells.dtype.kind in "mMc", "which is not a real number")
    values = filled.to_numpy(float)[:, None] if cells.dtype.kind in "biuf" else _arrays(filled)
    if values.dtype != np.uint8:  # Images stay bytes.
        values = values.astype(float, copy=False)
        refuse(filled, ~(np.abs(values) <= LARGEST).all(-1), "which is not a finite number")
    if not missing.any():
        return values
    whole = np.zeros((len(cells), values.shape[1]), values.dtype)
    whole[~missing] = values
    return whole


def _arrays(cells: pd.Series) -> Array:
    codes, distinct = pd.factorize(cells) if _is_text(cells) else (slice(None), cells)
    rows = list(map(_entries, distinct))
    if _is_text(cells):
        shortened = np.array(["..." in x for x in distinct])[codes]
        refuse(cells, shortened, "an array that was shortened for print. Write it as a list, or to Parquet")
        unclosed = np.array([x.count("[") != x.count("]") for x in distinct])[codes]
        refuse(cells, unclosed, "an array that is cut short")
    widths = np.array(list(map(len, rows)))[codes]
    refuse(cells, widths == 0, "which is not a finite number")
    refuse(cells, widths != widths[0], f"where the first row has {widths[0]} finite numbers")
    return np.stack(rows)[codes]


def _entries(cell: Any) -> Array:
    """Flatten a number or an array, or what Python, NumPy, Torch or JSON prints for one."""
    if isinstance(cell, str):
        accountants = re.fullmatch(r"\([^\s,]*\)", cell)  # Who write -1.5 as (1.5).
        return np.array(
            [math.nan] if accountants else list(map(_number, _ARRAY_SYNTAX.sub(" ", cell).split()))
        )
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype.kind in "OU"):
        if all(isinstance(part, int | float) for part in cell):
            return np.array(cell, float)
        return np.concatenate(list(map(_entries, cell)))
    values = np.ravel(cell)
    return values if values.dtype.kind in "biuf" else np.array([_number(str(cell))])


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return _WORDS.get(text.lower().removeprefix("np.").rstrip("_"), math.nan)


def number(cells: pd.Series, needed: Any = True) -> Array:
    """Return one finite number for each row."""
    values = numbers(cells, needed)
    refuse(cells, values.shape[1] != 1, "where one number is needed")
    return values[:, 0].astype(float)


def flags(cells: pd.Series, needed: Any = True) -> Array:
    """Read true and false, yes and no, or 1 and 0. A column may also leave all its false cells empty."""
    values, missing = number(cells, False), empty(cells)
    require(cells, missing & needed & (values[~missing] == 0).any())
    refuse(cells, (values != 0) & (values != 1), "where true or false (or 1 or 0) is needed")
    return values == 1


def _value(cell: Any) -> Any:
    """Return what a label means: its exact number if it is one, and otherwise its `folded` text."""
    try:
        value = Decimal((text := folded(cell)).replace(",", "."))
    except InvalidOperation:
        return text
    return value if value.is_finite() else text


def changes(cells: pd.Series) -> Array:
    """Say where a label differs from the next row's. An empty cell keeps the label above it."""
    if cells.dtype.kind in "iu" and not cells.hasnans:
        return np.diff(cells) != 0
    codes, distinct = pd.factorize(cells.astype(str).mask(empty(cells)) if cells.dtype == object else cells)
    labels = np.append(pd.factorize(np.array(list(map(_value, distinct)), object))[0], -1)[codes]
    return np.diff(pd.Series(labels).mask(empty(cells)).ffill().fillna(-1)) != 0


def positions(cells: pd.Series, names: Sequence[Any]) -> Array:
    """Return each cell's position among `names`, or NaN if it is empty. A fraction may be rounded."""
    table = {_value(name): index for index, name in enumerate(names)}
    if len(table) < len(names):
        raise ValueError(f"The actions {list(names)} must differ in value, and by more than letter case.")
    levels = [key for key in table if isinstance(key, Decimal)]
    slack = ROUNDING * float(max(levels) - min(levels)) if levels else 0.0

    def find(value: Any) -> float:
        if isinstance(value, Decimal) and levels and value not in table:
            distances = np.abs(np.array(levels, float) - float(value))
            close = distances.min() <= min(slack, abs(float(value)) / 100) and float(value) % 1
            value = levels[distances.argmin()] if close else value
        return table.get(value, math.nan)

    codes, distinct = pd.factorize(cells.astype(str) if cells.dtype == object else cells)
    found = np.array([*(find(_value(cell)) for cell in distinct), math.nan], float)[codes]
    refuse(cells, np.isnan(found) & ~empty(cells), f"which is not among the actions {list(names)}")
    return found
