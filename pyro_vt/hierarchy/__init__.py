"""Hierarchical reinforcement learning for tasks that never end (Ghavamzadeh & Mahadevan, 2007)."""

from pyro_vt.hierarchy.graph import Action, Subtask, TaskGraph

__all__ = ["Action", "Subtask", "TaskGraph"]
