"""From the ``graph`` setting to a task graph."""

from typing import Any

import gymnasium as gym

from pyro_vt.core.settings import import_object, require_known
from pyro_vt.hierarchy.agv_graphs import large_graph, small_graph
from pyro_vt.hierarchy.graph import TaskGraph

GRAPHS = {"agv": large_graph, "agv-small": small_graph}


def own_graph(env: gym.Env[Any, Any]) -> Any:
    """Return the graph setting that an environment offers, if any."""
    return env.unwrapped.metadata.get("task_graph")


def as_graph(graph: TaskGraph | str | None) -> TaskGraph:
    """Resolve the setting ``graph``."""
    if graph is None:
        raise ValueError(
            "This method needs a task graph. Pass graph=TaskGraph(...) from pyro_vt.hierarchy, or one of "
            f"{list(GRAPHS)}. The method rvi needs none."
        )
    if isinstance(graph, TaskGraph):
        return graph
    if ":" not in graph:
        require_known(graph, GRAPHS, "graph")
    found = import_object(graph) if ":" in graph else GRAPHS[graph]
    made = found() if callable(found) else found
    if not isinstance(made, TaskGraph):
        raise ValueError(f"{graph!r} must name a TaskGraph or a function that makes one, got {made!r:.80}.")
    return made
