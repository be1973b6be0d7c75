"""Task graphs: subtasks that call one another down to the environment's actions."""

import graphlib
import json
import keyword
import operator
import zlib
from collections import Counter, namedtuple
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pyro_vt.core.settings import require_known

if TYPE_CHECKING:
    from matplotlib.axes import Axes

State = Any  # A named tuple of whole numbers, with the graph's variables as its fields.


@dataclass(frozen=True)
class Action:
    """A leaf of a task graph: one of the environment's actions.

    Args:
        name: What subtasks call it.
        action: Its value in the environment's action space.
        variables: The variables that its reward and duration depend on. All of them by default.
    """

    name: str
    action: int
    variables: Sequence[str] | None = None


@dataclass(frozen=True)
class Subtask:
    """A part of a task, which calls its children until it ends.

    Args:
        name: What other subtasks call it.
        children: The names of the subtasks and actions that it chooses among.
        variables: The variables that its choices depend on. All of them by default.
        starts: ``starts(state)`` says whether it may be called. Anywhere by default.
        until: ``until(state)`` says whether it is finished. It is never called where it is finished.
        ends: ``ends(state, action, next_state)`` says whether a step finishes it, for an end that the next
            state alone does not reveal.
        pseudo_reward: ``pseudo_reward(state)`` is paid for finishing in that state. It shapes this subtask's
            choices, and its callers never see it.
        after: For some children, the fewer variables that decide where that child ends up, and so what
            remains to be earned after it. Sound for ``har``; the other methods also need the child's
            duration not to depend on the variables left out.
    """

    name: str
    children: Sequence[str]
    _: KW_ONLY
    variables: Sequence[str] | None = None
    starts: Callable[[State], bool] | None = None
    until: Callable[[State], bool] | None = None
    ends: Callable[[State, int, State], bool] | None = None
    pseudo_reward: Callable[[State], float] | None = None
    after: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def admits(self, state: State) -> bool:
        """Whether it may be called in a state."""
        return (self.starts is None or self.starts(state)) and not (self.until and self.until(state))

    def finished(self, state: State, action: int, next_state: State) -> bool:
        """Whether a step finishes it."""
        return bool(
            (self.until and self.until(next_state)) or (self.ends and self.ends(state, action, next_state))
        )


class TaskGraph:
    """An acyclic graph of subtasks, with the environment's actions as its leaves.

    Args:
        *nodes: The subtasks and actions. The first is the root, which lasts as long as the environment.
        variables: The names of the state's variables, which are whole numbers.
        decode: Turns an observation into the values of the variables. By default the observation already
            is those values: one number, a sequence in the same order, or a mapping with those names.

    Example:
        >>> graph = TaskGraph(
        ...     Subtask("Patrol", ["Out", "Back"]),
        ...     Subtask("Out", ["Left", "Right"], until=lambda s: s.x == 9),
        ...     Subtask("Back", ["Left", "Right"], until=lambda s: s.x == 0),
        ...     Action("Left", 0),
        ...     Action("Right", 1),
        ...     variables=["x"],
        ... )
        >>> graph.admissible("Patrol", graph.state(9))
        ['Back']
    """

    def __init__(
        self,
        *nodes: Subtask | Action,
        variables: Sequence[str],
        decode: Callable[[Any], Iterable[int]] | None = None,
    ) -> None:
        _check_graph(nodes, variables)
        self.nodes = {node.name: node for node in nodes}
        self.subtasks = {node.name: node for node in nodes if isinstance(node, Subtask)}
        self.root = self.subtasks[nodes[0].name]
        self.variables = tuple(variables)
        self.decode = decode
        self._state_type: Any = namedtuple("State", self.variables)  # type: ignore[misc]

    @classmethod
    def flat(
        cls, actions: Iterable[int], variables: Sequence[str], decode: Callable[[Any], Iterable[int]] | None
    ) -> Self:
        """Return the graph with no hierarchy, whose root chooses among the actions."""
        leaves = [Action(str(action), action) for action in actions]
        return cls(Subtask("Root", [x.name for x in leaves]), *leaves, variables=variables, decode=decode)

    def state(self, obs: Any) -> State:
        """Return an observation's variables, as a named tuple."""
        values = obs if self.decode is None else self.decode(obs)
        if isinstance(values, np.ndarray):
            if values.dtype.kind == "i" and values.shape == (len(self.variables),):
                return self.named(values.tolist())
            values = values.ravel().tolist()
        elif isinstance(values, Mapping):
            values = [values.get(name) for name in self.variables]
        values = list(values) if isinstance(values, Iterable) else [values]
        if len(values) != len(self.variables) or not all(map(_is_whole, values)):
            raise ValueError(
                f"the observation {obs!r} gives {values}, but the task graph needs one whole number for "
                f"each of {list(self.variables)}; give TaskGraph a decode= that returns them"
            )
        return self.named(map(int, values))

    def named(self, values: Iterable[int]) -> State:
        """Return the state with these values of the variables."""
        return self._state_type._make(values)

    def variables_of(self, name: str, child: str | None = None) -> tuple[str, ...]:
        """Return the variables of a node, or those that matter to a subtask after one of its children."""
        node = self.nodes[name]
        chosen = self.subtasks[name].after.get(child, node.variables) if child else node.variables
        return self.variables if chosen is None else tuple(v for v in self.variables if v in chosen)

    def variables_below(self, name: str) -> tuple[str, ...]:
        """Return the variables of a node and of all that it calls, at any depth."""
        children, reached = _children(self.nodes.values()), [name]
        for caller in reached:
            reached += [child for child in children[caller] if child not in reached]
        return tuple(v for v in self.variables if any(v in self.variables_of(x) for x in reached))

    def projection(self, variables: Sequence[str]) -> Callable[[State], tuple[int, ...]]:
        """Return a function from a state to the tuple of some of its variables."""
        columns = [self.variables.index(name) for name in variables]
        if len(columns) > 1:
            return operator.itemgetter(*columns)
        return operator.itemgetter(slice(columns[0], columns[0] + 1) if columns else slice(0))

    def admissible(self, name: str, state: State) -> list[str]:
        """Return the children that a subtask may call in a state."""
        children = self.subtasks[name].children
        return [c for c in children if c not in self.subtasks or self.subtasks[c].admits(state)]

    @property
    def fingerprint(self) -> str:
        """Identifies all of the graph that is not code: its nodes, their children and their variables."""
        outline = [
            (name, self.variables_of(name), int(node.action))
            if isinstance(node, Action)
            else (name, [(c, self.variables_of(name, c)) for c in node.children], bool(node.pseudo_reward))
            for name, node in sorted(self.nodes.items())
        ]
        return f"TaskGraph {zlib.crc32(json.dumps([self.variables, outline]).encode()):08x}"

    def draw(self, ax: Axes | None = None) -> Axes:
        """Draw the graph, root at the top, on new Matplotlib axes unless some are given."""
        from pyro_vt.hierarchy.plots import draw_graph

        return draw_graph(_children(self.nodes.values()), ax)

    def __repr__(self) -> str:
        return "\n".join(f"{name} -> {', '.join(task.children)}" for name, task in self.subtasks.items())


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer | np.bool_) or (
        isinstance(value, float | np.floating) and float(value).is_integer()
    )


def _children(nodes: Iterable[Subtask | Action]) -> dict[str, Sequence[str]]:
    return {node.name: node.children if isinstance(node, Subtask) else () for node in nodes}


def _check_graph(nodes: Sequence[Subtask | Action], variables: Sequence[str]) -> None:
    """Raise unless `nodes` make an acyclic graph over `variables`, all reached from the first."""
    if not nodes or not isinstance(nodes[0], Subtask):
        raise ValueError("a task graph starts with its root: TaskGraph(Subtask('Root', [...]), ...)")
    for node in nodes:
        if not isinstance(node, Subtask | Action):
            raise TypeError(f"a task graph is made of Subtask and Action objects, got {node!r}")
    _check_names("the graph's variables", variables, variables)
    for name in variables:
        if not name.isidentifier() or name.startswith("_") or keyword.iskeyword(name):
            raise ValueError(f"variable {name!r} must be a Python name without a leading underscore")
    names = [node.name for node in nodes]
    _check_names("the graph's nodes", names, names)
    for node in nodes:
        if node.variables is not None:
            _check_names(f"the variables of {node.name!r}", node.variables, variables)
        if isinstance(node, Subtask):
            _check_subtask(node, names, variables if node.variables is None else node.variables)
        elif not isinstance(node.action, int | np.integer):
            raise ValueError(f"action {node.name!r} must be a whole number, got {node.action!r}")
    _check_calls(_children(nodes), names[0])


def _check_subtask(task: Subtask, names: Sequence[str], variables: Sequence[str]) -> None:
    if not task.children:
        raise ValueError(f"subtask {task.name!r} has no children")
    _check_names(f"the children of {task.name!r}", task.children, names)
    _check_names(f"after= of {task.name!r}", list(task.after), task.children)
    for child, fewer in task.after.items():
        _check_names(f"after[{child!r}] of {task.name!r}", fewer, variables)
    for test in ("starts", "until", "ends", "pseudo_reward"):
        if (function := getattr(task, test)) is None:
            continue
        if task.name == names[0]:
            raise ValueError(f"the root {task.name!r} lasts as long as the environment; remove its {test}=")
        if not callable(function):
            raise TypeError(f"{test}= of {task.name!r} must be a function, got {function!r}")


def _check_calls(calls: dict[str, Sequence[str]], root: str) -> None:
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the task graph has a cycle: {' -> '.join(error.args[1][::-1])}") from None
    # Without cycles, whatever is out of the root's reach hangs from a node that nothing calls.
    called = {root}.union(*calls.values())
    if lost := [name for name in calls if name not in called]:
        raise ValueError(
            f"{lost} cannot be reached from the root {root!r}: "
            "list each among some subtask's children, or remove it"
        )


def _check_names(where: str, names: Sequence[str], known: Collection[str]) -> None:
    """Refuse anything but a list of distinct, known names."""
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{where} must be a list of names, got {names!r}")
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{where} name {name!r} more than once")
        try:
            require_known(name, known, "name")
        except ValueError as error:
            raise ValueError(f"In {where}: {error}") from None
