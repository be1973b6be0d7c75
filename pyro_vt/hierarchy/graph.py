"""Task graphs: the structure of a task, and the variables that its observations hold."""

import json
import operator
import zlib
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_vt.hierarchy.checks import check_graph
from pyro_vt.hierarchy.nodes import Action, State, Subtask

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
        check_graph(nodes, variables)
        self.nodes = {node.name: node for node in nodes}
        self.subtasks = {node.name: node for node in nodes if isinstance(node, Subtask)}
        self.root = self.subtasks[nodes[0].name]
        self.variables = tuple(variables)
        self.decode = decode
        self._state_type: Any = namedtuple("State", self.variables)  # type: ignore[misc]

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

    def draw(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the graph, root at the top, on new Matplotlib axes unless some are given."""
        from pyro_vt.hierarchy.plots import draw_graph

        return draw_graph(self, ax)

    def __repr__(self) -> str:
        return "\n".join(f"{name} -> {', '.join(task.children)}" for name, task in self.subtasks.items())


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer | np.bool_) or (
        isinstance(value, float | np.floating) and float(value).is_integer()
    )
