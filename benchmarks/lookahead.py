"""What looking ahead gains, beside the bandit, the best source in hindsight and fine-tuning.

    python benchmarks/lookahead.py AGENTS INVENTORY [FAMILY ...] [--seeds N] [--out FOLDER]

The folders are as for ``forecasts.py``. A score is the mean reward of a run's steps, times the steps of an
episode where that is fixed. Every entrant meets the same episodes. Scores are kept on disk as they come.
"""

import argparse
import copy
import gc
import itertools
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import outside
import pandas as pd
import tasks
import torch
import trained
from ceilings import heating_policy, inventory_policy, pendulum_policy
from common import FROZEN, for_sb3, interval, kept
from matplotlib.figure import Figure

import pyro_vt as vt
from pyro_vt.core.seeds import Seed
from pyro_vt.experiments.measures import mean_and_margin

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from heating import KINDS, Building, thermostat


class Target(NamedTuple):
    """A task, its sources, and a nearly optimal policy if one is known."""

    make: Callable[[], gym.Env]
    sources: vt.Sources
    ceiling: Callable[[], Callable[[Any], Any]] | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012


class Family(NamedTuple):
    """Targets, the steps of a run, those of an episode, and the entrants besides fvt."""

    targets: list[Target]
    steps: int
    per: int
    rivals: str = "bandit best"


class Recorded(gym.Wrapper):
    """Starts the n-th episode alike for every entrant, and keeps the rewards."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.next_seed, self.rewards, self.successes = 1_000 * seed, [], 0

    def reset(self, **_: Any) -> Any:
        self.next_seed += 1
        return super().reset(seed=self.next_seed)

    def step(self, action: Any) -> Any:
        outcome = super().step(action)
        self.rewards.append(outcome[1])
        self.successes += bool(outcome[2])
        return outcome


def comfort(building: Building, obs: np.ndarray, action: int, later: np.ndarray) -> float:
    hour = round(math.atan2(later[2], later[3]) / (2 * math.pi) * 96) % 96 / 4
    miss = abs(float(later[0]) - building.wanted) * (building.opens <= hour < building.closes)
    return -0.15 * (building.power * action / 3 + miss)


def family(name: str, arguments: argparse.Namespace) -> Family:
    kind, _, variant = name.partition(":")
    if kind == "pendulum":
        sources = outside.BENCHMARKS[kind].sources(arguments.agents)
        changes = [{"gain": -1.0}] if variant == "reversed" else outside.BENCHMARKS[kind].reported
        sources = sources[["ppo", "a2c", "trpo"]] if variant == "on-policy" else sources
        own = [
            Target(partial(outside.pendulum, **x), sources, partial(pendulum_policy, **x)) for x in changes
        ]
        return Family(own, 1_000, 200, "bandit best" + " idle sb3" * (variant != "on-policy"))
    if kind == "heating":
        makers = [partial(Building, x, -0.5, 0.9) for x in KINDS]
        sources = vt.Sources.from_policies([thermostat], makers[0]())
        settings = [{"gamma": 0.95} | ({"reward": partial(comfort, x())} if variant else {}) for x in makers]
        own = [
            Target(x, sources, partial(heating_policy, x()), y) for x, y in zip(makers, settings, strict=True)
        ]
        return Family(own, 1_000, 1, "best" + " idle" * (not variant))
    if kind == "inventory":
        sources, shops = (
            vt.Sources.from_sb3(arguments.inventory),
            [(6, 0.3), (11, 0.1), (18, 0.35), (26, 0.05), (34, 0.2)],
        )
        own = [Target(partial(tasks.Inventory, *x), sources, partial(inventory_policy, *x)) for x in shops]
        return Family(own, 1_000, 50, "bandit best idle sb3")
    if kind == "wrong":
        acrobots = trained.family(kind, arguments.trained)
        own = [
            Target(partial(acrobots.make, acrobots.target(Seed(2_000, run))), acrobots.pool)
            for run in range(4)
        ]
        return Family(own, 2_000, 1, "bandit rewired")
    if kind == "reacher":
        rules = {
            f"{p}, {d}": partial(tasks.reach, stiffness=p, friction=d)
            for p, d in [(0.08, 0.01), (0.15, 0.02), (0.3, 0.03)]
        }
        sources = vt.Sources.from_policies(rules, tasks.reacher(), batched=True)
        changes = [((0.4, 0.4), 1.0), ((2.5, 0.5), 0.5), ((1.0, 1.0), 3.0), ((1.0, -1.0), 1.0)]
        return Family(
            [Target(partial(tasks.reacher, *x), sources, partial(tasks.best_reach, *x)) for x in changes],
            1_000,
            50,
        )
    if kind == "cart-pole":
        sources = outside.Benchmark(None, "CartPole-v1", outside.DISCRETE, [], []).sources(arguments.agents)
        changes = [(2.5, 10.0, 0.1), (0.5, 2.0, 0.1), (0.08, 10.0, 0.1), (1.5, 5.0, 1.0)]
        return Family([Target(partial(tasks.cart_pole, *x), sources) for x in changes], 2_000, 1)
    public = outside.BENCHMARKS[kind]
    own = [Target(partial(public.make, **x), public.sources(arguments.agents)) for x in public.reported]
    return Family(own, 2_000, {"half-cheetah": 250}.get(kind, 1), "lookahead=0")


def follow(env: Recorded, policy: Callable[[Any], Any], steps: int) -> None:
    obs, _ = env.reset()
    for _ in range(steps):
        obs, _, terminated, truncated, _ = env.step(policy(obs))
        obs = env.reset()[0] if terminated or truncated else obs


def fine_tune(
    env: Recorded, target: Target, best: str, steps: int, seed: int, arguments: argparse.Namespace
) -> None:
    """Go on training the best source with Stable-Baselines3, in the Zoo's case the best off-policy one."""
    import sb3_contrib
    import stable_baselines3 as sb3

    kind, path = sb3.DQN, arguments.inventory / f"{best}.zip"
    options: dict[str, Any] = {
        "learning_starts": 0,
        "train_freq": 1,
        "gradient_steps": 1,
        "seed": seed,
        "buffer_size": steps,
    }
    if best in ("sac", "tqc"):
        kind, path = (
            (sb3.SAC if best == "sac" else sb3_contrib.TQC),
            arguments.agents / best / "Pendulum-v1_1/Pendulum-v1.zip",
        )
        options |= {
            "learning_rate": 3e-4,
            "lr_schedule": None,
            "observation_space": env.observation_space,
            "action_space": env.action_space,
        }
    else:
        options |= {"exploration_initial_eps": 0.02, "exploration_final_eps": 0.02, "learning_rate": 3e-4}
    kind.load(for_sb3(path), env, custom_objects=options | {"verbose": 0}).learn(steps)


def score(
    target: Target, entrant: str, steps: int, seed: int, arguments: argparse.Namespace, **more: Any
) -> dict[str, Any]:
    env, sources, settings = Recorded(target.make(), seed), target.sources, target.settings
    if entrant == "ceiling":
        follow(env, more["policy"], steps)
    elif entrant == "sb3":
        fine_tune(env, target, more["best"], steps, seed, arguments)
    elif entrant.startswith("rewired "):
        own = sources[[entrant.partition(" ")[2]]]
        follow(env, lambda obs: 2 - own.actions(obs)[0], steps)
    else:
        if entrant == "idle":  # The same agent with no sources, but for one that takes the middle action.
            middle = sources.spaces.action_codec.nearest(
                np.zeros(sources.spaces.action_codec.example.size), None
            )
            action = sources.spaces.action_codec.unpack(middle)
            sources = vt.Sources.from_policies({"idle": lambda obs: copy.copy(action)}, env)
            settings = {"gamma": target.sources.default_gamma} | settings
        elif entrant == "lookahead=0":
            settings = settings | {"lookahead": 0}
        elif entrant == "bandit":
            settings = {"method": "bandit", "window": 1_000}
        elif entrant != "fvt":
            sources, settings = sources[[entrant]], {"method": "bandit", **FROZEN}
        vt.Agent(env, sources, seed=seed, **settings).learn(steps)
    return {"reward": float(np.mean(env.rewards[:steps])), "successes": env.successes}


def measure(name: str, arguments: argparse.Namespace) -> pd.DataFrame:
    """Give a row of scores for each target and seed."""
    (targets, steps, per, rivals), path, tables = (
        family(name, arguments),
        arguments.out / f"{name.replace(':', '-')}.json",
        [],
    )
    column, seeds = (
        "successes" if name in ("wrong", "mountain-car", "cart-pole") else "reward",
        range(arguments.seeds),
    )
    for number, target in enumerate(targets):

        def scores(entrant: str, target: Target = target, number: int = number, **more: Any) -> pd.Series:
            jobs = [
                (
                    f"{number} {entrant} {x}",
                    partial(score, target, entrant, steps, x + 10 * number, arguments, **more),
                )
                for x in seeds
            ]
            return kept(path, jobs)[column] * (-1 if name == "cart-pole" else per)

        table = pd.DataFrame(
            {x: scores(x) for x in ("fvt", "bandit", "idle", "lookahead=0") if x in f"fvt {rivals}"}
        )
        for label, prefix in (("best", ""), ("rewired", "rewired ")):
            if label in rivals:
                frozen = pd.DataFrame({x: scores(prefix + x) for x in target.sources.names})
                table[label] = frozen[frozen.mean().idxmax()]
        if "sb3" in rivals and not arguments.no_sb3:
            table["sb3"] = scores("sb3", best=frozen.mean().filter(regex=r"^(sac|tqc|s\d+)$").idxmax())
        if target.ceiling is not None:
            table["ceiling"] = scores("ceiling", policy=target.ceiling())
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


@np.errstate(divide="ignore")
def report(name: str, table: pd.DataFrame) -> None:
    print(f"\n{name}: {len(table)} runs")
    regret = (
        table.rsub(table.pop("ceiling"), axis=0)
        if "ceiling" in table
        else -table
        if name == "cart-pole"
        else None
    )
    resampled = np.random.default_rng(0).integers(len(table), size=(2_000, len(table)))
    for entrant, own in table.items():
        line = f"  {entrant:12} score {interval(own)}  fvt ahead by {interval(table.fvt - own)}"
        if regret is not None:
            ratios = regret.fvt.to_numpy()[resampled].mean(1) / regret[entrant].to_numpy()[resampled].mean(1)
            share = regret.fvt.mean() / regret[entrant].mean(), *np.quantile(ratios, [0.025, 0.975])
            line += "  regret {}  fvt's share {:.2f} ({:.2f} to {:.2f})".format(
                interval(regret[entrant]), *share
            )
        print(line, flush=True)


def picture(arguments: argparse.Namespace) -> None:
    """Draw the README's picture: each entrant's regret with the public Pendulum agents."""
    names = {
        "fvt": "pyro-vt",
        "best": "Best source, in hindsight",
        "sb3": "Fine-tuning the best SAC or TQC",
        "bandit": "A bandit over the sources",
    }
    figure = Figure(figsize=(9, 2.3), layout="constrained")
    panels = {"pendulum": "Five Pendulums, four of them changed", "pendulum:reversed": "The motor reversed"}
    for ax, (name, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        table = measure(name, arguments)
        means, margins = zip(*(mean_and_margin(table.ceiling - table[x]) for x in names), strict=True)
        bars = ax.barh(list(names.values()), means, xerr=margins, color=["C0", *["silver"] * 3])
        ax.bar_label(bars, fmt="{:,.0f}", padding=3)
        ax.set(
            title=title,
            xlabel="Regret per episode, first 1,000 steps",
            xlim=(0, 1.2 * max(np.add(means, margins))),
        )
        ax.spines[["top", "right"]].set_visible(False)
    ax.invert_yaxis()
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "pendulums.png", dpi=110)


def built_in(name: str, steps: int) -> pd.DataFrame:
    """Score the default and its twin without a model, on 20 targets of one of the package's own families."""
    methods = {"fvt": {}, "lookahead=0": {"method": "fvt", "lookahead": 0}}
    return vt.run(name, methods, runs=20, chunk_runs=20, steps=steps, seed=2_000).scores()


def speed(arguments: argparse.Namespace) -> None:
    """Time each of the first 1,000 steps in the heavier Pendulum, in turn with Stable-Baselines3's SAC."""
    from stable_baselines3 import SAC

    target = family("pendulum", arguments).targets[1]
    sac = SAC("MlpPolicy", target.make(), learning_starts=10, seed=0).learn(20)
    vt.Agent(target.make(), target.sources, seed=1).learn(210)  # So that every import is done.
    agents = {f"lookahead={x}": vt.Agent(target.make(), target.sources, seed=0, lookahead=x) for x in (25, 0)}
    steps = {name: partial(agent.learn, 1) for name, agent in agents.items()}
    steps["SAC"], times = partial(sac.learn, 1, reset_num_timesteps=False), defaultdict(list)
    gc.disable()
    for _, (name, step) in itertools.product(range(10), steps.items()):
        for _ in range(30 if name == "SAC" else 100):
            started = time.process_time()
            step()
            times[name].append(1_000 * (time.process_time() - started))
    gc.enable()
    print(pd.DataFrame({name: pd.Series(x).describe([0.5, 0.99]) for name, x in times.items()}).round(1))


FAMILIES = "pendulum pendulum:reversed pendulum:on-policy heating heating:reward inventory wrong"
FAMILIES += " reacher cart-pole lunar-lander mountain-car half-cheetah rooms maze speed picture"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("agents", type=Path)
    parser.add_argument("inventory", type=Path)
    parser.add_argument("families", nargs="*", default=FAMILIES.split(), help=FAMILIES)
    parser.add_argument("--seeds", type=int, default=3, help="For each target.")
    parser.add_argument("--no-sb3", action="store_true", help="Leave out the slowest entrant.")
    parser.add_argument("--trained", type=Path, default=trained.CACHE, help="The sources of trained.py.")
    parser.add_argument("--out", type=Path, default=outside.RESULTS.with_name("lookahead"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for chosen in options.families:
        if chosen in ("speed", "picture"):
            globals()[chosen](options)
        elif chosen in ("rooms", "maze"):
            report(chosen, built_in(chosen, 2_000))
        else:
            report(chosen, measure(chosen, options))
