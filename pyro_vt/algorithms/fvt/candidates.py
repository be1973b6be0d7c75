"""The ways to trust the sources: one, a group that acts alike, or none; corrected or as they are."""

import numpy as np
from scipy.cluster.hierarchy import linkage

from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.core.spaces import Array

UNLIKE = 0.95
"""Groups whose agreement falls below one minus this are more likely apart than together."""
BLUR = 0.05
"""The change in agreement that moves the log odds of being apart by one."""
STATES_TO_TELL = 16
"""Visited states at which the groups are half believed."""
NEVER = -1e4
"""The log probability of a candidate that the settings rule out."""
LOG_SHARE_OF_NONE = -4.0
"""The log odds of trusting no source against all the corrected groups together."""
SHARED_EVENLY = 0.004
"""Probability that each group gets however the sources cluster, times the number of sources."""
HEAD_START, AFTER_A_LOG = 1.0, -2.0
"""Log odds for the sources as they are against their correction: with no experience, and with a log's."""


@np.errstate(over="ignore", invalid="ignore")
def agreement(values: Array, weights: Array) -> Array:
    """Average, over states, the cosine between two bases' preferences among actions.

    Args:
        values: Shape ``(states, bases, actions)``.
        weights: Of the states.

    Returns:
        Shape ``(bases, bases)``, with a unit diagonal.
    """
    preferences = values - values.mean(-1, keepdims=True)
    # Below float32's resolution, a preference is rounding error.
    rounding = 1e-5 * np.abs(values).max(-1, keepdims=True)
    lengths = np.linalg.norm(preferences, axis=-1, keepdims=True) + rounding
    preferences *= np.sqrt(weights / weights.sum())[:, None, None]
    flat = (preferences / (lengths + 1e-30)).transpose(1, 0, 2).reshape(values.shape[1], -1).astype(float)
    cosines = np.nan_to_num(flat @ flat.T)  # A run whose values overflowed must not stop its batch.
    np.fill_diagonal(cosines, 1)
    return cosines


def groups(cosines: Array, states: int) -> tuple[Array, Array]:
    """Cluster sources into a tree, and share out probability to the largest groups that act alike.

    Returns:
        Each node's members as a mean ``(2 * sources - 1, sources)``, the root last, and its probability.
    """
    count = len(cosines)
    members, mass = np.eye(2 * count - 1, count), np.zeros(2 * count - 1)
    merges = linkage(np.maximum(1 - cosines, 0)[np.triu_indices(count, 1)], "average") if count > 1 else []
    for node, (left, right, *_) in enumerate(merges, count):
        members[node] = members[int(left)] + members[int(right)]
    sizes, mass[-1] = members.sum(1), 1
    for node, (left, right, distance, _) in reversed(list(enumerate(merges, count))):
        apart = np.clip(1 / (1 + np.exp((UNLIKE - distance) / BLUR)), 0.01, 0.98)
        apart *= states / (states + STATES_TO_TELL)
        children = [int(left), int(right)]
        mass[children] = mass[node] * apart * sizes[children] / sizes[node]
        mass[node] *= 1 - apart
    return members / sizes[:, None], mass + SHARED_EVENLY / count


def candidates(
    cosines: Array, states: int, settings: FVTSettings, *, logged: bool, usable: bool
) -> tuple[Array, Array]:
    """List the prior's components: each group as it is, each group corrected, and then none.

    Args:
        cosines: The `agreement` of the sources and of their mean state value.
        states: How many states it rests on.
        settings: May rule some out.
        logged: Whether a log has given the correction something to go on from the start.
        usable: Whether the sources can be taken as they are.

    Returns:
        Their coefficients on a `CorrectedQ`'s bases, and their log probabilities up to a constant.
    """
    means, mass = groups(cosines[:-1, :-1], states)
    nodes, sources = means.shape
    trusts = np.zeros((2 * nodes + 1, sources + 2))
    trusts[:-1, :sources] = np.tile(means, (2, 1))
    trusts[nodes:, -1] = trusts[-1, -2] = 1
    log_mass, none = np.log(mass), LOG_SHARE_OF_NONE
    if not settings.groups:
        log_mass[:-1] = none = NEVER
    head_start = (AFTER_A_LOG if logged else HEAD_START) if settings.as_they_are and usable else NEVER
    return trusts, np.concatenate([log_mass + head_start, log_mass, [none]])
