"""The settings of the hierarchical methods."""

from pydantic import Field

from pyro_vt.core.settings import Settings
from pyro_vt.hierarchy.graph import TaskGraph
from pyro_vt.hierarchy.rules import GAIN_WINDOW, GainFloor
from pyro_vt.hierarchy.values import Lookahead

EPSILON = 0.1
EPSILON_WITH_SOURCES = 0.003


class TableSettings(Settings):
    """What all the methods take.

    Attributes:
        graph: A `TaskGraph`, ``"agv"``, ``"agv-small"``, or the ``module:name`` of a graph or of a function
            that makes one. By default the one that the environment's ``metadata["task_graph"]`` names.
        alpha: The step size.
        epsilon: The chance at first that a subtask calls a random child: 0.1, or 0.003 with sources.
        epsilon_steps: After ``n`` steps that chance is ``epsilon / (1 + n / epsilon_steps)``.
        draw_scale: With sources, scales the deviation of the posterior draws; 0 acts on the means. It is
            below 1 because part of the sources' spread is only the jitter of their own step size.
        source_files: Saved agents to transfer from, for experiments. An agent takes ``sources=``.
    """

    graph: TaskGraph | str | None = None
    alpha: float = Field(0.3, gt=0, le=1)
    epsilon: float | None = Field(None, ge=0, le=1)
    epsilon_steps: float = Field(10_000, gt=0)
    draw_scale: float = Field(0.5, ge=0)
    source_files: tuple[str, ...] = ()


class AverageSettings(TableSettings):
    """What the average-reward methods add.

    Attributes:
        gain_window: About how many steps a gain is averaged over.
        gain_floor: The least gain that an update may use, per unit of time: a number, ``"auto"`` to work it
            out from the rewards, or ``"none"``.
    """

    gain_window: float = Field(GAIN_WINDOW, gt=1)
    gain_floor: GainFloor = "auto"


class LookaheadSettings(TableSettings):
    """What the hierarchically optimal methods add.

    Attributes:
        lookahead: Whether subtasks weigh what follows their end, in the ``E`` tables. With ``"auto"``, those
            that see all of their caller's variables do.
    """

    lookahead: Lookahead = "auto"


class HARSettings(AverageSettings, LookaheadSettings):
    """The settings of ``har``."""
