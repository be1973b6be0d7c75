"""Bayesian transfer of value functions, on Pyro.

Importing the package registers its environments. Everything that needs Torch loads on first use.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # For editors and type checkers, which do not follow `__getattr__`.
    from pyro_vt import plots as plots
    from pyro_vt.agent import Agent as Agent
    from pyro_vt.algorithms.elbo import KLBoundELBO as KLBoundELBO
    from pyro_vt.core.history import History as History
    from pyro_vt.core.learner import Learner as Learner
    from pyro_vt.core.spaces import Spaces as Spaces
    from pyro_vt.experiments.family import Family as Family
    from pyro_vt.experiments.results import Results as Results
    from pyro_vt.experiments.run import run as run
    from pyro_vt.hierarchy.agent import HierarchicalAgent as HierarchicalAgent
    from pyro_vt.logs.transitions import Transitions as Transitions
    from pyro_vt.sources.sets import Sources as Sources

if not Path(__path__[0], "models").is_dir():  # In a checkout the folders are siblings.
    __path__.append(str(Path(__path__[0]).parent))

import_module("pyro_vt.envs")

_HOMES = {
    "Agent": "pyro_vt.agent",
    "Family": "pyro_vt.experiments.family",
    "HierarchicalAgent": "pyro_vt.hierarchy.agent",
    "History": "pyro_vt.core.history",
    "KLBoundELBO": "pyro_vt.algorithms.elbo",
    "Learner": "pyro_vt.core.learner",
    "Results": "pyro_vt.experiments.results",
    "Sources": "pyro_vt.sources.sets",
    "Spaces": "pyro_vt.core.spaces",
    "Transitions": "pyro_vt.logs.transitions",
    "run": "pyro_vt.experiments.run",
}

if not TYPE_CHECKING:  # Checkers would take any misspelt name for one that loads lazily.
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name == "plots":
            return import_module("pyro_vt.plots")
        if name not in _HOMES:
            raise AttributeError(f"module 'pyro_vt' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return [*__all__, "plots"]
