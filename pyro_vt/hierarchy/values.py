"""The MAXQ value decomposition, and the sparse tables that hold its parts.

For subtask ``i``, its child ``a`` and state ``s`` (Ghavamzadeh & Mahadevan, 2007)::

    Q(i, s, a) = V(a, s) + C(i, s, a) + E(i, s, a)
    V(i, s)    = V(b, s) + C(i, s, b)    for the child b with the greatest Q

``V`` is earned inside the child, the completion value ``C`` during the rest of ``i``, and the exit value
``E`` after ``i`` ends. A pseudo-reward is paid into ``E``, which sways the choice of ``b`` and is no part
of ``V``.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from pyro_vt.hierarchy.graph import Action, State, Subtask, TaskGraph

if TYPE_CHECKING:
    import pandas as pd

Lookahead = bool | Literal["auto"]
Key = tuple[int, ...]
Row = tuple[int | str, ...]
"""What a subtask's choice depends on: its own and its descendants' variables, and its admissible children."""

ZERO = 0
"""An entry that belongs to no table and is always zero."""

_COLUMNS = ("values", "variances", "counts", "stays")


class TableName(NamedTuple):
    """Which part of whose value a table holds.

    Attributes:
        part: ``"V"`` for what an action itself earns, ``"C"`` for what its caller earns afterwards, or
            ``"E"`` for what is earned once the caller has ended.
        caller: The calling subtask; empty for ``"V"``, which callers share.
        child: The action or subtask called.
    """

    part: str
    caller: str
    child: str


class Tables:
    """All the tables of a task graph. An entry is a position in flat lists, given out on first use.

    Args:
        alpha: The step size.

    Attributes:
        entries: For each table, the entry of each key.
        values: The estimate in each entry.
        counts: How often each entry has been updated.
        stays: For a ``C`` entry, how many of those times its caller came back to that `Row` before ending.
        variances: Each entry's posterior variance, zero without a prior. An update is a Kalman step of
            size `alpha`, and so leaves ``1 - alpha`` of it.
        total: The sum of `values`.
        new_variances: The variance that each table's new entries start with; zero by default.
    """

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self.entries: dict[TableName, dict[Key, int]] = {}
        self.values, self.variances = [0.0], [0.0]
        self.counts, self.stays = [0], [0]
        self.total = 0.0
        self.new_variances: dict[TableName, float] = {}

    def __len__(self) -> int:
        return len(self.values) - 1

    def find(self, table: TableName, key: Key) -> int:
        """Return an entry, or `ZERO` if it was never used."""
        return self.entries.get(table, {}).get(key, ZERO)

    def entry(self, table: TableName, key: Key) -> int:
        """Return an entry, adding it if it is new."""
        return self.find(table, key) or self.add(table, key, variance=self.new_variances.get(table, 0.0))

    def add(
        self, table: TableName, key: Key, value: float = 0.0, variance: float = 0.0, count: int = 0
    ) -> int:
        """Add an entry, and return it."""
        entry = self.entries.setdefault(table, {})[key] = len(self.values)
        self.values.append(value)
        self.variances.append(variance)
        self.counts.append(count)
        self.stays.append(0)
        self.total += value
        return entry

    def update(self, entry: int, target: float) -> None:
        """Move an entry towards a target."""
        self.counts[entry] += 1
        self.variances[entry] *= 1 - self.alpha
        change = self.alpha * (target - self.values[entry])
        self.values[entry] += change
        self.total += change

    def assign(self, entry: int, value: float) -> None:
        """Set an entry, without counting an update."""
        self.total += value - self.values[entry]
        self.values[entry] = value

    def frame(self) -> pd.DataFrame:
        """List the entries; see `HierarchicalAgent.tables`."""
        import pandas as pd

        rows = [
            (*name, key, self.values[at], self.variances[at] ** 0.5, self.counts[at])
            for name, entries in self.entries.items()
            for key, at in entries.items()
        ]
        return pd.DataFrame(rows, columns=[*TableName._fields, "key", "mean", "std", "updates"])

    def state_dict(self) -> dict[str, Any]:
        """Return each table's keys and entries, and the columns."""
        tables = [
            {
                "name": list(name),
                "keys": np.array(list(rows), np.int64),
                "entries": np.array([*rows.values()]),
            }
            for name, rows in self.entries.items()
        ]
        columns = {name: np.array(getattr(self, name)) for name in _COLUMNS}
        new = [[list(name), variance] for name, variance in self.new_variances.items()]
        return {"tables": tables, "alpha": self.alpha, "total": self.total, "new_variances": new, **columns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state_dict`, but for the step size."""
        self.entries = {
            TableName(*table["name"]): dict(
                zip(map(tuple, table["keys"].tolist()), table["entries"].tolist(), strict=True)
            )
            for table in state["tables"]
        }
        self.total = state["total"]
        self.new_variances = {TableName(*name): variance for name, variance in state["new_variances"]}
        for name in _COLUMNS:
            setattr(self, name, state[name].tolist())


@dataclass(eq=False, slots=True)
class Node:
    """A subtask or action with the tables that it uses.

    Attributes:
        path: Its name, after its caller's where it looks ahead: what follows it then depends on the caller.
        task: What was declared.
        action: The action, or None for a subtask.
        looks_ahead: Whether its ``E`` tables learn what follows its end.
        can_end: Whether it is a subtask with a termination condition.
        key: Gives a state's values of its variables, which are the key in its ``V`` table.
        scope: Likewise for its own and its descendants' variables.
        children: For each child's name, its node and the function that gives keys in its ``C`` and ``E``.
    """

    path: str
    task: Subtask | Action
    action: int | None
    looks_ahead: bool
    can_end: bool
    key: Callable[[State], Key]
    scope: Callable[[State], Key]
    children: dict[str, tuple[Node, Callable[[State], Key]]] = field(default_factory=dict)


Options = dict[Node, tuple[int, int, int]]
"""For each admissible child, its entries for V (actions only), C and E."""


@dataclass(eq=False, slots=True)
class Situation:
    """A state and the actions allowed in it (None for all), with subtasks' options and rows as a cache."""

    state: State
    allowed: frozenset[int] | None = None
    options: dict[Node, Options] = field(default_factory=dict)
    rows: dict[Node, Row] = field(default_factory=dict)


class Values:
    """Reads the value of any call off the tables. Looking at a situation adds its entries to them.

    Args:
        graph: The task graph.
        tables: Its tables.
        lookahead: Whether subtasks have exit values. With ``"auto"``, those that see all of their caller's
            variables do. Another's ``E`` would average the caller's values over states that it cannot tell
            apart, and that noise drowns its own ``C``.

    Attributes:
        nodes: The graph's nodes by path, root first.
    """

    def __init__(self, graph: TaskGraph, tables: Tables, lookahead: Lookahead = False) -> None:
        self.graph, self.tables, self._entry = graph, tables, tables.entry
        self.nodes: dict[str, Node] = {}
        self.root = self._unfold(graph.root.name, None, lookahead)

    def _unfold(self, name: str, caller: Node | None, lookahead: Lookahead) -> Node:
        graph = self.graph
        task, variables = graph.nodes[name], graph.variables_of(name)
        looks_ahead, path = False, name
        if caller is not None and isinstance(task, Subtask):
            sees_all = set(variables) >= set(graph.variables_of(caller.task.name))
            looks_ahead = sees_all if lookahead == "auto" else lookahead
            path = f"{caller.path} > {name}" if looks_ahead else name
        if path not in self.nodes:
            action = int(task.action) if isinstance(task, Action) else None
            can_end = isinstance(task, Subtask) and bool(task.until or task.ends)
            key, scope = graph.projection(variables), graph.projection(graph.variables_below(name))
            node = self.nodes[path] = Node(path, task, action, looks_ahead, can_end, key, scope)
            for child in task.children if isinstance(task, Subtask) else ():
                key = graph.projection(graph.variables_of(name, child))
                node.children[child] = self._unfold(child, node, lookahead), key
        return self.nodes[path]

    def read_only(self) -> Self:
        """Return a view of the same tables that adds no entries, and reads missing ones as `ZERO`."""
        view = copy.copy(self)
        view._entry = self.tables.find
        return view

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
        options, admissible = {}, self.graph.admissible(node.task.name, here.state)
        here.rows[node] = (*node.scope(here.state), *admissible)
        for name in admissible:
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
        top = best = exit_value = -math.inf
        for child, (v, c, e) in (here.options.get(node) or self.choices(node, here)).items():
            value = (self.best(child, here)[0] if child.action is None else table[v]) + table[c]
            if value + table[e] > top:
                top, best, exit_value = value + table[e], value, table[e]
        return best, exit_value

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
