"""Controllers that have a memory, such as a PID: what they are shown, and how their memory is saved."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from pyro_vt.core.learner import Follower, Steps
from pyro_vt.core.source import Function, Source
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State, digest

MOST_WAITING = 64
"""Observations that a controller has answered, and whose transitions may still be reported."""

Decider = Callable[[Array, Array | None, "Memory | None"], Array]
"""Gives packed actions for packed observations, within what is allowed, where its source has a memory."""

_IN_USE: WeakValueDictionary[int, Memory] = WeakValueDictionary()


class Memory:
    """A controller with a memory, as one run lives with it. It sees each real observation once.

    The first run to need it gets the user's own object. Any other gets a copy, so runs never share one.
    """

    def __init__(self, policy: Function, spaces: Spaces, *, private: bool = False) -> None:
        self.policy, self.spaces = policy, spaces
        owner = not private and _IN_USE.setdefault(id(policy.code), self) is self
        self.controller: Any = policy.code if owner else copy.deepcopy(policy.code)
        self._answered: deque[tuple[Array, Array]] = deque(maxlen=MOST_WAITING)
        self._started = False
        self._as_given = {path: digest(x) for path, x in _plain_attributes(policy.fresh()).items()}

    def _answer_to(self, obs: Array) -> int | None:
        same = (np.array_equal(np.float32(seen), np.float32(obs)) for seen, _ in self._answered)
        return next((index for index, found in enumerate(same) if found), None)

    def see(self, obs: Array) -> Array:
        """Return its outputs for a real observation ``(size,)``, which it is shown unless it just was."""
        if (index := self._answer_to(obs)) is not None:
            return self._answered[index][1]
        if not self._started:
            self.controller.reset()
            self._started = True
        self._answered.append((obs.copy(), self.policy.of_each([self.controller], obs[None], self.spaces)[0]))
        return self._answered[-1][1]

    def passed(self, obs: Array) -> Array:
        """Do the same for an observation whose transition is complete, so that it is new if it recurs."""
        outputs = self.see(obs)
        for _ in range((self._answer_to(obs) or 0) + 1):  # Any before it will never be reported.
            self._answered.popleft()
        return outputs

    def reset(self) -> None:
        """Begin an episode."""
        self._answered.clear()
        self._started = False

    def copy(self) -> Any:
        """Return a controller that remembers what this one does, to imagine with."""
        controller = copy.deepcopy(self.controller)
        if not self._started:
            controller.reset()
        return controller

    def imagine(self, obs: Array) -> Array:
        """Give the outputs ``(n, width)`` that each of `obs` would get if it came next, changing nothing."""
        return np.stack([self._imagine(row) for row in obs])

    def _imagine(self, obs: Array) -> Array:
        if (index := self._answer_to(obs)) is not None:
            return self._answered[index][1]
        return self.policy.of_each([self.copy()], obs[None], self.spaces)[0]

    def branches(self, count: int) -> Callable[[Array], Array]:
        """Give the outputs along `count` imagined futures, a step at each call, changing nothing."""
        copies, first = [self.copy() for _ in range(count)], True

        def outputs(obs: Array) -> Array:
            nonlocal first
            index, first = self._answer_to(obs[0]) if first and (obs == obs[0]).all() else None, False
            if index is None:
                return self.policy.of_each(copies, obs, self.spaces)
            return np.tile(self._answered[index][1], (count, 1))

        return outputs

    def state_dict(self) -> State:
        """Return the controller's numbers and arrays that have changed since it was given."""
        own = _plain_attributes(self.controller)
        changed = [[path, x] for path, x in own.items() if digest(x) != self._as_given.get(path)]
        return {"started": self._started, "answered": list(self._answered), "attributes": changed}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`. It sets data, and never replaces code."""
        self._started = state["started"]
        self._answered = deque(map(tuple, state["answered"]), MOST_WAITING)
        self.controller.reset()
        for path, value in state["attributes"]:
            self._as_given.pop(tuple(path), None)
            holder = self.controller
            for name in path[:-1]:
                holder = _attributes(holder)[name]
            if not callable(before := _attributes(holder).get(path[-1])):
                object.__setattr__(holder, path[-1], _from_plain(value, before))


class Memories:
    """The sources of runs that advance together, with a `Memory` for each that needs one."""

    def __init__(self, sources: Sequence[Iterable[Source]], spaces: Spaces, *, private: bool = False) -> None:
        self.sources, self.spaces = [list(own) for own in sources], spaces
        self.of = {
            (run, position): Memory(source.policy, spaces, private=private)
            for run, own in enumerate(self.sources)
            for position, source in enumerate(own)
            if isinstance(source.policy, Function) and source.policy.remembers
        }

    def see(self, obs: Array) -> None:
        """Show every controller its run's real observation, whichever source is being followed."""
        for (run, _), memory in self.of.items():
            memory.see(obs[run])

    def observe(self, steps: Steps) -> None:
        """Move every controller past a transition of its run."""
        for (run, _), memory in self.of.items():
            memory.passed(steps.obs[run])
            if steps.terminated[run] or steps.truncated[run]:
                memory.reset()

    def reset(self, run: int) -> None:
        """Begin an episode in one run."""
        for (own, _), memory in self.of.items():
            if own == run:
                memory.reset()

    def outputs(self, run: int, position: int, obs: Array) -> Array:
        """Give one source's outputs ``(n, width)`` for `obs`, changing nothing."""
        return outputs_of(self.sources[run][position], self.spaces, obs, self.of.get((run, position)))

    def state_dict(self) -> State:
        """Return what the controllers remember."""
        return {"each": [memory.state_dict() for memory in self.of.values()]}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        for memory, own in zip(self.of.values(), state["each"], strict=True):
            memory.load_state_dict(own)


def outputs_of(source: Source, spaces: Spaces, obs: Array, memory: Memory | None) -> Array:
    """Give a source's outputs ``(n, width)`` for `obs`, where it has that `memory`, changing nothing."""
    return source.actor.outputs(obs, spaces) if memory is None else memory.imagine(obs)


def actions_of(
    source: Source, spaces: Spaces, obs: Array, allowed: Array | None, memory: Memory | None
) -> Array:
    """Give its packed actions likewise, within what is `allowed`."""
    return spaces.action_codec.choose(outputs_of(source, spaces, obs, memory), allowed)


def follower(
    sources: Sequence[Source], spaces: Spaces, deciders: Mapping[int, Decider] | None = None
) -> Follower:
    """Follow one source in each run, with memories that nothing else shares, or a run's decider over it."""
    memories = Memories([[source] for source in sources], spaces, private=True)
    decide = {run: partial(actions_of, source, spaces) for run, source in enumerate(sources)} | dict(
        deciders or {}
    )

    def follow(obs: Array, allowed: Array | None, starting: Array) -> Array:
        actions = []
        for run, row in enumerate(obs):
            if (memory := memories.of.get((run, 0))) is not None:
                if starting[run]:
                    memory.reset()
                memory.see(row)
            actions.append(decide[run](row[None], None if allowed is None else allowed[run, None], memory))
            if memory is not None:
                memory.passed(row)
        return np.concatenate(actions)

    return follow


def branches(
    source: Source, spaces: Spaces, count: int, memory: Memory | None = None
) -> Callable[[Array], Array]:
    """Give a source's outputs along `count` imagined futures, a step at each call.

    A controller goes on from its `memory`, or else starts afresh in each.
    """
    if memory is not None:
        return memory.branches(count)
    if isinstance(policy := source.actor, Function) and policy.remembers:
        return partial(policy.of_each, [policy.fresh() for _ in range(count)], spaces=spaces)
    return partial(policy.outputs, spaces=spaces)


def _attributes(holder: Any) -> dict[str, Any]:
    slots = [name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ())]
    found = {name: getattr(holder, name) for name in slots if hasattr(holder, name)}
    return {name: x for name, x in (found | getattr(holder, "__dict__", {})).items() if name[:2] != "__"}


def _plain_attributes(holder: Any, depth: int = 3) -> dict[tuple[str, ...], Any]:
    """Gather the data in an object and in the objects that it holds, by the names that lead to them."""
    found: dict[tuple[str, ...], Any] = {}
    for name, value in _attributes(holder).items():
        try:
            found[name,] = _as_plain(value)
        except TypeError:
            if depth and not isinstance(value, type) and type(value).__module__ != "builtins":
                found |= {(name, *path): x for path, x in _plain_attributes(value, depth - 1).items()}
    return found


def _as_plain(value: Any) -> list[Any]:
    """Describe data with its type, so that a float32 or a tuple comes back as one."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if isinstance(value, np.ndarray) else "scalar", np.array(value)]
    if isinstance(value, Tensor):
        return ["tensor", value]
    if isinstance(value, np.random.Generator):
        return ["generator", value.bit_generator.state]
    if type(value) in (list, tuple, deque, dict):
        return [type(value).__name__, list(map(_as_plain, value.items() if type(value) is dict else value))]
    if value is None or type(value) in (bool, int, float, str):
        return ["plain", value]
    raise TypeError(type(value))


def _from_plain(plain: list[Any], before: Any = None) -> Any:
    kind, value = plain
    if kind == "generator":
        before = before or np.random.default_rng()
        before.bit_generator.state = value
        return before
    if kind in (containers := {"list": list, "tuple": tuple, "dict": dict, "deque": deque}):
        items = containers[kind](map(_from_plain, value))
        return deque(items, before.maxlen) if isinstance(before, deque) else items
    return torch.as_tensor(value) if kind == "tensor" else value[()] if kind == "scalar" else value
