"""A plant that never ends, and what a log is worth.

    python benchmarks/plant.py [live] [logs] [timing] --runs 20 --out results/plant-benchmark

live:   reward per step in the heating family, paired against rivals, and whether the most trusted
        source is the target's kind of building.
logs:   regret of the first live steps in heating and in Rooms, with no log, a mediocre controller's
        log, and a log of two of the four actions.
timing: processor time to read and fit logs of two sizes.

Trained sources and ceilings are kept in the output folder, so only the first call pays for them.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from common import FROZEN, interval

import pyro_vt as vt
from pyro_vt.core.seeds import Seed
from pyro_vt.experiments import measures
from pyro_vt.experiments.config import as_family, read_config
from pyro_vt.experiments.solve import solve

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))

from heating import thermostat  # noqa: E402

Controller = Callable[[Any, np.random.Generator], int]
Case = tuple[dict[str, Any], vt.Sources, vt.Sources, dict[str, Controller]]
"""A target, its sources, a policy trained to convergence on it, and the controllers that make logs."""


def heating_family(args: argparse.Namespace) -> vt.Family:
    table = read_config(EXAMPLES / "heating.toml")["family"]
    path = args.sources or args.out / "heating.safetensors"
    if not path.exists():
        solve(as_family(table), workers=args.workers, out=path)
    return as_family(table | {"sources": path})


def live(args: argparse.Namespace) -> None:
    methods = [args.method, "bandit", "ft-greedy", "ddqn"]
    steps = {"steps": args.steps} if args.steps else {}
    results = vt.run(
        heating_family(args), methods, runs=args.runs, seed=args.seed, workers=args.workers, **steps
    )
    print(f"Heating, reward per step over {results.config['steps']:,} steps\n{results}")
    scores = results.scores()
    for rival in methods[1:]:
        print(f"{args.method} minus {rival}: {interval(scores[args.method] - scores[rival])}")
    best = results.most_trusted().query("method == @args.method")
    right = sum(source == task["kind"] for source, task in zip(best.source, best.task, strict=True))
    print(f"The most trusted source is the target's kind in {right} of {len(best)} runs.")


def heating_cases(family: vt.Family, args: argparse.Namespace) -> Iterator[Case]:
    seeds = [Seed(args.seed, run) for run in range(args.runs)]
    targets = [family.target(seed) for seed in seeds]
    path = args.out / f"ceilings-{args.seed}-{args.runs}-{args.ceiling_steps}.safetensors"
    if not path.exists():
        vt.Sources.train(
            [family.make(target) for target in targets],
            args.ceiling_steps,
            gamma=family.gamma,
            eval_envs=[gym.wrappers.TimeLimit(family.make(target), 96) for target in targets],
            eval_episodes=20,
            target_period=200,
            epsilon_end=0.1,
            anneal=0.5,
        ).save(path)
    ceilings = vt.Sources.load(path)
    controllers: dict[str, Controller] = {
        "mediocre": lambda obs, _: thermostat(obs),
        "two actions": lambda obs, _: 3 * (thermostat(obs) >= 2),
    }
    for run, target in enumerate(targets):
        yield target, family.pool, ceilings[[run]], controllers


def rooms_cases(family: vt.Family, args: argparse.Namespace) -> Iterator[Case]:
    """Hold out a built-in source as each target, since its policy gives the ceiling."""
    for run, held_out in enumerate(family.pool.sample(args.runs, args.seed)):
        solved = family.pool[[held_out.name]]

        def half_random(obs: Any, rng: np.random.Generator, solved: vt.Sources = solved) -> int:
            return int(rng.integers(4) if rng.random() < 0.5 else solved.q_values(obs).argmax())

        controllers: dict[str, Controller] = {
            "mediocre": half_random,
            "two actions": lambda _, rng: int(rng.integers(2)),
        }
        target = dict(held_out.task)
        yield target, family.draw_sources(Seed(args.seed, run), target), solved, controllers


def record(env: gym.Env[Any, Any], controller: Controller, rows: int, seed: int) -> pd.DataFrame:
    rng, records, (obs, _) = np.random.default_rng(seed), [], env.reset(seed=seed)
    for _ in range(rows):
        action = controller(obs, rng)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        records.append((*obs, action, reward, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    sensors = [f"x{index}" for index in range(len(obs))]
    return pd.DataFrame(records, columns=[*sensors, "action", "reward", "terminated", "truncated"])


def transitions(log: pd.DataFrame) -> vt.Transitions:
    return vt.Transitions.from_frame(log, obs=list(log.columns[:-4]), **{x: x for x in log.columns[-4:]})


def score(agent: vt.Agent, steps: int, continuing: bool) -> float:
    if not continuing:
        return float(measures.scores(agent.learn(steps + 50).episodes, steps).iloc[0])
    rewards: list[float] = []
    agent.learn(steps, callback=lambda report: rewards.append(report["reward"]))
    return float(np.mean(rewards))


def logs(args: argparse.Namespace) -> None:
    steps = args.steps or 1_000
    for family, cases in ((heating_family(args), heating_cases), (vt.Family.builtin("rooms"), rooms_cases)):
        rows = []
        for run, (target, sources, solved, controllers) in enumerate(cases(family, args)):
            seed = Seed(args.seed, run).integer("agent")  # Equal seeds meet the same weather and noise.
            agents = {
                "ceiling": vt.Agent(family.make(target), solved, method="ft-greedy", seed=seed, **FROZEN)
            }
            for name in ("no log", *controllers):
                agents[name] = vt.Agent(family.make(target), sources, method=args.method, seed=seed)
                if name in controllers:
                    agents[name].fit(
                        transitions(record(family.make(target), controllers[name], args.rows, run))
                    )
            rows.append({name: score(x, steps, family.window is not None) for name, x in agents.items()})
        scores = pd.DataFrame(rows)
        scores.to_csv(args.out / f"logs-{family.name}-{args.method}.csv", index_label="run")
        ceiling = scores.max(axis=1)  # The ceiling is never below what the method itself reaches.
        regret = scores.drop(columns="ceiling").rsub(ceiling, axis=0)
        print(f"\n{family.name}: regret of {args.method} in {steps:,} live steps, after {args.rows:,} logged")
        print(f"  ceiling {interval(ceiling)}, raised in {(ceiling > scores.ceiling).sum()} runs")
        for name, own in regret.items():
            ratio, change = own.mean() / regret["no log"].mean(), interval(own - regret["no log"])
            print(f"  {name:12} {interval(own)}   ratio to no log {ratio:.2f}   paired change {change}")


def timing(args: argparse.Namespace) -> None:
    family = heating_family(args)
    env = family.make(family.target(Seed(args.seed)))
    whole = record(env, lambda obs, _: thermostat(obs), 10 * args.timed_rows, args.seed)
    print(
        f"\nProcessor seconds for {args.method}\n{'rows':>10} {'read CSV':>9} {'from_frame':>11} {'fit':>7}"
    )
    for rows in (args.timed_rows // 100, args.timed_rows, len(whole)):  # The first also warms up.
        agent, path = vt.Agent(env, family.pool, method=args.method, seed=0), args.out / "timed.csv"
        whole[:rows].to_csv(path, index=False)
        marks = [time.process_time()]
        vt.Transitions.from_file(path, obs=list(whole.columns[:-4]))
        marks.append(time.process_time())
        logged = transitions(whole[:rows])
        marks.append(time.process_time())
        agent.fit(logged)
        print("{:10,} {:9.2f} {:11.2f} {:7.2f}".format(rows, *np.diff([*marks, time.process_time()])))
        path.unlink()


def main() -> None:
    parts = {"live": live, "logs": logs, "timing": timing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help="live, logs, timing; by default all")
    parser.add_argument("--method", default="fvt")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=2_000, help="one that no tuning used")
    parser.add_argument("--steps", type=int, help="live steps; by default 1,920 for live and 1,000 for logs")
    parser.add_argument("--rows", type=int, default=8_640, help="of each log: three months of a building")
    parser.add_argument("--timed-rows", type=int, default=100_000)
    parser.add_argument("--ceiling-steps", type=int, default=40_000)
    parser.add_argument("--sources", type=Path, help="heating sources, if they are already trained")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("results/plant-benchmark"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
