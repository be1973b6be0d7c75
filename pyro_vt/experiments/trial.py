"""Running one chunk: learning, with evaluations and callbacks on the way."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from pyro_vt.core.learner import Steps
from pyro_vt.core.loop import LONGEST_EVALUATION, Loop, evaluate
from pyro_vt.core.monitor import Board, goes_on, reports
from pyro_vt.core.seeds import Seed
from pyro_vt.core.storage import State
from pyro_vt.core.world import time_limit
from pyro_vt.experiments.chunks import Chunk, as_columns
from pyro_vt.experiments.config import Experiment
from pyro_vt.experiments.roster import Roster, TolerantWorld
from pyro_vt.inspection.figures import figures_of

LEAST_OVERTIME = 1_000
"""With no time limit, the last episode may run this long, or as long again as the run."""

_OUTCOMES = ["length", "return", "discounted_return"]


@dataclass(frozen=True)
class Watchers:
    """Who is told of a chunk's steps. See `pyro_vt.run` for `callback`."""

    progress: Callable[[int], None]
    callback: Callable[[dict[str, Any]], Any] | None = None
    tensorboard: Path | None = None


def do_chunk(
    experiment: Experiment, chunk: Chunk, wanted: Sequence[int], watchers: Watchers
) -> tuple[Chunk, State]:
    """Do the `wanted` runs of a chunk, and return what is to be saved of them."""
    with ExitStack() as cleanup:
        return chunk, _Trial(experiment, chunk, wanted, watchers, cleanup).run()


class _Trial:
    def __init__(
        self,
        experiment: Experiment,
        chunk: Chunk,
        wanted: Sequence[int],
        watchers: Watchers,
        cleanup: ExitStack,
    ) -> None:
        self.started = time.process_time()
        self.family, self.plan, self.runs = experiment.family, experiment.plan, chunk.runs
        self.wanted, self.watchers = wanted, watchers
        entrant = experiment.entrants[chunk.entrant]
        self.label = entrant.label
        seeds = [Seed(self.plan.seed, run) for run in self.runs]
        self.setup = setup = self.family.setup(seeds, self.plan.device)
        self.tasks = [self.family.target(seed) for seed in seeds]
        self.eval_envs = [self.family.make(task) for task in self.tasks] if self.plan.eval_every else []
        for env in [*setup.envs, *self.eval_envs]:
            cleanup.callback(env.close)
        self.loop = Loop(entrant.method.create(setup, entrant.settings), self.label, self.family.window)
        self.history = self.loop.history
        self.roster = Roster(self.history, [i for i, run in enumerate(self.runs) if run not in wanted])
        self.loop.world = TolerantWorld(self.roster, setup.envs, setup.spaces, seeds)
        self.horizon = self.family.window or time_limit(setup.envs[0])
        self.evaluations: list[pd.DataFrame] = []
        self.trust: list[dict[str, Any]] = []
        self.boards = {}
        if watchers.tensorboard is not None:
            folder = watchers.tensorboard / quote(self.label, safe=" ").replace(".", "%2E")
            for index in self.roster.active:
                self.boards[index] = cleanup.enter_context(closing(Board(folder / f"run-{self.runs[index]}")))

    def run(self) -> State:
        steps = self.plan.steps
        if self.plan.eval_every:
            self._evaluate()
        self.loop.run(steps, self._after_step)
        seconds = time.process_time() - self.started
        metrics = self.history.metrics
        diagnostics = pd.DataFrame(figures_of(self.loop.learner), pd.Index(self.runs, name="run"))
        self._note_trust(self.roster.active)
        self._finish_episodes()

        # A failed run keeps no rows. Any other keeps those that began by its last step.
        last = dict.fromkeys(self.wanted, steps)
        last |= {x["run"]: -1 if x["failed"] else x["step"] for x in self.roster.unfinished}

        def kept(table: pd.DataFrame, step: Any) -> State:
            return as_columns(table[step(table) <= table.run.map(last)]) if len(table) else {}

        evaluations = pd.concat(self.evaluations or [pd.DataFrame(columns=["run"])])
        return {
            "label": self.label,
            "seconds": seconds,
            "runs": [
                {"run": run, "task": task, "sources": getattr(sources, "names", [])}
                for run, task, sources in zip(self.runs, self.tasks, self.setup.sources, strict=True)
            ],
            "unfinished": self.roster.unfinished,
            "episodes": kept(self.history.episodes, lambda x: x.end_step - x.length + 1),
            "metrics": kept(metrics, lambda x: x.step),
            "evaluations": kept(evaluations.sort_values("run", kind="stable"), lambda x: x.step),
            "trust": kept(pd.DataFrame(self.trust), lambda _: 0),
            "diagnostics": kept(diagnostics.dropna(how="all").reset_index(), lambda _: steps),
        }

    def _after_step(self, last: Steps) -> bool:
        step, every, callback = self.history.steps, self.plan.eval_every, self.watchers.callback
        self.watchers.progress(step)
        scores = self._evaluate() if every and (step % every == 0 or step == self.plan.steps) else {}
        if callback is not None or self.boards:
            each = reports(self.loop, last)
            for index in self.roster.active:
                report = each[index] | scores.get(self.runs[index], {})
                if self.boards:
                    self.boards[index](report)
                named = {"method": self.label, "run": self.runs[index], **report}
                if callback is not None and not goes_on(callback(named)) and step < self.plan.steps:
                    self._note_trust([index])
                    self.roster.stop(index)
        return len(self.roster.idle) < len(self.runs)

    def _evaluate(self) -> dict[int, dict[str, float]]:
        """Record the greedy policy's episodes, and return their means by run."""
        episodes = evaluate(
            self.loop.learner,
            self.eval_envs,
            self.plan.eval_episodes,
            max_steps=self.horizon or LONGEST_EVALUATION,
            make_world=partial(TolerantWorld, self.roster),
        )
        by_run = episodes.groupby("run")
        episodes = episodes.assign(step=self.history.steps, episode=by_run.cumcount())
        self.evaluations.append(episodes[["run", "step", "episode", *_OUTCOMES]])
        return by_run[_OUTCOMES].mean().add_prefix("evaluation/").to_dict("index")

    def _note_trust(self, indices: Sequence[int]) -> None:
        learners = getattr(self.loop.learner, "learners", [self.loop.learner])
        if indices and hasattr(learners[0], "trust"):
            shares = [row for learner in learners for row in learner.trust().tolist()]
            self.trust += [
                {"run": self.runs[index], "source": source, "trust": share}
                for index in indices
                for source, share in enumerate(shares[index])
            ]

    def _finish_episodes(self) -> None:
        """Let each run's episode in progress end, so that its steps can be scored."""
        roster = self.roster

        def any_left(_: Steps | None = None) -> bool:
            roster.idle.update(index for index, (length, *_) in enumerate(self.history.open) if not length)
            return bool(roster.active)

        if any_left():
            self.loop.run(self.horizon or max(self.plan.steps, LEAST_OVERTIME), any_left)
        for index in roster.active:
            self.history.close(index)
