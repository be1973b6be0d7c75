"""Hierarchical reinforcement learning for tasks that never end (Ghavamzadeh & Mahadevan, 2007)."""

from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.nodes import Action, Subtask

__all__ = ["Action", "Subtask", "TaskGraph"]
