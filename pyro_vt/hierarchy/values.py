"""The value of a call, as a sum over the tables of a task graph.

For subtask ``i``, its child ``a`` and state ``s`` (Ghavamzadeh & Mahadevan, 2007)::

    Q(i, s, a) = V(a, s) + C(i, s, a) + E(i, s, a)
    V(i, s)    = V(b, s) + C(i, s, b)    for the child b with the greatest Q

``V`` is earned inside the child, ``C`` during the rest of ``i``, and ``E`` after ``i`` ends.
A pseudo-reward is paid into ``E``, which sways the choice of ``b`` and is no part of ``V``.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.nodes import Action, State, Subtask
from pyro_vt.hierarchy.tables import ZERO, Key, TableName, Tables

Lookahead = bool | Literal["auto"]


@dataclass(eq=False, slots=True)
class Node:
    """A subtask or action with the tables that it uses.

    Attributes:
        path: Its name, after its caller's where it looks ahead: what follows it then depends on the caller.
        task: What was declared.
        action: The action, or None for a subtask.
        looks_ahead: Whether its ``E`` tables learn what follows its end.
        key: Gives a state's values of its variables, which are the key in an action's ``V`` table.
        children: For each child's name, its node and the function that gives keys in its ``C`` and ``E``.
    """

    path: str
    task: Subtask | Action
    action: int | None
    looks_ahead: bool
    key: Callable[[State], Key]
    children: dict[str, tuple["Node", Callable[[State], Key]]] = field(default_factory=dict)


Options = dict[Node, tuple[int, int, int]]
"""For each admissible child, its entries for V (actions only), C and E."""


@dataclass(eq=False, slots=True)
class Situation:
    """A state and the actions allowed in it (None for all), with each subtask's options once looked up."""

    state: State
    allowed: frozenset[int] | None = None
    options: dict[Node, Options] = field(default_factory=dict)


def unfold(graph: TaskGraph, lookahead: Lookahead) -> dict[str, Node]:
    """Return a graph's nodes by path, root first.

    With ``"auto"``, a subtask looks ahead if it sees all of its caller's variables. Otherwise its ``E`` would
    average the caller's values over states that it cannot tell apart, and that noise drowns its own ``C``.
    """
    nodes: dict[str, Node] = {}

    def visit(name: str, caller: Node | None) -> Node:
        task, variables = graph.nodes[name], graph.variables_of(name)
        looks_ahead, path = False, name
        if caller is not None and isinstance(task, Subtask):
            sees_all = set(variables) >= set(graph.variables_of(caller.task.name))
            looks_ahead = sees_all if lookahead == "auto" else lookahead
            path = f"{caller.path} > {name}" if looks_ahead else name
        if path not in nodes:
            action = int(task.action) if isinstance(task, Action) else None
            node = nodes[path] = Node(path, task, action, looks_ahead, graph.projection(variables))
            for child in task.children if isinstance(task, Subtask) else ():
                node.children[child] = visit(child, node), graph.projection(graph.variables_of(name, child))
        return nodes[path]

    visit(graph.root.name, None)
    return nodes


class Values:
    """Reads the value of any call off the tables.

    Args:
        graph: The task graph.
        nodes: What `unfold` made of it.
        tables: Its tables.
        grow: Whether looking at a situation adds its entries to the tables.
    """

    def __init__(self, graph: TaskGraph, nodes: dict[str, Node], tables: Tables, grow: bool = True) -> None:
        self.graph, self.nodes, self.tables = graph, nodes, tables
        self.root = nodes[graph.root.name]
        self._entry = tables.entry if grow else tables.find

    def options(self, node: Node, here: Situation) -> Options:
        """Return the children that a subtask may call."""
        options = here.options.get(node)
        if options is None:
            options = here.options[node] = self._look_up(node, here)
        return options

    def choices(self, node: Node, here: Situation) -> Options:
        """Return the options of a subtask that has to choose, refusing a situation with none."""
        if options := self.options(node, here):
            return options
        mask = "" if here.allowed is None else f" that reaches the allowed actions {sorted(here.allowed)}"
        raise ValueError(
            f"The subtask {node.task.name!r} has no admissible child{mask} in {here.state}. Widen the "
            f"starts= of one of {list(node.children)}, or add an action to them."
        )

    def _look_up(self, node: Node, here: Situation) -> Options:
        assert isinstance(node.task, Subtask)
        has_exit_table = node.looks_ahead or node.task.pseudo_reward is not None
        options = {}
        for name in self.graph.admissible(node.task.name, here.state):
            child, key_of = node.children[name]
            if here.allowed is None or (
                self.options(child, here) if child.action is None else child.action in here.allowed
            ):
                key = key_of(here.state)
                options[child] = (
                    ZERO
                    if child.action is None
                    else self._entry(TableName("V", "", name), child.key(here.state)),
                    self._entry(TableName("C", node.path, name), key),
                    self._entry(TableName("E", node.path, name), key) if has_exit_table else ZERO,
                )
        return options

    def best(self, node: Node, here: Situation) -> tuple[float, float]:
        """Return ``V(i, s)``, and ``E(i, s, b)`` for the best child ``b``."""
        table = self.tables.values
        top = inside = beyond = -math.inf
        for child, (v, c, e) in (here.options.get(node) or self.choices(node, here)).items():
            value = (self.best(child, here)[0] if child.action is None else table[v]) + table[c]
            if value + table[e] > top:
                top, inside, beyond = value + table[e], value, table[e]
        return inside, beyond

    def q(self, node: Node, here: Situation) -> dict[Node, float]:
        """Return ``Q(i, s, a)`` for each admissible child ``a``."""
        table = self.tables.values
        return {
            child: (self.best(child, here)[0] if child.action is None else table[v]) + table[c] + table[e]
            for child, (v, c, e) in self.choices(node, here).items()
        }

    def total(self, node: Node, here: Situation) -> float:
        """Return ``max Q(i, s, a)``, as estimated by the innermost subtask that looks ahead.

        A best child that looks ahead holds the same number in its own ``max Q``, and only that copy is safe
        to learn from. A child that dawdles because its exit looks bad lowers its ``V``, while its caller's
        ``C`` already holds the bad exit. Their sum counts the loss twice, and the values spiral down.
        """
        q = self.q(node, here)
        child = max(q, key=q.__getitem__)
        has_copy = child.looks_ahead and isinstance(child.task, Subtask) and not child.task.pseudo_reward
        return self.total(child, here) if has_copy else q[child]
