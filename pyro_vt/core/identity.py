"""Telling things apart without storing them: the user's code, a task, and an agent's experience."""

import dataclasses
import inspect
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array, Spaces, layers
from pyro_vt.core.storage import State, digest

_CODE = "$code"

MOST_LEAVES = 1_024
"""The numbers of one attribute that count toward an environment's task and position."""

DAY = 86_400
"""Seconds for which a time in an attribute is taken for the environment's start, and not its task."""

LEAST_OVERLAP = 32
"""Rows by which a log must repeat the middle of earlier experience to be taken for it, and not for chance."""


def without_code(value: Any) -> Any:
    """Replace classes, functions, objects and import paths in a setting by their names.

    An object can offer a ``fingerprint`` string to stand for it instead.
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
    """Find names of code, and import paths too: a file must never get one imported."""
    if isinstance(value, Mapping):
        return _CODE in value or any(map(_holds_code, value.values()))
    if isinstance(value, list):
        return any(map(_holds_code, value))
    return isinstance(value, str) and ":" in value


def plain_keywords(env: gym.Env[Any, Any]) -> dict[str, Any]:
    """Return the numbers, strings and lists of them that `gymnasium.make` was given."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(isinstance(item, str | int | float) for item in value)
        return isinstance(value, str | int | float | np.number)

    keywords = env.spec.kwargs if env.spec else {}
    return {k: np.asarray(v).tolist() for k, v in keywords.items() if is_plain(v) and k != "render_mode"}


def _leaves(value: Any, text: bool, depth: int = 4) -> Iterator[Any]:
    """Yield the numbers in a value, and its strings too if `text`."""
    if isinstance(value, int | float | np.number | np.bool_):
        yield float(value)
    elif isinstance(value, str):
        yield from [value] * text
    elif isinstance(value, np.ndarray) or hasattr(value, "to_numpy"):
        flat = np.ravel(value)
        yield from _leaves(flat[:: -(-flat.size // MOST_LEAVES) or 1].tolist(), text, depth)
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in islice(value.values() if isinstance(value, Mapping) else value, MOST_LEAVES):
            yield from _leaves(item, text, depth - 1)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | gym.envs.registration.EnvSpec):
        yield from _leaves([getattr(value, x.name, None) for x in dataclasses.fields(value)], text, depth)


def _contents(values: Mapping[str, Any], text: Any = ()) -> dict[str, list[Any]]:
    """List the numbers of each value that holds any. Strings count in those whose names are in `text`."""
    found = {key: list(islice(_leaves(x, key.strip("_") in text), MOST_LEAVES)) for key, x in values.items()}
    return {key: leaves for key, leaves in found.items() if leaves}


def _digests(contents: Mapping[str, list[Any]]) -> dict[str, int]:
    return {key: zlib.crc32(repr(leaves).encode()) for key, leaves in contents.items()}


def _undated(contents: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Give the values that hold this process's id or a recent reading of a clock, with those blanked."""
    spans = [(time.time() - DAY, time.time() + 1)]
    spans += [(0.9 * now, now) for now in (time.monotonic(), time.perf_counter())]
    spans = [(low * unit, high * unit) for low, high in spans for unit in (1, 1e3, 1e9)]
    pid = os.getpid()

    def is_reading(leaf: Any) -> bool:
        if isinstance(leaf, str) or (abs(leaf) < 1e9 and leaf == round(leaf, 4)):  # Clocks have more digits.
            return leaf == pid
        return any(low <= leaf <= high for low, high in spans)

    blanked = {key: [None if is_reading(x) else x for x in leaves] for key, leaves in contents.items()}
    return {key: leaves for key, leaves in blanked.items() if None in leaves}


def position(env: gym.Env[Any, Any]) -> str:
    """Digest where an environment stands: its random generator, its count of steps and its numbers.

    One that was never seeded makes itself a generator here, so it matches only itself and its copies.
    """
    counts = [vars(layer).get(name) for layer in layers(env) for name in ("_elapsed_steps", "_has_reset")]
    generator = env.unwrapped.np_random.bit_generator.state
    return digest([generator, counts, _digests(_contents(vars(env.unwrapped)))])


def task_of(env: gym.Env[Any, Any]) -> State:
    """Describe an environment's task by its name, its keywords, and digests of its attributes.

    Wrappers keep clocks and counters, and strings are often paths, so those count only where a
    constructor has a parameter of the same name. An environment with a ``fingerprint`` has that
    count in place of its own attributes. Under ``undated`` are digests that leave start times out.
    """
    keywords = {k: x for k, x in (env.spec.kwargs if env.spec else {}).items() if k != "render_mode"}
    contents = _contents({f"{key}=": x for key, x in keywords.items()}, [f"{key}=" for key in keywords])
    for layer in layers(env):
        parameters = inspect.signature(type(layer).__init__).parameters.keys() - {"render_mode"}
        own = {k: x for k, x in vars(layer).items() if layer is env.unwrapped or k.strip("_") in parameters}
        own.pop("_np_random_seed", None)
        if layer is env.unwrapped and hasattr(layer, "fingerprint"):
            own, parameters = {"fingerprint": layer.fingerprint}, {"fingerprint"}
        contents |= {f"{type(layer).__name__}.{k}": x for k, x in _contents(own, parameters).items()}
    return {
        "name": env.spec.id if env.spec else type(env.unwrapped).__name__,
        "task": plain_keywords(env),
        "attributes": _digests(contents),
        "undated": _digests(_undated(contents)),
    }


def constant_part(task: State, env: gym.Env[Any, Any]) -> State:
    """Drop the attributes that have changed since `task_of`: they are the environment's state."""
    now = task_of(env)["attributes"]
    return task | {"attributes": {key: x for key, x in task["attributes"].items() if now.get(key) == x}}


def task_difference(first: State | None, second: State | None) -> str | None:
    """Name something in which two tasks differ, if both are known and they do.

    An attribute may differ by a start time or a process id, if that is what it held in both.
    """
    if first is None or second is None:
        return None
    if first["name"] != second["name"] or digest(first["task"]) != digest(second["task"]):
        return "environment"
    excused = dict(first["undated"].items() & second["undated"].items())
    differing = (key for key, x in first["attributes"].items() if second["attributes"].get(key, x) != x)
    hint = "if that is no part of the task, give the environment a fingerprint string"
    return next((f"environment ({key}; {hint})" for key in differing if key not in excused), None)


def checksums(steps: Steps) -> Array:
    """Give a CRC-32 of each transition, which is the same whether it was lived or read from a log."""
    columns = (steps.obs, steps.action, steps.reward, steps.terminated, steps.next_obs)
    count = len(steps.reward)
    sums: list[int] = []
    for start in range(0, count, piece := 2**20 // steps.obs.shape[-1] + 1):
        rows = np.concatenate(
            [x.reshape(count, -1)[start : start + piece] for x in columns], axis=1, dtype=np.float32
        )
        # A log need not say where a task ended.
        rows[steps.terminated[start : start + piece], -steps.obs.shape[-1] :] = 0
        sums += map(zlib.crc32, np.add(rows, 0, order="C"))  # Adding turns -0.0 into 0.0.
    return np.array(sums, np.uint32)


class Experience:
    """Which transitions one agent has taken in, as a checksum of each.

    Args:
        spaces: The agent's.

    Attributes:
        logs: Those of each log that was fitted.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._tabular = bool(spaces.entries[2].all())
        self._lived = bytearray()
        self._waiting: list[Steps] = []
        self.logs: list[Array] = []

    @property
    def lived(self) -> Array:
        """Those of the agent's own steps, in order."""
        self._catch_up()
        return np.frombuffer(bytes(self._lived), np.uint32)

    def add(self, steps: Steps) -> None:
        """Count a step of the agent's own."""
        self._waiting.append(steps)
        if len(self._waiting) == 32:  # Many at once cost little more than one.
            self._catch_up()

    def _catch_up(self) -> None:
        if self._waiting:
            columns = islice(zip(*self._waiting, strict=True), 7)
            self._lived += checksums(Steps(*map(np.concatenate, columns))).tobytes()
            self._waiting = []

    def add_log(self, log: Array) -> None:
        """Count a log's rows, given their `checksums`, in place of any shorter copy of it."""
        self.logs = [*(x for x in self.logs if not np.array_equal(x, log[: len(x)])), log]

    def unseen(self, log: Array) -> Array:
        """Say which of a log's rows, given their `checksums`, are not among the transitions held.

        Where transitions do not recur by chance, as with continuous observations, a row is held if any
        transition equals it. Otherwise a run of rows is held if it repeats the start of an earlier log to
        the end of either, or if it repeats `LEAST_OVERLAP` varied rows anywhere.
        """
        unseen, earlier = np.ones(len(log), bool), [self.lived, *self.logs]
        if not self._tabular and not any(map(_recurs, [log, *earlier])):
            return ~np.isin(log, np.concatenate(earlier))
        for held in self.logs:
            if np.array_equal(log[: len(held)], held[: len(log)]):
                unseen[: len(held)] = False
        if len(log) >= LEAST_OVERLAP:
            runs, known = _runs(log), np.concatenate([_runs(x) for x in earlier])
            for start in np.flatnonzero(np.isin(runs, known)).tolist():
                rows = slice(start, start + LEAST_OVERLAP)
                if unseen[rows].any() and 2 * len(set(log[rows].tolist())) > LEAST_OVERLAP:
                    unseen[rows] = False
        return unseen

    def has_steps_of(self, other: Experience) -> bool:
        """Say whether this agent began with the steps that `other` took."""
        return np.array_equal(self.lived[: len(other.lived)], other.lived)

    def holds(self, other: Experience) -> bool:
        """Say whether this agent has every transition that `other` has."""
        return self.has_steps_of(other) and all(
            any(np.array_equal(log, own) for own in self.logs) or not self.unseen(log).any()
            for log in other.logs
        )

    def state_dict(self) -> State:
        """Return the checksums."""
        return {"lived": self.lived, "logs": self.logs}

    @classmethod
    def from_state(cls, state: State, spaces: Spaces) -> Experience:
        """Restore `state_dict`."""
        experience = cls(spaces)
        experience._lived, experience.logs = bytearray(state["lived"].tobytes()), list(state["logs"])
        return experience


def _recurs(sums: Array) -> bool:
    """Say whether more than one transition in a hundred is a repeat."""
    return len(np.unique(sums)) < 0.99 * len(sums)


def _runs(sums: Array) -> Array:
    """Hash every `LEAST_OVERLAP` consecutive checksums."""
    runs = np.zeros(max(len(sums) - LEAST_OVERLAP + 1, 0), np.uint64)
    for offset in range(LEAST_OVERLAP):
        runs = runs * np.uint64(0x9E3779B97F4A7C15) + sums[offset : offset + len(runs)]
    return runs
