"""Bayesian transfer of value functions, on Pyro.

Importing the package registers its environments. Everything that needs Torch loads on first use.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

if not Path(__path__[0], "models").is_dir():  # In a checkout the folders are siblings.
    __path__.append(str(Path(__path__[0]).parent))

import_module("pyro_vt.envs")

_HOMES = {
    "Agent": "pyro_vt.agents.agent",
    "Family": "pyro_vt.experiments.family",
    "HierarchicalAgent": "pyro_vt.hierarchy.agent",
    "History": "pyro_vt.core.history",
    "KLBoundELBO": "pyro_vt.inference.elbo",
    "Learner": "pyro_vt.core.learner",
    "Results": "pyro_vt.experiments.results",
    "Sources": "pyro_vt.sources.sources",
    "Spaces": "pyro_vt.core.spaces",
    "Transitions": "pyro_vt.logs.transitions",
    "run": "pyro_vt.experiments.run",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("pyro_vt.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'pyro_vt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
