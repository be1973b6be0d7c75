"""Pictures of a task graph, and of its call stack over time."""

import graphlib
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from pyro_vt.core.display import PALETTE, as_text, axes

if TYPE_CHECKING:
    import pandas as pd


def draw_graph(children: Mapping[str, Sequence[str]], ax: Axes | None = None) -> Axes:
    """Draw each node above its children, subtasks in blue and actions in grey. See `TaskGraph.draw`."""
    callers = {name: [caller for caller in children if name in children[caller]] for name in children}
    depths: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(callers).static_order():
        depths[name] = max((depths[caller] + 1 for caller in callers[name]), default=0)
    rows = [[name for name in children if depths[name] == row] for row in range(max(depths.values()) + 1)]
    widest = max(sum(len(name) + 3 for name in row) for row in rows)
    ax = axes(ax, (max(5.0, 0.075 * widest), 1.1 * len(rows)))
    places: dict[str, tuple[float, float]] = {}
    for depth, row in enumerate(rows):
        row.sort(key=lambda name: np.mean([places[caller][0] for caller in callers[name]] or [0]))
        edges = np.cumsum([0, *(len(name) + 3 for name in row)])
        for name, (left, right) in zip(row, itertools.pairwise(edges / edges[-1]), strict=True):
            places[name] = (left + right) / 2, -depth
    for name, (x, y) in places.items():
        for caller in callers[name]:
            ax.plot([places[caller][0], x], [places[caller][1], y], color="0.6", linewidth=0.7)
        face, ink = (PALETTE[0], "white") if children[name] else ("0.9", "black")
        box = {"boxstyle": "round", "facecolor": face, "edgecolor": "none"}
        ax.text(x, y, as_text(name), ha="center", va="center", fontsize=8, color=ink, bbox=box)
    ax.set(xlim=(0, 1), ylim=(0.7 - len(rows), 0.3))
    ax.set_axis_off()
    return ax


def draw_trace(trace: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw `HierarchicalAgent.trace`: a bar while each name is on the stack, coloured by depth."""
    spans: dict[str, list[tuple[float, float]]] = {}
    depths: dict[str, int] = {}
    for time, duration, stack in zip(trace["time"], trace["duration"], trace["stack"], strict=True):
        for depth, name in enumerate(stack):
            spans.setdefault(name, []).append((time, duration))
            depths[name] = max(depth, depths.get(name, 0))
    names = sorted(spans, key=lambda name: (depths[name], name))
    ax = axes(ax, (8, 1 + 0.2 * len(names)))
    for row, name in enumerate(names):
        colour = PALETTE[depths[name] % len(PALETTE)]
        ax.broken_barh(spans[name], (row - 0.4, 0.8), color=colour, linewidth=0, antialiased=False)
    ax.set_yticks(range(len(names)), map(as_text, names), fontsize=8)
    ax.set(xlabel="Time", ylim=(len(names) - 0.5, -0.5))
    return ax
