"""Time `to_arviz`, `diagnose` and every plot, drawing included. Usage: inspection.py [METHOD ...]."""

import io
import sys
import time
from collections.abc import Callable
from typing import Any

import arviz  # noqa: F401  Imports are paid once in a notebook, so they are not timed.
import gymnasium as gym
import pandas as pd
import torch
from matplotlib.figure import Figure

import pyro_vt as vt
from pyro_vt import plots
from pyro_vt.core.source import Source
from pyro_vt.models import MLP, Features

STEPS = 300
DOMAINS = {"rooms": "Rooms", "cartpole": "CartPole", "mountain-car": "MountainCar", "maze": "Maze"}


def large_sources(env: gym.Env[Any, Any]) -> vt.Sources:
    """Make five related networks of 70,742 weights."""
    q, generator = MLP(Features(4), (262, 262), 2), torch.Generator().manual_seed(0)
    start = q.initial(generator)
    members = [
        Source(f"net-{i}", q, start + 0.003 * torch.randn(q.size, generator=generator)) for i in range(5)
    ]
    return vt.Sources(members, vt.Spaces.of(env))


def drawn(plot: Callable[..., Any]) -> Callable[[vt.Agent], None]:
    """Include the time that rendering to a PNG takes."""

    def call(agent: vt.Agent) -> None:
        figure = Figure(layout="constrained")
        plot(agent, ax=figure.subplots())
        figure.savefig(io.BytesIO())

    return call


def main() -> None:
    """Print processor seconds by call and task."""
    torch.set_num_threads(1)
    calls = {"to_arviz": vt.Agent.to_arviz, "diagnose": vt.Agent.diagnose}
    calls |= {name: drawn(getattr(plots, name)) for name in plots.__all__ if name != "rollout"}
    calls["rollout"] = lambda agent: plots.rollout(agent)._repr_html_()
    for method in sys.argv[1:] or ["fvt", "1-mgvt"]:
        seconds: dict[str, dict[str, float]] = {}
        for task in [*DOMAINS, "large"]:
            env = gym.make(f"pyro_vt/{DOMAINS.get(task, 'CartPole')}-v0")
            sources = vt.Sources.builtin(task).sample(10, seed=0) if task in DOMAINS else large_sources(env)
            agent = vt.Agent(env, sources, method=method, seed=0)
            agent.learn(STEPS)
            for name, call in calls.items():
                started = time.process_time()
                call(agent)
                seconds.setdefault(task, {})[name] = time.process_time() - started
        print(method, pd.DataFrame(seconds).round(2), sep="\n", flush=True)


if __name__ == "__main__":
    main()
