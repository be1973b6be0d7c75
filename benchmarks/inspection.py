"""Time `to_arviz`, `diagnose` and every plot, drawing included. Usage: inspection.py [METHOD ...].

With ``spread`` as its argument, measure instead how often the paper's methods' intervals hold true values.
"""

import io
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import arviz  # noqa: F401  Imports are paid once in a notebook, so they are not timed.
import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

import pyro_vt as vt
from pyro_vt import plots
from pyro_vt.core.source import Source
from pyro_vt.models import MLP, Features, Linear

STEPS = 300
DOMAINS = {"rooms": "Rooms", "cartpole": "CartPole", "mountain-car": "MountainCar", "maze": "Maze"}


GAMMA, GOAL = 0.9, 15
CONTRACTING = {"lam": 0.05, "psi": 0.0, "lr": 3e-3, "factor_lr": 0.1}
SPREADS = {
    "1-mgvt": {"method": "1-mgvt"},
    "gvt": {"method": "gvt"},
    "1-mgvt, contracting": {"method": "1-mgvt", "bandwidth": 0.02, **CONTRACTING},
    "gvt, contracting": {"method": "gvt", "jitter": 0.01, **CONTRACTING},
}


class Tolls(gym.Env[Any, Any]):
    """A 4 x 4 grid whose last cell pays 1 and ends. Three random cells cost 0.3; one move in ten slips."""

    observation_space, action_space = gym.spaces.Discrete(16), gym.spaces.Discrete(4)

    def __init__(self, rng: np.random.Generator) -> None:
        self.pay = np.append(rng.permutation([-0.3] * 3 + [0.0] * 12), 1.0)
        places = np.stack(np.divmod(np.arange(16), 4), -1)[:, None]
        reached = np.eye(16)[np.clip(places + np.array([[0, 1], [1, 0], [0, -1], [-1, 0]]), 0, 3) @ [4, 1]]
        self.moves = 0.9 * reached + 0.1 * reached.mean(1, keepdims=True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(GOAL))
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.cell = int(self.np_random.choice(16, p=self.moves[self.cell, action]))
        return self.cell, self.pay[self.cell], self.cell == GOAL, False, {}

    def solved(self) -> Any:
        """Return the optimal values ``(cells, actions)``, by value iteration."""
        q, going = np.zeros((16, 4)), np.arange(16) != GOAL
        for _ in range(200):
            q = going[:, None] * (self.moves @ (self.pay + GAMMA * q.max(1)))
        return q


def spread(seeds: int = 6) -> None:
    """Print the coverage of 90% intervals, their width and the real error, with ten exact sources."""
    rows = []
    for seed, (label, settings) in itertools.product(range(seeds), SPREADS.items()):
        rng = np.random.default_rng(seed)
        target, *others = (Tolls(rng) for _ in range(11))
        tables = [torch.tensor(task.solved().T).float().flatten() for task in others]
        members = [Source(f"grid-{i}", Linear(Features(16), 4), table) for i, table in enumerate(tables)]
        sources = vt.Sources(members, vt.Spaces.of(target), GAMMA)
        agent = vt.Agent(gym.wrappers.TimeLimit(target, 30), sources, seed=seed, **settings)
        for steps in (100, 2_000):
            agent.learn(steps - agent.history.steps)
            mean, std, _ = agent.q_values(np.arange(GOAL), 1_000)
            error, flagged = mean - target.solved()[:GOAL], "predictions" in agent.diagnose().flagged
            covered = np.mean(abs(error) <= 1.645 * std)
            rows.append((label, steps, covered, np.median(std), np.sqrt(np.mean(error**2)), flagged))
    table = pd.DataFrame(rows, columns=["method", "steps", "coverage", "std", "error", "flagged"])
    print(table.groupby(["method", "steps"]).mean().round(3))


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
    torch.set_num_threads(1)
    spread() if sys.argv[1:] == ["spread"] else main()
