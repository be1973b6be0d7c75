"""Drawing a learner's trust, ELBO and budget over time, its forecasts, and its model's predictions."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyro_vt.core.display import PALETTE, as_text, axes, legend_beside, line_style
from pyro_vt.core.settings import require_known

NAMED_SOURCES = 6
COSTS = {"elbo": "-ELBO", "td": "-TD factor", "kl": "KL to the prior"}


def _metrics(subject: Any, method: str | None, needed: str) -> pd.DataFrame:
    """Take a method's metrics from an agent, a history or results; by default the first with `needed`."""
    metrics = getattr(subject, "history", subject).metrics
    if "source" in metrics:  # A bandit puts all its trust in the source that it is using.
        used = {f"trust/{i}": metrics.source == i for i in range(int(metrics.source.max()) + 1)}
        metrics = metrics.combine_first(pd.DataFrame(used, dtype=float)[metrics.source.notna()])
    if method is not None:
        require_known(method, set(metrics.method), "method with metrics")
        metrics = metrics[metrics.method == method]
    if needed not in metrics or metrics[needed].isna().all():
        raise ValueError(
            f"No {needed.partition('/')[0]} has been recorded. It takes some steps of a variational method."
        )
    return metrics[metrics.method == metrics.method[metrics[needed].first_valid_index()]].dropna(
        axis=1, how="all"
    )


def trust(subject: Any, *, method: str | None = None, run: int = 0, ax: Axes | None = None) -> Axes:
    """Stack the trust in each source over time, naming the most trusted. For ``bandit``, the one in use.

    Args:
        subject: An agent, its history, or results.
        method: Which of the results' methods. By default the first that records trust.
        run: Which of the results' runs.
        ax: Where to draw.
    """
    metrics = _metrics(subject, method, "trust/0")
    if run not in metrics.run.array:
        raise ValueError(f"There is no run {run}. Those recorded are {sorted(set(metrics.run))}.")
    shares = (
        metrics[metrics.run == run].set_index("step").filter(regex=r"^trust/\d+$").dropna(axis=1, how="all")
    )
    if hasattr(subject, "config"):
        names = next(entry["sources"] for entry in subject.runs if entry["run"] == run)
    else:
        names = (
            subject.sources.names
            if hasattr(subject, "sources")
            else [f"source {i}" for i in range(shares.shape[1])]
        )
    ranked = (shares.mean() + shares.iloc[-1]).sort_values(ascending=False, kind="stable").index
    layers = [
        (as_text(names[int(column.removeprefix("trust/"))]), shares[column], colour)
        for column, colour in zip(ranked[:NAMED_SOURCES], PALETTE, strict=False)
    ]
    if len(others := ranked[NAMED_SOURCES:]):
        layers.append((f"{len(others)} more", shares[others].sum(axis=1), "0.62"))
    if (unspent := 1 - shares.sum(axis=1)).max() > 0.005:
        layers.append(("no source", unspent.clip(lower=0), "0.9"))
    labels, heights, colours = zip(*layers, strict=True)
    ax = axes(ax)
    bands = ax.stackplot(shares.index, heights, colors=colours, edgecolor="white", linewidth=0.3)
    legend_beside(ax, dict(zip(labels[::-1], bands[::-1], strict=True)))
    ax.set(xlabel="Environment steps", ylabel="Share of trust", ylim=(0, 1))
    ax.margins(x=0)
    return ax


def elbo(subject: Any, *, method: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the loss and its terms, each as a cost, on a logarithmic scale.

    The lines are running medians, over the runs too. The arguments are those of `trust`.
    """
    metrics = _metrics(subject, method, "elbo")
    terms = [name for name in COSTS if name in metrics]
    costs = metrics.groupby("step")[terms].median() * [1 if name == "kl" else -1 for name in terms]
    smooth = costs.rolling(max(len(costs) // 30, 1), center=True, min_periods=1).median()
    ax, lines = axes(ax), {}
    for index, name in enumerate(terms):
        style = {"color": "0.78", "linewidth": 5} if name == "elbo" else line_style(index - 1)
        (lines[COSTS[name].replace("-", "\N{MINUS SIGN}")],) = ax.plot(smooth[name], **style)
    if (smooth > 0).all(axis=None):
        ax.set_yscale("log")
    else:
        ax.set_yscale(
            "symlog", linthresh=10 ** max(round(np.log10(np.abs(smooth.to_numpy()).max() + 1)) - 3, 0)
        )
    legend_beside(ax, lines)
    ax.set(xlabel="Environment steps", ylabel="Cost (nats)", xlim=(0, None))
    return ax


def spent(subject: Any, *, method: str | None = None, run: int = 0, ax: Axes | None = None) -> Axes:
    """Draw the expected shortfall against the baseline, and what is left of the budget. See `trust`."""
    metrics = getattr(subject, "history", subject).metrics
    if "spent" not in metrics:
        raise ValueError("No shortfall has been recorded. It takes some steps of fvt with baseline=.")
    metrics = _metrics(subject, method, "spent").query("run == @run").set_index("step")
    ax, names = axes(ax), {"spent": "Shortfall", "left": "Left to spend"}
    ax.axhline(0, color="0.8", linewidth=1)
    legend_beside(
        ax, {x: ax.plot(metrics[name], **line_style(i))[0] for i, (name, x) in enumerate(names.items())}
    )
    ax.set(xlabel="Environment steps", ylabel="Total reward", xlim=(0, None))
    return ax


def forecast(subject: Any, steps: int = 100, *, ax: Axes | None = None) -> Axes:
    """Draw a table from `Agent.forecast`, or an agent's for so many `steps`, beside the baseline."""
    table = subject if isinstance(subject, pd.DataFrame) else subject.forecast(steps)
    ax, rows = axes(ax, (7, 1.2 + 0.4 * min(len(table), 40))), np.arange(len(table))[::-1]
    colours = [PALETTE[0]] * (len(table) - 1) + [PALETTE[1]]
    ax.hlines(rows, table.low, table.high, colours, linewidth=2)
    ax.scatter(table["mean"], rows, c=colours, zorder=3)
    if baseline := table.attrs["baseline"]:
        band = ax.axvspan(baseline["low"], baseline["high"], color="0.88", zorder=0)
        legend_beside(ax, {as_text(table.attrs["against"]): band})
    ax.set_yticks(rows, map(as_text, table.index))
    ax.set(xlabel=f"Expected total reward in {table.attrs['steps']:,} steps", ylim=(-0.6, len(table) - 0.4))
    return ax


def dynamics(agent: Any, output: int | str = 0, *, steps: int = 50, ax: Axes | None = None) -> Axes:
    """Set the model's predictions against what happened, along the latest stretch of real actions.

    Args:
        agent: One whose method is ``fvt``.
        output: An entry of the observation, by position or by its name in ``agent.spaces.labels``, or
            ``"reward"``.
        steps: The length of the stretch.
        ax: Where to draw.
    """
    belief = agent.dynamics
    name = (
        belief.outputs[output]
        if isinstance(output, int) and output in range(len(belief.outputs))
        else str(output)
    )
    require_known(name, belief.outputs, "output")
    own, ax = belief.predictions(steps).query("output == @name").set_index("step"), axes(ax)
    band = ax.fill_between(own.index, own.low, own.high, color=PALETTE[0], alpha=0.2, linewidth=0)
    lines = {"Predicted": ax.plot(own["mean"], color=PALETTE[0])[0], "90% interval": band}
    legend_beside(ax, lines | {"Real": ax.plot(own.real, ".", color="black")[0]})
    ax.set(xlabel="Steps ahead", ylabel=as_text(name if name == "reward" else f"Observation {name}"))
    return ax
