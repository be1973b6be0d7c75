"""The table of methods that `Agent` offers."""

import logging
from collections.abc import Mapping
from typing import Any

from pyro_vt.algorithms.bandit import BanditLearner
from pyro_vt.algorithms.fvt import FVTLearner
from pyro_vt.algorithms.maml import MAMLLearner
from pyro_vt.algorithms.td import GPILearner, MeanLearner, TDLearner
from pyro_vt.algorithms.variational import VariationalLearner
from pyro_vt.core.method import Table

METHODS: Table = {
    "fvt": (FVTLearner, {}),
    "gvt": (VariationalLearner, {"prior": "gaussian"}),
    "mgvt": (VariationalLearner, {"prior": "mixture"}),
    "maml": (MAMLLearner, {}),
    "maml-batch": (MAMLLearner, {"meta_tasks": "sources"}),
    "nt": (TDLearner, {}),
    "ddqn": (TDLearner, {"target": "double"}),
    "ft": (TDLearner, {"start": "source"}),
    "ft-greedy": (TDLearner, {"start": "source", "epsilon_start": 0.02}),
    "gpi": (GPILearner, {}),
    "mean": (MeanLearner, {}),
    "bandit": (BanditLearner, {}),
}


def default_method(settings: Mapping[str, Any]) -> str:
    """Name the method for a user who gave only settings."""
    if "prior" in settings:
        logging.getLogger(__name__).warning("Using the method 1-mgvt, since a prior was given.")
        return "1-mgvt"
    return "fvt"
