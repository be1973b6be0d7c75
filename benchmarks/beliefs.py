"""Whether the default method's beliefs hold: its intervals, its trust, and the policy that it deploys.

    python benchmarks/beliefs.py intervals [KIND ...] [--seeds N]
    python benchmarks/beliefs.py trust [KIND ...]
    python benchmarks/beliefs.py deployment [FAMILY ...]

The first two use tabular tasks, whose values are known by value iteration. Defaults were tuned on the kind
``grid``, and the prior's width also on seeds of ``garnet`` from 100 up.
"""

import argparse
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from common import interval

import pyro_vt as vt
from pyro_vt.core.seeds import Seed

GAMMA, CHECKPOINTS = 0.9, (0, 100, 500, 2_000)
DEPLOYED = {"rooms": 2_000, "maze": 3_000, "mountain-car": 2_000}
"""Families, and the steps over which the deployed policy is checked."""


@dataclass
class Table(gym.Env):
    """A finite task. Its last state ends the episode, and it starts in any other."""

    moves: np.ndarray
    rewards: np.ndarray  # By state, action and next state.

    def __post_init__(self) -> None:
        self.observation_space, self.action_space = map(gym.spaces.Discrete, self.moves.shape[:2])
        self.visits = np.zeros(self.moves.shape[:2], int)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(len(self.moves) - 1))
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        pair = self.state, action
        self.visits[pair] += 1
        self.state = int(self.np_random.choice(len(self.moves), p=self.moves[pair]))
        return self.state, float(self.rewards[pair][self.state]), self.state == len(self.moves) - 1, False, {}

    def values(self, policy: np.ndarray | None = None) -> np.ndarray:
        """Give the optimal action values, or a policy's."""
        q = np.zeros(self.moves.shape[:2])
        for _ in range(200):
            v = q.max(1) if policy is None else q[np.arange(len(q)), policy]
            q[:-1] = (self.moves * (self.rewards + GAMMA * v)).sum(-1)[:-1]
        return q


def grid(rng: np.random.Generator, family: int) -> Table:
    """A slippery 4 x 4 grid with a goal in its last cell, and three costly cells at random."""
    cells = np.array(list(np.ndindex(4, 4)))
    reached = (cells[:, None] + [[0, 1], [1, 0], [0, -1], [-1, 0]]).clip(0, 3) @ [4, 1]
    intended = np.eye(16)[reached]
    pay = np.append(-0.3 * (rng.permutation(15) < 3), 1.0)
    return Table(0.9 * intended + 0.1 * intended.mean(1, keepdims=True), np.broadcast_to(pay, intended.shape))


def garnet(rng: np.random.Generator, family: int) -> Table:
    """Twelve states, three actions, three successors each. A family shares those, and half of each reward."""
    shared = np.random.default_rng(family)
    successors = shared.permuted(np.tile(np.arange(12) < 3, (12, 3, 1)), axis=-1)
    moves = successors * rng.gamma(4, size=successors.shape)
    rewards = shared.normal(size=(12, 3, 1)) + rng.normal(size=(12, 3, 1))
    return Table(moves / moves.sum(-1, keepdims=True), np.broadcast_to(rewards, moves.shape))


KINDS = {"grid": grid, "garnet": garnet}


def agent_on(target: Table, solved: list[Table], seed: int) -> vt.Agent:
    layers = {
        f"task {i}": torch.nn.Linear(*task.moves.shape[:2], bias=False) for i, task in enumerate(solved)
    }
    for layer, task in zip(layers.values(), solved, strict=True):
        layer.weight.data = torch.tensor(task.values().T).float().contiguous()
    env = gym.wrappers.TimeLimit(target, 30)
    return vt.Agent(env, vt.Sources.from_modules(layers, env, gamma=GAMMA), seed=seed)


def intervals(kind: str, seeds: int) -> None:
    rows = []
    for seed in range(seeds):
        rng = np.random.default_rng([seed, 1])
        target, *solved = (KINDS[kind](rng, seed) for _ in range(11))
        agent, truth = agent_on(target, solved, seed), target.values()[:-1]
        for step in CHECKPOINTS:
            if step:
                agent.learn(step - agent.history.steps)
            mean, std, _ = agent.q_values(np.arange(len(truth)), 1_000)
            held, often = abs(mean - truth) <= 1.645 * std, target.visits[:-1] >= 10
            rows.append({"step": step, "held": held.mean(), "error": np.sqrt(np.mean((mean - truth) ** 2))})
            rows[-1] |= {"std": np.median(std), "flagged": "predictions" in agent.diagnose().flagged}
            if often.any():
                rows[-1] |= {"held if visited": held[often].mean(), "std if visited": np.median(std[often])}
    table = pd.DataFrame(rows).groupby("step")
    print(kind, table.mean().assign(held=table.held.agg(interval)).round(3).to_string(), sep="\n")


def trust(kind: str, seeds: int) -> None:
    """The target is the first of five sources. Each other one loses a twentieth of its values' range."""
    found, seed = [], 0
    while len(found) < seeds:
        rng = np.random.default_rng([seed := seed + 1, 2])
        solved = [target := KINDS[kind](rng, seed)]
        best = target.values().max(1)[:-1]
        for other in (KINDS[kind](rng, seed) for _ in range(200)):
            policy = other.values().argmax(1)
            earned = target.values(policy)[np.arange(len(best)), policy[:-1]]
            solved += [other] * bool((best - earned).mean() > np.ptp(target.values()) / 20)
            if len(solved) == 5:
                agent = agent_on(target, solved, seed)
                agent.learn(200)
                found.append(agent.trust()["task 0"])
                break
    print(f"{kind}: trust {interval(found)}; at least 0.9 in {np.sum(np.array(found) >= 0.9)} of {seeds}")


def deployment(name: str, seeds: int) -> None:
    """A fall is measured from the best return so far, as a share of the way to an episode that fails."""
    family, falls, last = vt.Family.builtin(name), [], []
    for run in range(seeds):
        task = family.target(Seed(0, run))
        agent = vt.Agent(family.make(task), family.draw_sources(Seed(0, run), task), seed=run)
        judge, returns, deployed = family.make(task), [], None
        for _ in range(DEPLOYED[name] // 50):
            if (policy := agent.as_source()) is not deployed:
                deployed, earned = policy, agent.evaluate(judge, 30)["return"].mean()
            returns.append(earned)
            agent.learn(50)
        best = np.maximum.accumulate(returns)
        failure = -float(judge.spec.max_episode_steps) if name == "mountain-car" else 0.0
        falls.append(((best - returns) / np.maximum(best - failure, 1e-9)).max())
        last.append(returns[-1])
    print(f"{name}: falls of over a fifth in {np.sum(np.array(falls) > 0.2)} of {seeds} runs;", end=" ")
    print(f"the largest {np.sort(falls)[::-1][:4].round(2)}; last return {interval(last)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["intervals", "trust", "deployment"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    for chosen in arguments.names or (DEPLOYED if arguments.job == "deployment" else KINDS):
        globals()[arguments.job](chosen, arguments.seeds)
