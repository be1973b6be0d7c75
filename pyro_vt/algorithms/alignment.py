"""Whether the weights of separate networks line up, unit for unit, so that their mean is of any use."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from pyro_vt.core.source import Source, common_architecture
from pyro_vt.models import QFunction

LEAST_LIKENESS = 0.1
"""The least correlation between matching units that counts."""

STANDARD_ERRORS = 3.0
"""How far that correlation must stand above what shuffled units give."""

COPIES = 0.9
"""A correlation that counts however few the units."""


def require_related(sources: Iterable[Source]) -> None:
    """Raise unless the sources share an architecture, and an origin or weights that show one."""
    q, (first, *others) = common_architecture(sources), sources
    for other in others:
        if first.origin is not None and other.origin == first.origin:
            continue
        likeness, error = unit_likeness(q, first.q_network.weights, other.q_network.weights)
        if likeness < min(max(STANDARD_ERRORS * error, LEAST_LIKENESS), COPIES):
            raise ValueError(
                f"Sources {first.name!r} and {other.name!r} are unrelated networks: their hidden units do "
                f"not line up (correlation {likeness:.2f}), so the mean of their weights, where this method "
                'starts, would act like neither. Use method="fvt", which works on their outputs; or C-mgvt '
                "with tighten=3, which keeps each component to one source; or train all sources from the "
                "same initial weights, as Sources.train does (from_modules takes origin= to say so)."
            )


def unit_likeness(q: QFunction, first: Tensor, second: Tensor) -> tuple[float, float]:
    """Correlate two networks' hidden units position by position.

    Returns:
        The mean correlation, and its standard deviation were one network's units shuffled.
        Without hidden units there is no order to differ in, and they are 1 and 0.
    """
    if torch.equal(first, second):
        return 1.0, 0.0
    total, variance, count = 0.0, 0.0, 0
    for ours, theirs in zip(_units(q, first), _units(q, second), strict=True):
        cosines = ours @ theirs.T
        total += float(cosines.trace() - cosines.sum() / len(cosines))
        variance += float(cosines.square().sum() / len(cosines))
        count += len(cosines) - 1
    return (total / count, math.sqrt(variance) / count) if count else (1.0, 0.0)


def _units(q: QFunction, weights: Tensor) -> list[Tensor]:
    """Describe each hidden layer's units by the direction in which their weights differ from the layer's."""
    pieces = weights.split([math.prod(shape) for shape in q.blocks.values()])
    matrices = [
        x.view(shape[0], -1) for x, shape in zip(pieces, q.blocks.values(), strict=True) if len(shape) > 1
    ]
    # The last matrix's rows are actions, which always line up. Its columns are hidden units.
    layers = [*matrices[:-1], matrices[-1].T] if len(matrices) > 1 else []
    return [torch.nn.functional.normalize(units - units.mean(0), dim=1) for units in layers]
