"""Figure 3 of the 2018 paper, with all targets' episodes played at once.

    python benchmarks/maml.py [rooms] [maze] [--out FOLDER]

It does what the presets ``3a`` and ``3b`` do, many times faster. Meta-policies are kept on disk as they come.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import interval, kept

import pyro_vt as vt
from pyro_vt.algorithms.maml import RolloutCollector
from pyro_vt.algorithms.policy_gradient import Samples
from pyro_vt.core.seeds import Seed

TARGETS = 20


class Figure(NamedTuple):
    """The meta-policies of each variant, the gradient steps on a target, and the settings."""

    policies: int
    steps: int
    settings: dict[str, Any]
    variants: dict[str, str]


FIGURES = {
    "rooms": Figure(
        4,
        4_000,
        {"hidden": [32], "grid": 11},
        {"full": "rooms", "batch": "sources", "shift": "rooms-shifted"},
    ),
    "maze": Figure(2, 2_000, {"episodes": 50}, {"full": "maze", "batch": "sources"}),
}


def target_of(family: vt.Family, run: int) -> dict[str, Any]:
    return {"maze": 7} if family.name == "maze" else family.target(Seed(0, run))


def learner_of(family: vt.Family, tasks: str, number: int) -> Any:
    target = target_of(family, number)
    settings = FIGURES[family.name].settings | {"meta_tasks": tasks, "meta_iterations": 500}
    sources = family.draw_sources(Seed(0, number), target)
    return vt.Agent(family.make(target), sources, method="maml", seed=number, **settings).learner


def meta_policy(family: vt.Family, tasks: str, number: int) -> dict[str, Any]:
    (learner := learner_of(family, tasks, number)).meta_train()
    return {"weights": learner.weights[0].tolist(), "returns": learner.meta_returns}


def adapt(family: vt.Family, tasks: str, weights: torch.Tensor) -> dict[str, Any]:
    """Give each target's mean discounted return before each gradient step."""
    learner, returns = learner_of(family, tasks, 0), []
    setup, policy = learner.setup, learner.actor
    rng = np.random.default_rng(0)
    collector = RolloutCollector(setup.envs[0].spec, setup.spaces, learner.settings.episodes, rng)
    collector.set_tasks([target_of(family, run) for run in range(len(weights))])
    for _ in range(FIGURES[family.name].steps):
        played = collector.collect(partial(policy.sample, weights))
        returns.append((played.reward @ setup.gamma ** np.arange(played.reward.shape[-1])).mean(1).tolist())
        samples = Samples.of(played, policy.network.features, gamma=setup.gamma, trace=1)
        weights = policy.adapted(weights, samples)
    return {"returns": returns}


def measure(name: str, out: Path) -> None:
    family, figure = vt.Family.builtin(name), FIGURES[name]
    for variant, tasks in figure.variants.items():
        jobs = [(str(x), partial(meta_policy, family, tasks, x)) for x in range(figure.policies)]
        trained = kept(out / f"{name}-{variant}.json", jobs)
        print(f"{name}, {variant}: meta-training's returns, by 50 iterations")
        print(np.reshape(trained.returns.tolist(), (figure.policies, -1, 50)).mean(-1).round(2))
        each = TARGETS // figure.policies if name == "rooms" else 5
        weights = torch.tensor(trained.weights.tolist()).repeat_interleave(each, 0)
        job = "adapted", partial(adapt, family, tasks, weights)
        returns = np.array(kept(out / f"{name}-{variant}.json", [job]).returns[0])
        for step in sorted({10, 100, figure.steps // 4, figure.steps // 2, figure.steps}):
            print(f"  after {step:,} gradient steps: {interval(latest := returns[step - 10 : step].mean(0))}")
        print(" ", latest.round(2), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FIGURES))
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results" / "maml")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for chosen in options.families:
        measure(chosen, options.out)
