"""The experiments of Ghavamzadeh and Mahadevan (2007): an AGV's throughput while it learns."""

import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from pydantic import Field

from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import Settings
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import load_state, save_state
from pyro_vt.experiments.measures import mean_and_margin
from pyro_vt.hierarchy.agent import HierarchicalAgent
from pyro_vt.reproduce.drawing import draw_curves
from pyro_vt.reproduce.preset import Figure, Published

FINAL_PART = 5
"""Final figures are taken over the last fifth of a run."""

_KIND = "throughput run"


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


def throughput(folder: Path, parallel: Callable[..., Iterable[Any]], /, **keys: Any) -> pd.DataFrame:
    """Draw each method's throughput against time, and tabulate where it ends. See `Options`."""
    options = Options.parse(keys, "throughput key")
    for label in options.methods:  # A mistake in the last should not wait for the first to finish.
        _agent(options, label, 0)
    runs = range(options.runs)
    paths = {(label, run): folder / _file(options, label, run) for label in options.methods for run in runs}
    missing = [(options, *job) for job, path in paths.items() if not path.exists()]
    for job, totals in parallel(_totals, missing):
        save_state(paths[job], _KIND, {"totals": totals})
    curves, rows = [], []
    for label in options.methods:
        totals = np.array([load_state(paths[label, run], _KIND)["totals"] for run in runs])
        steps, time, reward, deliveries = np.moveaxis(totals, -1, 0)
        output = options.per * (reward + steps - deliveries if options.weigh_by_reward else deliveries)
        mean, margin = mean_and_margin(np.diff(output) / np.diff(time))
        curves.append(
            pd.DataFrame({"method": label, "step": time.mean(0)[1:], "mean": mean, "margin": margin})
        )
        final, rate = (_final_rate(x, time) for x in (output, reward))
        paper = options.published.get(label)
        rows.append((label, paper, *map(float, mean_and_margin(final)), final.min(), rate.mean()))
    figure = Figure(title="", published={label: Published(final=x) for label, x in options.published.items()})
    what = "Delivery reward" if options.weigh_by_reward else "Deliveries"
    labels = "Time", f"{what} per {options.per:,.0f} units of time"
    draw_curves(figure, pd.concat(curves), labels, folder / "figure.png")
    return pd.DataFrame(
        rows, columns=["method", "paper_final", "final", "margin", "worst_run", "reward_per_time"]
    )


def _final_rate(total: Array, time: Array) -> Array:
    start = -1 - total.shape[1] // FINAL_PART
    return (total[:, -1] - total[:, start]) / (time[:, -1] - time[:, start])


def _agent(options: Options, label: str, run: int) -> HierarchicalAgent:
    keywords = {"method": label, "seed": Seed(options.seed, run).integer("agent"), **options.methods[label]}
    return HierarchicalAgent(gym.make(options.env, **options.task), **keywords)


def _file(options: Options, label: str, run: int) -> str:
    """Name a run's file after all that the run depends on."""
    shared = options.model_dump(include={"env", "task", "steps", "seed", "points"})
    identity = json.dumps([shared, label, options.methods[label]], sort_keys=True)
    return f"runs/{zlib.crc32(identity.encode()):08x}-{run}.safetensors"


def _totals(options: Options, label: str, run: int) -> tuple[tuple[str, int], Array]:
    """Return which run this is, and its steps, time, reward and deliveries so far, ``(points + 1, 4)``."""
    agent, rows = _agent(options, label, run), [(0, 0.0, 0.0, 0)]
    plant: Any = agent.env and agent.env.unwrapped
    for point in range(1, options.points + 1):
        history = agent.learn(options.steps * point // options.points - agent.history.steps)
        reward = history.episodes["return"].sum() + history.open[0][1]
        rows.append((history.steps, plant.clock, reward, plant.delivered))
    return (label, run), np.array(rows)
