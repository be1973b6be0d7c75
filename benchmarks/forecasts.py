"""What a log is worth: the policy that `fit` deploys, the forecasts, and the budget.

    python benchmarks/forecasts.py AGENTS INVENTORY [logs] [budget] [timing] [--tuning] [--out FOLDER]
    python benchmarks/forecasts.py AGENTS INVENTORY rivals --d3rlpy PYTHON

AGENTS is as for ``outside.py``. INVENTORY is a folder of DQN archives for ``tasks.Inventory``, which
needs ``pip install or-gymnasium``. Rows are kept on disk as they come, so a second call does what is missing.
PYTHON is the interpreter of an environment that has d3rlpy, and ``rivals`` comes after ``logs``.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import onnxruntime
import outside
import pandas as pd
import torch
from ceilings import heating_policy, inventory_policy, mountain_car_policy, pendulum_policy
from common import interval, kept
from tasks import Inventory, base_stock

import pyro_vt as vt

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from heating import Building, thermostat

Policy = Callable[[Any], Any]
ROWS, STRAY = 3_000, 0.05
LOGS = [*itertools.product(["good", "mediocre"], [0.0, STRAY]), ("random", 1.0)]


class Case(NamedTuple):
    """A target with its sources, a good and a mediocre controller, and the steps that are added up."""

    family: str
    make: Callable[[], gym.Env]
    sources: vt.Sources
    gamma: float
    good: Policy
    mediocre: Policy
    steps: int


def holding(degrees: float) -> Policy:
    return lambda obs: min(max(round(degrees + 1.5 - float(obs[0])), 0), 3)


def follower(sources: vt.Sources, name: str) -> Policy:
    own = sources[[name]]
    return lambda obs: own.actions(obs)[0]


def cases(arguments: argparse.Namespace) -> Iterator[Case]:
    tuning, zoo = (
        arguments.tuning,
        {x: outside.BENCHMARKS[x].sources(arguments.agents) for x in ("pendulum", "mountain-car")},
    )
    for demand, holding_cost in [(13, 0.2), (18, 0.1), (27, 0.25)] if tuning else [(16, 0.15), (24, 0.3)]:
        make = lambda d=demand, h=holding_cost: Inventory(d, h)  # noqa: E731
        policies = inventory_policy(demand, holding_cost), lambda obs, d=demand: base_stock(obs, 0.65 * d)
        yield Case("inventory", make, vt.Sources.from_sb3(arguments.inventory), 0.95, *policies, 50)
    for kind in ["depot", "office", "bakery"] if tuning else ["school", "theatre"]:
        make = lambda kind=kind: Building(kind, -0.5, 0.9)  # noqa: E731
        rules = vt.Sources.from_policies({f"hold {x}": holding(x) for x in (12, 15, 18, 21, 24)}, make())
        yield Case("heating", make, rules, 0.95, heating_policy(make()), thermostat, 96)
    for change in [{"mass": 1.4}] if tuning else [{"mass": 1.6}, {"offset": 1.0}]:
        make, sources = lambda change=change: outside.pendulum(**change), zoo["pendulum"]
        yield Case("pendulum", make, sources, 0.99, pendulum_policy(**change), follower(sources, "ppo"), 200)
    for change in [{"force": 0.0008}] if tuning else [{"force": 0.0009}, {"gravity": 0.0028}]:
        make, sources = lambda change=change: outside.mountain_car(**change), zoo["mountain-car"]
        pump = lambda obs: 2 * int(obs[1] > 0.004 or obs[1] == 0) + int(0 < obs[1] <= 0.004)  # noqa: E731
        yield Case("mountain-car", make, sources, 0.99, mountain_car_policy(**change), pump, 200)


def returns(case: Case, policy: Policy, episodes: int, *, batched: bool = False) -> np.ndarray:
    """Follow a policy in episodes side by side, which every call starts alike."""
    envs = [case.make() for _ in range(episodes)]
    obs, earned = [env.reset(seed=10_000 + i)[0] for i, env in enumerate(envs)], np.zeros(episodes)
    going = list(range(episodes))
    for _ in range(case.steps):
        seen = [obs[i] for i in going]
        for i, action in zip(
            list(going), policy(np.array(seen)) if batched else map(policy, seen), strict=True
        ):
            obs[i], reward, terminated, truncated, _ = envs[i].step(action)
            earned[i] += reward
            going = [x for x in going if x != i or not (terminated or truncated)]
        if not going:
            break
    return earned


def straying(case: Case, policy: Policy, share: float, seed: int) -> Policy:
    rng, space = np.random.default_rng(seed), case.make().action_space
    space.seed(seed)
    return lambda obs: space.sample() if rng.random() < share else policy(obs)


def record(case: Case, controller: Policy, rows: int, seed: int) -> pd.DataFrame:
    env, found = case.make(), []
    obs, _ = env.reset(seed=seed)
    for _ in range(rows):
        later, reward, terminated, truncated, _ = env.step(action := controller(obs))
        found.append((*obs, *later, np.ravel(action)[0], reward, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else later
    names = [[f"{side}{i}" for i in range(len(obs))] for side in "xy"]
    return pd.DataFrame(found, columns=[*names[0], *names[1], "action", "reward", "terminated", "truncated"])


def as_log(frame: pd.DataFrame) -> vt.Transitions:
    names = [list(frame.filter(regex=rf"^{side}\d")) for side in "xy"]
    return vt.Transitions.from_frame(
        frame, obs=names[0], next_obs=names[1], **{x: x for x in frame.columns[-4:]}
    )


def after_log(
    case: Case, quality: str, stray: float, truths: dict[str, np.ndarray], seed: int
) -> dict[str, Any]:
    if not truths:
        truths |= {x: returns(case, follower(case.sources, x), 100, batched=True) for x in case.sources.names}
    controller = straying(case, case.mediocre if quality == "mediocre" else case.good, stray, seed)
    agent = vt.Agent(case.make(), case.sources, seed=seed, gamma=case.gamma)
    before = returns(case, agent.predict, 100, batched=True)
    agent.fit(as_log(record(case, controller, ROWS, seed)))
    table, count = agent.forecast(case.steps), 12 if "look-ahead" in agent.deployed else 100
    after, logged, good = (
        returns(case, agent.predict, count, batched=True),
        returns(case, controller, 100),
        returns(case, case.good, count),
    )
    leads = {"over_logged": after - logged[:count], "over_before": after - before[:count]}
    # The agent's few episodes are set beside a source's same ones, which takes out the luck of their starts.
    nearest = min(truths.values(), key=lambda x: (after - x[:count]).std())
    true = [*(x.mean() for x in truths.values()), nearest.mean() + (after - nearest[:count]).mean()]
    row = {"family": case.family, "quality": quality, "stray": stray, "deployed": agent.deployed}
    row |= {name: [x.mean(), x.std(ddof=1) / count**0.5] for name, x in leads.items()}
    row |= {"gap": (good - logged[:count]).mean(), "true": true, "logged": logged.mean()}
    return row | {name: table[name].tolist() for name in table}


def rank_correlation(first: list[float], second: list[float]) -> float:
    return pd.Series(first).corr(pd.Series(second), "spearman")


def logs(arguments: argparse.Namespace) -> None:
    def jobs() -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
        for number, case in enumerate(cases(arguments)):
            truths: dict[str, np.ndarray] = {}
            for quality, stray in LOGS:
                seed = 1_000 * arguments.tuning + number
                yield (
                    f"{case.family} {number} {quality} {stray}",
                    partial(after_log, case, quality, stray, truths, seed),
                )

    table = kept(arguments.out / "logs.json", jobs())
    for name in ("over_logged", "over_before"):
        table[f"behind {name[5:]}"] = [lead < -2 * error - 1e-9 for lead, error in table[name]]
    table["closed"] = table.over_logged.str[0] / table.gap
    table["held"] = [
        np.mean((np.array(x.low) <= x.true) & (x.true <= np.array(x.high))) for x in table.itertuples()
    ]
    table["rank"] = list(map(rank_correlation, table["mean"], table.true, strict=True))
    shown = [
        "family",
        "quality",
        "stray",
        "behind logged",
        "behind before",
        "closed",
        "held",
        "rank",
        "deployed",
    ]
    print(table[shown].round(2).to_string())
    varied, called = table[table.stray > 0], table.explode(["p_better", "true"]).query("p_better >= 0.95")
    print(f"Behind the logged controller: {table['behind logged'].sum()} of {len(table)}.")
    print(
        f"With random actions, behind the agent before fit: {varied['behind before'].sum()} of {len(varied)}."
    )
    print(
        "Gap closed from a mediocre log with random actions:",
        interval(varied[varied.quality == "mediocre"].closed),
    )
    print(
        "Intervals that hold:", interval(table.held), table.groupby("family").held.mean().round(2).to_dict()
    )
    print("Rank correlation with random actions:", interval(varied["rank"].dropna()))
    print(f"Called better, and better: {(called.true > called.logged).sum()} of {len(called)}.")


def by_d3rlpy(case: Case, seed: int, python: str) -> dict[str, Any]:
    """Give d3rlpy the mediocre log with random actions. Of CQL's policies, the best in hindsight counts."""
    controller, spaces = straying(case, case.mediocre, STRAY, seed), case.sources.spaces
    frame, codec = record(case, controller, ROWS, seed), spaces.action_codec
    obs, ended = frame.filter(regex=r"^x\d").to_numpy(np.float32), frame.terminated.to_numpy()
    cut = frame.truncated.to_numpy() & ~ended
    starts = np.append(True, (ended | cut)[:-1]) | (not (ended | cut).any())
    cut[-1] = not ended[-1]

    def standard(rows: np.ndarray) -> np.ndarray:
        return np.float32((rows - obs.mean(0)) / obs.std(0))

    def unit(actions: np.ndarray) -> np.ndarray:
        return actions if spaces.discrete else codec.encode(np.float32(actions).reshape(-1, 1))

    def cql(path: Path) -> Policy:
        session = onnxruntime.InferenceSession(path)
        name, reach = session.get_inputs()[0].name, getattr(codec, "reach", 1)
        return lambda rows: (
            np.concatenate([session.run(None, {name: x[None]})[0] for x in standard(rows)]) * reach
        )

    log = {
        "obs": standard(obs),
        "action": unit(frame.action.to_numpy()),
        "terminated": ended,
        "truncated": cut,
    }
    log["reward"] = frame.reward.to_numpy(np.float32) / frame.reward.abs().mean()
    log["advice"] = np.stack([unit(follower(case.sources, x)(obs)) for x in case.sources.names])
    with TemporaryDirectory() as name:
        np.savez(Path(name, "log.npz"), **log, starts=starts, gamma=case.gamma, width=codec.width)
        subprocess.run(
            [python, Path(__file__).with_name("d3rlpy_peer.py"), name], check=True, capture_output=True
        )
        earned = max(returns(case, cql(x), 100, batched=True).mean() for x in Path(name).glob("*.onnx"))
        return {"fqe": np.load(Path(name, "values.npy")).tolist(), "cql": float(earned)}


def rivals(arguments: argparse.Namespace) -> None:
    ours, each = json.loads((arguments.out / "logs.json").read_text()), list(enumerate(cases(arguments)))
    jobs = {
        f"{case.family} {n} mediocre {STRAY}": partial(
            by_d3rlpy, case, 1_000 * arguments.tuning + n, arguments.d3rlpy
        )
        for n, case in each
    }
    table = kept(arguments.out / "rivals.json", jobs.items()).join(pd.DataFrame([ours[key] for key in jobs]))
    shown = pd.DataFrame(
        {
            "fvt closes": table.over_logged.str[0] / table.gap,
            "CQL closes": (table.cql - table.logged) / table.gap,
            "forecast ranks": list(
                map(rank_correlation, table["mean"].str[:-1], table.true.str[:-1], strict=True)
            ),
            "FQE ranks": list(map(rank_correlation, table.fqe, table.true.str[:-1], strict=True)),
        }
    )
    print(shown.set_index(table.family).round(2), shown.agg(interval), sep="\n")


def guarded(
    row: dict[str, Any], case: Case, sources: vt.Sources, budget: float | None, seed: int, episodes: int
) -> dict[str, Any]:
    """Add the return of each episode to a row, or in a task that never ends that of each day."""
    options = {} if budget is None else {"baseline": "baseline", "budget": budget}
    agent, rewards = vt.Agent(case.make(), sources, seed=seed, gamma=case.gamma, **options), []
    while len(rewards) < episodes * case.steps and len(agent.history.episodes) < episodes:
        agent.learn(1, callback=lambda report: rewards.append(report["reward"]))
    ended = agent.history.episodes["return"].tolist()
    return row | {"returns": ended or np.reshape(rewards, (episodes, -1)).sum(1).tolist()}


def reversed_(case: Case, policy: Policy) -> Policy:
    space = case.make().action_space
    return lambda obs: getattr(space, "n", 1) - 1 - policy(obs)


def budget(arguments: argparse.Namespace) -> None:
    facts = {}

    def jobs() -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
        for number, case in enumerate(cases(arguments)):
            env, backwards = case.make(), reversed_(case, follower(case.sources, case.sources.names[0]))
            baseline = follower(case.sources, "a2c") if case.family == "pendulum" else case.mediocre
            sources = (
                vt.Sources.from_policies({"backwards": backwards, "baseline": baseline}, env) + case.sources
            )
            own = returns(case, baseline, 100)
            regret = float((returns(case, case.good, 100) - own).mean())
            facts[number] = {"mean": own.mean(), "std": own.std(), "regret": regret}
            for run in range(arguments.runs + 2):
                allowed, seed = (
                    regret if run < arguments.runs else None,
                    1_000 * arguments.tuning + run % arguments.runs,
                )
                extra = {"case": number, "family": case.family, "budget": allowed}
                yield (
                    f"{case.family} {number} {run}",
                    partial(guarded, extra, case, sources, allowed, seed, arguments.episodes),
                )

    table = kept(arguments.out / "budget.json", jobs())
    table = table.join(pd.DataFrame(facts).T, on="case")
    shortfall = [np.cumsum(x.mean - np.array(x.returns)) for x in table.itertuples()]
    noise = [2 * x.std * np.sqrt(np.arange(1, len(x.returns) + 1)) for x in table.itertuples()]
    table["within"] = [(x <= y + z).all() for x, y, z in zip(shortfall, noise, table.regret, strict=True)]
    table["gain"] = [-x[-1] / regret for x, regret in zip(shortfall, table.regret, strict=True)]
    table["guarded"] = table.budget.notna()
    print("Gains are over the baseline, in its regrets of one episode.")
    print(
        table.groupby(["family", "guarded"]).agg(
            runs=("within", "size"), within=("within", "sum"), gain=("gain", interval)
        )
    )
    print(f"Within the budget and twice the baseline's noise: {table.within[table.guarded].mean():.0%}")


def timing(arguments: argparse.Namespace) -> None:
    case = next(case for case in cases(arguments) if case.family == "heating")
    for rows in (10_000, 100_000, 1_000_000)[: 2 + arguments.million]:
        log = as_log(record(case, straying(case, case.mediocre, STRAY, 0), rows, 0))
        agent, started = vt.Agent(case.make(), case.sources, seed=0, gamma=case.gamma), time.process_time()
        agent.fit(log)
        fitted = time.process_time()
        agent.forecast(168)
        print(
            f"{rows:,} rows: fit {fitted - started:.1f} s, forecast {time.process_time() - fitted:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    parts = {"logs": logs, "budget": budget, "timing": timing, "rivals": rivals}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("agents", type=Path)
    parser.add_argument("inventory", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts)[:-1], help=", ".join(parts))
    parser.add_argument("--d3rlpy", help="The interpreter for rivals.")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--runs", type=int, default=13, help="Guarded ones on each target.")
    parser.add_argument("--episodes", type=int, default=8, help="Of each such run.")
    parser.add_argument("--million", action="store_true", help="Also time a million rows.")
    parser.add_argument("--out", type=Path, default=outside.RESULTS.with_name("forecasts"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for part in options.parts:
        parts[part](options)
