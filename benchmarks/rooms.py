"""Print the figures of docs/reproduction.md on MAML in Rooms."""

import time
from functools import partial

import numpy as np
import torch

import pyro_vt as vt
from pyro_vt.algorithms.maml import RolloutCollector
from pyro_vt.algorithms.policy_gradient import Samples
from pyro_vt.experiments.measures import mean_and_margin

HORIZON, GAMMA = 50, 0.99


def maml(meta_tasks: str, gradient_steps: int, iterations: int = 150, targets: int = 10) -> None:
    """Meta-train one policy, and adapt it to all targets at once as the learner would to each."""
    family, rng = vt.Family.builtin("rooms"), np.random.default_rng(0)
    options = {"meta_tasks": meta_tasks, "meta_iterations": iterations, "hidden": [32], "grid": 11}
    env = family.make({})
    learner = vt.Agent(env, family.pool[:10], method="maml", seed=0, **options).learner
    start = time.process_time()
    learner.meta_train()
    print(f"{meta_tasks}: {(time.process_time() - start) / iterations:.2f} s an iteration")
    print("  meta-training, by 10:", np.reshape(learner.meta_returns, (-1, 10)).mean(1).round(2))
    collector = RolloutCollector(env.spec, learner.setup.spaces, learner.settings.episodes, rng)
    collector.set_tasks([{"doors": rng.uniform(0.5, 9.5, 2).tolist()} for _ in range(targets)])
    policy, weights, returns = learner.actor, learner.weights.expand(targets, -1), []
    for step in range(1, gradient_steps + 1):
        played = collector.collect(partial(policy.sample, weights))
        returns.append((played.reward @ GAMMA ** np.arange(HORIZON)).mean(1))
        weights = policy.adapted(weights, Samples.of(played, policy.network.features, gamma=GAMMA, trace=1))
        if step in (10, 100, 1_000, 4_000):
            mean, margin = mean_and_margin(each := np.mean(returns[-10:], axis=0))
            print(f"  after {step:,} steps: {mean:.2f} ± {margin:.2f}", each.round(2), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    maml("rooms", 4_000)
    maml("sources", 1_000)
    maml("rooms-shifted", 1_000)
