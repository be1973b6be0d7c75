"""The sections that time learning."""

import gc
import statistics
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from entrants import DOMAINS, DQN, builtin, call, loop, on_device, ours, sb3, stock_pyro, synthetic
from timing import Entrant, Figure, Work, cells, heading, race, row, started

import pyro_vt as vt
from pyro_vt.experiments.measures import mean_and_margin, scores

EARLY = 1_000
"""``fvt`` is timed over this many first steps, which are its dearest."""
ROOMS_CEILING, SMOOTHING, GIVE_UP = 0.77, 250, 15_000


def paper() -> None:
    """1-mgvt with the paper's guide, batch and draws, and with cheaper ones, beside stock Pyro."""
    full, split = {"guide": "cholesky"}, {"split_batch": True}
    lines = {
        "one run": ("one", "stock"),
        "20 runs": ("many", "stock"),
        "20 runs; stock given our closed-form TD gradient": ("many", "helped"),
        "20 runs, split batch": ("split", "stock"),
        "20 runs, split batch; stock given it too": ("split", "stock split"),
        "20 runs, split batch, diagonal guide": ("diagonal", "stock"),
    }
    heading("`1-mgvt`, per step and run, beside stock Pyro's update")
    every = []
    for name in DOMAINS:
        task = builtin(name)
        entrants = {
            "stock": stock_pyro(task),
            "one": ours(task, "1-mgvt", **full),
            "many": ours(task, "1-mgvt", 20, **full),
            "helped": stock_pyro(task, closed_form=True),
            "stock split": stock_pyro(task, **split),
            "split": ours(task, "1-mgvt", 20, **full, **split),
            "diagonal": ours(task, "1-mgvt", 20, guide="diagonal", **split),
        }
        every.append(figures := race(entrants))
        for text, (own, rival) in lines.items():
            row(f"{name}, {text}", figures[own], figures[rival])
    for text, (own, rival) in lines.items():
        mean = statistics.geometric_mean(x[rival].seconds / x[own].seconds for x in every)
        cells([f"geometric mean, {text}", "", "", "", "", f"{mean:.1f}x"])


def returns() -> None:
    """What the diagonal guide and the split batch cost in score, on the same targets and seeds."""
    methods = {
        "paper": {"method": "1-mgvt", "guide": "cholesky"},
        "cheap": {"method": "1-mgvt", "guide": "diagonal", "split_batch": True},
    }
    heading("Score of `1-mgvt` with the diagonal guide and split batch, beside the paper's")
    for name, runs, steps in zip(DOMAINS, (20, 20, 10, 8), (3_000, 3_000, 5_000, 3_000), strict=True):
        results = vt.run(name, methods, runs=runs, steps=steps, seed=0)
        score = scores(results.episodes, steps)
        mean, margin = mean_and_margin(score["cheap"] - score["paper"])
        own, rival = (f"{score[label].mean():.3f}" for label in ("cheap", "paper"))
        cells([f"{name}, {runs} runs of {steps:,} steps", own, "", rival, "", f"{mean:+.3f} ± {margin:.3f}"])


def methods() -> None:
    """Every other method, on Rooms."""
    task = builtin("rooms")
    heading("Rooms, 20 runs, per step and run, beside stock Pyro's update with one Gaussian")
    for method in ("gvt", "3-mgvt"):
        row(
            f"`{method}`", *race({"ours": ours(task, method, 20), "stock": stock_pyro(task, method)}).values()
        )
    heading("The same with one update a step, beside Stable-Baselines3's DQN")
    entrants = {f"`{x}`": ours(task, x, 20, updates=1) for x in ("nt", "ft", "gpi", "mean", "bandit")}
    figures = race(entrants | {"rival": sb3(task)})
    for name in entrants:
        row(name, figures[name], figures["rival"])
    heading("With no rival")
    row("`3-mgvt` in the mazes, 20 runs", *race({"": ours(builtin("maze"), "3-mgvt", 20)}).values())
    row("`har` on the large AGV task", *race({"": ours(builtin("agv"), "har", total=20_000)}).values())


def ddqn() -> None:
    """Double DQN and source training beside Stable-Baselines3."""
    task, steps = builtin("cartpole"), 200

    def train(envs: Any) -> None:
        vt.Sources.train(envs, steps, method="ddqn", evaluations=1, eval_episodes=1, **DQN)

    entrants = {
        f"`ddqn`, {runs} run{'s' * (runs > 1)}": ours(task, "ddqn", runs, **DQN) for runs in (1, 20, 200)
    }
    entrants["`Sources.train`, 20 tasks"] = call(lambda: task(20).envs, train)._replace(runs=20 * steps)
    heading("CartPole, per step and run, beside Stable-Baselines3's DQN")
    figures = race(entrants | {"rival": sb3(task)})
    for name in entrants:
        row(name, figures[name], figures["rival"])


def fvt() -> None:
    """The default method beside Stable-Baselines3."""
    heading(f"`fvt` over its first {EARLY:,} steps, per step and run, beside Stable-Baselines3's DQN")
    for name in DOMAINS:
        task = builtin(name)
        one, many = (ours(task, "fvt", runs, total=EARLY) for runs in (1, 20))
        figures = race({"one run": one, "20 runs": many, "rival": sb3(task)})
        for text in ("one run", "20 runs"):
            row(f"{name}, {text}", figures[text], figures["rival"])


def pauses() -> None:
    """The default method's longest step, until its window is full, without Python's garbage collection."""
    heading("`fvt`: the longest of 10,000 steps, and the median")
    for name in ("rooms", "cartpole"):
        loop(builtin(name), "fvt").run(40)  # So that every import is done.
        run, seconds = loop(builtin(name), "fvt").run, []
        gc.disable()
        for _ in range(10_000):
            start = time.process_time()
            run(1)
            seconds.append(time.process_time() - start)
        gc.enable()
        cells(
            [name, f"{1e3 * max(seconds):.0f} ms", "", f"{1e3 * statistics.median(seconds):.1f} ms", "", ""]
        )


def _to_the_ceiling(method: str) -> tuple[int | None, Figure]:
    """Find when the return of the episodes in progress, over 20 runs and `SMOOTHING` steps, suffices."""

    def build() -> Work:
        runs = loop(builtin("rooms"), method, 20)

        def advance(count: int) -> Any:
            runs.run(count)
            return runs.history.state_dict()["episodes"].reshape(-1, 5)

        return advance

    seconds = []
    with started(Entrant(build, 20)) as turn:
        for stop in range(SMOOTHING, GIVE_UP, SMOOTHING):
            figure, episodes = turn(SMOOTHING)
            seconds.append(figure.seconds * SMOOTHING)
            _, end, length, _, value = episodes.T
            judged = stop - SMOOTHING  # Every episode that began by then has ended.
            inside = (np.minimum(end, judged) - np.maximum(end - length, judged - SMOOTHING)).clip(0)
            if inside @ value >= 0.95 * ROOMS_CEILING * 20 * SMOOTHING:
                return judged, figure._replace(seconds=sum(seconds[:-1]))
    return None, figure._replace(seconds=sum(seconds))


def ceiling() -> None:
    """Time to 95% of the ceiling in Rooms."""
    heading("Time per run to 95% of the ceiling in Rooms, beside stock Pyro taking the steps of `1-mgvt`")
    reached = {method: _to_the_ceiling(method) for method in ("fvt", "1-mgvt")}
    (stock,) = race({"stock": stock_pyro(builtin("rooms"))}).values()
    stock = stock._replace(seconds=stock.seconds * (reached["1-mgvt"][0] or GIVE_UP))
    for method, (steps, figure) in reached.items():
        row(f"`{method}`, " + (f"{steps:,} steps" if steps else "not reached"), figure, stock)


def sizes() -> None:
    """Runs, sources, weights and actions, one at a time and then all large."""
    large = (540, 540)
    cases: dict[str, dict[str, Any]] = {
        "1 run, 10 sources, 420 weights, 4 actions": {},
        "20 runs": {"runs": 20},
        "200 runs": {"runs": 200},
        "2 sources": {"sources": 2},
        "200 sources": {"sources": 200},
        "199 weights": {"hidden": (15,)},
        "30,604 weights": {"hidden": (168, 168)},
        "299,164 weights": {"hidden": large},
        "2 actions": {"actions": 2},
        "50 actions": {"actions": 50},
        "200 sources, 324,050 weights, 50 actions": {"sources": 200, "hidden": large, "actions": 50},
    }
    heading("Sizes, per step and run: `1-mgvt` beside stock Pyro; `fvt` and `ddqn` beside Stable-Baselines3")
    for text, case in cases.items():
        runs, hidden = case.pop("runs", 1), case.get("hidden", (32,))
        task = synthetic(**case)
        entrants = {"1-mgvt": ours(task, "1-mgvt", runs), "fvt": ours(task, "fvt", runs, total=100)}
        entrants["sb3"] = sb3(task, hidden)
        if len(case) < 3:  # Stock Pyro would hold draws x sources x weights numbers several times over.
            entrants["stock"] = stock_pyro(task)
        if "sources" not in case:
            entrants["ddqn"] = ours(task, "ddqn", runs, **DQN | {"hidden": hidden})
        figures = race(entrants)
        for method, rival in (("1-mgvt", "stock"), ("fvt", "sb3"), ("ddqn", "sb3")):
            if method in figures:
                row(f"`{method}`, {text}", figures[method], figures.get(rival))


def gpu() -> None:
    """Steps on a GPU, beside the same on one core."""
    heading('With `device="cuda"`, per step and run, beside one core')
    tasks = {name: builtin(name) for name in DOMAINS} | {"299,164 weights": synthetic(hidden=(540, 540))}
    cases = [("1-mgvt", name, runs) for name in DOMAINS for runs in (1, 20)]
    cases += [("1-mgvt", "rooms", 200), ("1-mgvt", "299,164 weights", 1), ("ddqn", "cartpole", 200)]
    cases += [("fvt", "rooms", runs) for runs in (1, 20, 200)]
    for method, name, runs in cases:
        total = 200 if method == "fvt" else None
        entrants = {x: ours(on_device(tasks[name], x), method, runs, total=total) for x in ("cuda", "cpu")}
        row(f"`{method}`, {name}, {runs} run{'s' * (runs > 1)}", *race(entrants).values())


def long() -> None:
    """Time per step as the steps add up."""
    heading("One long run in Rooms, per step, beside Stable-Baselines3 as a gauge of the load")
    task = builtin("rooms")
    for method, steps in {"fvt": 30_000, "1-mgvt": 6_000}.items():
        _in_thirds(method, (ours(task, method), steps), (sb3(task), 600))


def million() -> None:
    """A million steps of one run."""
    heading("A million steps in Rooms, with an update every tenth, per step")
    _in_thirds("ddqn", (ours(builtin("rooms"), "ddqn", train_every=10), 1_020_000))


def _in_thirds(method: str, *entrants: tuple[Entrant, int]) -> None:
    """Let entrants take their numbers of steps in 30 turns, and print a row for each third of the first's."""
    steps = entrants[0][1]
    with ExitStack() as stack:
        turns = [partial(stack.enter_context(started(entrant)), total // 30) for entrant, total in entrants]
        for part in range(3):
            pieces = [[turn()[0] for turn in turns] for _ in range(10)]
            means = [
                x[-1]._replace(seconds=statistics.mean(y.seconds for y in x))
                for x in zip(*pieces, strict=True)
            ]
            row(f"`{method}`, steps {part * steps // 3:,} to {(part + 1) * steps // 3:,}", *means)
