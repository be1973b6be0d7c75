"""What the benchmarks of scores share."""

from typing import Any

from pyro_vt.experiments.measures import mean_and_margin

GREEDY = {"epsilon_start": 0.0, "epsilon_end": 0.0}
FROZEN = {"updates": 0, **GREEDY}
"""Settings under which a rival follows its sources as they are."""


def interval(values: Any) -> str:
    """Format a mean and its 95% margin."""
    return "{:.3f} ± {:.3f}".format(*mean_and_margin(values))
