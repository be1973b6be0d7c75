"""Running one chunk: learning, with evaluations, callbacks and checkpoints on the way."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from pyro_vt.analysis.diagnosis import figures_of
from pyro_vt.core.environments import time_limit
from pyro_vt.core.interrupts import Held
from pyro_vt.core.learner import Steps
from pyro_vt.core.loop import LONGEST_EVALUATION, Loop, evaluate
from pyro_vt.core.monitor import Board, goes_on, reports
from pyro_vt.core.seeds import Seed
from pyro_vt.core.storage import Checkpoint, State, reading, save_state
from pyro_vt.experiments.chunks import CHECKPOINT, TABLES, Chunk, joined, load_chunk
from pyro_vt.experiments.describing import fingerprint
from pyro_vt.experiments.experiment import Experiment
from pyro_vt.experiments.roster import Roster, TolerantWorld

LEAST_OVERTIME = 1_000
"""With no time limit, the last episode may run this long, or as long again as the run."""

_OUTCOMES = ["length", "return", "discounted_return"]


@dataclass(frozen=True)
class Job:
    """The `wanted` runs of a chunk, and who is told of their steps.

    Attributes:
        callback: See `pyro_vt.run`.
        tensorboard: The folder to log to, if any.
        folder: The output folder, if checkpoints are kept there.
    """

    experiment: Experiment
    chunk: Chunk
    wanted: Sequence[int]
    progress: Callable[[int], None]
    callback: Callable[[dict[str, Any]], Any] | None
    tensorboard: Path | None
    folder: Path | None


def do_chunk(job: Job) -> tuple[Chunk, State]:
    """Do a job, from its checkpoint if it has one, and return what is to be saved of it."""
    with ExitStack() as cleanup:
        return job.chunk, _Trial(job, cleanup).run()


class _Trial:
    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.started, self.seconds = time.process_time(), 0.0
        self.job, self.plan, self.runs = job, job.experiment.plan, job.chunk.runs
        family, entrant = job.experiment.family, job.experiment.methods[job.chunk.entrant]
        seeds = [Seed(self.plan.seed, run) for run in self.runs]
        setup, tasks = family.setup(seeds, self.plan.device), [family.target(seed) for seed in seeds]
        self.identity = {
            "label": entrant.label,
            "runs": [
                {"run": run, "task": task, "sources": [] if sources is None else sources.names}
                for run, task, sources in zip(self.runs, tasks, setup.sources, strict=True)
            ],
            "sources": fingerprint(family.pool),
        }
        self.eval_envs = [family.make(task) for task in tasks] if self.plan.eval_every else []
        for env in [*setup.envs, *self.eval_envs]:
            cleanup.callback(env.close)
        self.loop = Loop(entrant.method.create(setup, entrant.settings), entrant.label, family.window)
        self.history = self.loop.history
        self.roster = Roster(self.history, [i for i, run in enumerate(self.runs) if run not in job.wanted])
        self.loop.environments = self.world = TolerantWorld(self.roster, setup.envs, setup.spaces, seeds)
        self.horizon = family.window or time_limit(setup.envs[0])
        self.tables: dict[str, list[Any]] = {name: [] for name in TABLES}
        self.signals, self.checkpoint = Held(termination=True), None
        if job.folder is not None and entrant.storable:
            self.files = job.chunk.checkpoints(job.folder)
            self._restore()
            self.checkpoint = Checkpoint(self.files[0], None)
            cleanup.enter_context(self.signals)
        self.boards = {}
        if job.tensorboard is not None:
            folder = job.tensorboard / quote(entrant.label, safe=" ").replace(".", "%2E")
            for index in self.roster.active:
                board = Board(folder / f"run-{self.runs[index]}", self.history.steps)
                self.boards[index] = cleanup.enter_context(closing(board))

    def run(self) -> State:
        steps, roster = self.plan.steps, self.roster
        if self.plan.eval_every and not self.history.steps:
            self._evaluate()
        if roster.active:
            overtime = self.horizon or max(steps, LEAST_OVERTIME)
            self.loop.run(steps + overtime - self.history.steps, self._after_step)
        for index in roster.active:
            self.history.close(index)
        self.tables["episodes"].append(self.history.episodes)

        # A failed run keeps no rows. Any other keeps those that began by its last step.
        last = dict.fromkeys(self.job.wanted, steps)
        last |= {x["run"]: -1 if x["failed"] else x["step"] for x in roster.unfinished}
        began = {
            "episodes": lambda x: x.end_step - x.length + 1,
            "metrics": lambda x: x.step,
            "evaluations": lambda x: x.step,
            "trust": lambda _: 0,
            "diagnostics": lambda _: steps,
        }
        for name, parts in self.tables.items():
            frames = [frame for frame in map(pd.DataFrame, parts) if len(frame)]
            parts[:] = [frame[began[name](frame) <= frame.run.map(last)] for frame in frames]
        return self._record()

    def _record(self) -> State:
        tables = {name: joined(parts) for name, parts in self.tables.items()}
        return self.identity | tables | {"seconds": self.seconds, "unfinished": self.roster.unfinished}

    def _save(self) -> None:
        if self.history.steps < self.plan.steps:
            self.seconds = time.process_time() - self.started
        place = {"wanted": list(self.job.wanted), "idle": list(self.roster.idle)}
        failures = any(entry["failed"] for entry in self.roster.unfinished)
        save_state(
            self.files[failures], CHECKPOINT, self._record() | place | {"loop": self.loop.state_dict()}
        )

    def _restore(self) -> None:
        """Go on from the latest checkpoint that holds every wanted run, if there is one."""
        for path in filter(Path.exists, reversed(self.files)):
            state = load_chunk(path, CHECKPOINT)
            with reading(path, CHECKPOINT):
                if not set(self.job.wanted) <= set(state["wanted"]):
                    continue
                self.loop.load_state_dict(state["loop"])
                self.roster.idle.update(state["idle"])
            self.roster.unfinished = [x for x in state["unfinished"] if x["run"] in self.job.wanted]
            self.tables = {name: [state[name]] for name in TABLES}
            self.world.retrace(state["loop"]["environments"])
            self.started, self.seconds = time.process_time() - state["seconds"], state["seconds"]
            return

    def _after_step(self, last: Steps) -> bool:
        step, steps, every, roster = self.history.steps, self.plan.steps, self.plan.eval_every, self.roster
        if step <= steps:
            self.job.progress(step)
            scores = self._evaluate() if every and (step % every == 0 or step == steps) else {}
            if self.job.callback is not None or self.boards:
                self._tell(last, scores)
            if step == steps or len(roster.idle) == len(self.runs):
                self._conclude()
        if step >= steps:  # Each run goes on until its episode ends, so that its steps can be scored.
            roster.idle.update(index for index, (length, *_) in enumerate(self.history.open) if not length)
        if self.checkpoint is not None:
            if self.checkpoint.due(step):
                self._save()
            try:
                self.signals.deliver()
            except (KeyboardInterrupt, SystemExit):
                self._save()
                raise
        return len(roster.idle) < len(self.runs)

    def _tell(self, last: Steps, scores: dict[int, dict[str, float]]) -> None:
        """Report a step to TensorBoard and the callback, which may stop runs."""
        each, callback = reports(self.loop, last), self.job.callback
        for index in self.roster.active:
            report = each[index] | scores.get(self.runs[index], {})
            if self.boards:
                self.boards[index](report)
            named = {"method": self.history.method, "run": self.runs[index], **report}
            if callback is not None and not goes_on(callback(named)) and report["step"] < self.plan.steps:
                self._note_trust([index])
                self.roster.stop(index)

    def _evaluate(self) -> dict[int, dict[str, float]]:
        """Record the greedy policy's episodes, and return their means by run."""
        episodes = evaluate(
            self.loop.learner,
            self.eval_envs,
            self.plan.eval_episodes,
            max_steps=self.horizon or LONGEST_EVALUATION,
            make_environments=partial(TolerantWorld, self.roster),
        )
        by_run = episodes.groupby("run")
        episodes = episodes.assign(step=self.history.steps, episode=by_run.cumcount())
        self.tables["evaluations"].append(episodes[["run", "step", "episode", *_OUTCOMES]])
        return by_run[_OUTCOMES].mean().add_prefix("evaluation/").to_dict("index")

    def _conclude(self) -> None:
        """Record the learner as it is after its last planned step."""
        self.seconds = time.process_time() - self.started
        diagnostics = pd.DataFrame(figures_of(self.loop.learner), pd.Index(self.runs, name="run"))
        self.tables["diagnostics"].append(diagnostics.dropna(how="all").reset_index())
        self.tables["metrics"].append(self.history.metrics)
        self._note_trust(self.roster.active)

    def _note_trust(self, indices: Sequence[int]) -> None:
        if indices and (shares := self.loop.learner.trust()) is not None:
            rows = [(self.runs[index], *entry) for index in indices for entry in enumerate(shares[index])]
            self.tables["trust"].append(pd.DataFrame(rows, columns=["run", "source", "trust"]))
