"""The prior, the sources and the posterior on two axes."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.axes import Axes

from pyro_vt.analysis.belief import Belief
from pyro_vt.core.display import PALETTE, as_text, axes, legend_beside
from pyro_vt.core.spaces import Array

if TYPE_CHECKING:
    from pyro_vt.agent import Agent

DRAWS, STATES, NAMED_SOURCES = 150, 128, 3


def projection(agent: "Agent", *, space: str | None = None, obs: Any = None, ax: Axes | None = None) -> Axes:
    """Project draws from the prior and the posterior, and the sources, on one plane.

    The x axis runs from the sources' mean to the posterior's. The y axis is the direction, across
    that one, in which the sources differ most. Distances are root mean squares per weight or value.

    Args:
        agent: A variational agent.
        space: ``"weights"``, or ``"values"`` to compare Q-values, which any architectures allow.
            By default weights if the posterior is over the sources' own.
        obs: The observations at which values are compared. By default some that were visited.
        ax: Where to draw.
    """
    shared = hasattr(agent.posterior, "source_weights")
    space = space or ("weights" if shared and obs is None else "values")
    if space != "values" and (space != "weights" or not shared):
        known = '"weights" or "values"' if shared else f'"values" for the method {agent.method}'
        raise ValueError(f"space must be {known}, got {space!r}.")
    prior, posterior, sources = _points(agent, space, obs)
    centre = sources.mean(0)
    moved = posterior.mean(0) - centre
    moved /= np.linalg.norm(moved) or 1
    spread = (sources if len(sources) > 2 else prior[:32]) - centre
    across = np.linalg.svd(spread - np.outer(spread @ moved, moved), full_matrices=False)[2][0]
    basis = np.stack([moved, across], axis=1) / np.sqrt(len(centre))
    prior, posterior, sources = (points @ basis - centre @ basis for points in (prior, posterior, sources))
    ax = axes(ax)
    marks = {
        "prior": ax.scatter(prior[:, 0], prior[:, 1], s=70, color=PALETTE[5], alpha=0.3, linewidths=0),
        "sources": ax.scatter(
            sources[:, 0], sources[:, 1], s=22, color="black", marker="x", linewidths=1.2, zorder=3
        ),
        "posterior": ax.scatter(
            posterior[:, 0], posterior[:, 1], s=18, color=PALETTE[1], alpha=0.6, linewidths=0
        ),
    }
    # The most trusted get marks of their own, since names beside the points would collide.
    for name, marker in zip(list(agent.trust())[:NAMED_SOURCES], "os^", strict=False):
        x, y = sources[agent.sources.names.index(name)]
        marks[as_text(name) + " "] = ax.scatter(
            x, y, s=130, marker=marker, facecolors="none", edgecolors="black"
        )
    legend_beside(ax, marks)
    title = "Weights" if space == "weights" else "Q-values"
    ax.set(
        title=title,
        xlabel="From the sources' mean toward the posterior's",
        ylabel="Where the sources differ most",
    )
    ax.locator_params(nbins=6)
    return ax


def _points(agent: "Agent", space: str, obs: Any) -> list[Array]:
    """Return the prior's draws, the posterior's and the sources, as rows."""
    learner = agent.posterior
    belief = Belief(learner)
    points = [belief.prior_weights(DRAWS), learner.sample_weights(DRAWS)]
    if space == "weights":
        points.append(agent.sources.weights)
    else:
        if obs is None:
            inputs = learner.replay.everything(STATES).obs
        else:
            inputs = learner.encode(agent.spaces.pack_many(obs).reshape(1, -1, agent.spaces.size))
        points = [belief.values(weights, inputs) for weights in points]
        points.append(
            torch.stack([source.q(source.weights.to(inputs), inputs[0]) for source in agent.sources])
        )
    return [x.detach().flatten(1).cpu().numpy() for x in points]
