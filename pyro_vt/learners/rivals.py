"""TD learning on the maximum (``gpi``) or the mean (``mean``) of the sources' values."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from pyro_vt.core.learner import Setup
from pyro_vt.learners.base import sources_of
from pyro_vt.learners.td import TDLearner, TDSettings
from pyro_vt.models import MLP, Ensemble, QFunction
from pyro_vt.sources.sources import Sources


class RivalSettings(TDSettings):
    """Settings of the methods that fine-tune the sources greedily. ``updates=0`` keeps them frozen."""

    start: Literal["source"] = "source"
    epsilon_start: float = Field(0.02, ge=0, le=1)


class MeanSettings(RivalSettings):
    """Settings of ``mean``."""

    updates: int = Field(2, ge=0, le=1_000)


def _together(sources: Sources, combine: Literal["mean", "max"]) -> tuple[QFunction, Tensor]:
    # In order of size, so that like architectures are neighbours and runs that drew them alike batch.
    members = sorted(sources, key=lambda source: source.q.size)
    return Ensemble(tuple(x.q for x in members), combine), torch.cat([x.weights for x in members])


class GPILearner(TDLearner):
    """Generalised policy improvement: each action is worth the most that any source says it is.

    An update moves the source that gives that maximum.
    """

    settings_type = RivalSettings

    @staticmethod
    def starting_point(setup: Setup, settings: Any, run: int) -> tuple[QFunction, Tensor]:
        return _together(sources_of(setup, run), "max")


class MeanLearner(TDLearner):
    """The mean of the sources' values, with all their weights trained through it."""

    settings_type = MeanSettings

    @staticmethod
    def starting_point(setup: Setup, settings: Any, run: int) -> tuple[QFunction, Tensor]:
        sources = sources_of(setup, run)
        q, *others = {source.q for source in sources}
        if not others and isinstance(q, MLP) and not q.hidden:  # A mean of linear functions is one.
            return q, sources.weights.mean(0)
        return _together(sources, "mean")
