"""Time a whole 1-mgvt step, environment included, beside one update of stock Pyro.

    python benchmarks/stock_pyro.py [FAMILY ...]

Stock Pyro is AutoMultivariateNormal, Trace_ELBO with vectorised particles and pyro.optim.Adam, with
validation off, on our own model with the family's batch and draws. Times are CPU time on one thread.
"""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_value

import pyro_vt as vt
from pyro_vt.agents.methods import Method
from pyro_vt.core.loop import Loop
from pyro_vt.core.seeds import Seed

ROUNDS = 7


def ours(family: vt.Family, runs: int, **settings: object) -> Loop:
    """Build a warmed-up loop of 1-mgvt with the full Cholesky guide."""
    setup = family.setup([Seed(0, run) for run in range(runs)])
    loop = Loop(Method.named("1-mgvt").build(setup, {"guide": "cholesky", **settings}), "1-mgvt")
    loop.run(10)
    return loop


def stock(loop: Loop, split_batch: bool) -> Callable[[int], object]:
    """Return a function that takes stock Pyro's updates on a one-run loop's model."""
    learner = loop.learner
    model = dataclasses.replace(learner.model, split_batch=split_batch)
    start = init_to_value(values={"weights": learner.mean_weights()[0]})
    guide = AutoMultivariateNormal(model, init_loc_fn=start, init_scale=learner.settings.bandwidth**0.5)
    elbo = Trace_ELBO(learner.settings.draws, max_plate_nesting=0, vectorize_particles=True)
    svi, batch = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), elbo), learner.sample_batch()

    def update(count: int) -> None:
        with learner.scope():
            for _ in range(count):
                svi.step(batch)

    update(3)
    return update


def race(entrants: dict[str, tuple[Callable[[int], object], int]]) -> dict[str, float]:
    """Give the median milliseconds per step and run of each entrant, taking turns."""

    def seconds(step: Callable[[int], object], count: int) -> float:
        start = time.process_time()
        step(count)
        return (time.process_time() - start) / count

    counts = {name: max(int(0.2 / seconds(step, 3)), 3) for name, (step, _) in entrants.items()}
    rounds = [
        {name: seconds(step, counts[name]) for name, (step, _) in entrants.items()} for _ in range(ROUNDS)
    ]
    return {
        name: 1e3 * statistics.median(r[name] for r in rounds) / runs for name, (_, runs) in entrants.items()
    }


def main(names: list[str]) -> None:
    """Print one table per estimator."""
    torch.set_num_threads(1)
    for split in (False, True):
        print(f"split_batch={split}: ms per step and run\nfamily         stock   1 run  20 runs   ratios")
        ratios = []
        for name in names:
            family = vt.Family.builtin(name)
            one, many = ours(family, 1, split_batch=split), ours(family, 20, split_batch=split)
            ms = race({"stock": (stock(one, split), 1), "one": (one.run, 1), "many": (many.run, 20)})
            ratios.append(ms["stock"] / ms["many"])
            times = "".join(f"{value:8.3f}" for value in ms.values())
            print(f"{name:12}{times}   {ms['stock'] / ms['one']:.1f}x, {ratios[-1]:.1f}x", flush=True)
        print(f"geometric mean with 20 runs: {statistics.geometric_mean(ratios):.1f}x\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["rooms", "cartpole", "mountain-car", "maze"])
