"""Refusing a faulty task graph, by the name of what is wrong."""

import graphlib
import keyword
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from pyro_vt.core.settings import require_known
from pyro_vt.hierarchy.nodes import Action, Subtask

FUNCTIONS = ("starts", "until", "ends", "pseudo_reward")


def check_graph(nodes: Sequence[Subtask | Action], variables: Sequence[str]) -> None:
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
    for test in FUNCTIONS:
        if getattr(nodes[0], test) is not None:
            raise ValueError(f"the root {names[0]!r} lasts as long as the environment; remove its {test}=")
    _check_calls({node.name: node.children if isinstance(node, Subtask) else () for node in nodes}, names[0])


def _check_subtask(task: Subtask, names: Sequence[str], variables: Sequence[str]) -> None:
    if not task.children:
        raise ValueError(f"subtask {task.name!r} has no children")
    _check_names(f"the children of {task.name!r}", task.children, names)
    _check_names(f"after= of {task.name!r}", list(task.after), task.children)
    for child, fewer in task.after.items():
        _check_names(f"after[{child!r}] of {task.name!r}", fewer, variables)
    for test in FUNCTIONS:
        if (function := getattr(task, test)) is not None and not callable(function):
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
