"""The experiments of Ghavamzadeh and Mahadevan (2007): an AGV's throughput while it learns."""

import json
import zlib
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pydantic import Field

from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import load_state, save_state
from pyro_vt.experiments.measures import mean_and_margin
from pyro_vt.hierarchy.agent import HierarchicalAgent
from pyro_vt.plots.style import as_text, axes, line_style
from pyro_vt.reproduce.drawing import save

FINAL_PART = 5
"""Final figures are taken over the last fifth of a run."""


class Options(Settings):
    """The keys of a throughput preset.

    Attributes:
        env: An AGV task's id.
        task: Its keywords.
        methods: By label, the keywords of `HierarchicalAgent`. The label is the method unless one is given.
        runs: Runs of each method.
        steps: Steps in each run.
        seed: Fixes everything.
        points: Points on a curve.
        per: Throughput counts deliveries in this much time.
        weigh_by_reward: Count each delivery as what it paid. Every other step must pay -1.
        published: The paper's final throughput, by label.
    """

    env: str
    task: dict[str, Any] = Field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = Field(min_length=1)
    runs: int = Field(ge=1, le=100_000)
    steps: int = Field(ge=1_000, le=1_000_000_000)
    seed: int = Field(0, ge=0)
    points: int = Field(ge=FINAL_PART, le=1_000)
    per: float = Field(gt=0)
    weigh_by_reward: bool = False
    published: dict[str, float] = Field(default_factory=dict)


def throughput(folder: Path, **keys: Any) -> pd.DataFrame:
    """Draw each method's throughput against time, and tabulate where it ends. See `Options`."""
    options = Options.parse(keys, "throughput key")
    for label in options.methods:  # A mistake in the last should not wait for the first to finish.
        _agent(options, label, 0)
    canvas, rows = Figure(figsize=(7.5, 3.8), layout="constrained"), []
    ax = axes(canvas.subplots())
    for index, label in enumerate(options.methods):
        totals = np.array([_totals(options, label, run, folder) for run in range(options.runs)])
        steps, time, reward, deliveries = np.moveaxis(totals, -1, 0)
        output = options.per * (reward + steps - deliveries if options.weigh_by_reward else deliveries)
        mean, margin = mean_and_margin(np.diff(output) / np.diff(time))
        style, ends = line_style(index), time.mean(0)[1:]
        ax.plot(ends, mean, label=as_text(label), **style)
        ax.fill_between(ends, mean - margin, mean + margin, color=style["color"], alpha=0.15, linewidth=0)
        if label in options.published:
            ax.plot(ends[-1], options.published[label], "D", color=style["color"], markerfacecolor="white")
        final, rate = (_final_rate(x, time) for x in (output, reward))
        rows.append(
            (
                label,
                options.published.get(label),
                *map(float, mean_and_margin(final)),
                final.min(),
                rate.mean(),
            )
        )
    ax.plot([], [], "D", color="grey", markerfacecolor="white", label="paper: final")
    what = "Delivery reward" if options.weigh_by_reward else "Deliveries"
    ax.set(xlabel="Time", ylabel=f"{what} per {options.per:,.0f} units of time")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    save(canvas, folder / "figure.png")
    return pd.DataFrame(
        rows, columns=["method", "paper_final", "final", "margin", "worst_run", "reward_per_time"]
    )


def _final_rate(total: Array, time: Array) -> Array:
    start = -1 - total.shape[1] // FINAL_PART
    return (total[:, -1] - total[:, start]) / (time[:, -1] - time[:, start])


def _agent(options: Options, label: str, run: int) -> HierarchicalAgent:
    keywords = {"method": label, "seed": Seed(options.seed, run).integer("agent"), **options.methods[label]}
    return HierarchicalAgent(gym.make(options.env, **options.task), **keywords)


def _totals(options: Options, label: str, run: int, folder: Path) -> Array:
    """Return a run's steps, time, reward and deliveries so far, shape ``(points + 1, 4)``, kept on disk."""
    identity = [
        options.model_dump(include={"env", "task", "steps", "seed", "points"}),
        label,
        options.methods[label],
    ]
    path = (
        folder / "runs" / f"{zlib.crc32(json.dumps(identity, sort_keys=True).encode()):08x}-{run}.safetensors"
    )
    if not path.exists():
        agent, rows = _agent(options, label, run), [(0, 0.0, 0.0, 0)]
        plant: Any = agent.env and agent.env.unwrapped
        for point in range(1, options.points + 1):
            history = agent.learn(options.steps * point // options.points - agent.history.steps)
            reward = history.episodes["return"].sum() + history.open[0][1]
            rows.append((history.steps, plant.clock, reward, plant.delivered))
        save_state(path, "throughput run", {"totals": np.array(rows)})
    return load_state(path, "throughput run")["totals"]
