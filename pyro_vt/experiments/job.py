"""Doing one chunk's runs: learning, with evaluations, callbacks and checkpoints on the way."""

import math
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from pyro_vt.analysis.diagnosis import figures_of
from pyro_vt.core.environments import time_limit
from pyro_vt.core.interrupts import Held
from pyro_vt.core.learner import Steps
from pyro_vt.core.loop import LONGEST_EVALUATION, Loop, evaluate
from pyro_vt.core.monitor import Board, goes_on, reports
from pyro_vt.core.seeds import Seed
from pyro_vt.core.storage import Checkpoint, State, reading, save_state
from pyro_vt.experiments.environments import Isolated, Journal, Journaled, Repeating
from pyro_vt.experiments.experiment import Experiment
from pyro_vt.experiments.family import recorded
from pyro_vt.experiments.folder import CHECKPOINT, CONFIG_FILE, TABLES, Chunk, joined, load_chunk

LEAST_OVERTIME = 1_000
"""A run's last episode may go on for this many steps, or for as long again as the run."""
MOST_WINDOWS = 1_000
"""Rewards are summed over at most so many equal parts of a run, in case no episode ends."""

_OUTCOMES = ["length", "return", "discounted_return"]


@dataclass(frozen=True)
class Job:
    """The `wanted` runs of a chunk, and who is told of their steps.

    Attributes:
        callback: See `pyro_vt.run`.
        tensorboard: The folder to log to, if any.
        folder: The output folder, if it outlasts the experiment. A worker that sees it keeps its work there.
    """

    experiment: Experiment
    chunk: Chunk
    wanted: Sequence[int]
    progress: Callable[[int], None]
    callback: Callable[[dict[str, Any]], Any] | None
    tensorboard: Path | None
    folder: Path | None

    def do(self) -> tuple[Chunk, State]:
        """Go on from where the runs were left, and return what is to be saved of them."""
        with ExitStack() as cleanup:
            return self.chunk, _Runs(self, cleanup).finish()


class _Runs:
    """A job in progress. An `index` is a run's position in the chunk, and `runs` has their numbers.

    Attributes:
        evaluated: The step of the latest evaluation.
        endless: The runs in which no episode has ended yet.
        earned: Each run's reward in each `window` steps, shape ``(windows, runs)``.
    """

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.started, self.seconds = time.process_time(), 0.0
        self.job, self.plan, self.runs = job, job.experiment.plan, job.chunk.runs
        family, self.method = job.experiment.family, job.experiment.methods[job.chunk.method]
        seeds = [Seed(self.plan.seed, run) for run in self.runs]
        setup, tasks = family.setup(seeds, self.plan.device), [family.target(seed) for seed in seeds]
        self.identity = {
            "label": self.method.label,
            "runs": [
                {"run": run, "task": recorded(task), "sources": [] if sources is None else sources.names}
                for run, task, sources in zip(self.runs, tasks, setup.sources, strict=True)
            ],
            "sources": family.sources_digest,
        }
        self.eval_envs = [family.make(task) for task in tasks] if self.plan.eval_every else []
        for env in [*setup.envs, *self.eval_envs]:
            cleanup.callback(env.close)
        self.loop = Loop(self.method.create(setup), self.method.label, family.window)
        self.history = self.loop.history
        self.horizon = family.window or time_limit(setup.envs[0])
        self.finishing = job.experiment.finishes_episodes
        self.overtime = max(self.plan.steps, LEAST_OVERTIME) * self.finishing
        self.tables: dict[str, list[Any]] = {name: [] for name in TABLES}
        self.unfinished: list[dict[str, Any]] = []
        self.evaluated, self.endless = -1, set() if family.window else set(range(len(seeds)))
        self.window = 10 ** max(math.ceil(math.log10(self.plan.steps / MOST_WINDOWS)), 0)
        self.earned = np.zeros((math.ceil(self.plan.steps / self.window), len(seeds)))
        self.signals = Held(termination=True)
        self.checkpoint: Checkpoint | None = None
        self.environments: Isolated
        self._open(cleanup)
        self.boards = {}
        if job.tensorboard is not None:
            folder = job.tensorboard / quote(self.method.label, safe=" ").replace(".", "%2E")
            for index in self.environments.active:
                board = Board(folder / f"run-{self.runs[index]}", self.history.steps)
                self.boards[index] = cleanup.enter_context(closing(board))

    def _open(self, cleanup: ExitStack) -> None:
        """Choose how the runs survive an interruption, and go on from the last one."""
        job, setup, folder = self.job, self.loop.learner.setup, self.job.folder
        arguments = setup.envs, setup.spaces, setup.seeds
        idle = {index for index, run in enumerate(self.runs) if run not in job.wanted}
        self.paid = not job.experiment.family.steps_are_free
        if folder is None or not (folder / CONFIG_FILE).exists() or not (self.paid or self.method.storable):
            self.loop.environments = self.environments = Isolated(*arguments, idle=idle)
            return
        self.files = job.chunk.checkpoints(folder)
        self.checkpoint = Checkpoint(self.files[0], None)
        path, state = self._latest_checkpoint()
        loop = state.get("loop")
        failed = [self.runs.index(x["run"]) for x in state.get("unfinished", ()) if x["failed"]]
        idle.update(state["idle"] if loop else failed)
        if self.paid:
            journal = cleanup.enter_context(closing(Journal(job.chunk.journal(folder), setup.spaces)))
            steps = loop["history"]["steps"] if loop else 0
            self.environments = Journaled(*arguments, idle=idle, journal=journal, steps=steps)
        else:
            self.environments = Repeating(*arguments, idle=idle)
        self.loop.environments = self.environments
        if state:
            with reading(path, CHECKPOINT):
                self._restore(state)
        elif self.paid:
            self._save()  # It says whose steps the journal holds.
        cleanup.enter_context(self.signals)

    def _latest_checkpoint(self) -> tuple[Path, State]:
        """Find the latest checkpoint that holds every wanted run. Its state is empty if there is none."""
        for path in filter(Path.exists, reversed(self.files)):
            state = load_chunk(path, CHECKPOINT)
            if set(self.job.wanted) <= set(state["wanted"]):
                return path, state
        return self.files[0], {}

    def _restore(self, state: State) -> None:
        self.evaluated, self.tables["evaluations"] = state["evaluated"], [state["evaluations"]]
        self.unfinished = [x for x in state["unfinished"] if x["failed"]]
        if state["loop"] is not None:
            with self.loop.learner.context():
                self.loop.load_state_dict(state["loop"])
            self.environments.resume()
            self.tables = {name: [state[name]] for name in TABLES}
            self.unfinished = [x for x in state["unfinished"] if x["run"] in self.job.wanted]
            self.endless, self.earned[:] = set(state["endless"]), state["earned"]
            self.started, self.seconds = time.process_time() - state["seconds"], state["seconds"]

    def _save(self) -> None:
        """Write a checkpoint. A learner that cannot be stored will learn again from the journal."""
        if self.history.steps < self.plan.steps:
            self.seconds = time.process_time() - self.started
        self.environments.pause()
        with self.loop.learner.context():
            loop = self.loop.state_dict() if self.method.storable else None
        place = {
            "wanted": list(self.job.wanted),
            "idle": list(self.environments.idle),
            "evaluated": self.evaluated,
            "endless": list(self.endless),
            "earned": self.earned,
            "loop": loop,
        }
        failures = any(entry["failed"] for entry in self.unfinished)
        save_state(self.files[failures], CHECKPOINT, self._record() | place)

    def _record(self) -> State:
        tables = {name: joined(parts) for name, parts in self.tables.items()}
        return self.identity | tables | {"seconds": self.seconds, "unfinished": self.unfinished}

    def finish(self) -> State:
        """Take the remaining steps, and return the record of the wanted runs."""
        steps = self.plan.steps
        if self.plan.eval_every and not self.history.steps:
            self._evaluate()
        if self._settle():
            self.loop.run(steps + self.overtime - self.history.steps, self._after_step)
        for index in range(len(self.runs)):
            self.history.close(index)
        self.tables["episodes"].append(self.history.episodes)

        # A failed run keeps no rows. Any other keeps those that began by its last step.
        last = dict.fromkeys(self.job.wanted, steps)
        last |= {x["run"]: -1 if x["failed"] else x["step"] for x in self.unfinished}
        for index in self.endless:
            ends = np.minimum(self.window * np.arange(1, len(self.earned) + 1), last.get(self.runs[index], 0))
            rows = {"end_step": ends, "length": np.diff(ends, prepend=0), "return": self.earned[:, index]}
            self.tables["windows"].append(pd.DataFrame({"run": self.runs[index], **rows})[rows["length"] > 0])
        began = {
            "episodes": lambda x: x.end_step - x.length + 1,
            "metrics": lambda x: x.step,
            "evaluations": lambda x: x.step,
            "diagnostics": lambda _: steps,
        }
        for name, parts in self.tables.items():
            frames = [frame for frame in map(pd.DataFrame, parts) if len(frame)]
            parts[:] = [x[began.get(name, lambda _: 0)(x) <= x.run.map(last)] for x in frames]
        return self._record()

    def _after_step(self, last: Steps) -> bool:
        step, steps, every = self.history.steps, self.plan.steps, self.plan.eval_every
        self._note_failures(self.environments.errors)
        if self.endless:
            ended = np.flatnonzero(last.terminated | last.truncated).tolist()
            self.endless -= set(ended) - self.environments.idle
        if step <= steps:
            self.job.progress(step)
            if self.endless:
                self.earned[(step - 1) // self.window] += last.reward
            if step == steps:
                self._conclude()
            scores = self._evaluate() if every and (step % every == 0 or step == steps) else {}
            if self.job.callback is not None or self.boards:
                self._tell(last, scores)
            if step < steps and len(self.environments.idle) == len(self.runs):
                self._conclude()
        going = self._settle()
        if self.checkpoint is not None:
            if self.checkpoint.due(step):
                self._save()
            try:
                self.signals.deliver()
            except KeyboardInterrupt, SystemExit:
                self._save()
                raise
        return going

    def _settle(self) -> bool:
        """End the episodes and the runs that cannot or need not go on, and say whether any run does."""
        environments = self.environments
        stranded = environments.stranded()
        self._note_failures(environments.errors)
        for index in (x for x in stranded if x not in environments.idle):
            if not self.paid:
                warnings.warn(
                    f"Run {self.runs[index]}'s environment did not repeat the episode that was "
                    "interrupted, so that episode ends there and the run goes on with a new one.",
                    stacklevel=1,
                )
            self._cut(index)
            environments.obs[index] = None
            with self.loop.learner.context():
                self.loop.learner.reset(index)
                self.loop.interrupt(index)
        if self.history.steps >= self.plan.steps:
            limited = self.horizon is not None and self.horizon <= self.overtime
            for index in environments.active:
                if not self.finishing and index not in self.endless:
                    self._cut(index)
                will_end = self.finishing and (limited or index not in self.endless)
                if not (will_end and self.history.open[index][0]):
                    self.history.close(index)
                    environments.idle.add(index)
        return len(environments.idle) < len(self.runs)

    def _cut(self, index: int) -> None:
        """End an episode whose return will never be known."""
        if self.history.open[index][0]:
            self.tables["cuts"].append({"run": [self.runs[index]], "end_step": [self.history.steps]})
            self.history.close(index)

    def _note_failures(self, errors: dict[int, Exception], where: str = "") -> None:
        for index in list(errors):
            error = errors.pop(index)
            trace = "".join(traceback.format_exception(error))
            self._give_up(index, f"{where}{type(error).__name__}: {error}", trace)

    def _give_up(self, index: int, cause: str, trace: str = "") -> None:
        self.environments.idle.add(index)
        entry = {"run": self.runs[index], "step": self.history.steps, "failed": bool(trace), "cause": cause}
        self.unfinished.append(entry | {"traceback": trace})

    def _tell(self, last: Steps, scores: dict[int, dict[str, float]]) -> None:
        """Report a step to TensorBoard and the callback, which may stop runs."""
        each, callback = reports(self.loop, last), self.job.callback
        for index in self.environments.active:
            report = each[index] | scores.get(self.runs[index], {})
            if self.boards:
                self.boards[index](report)
            named = {"method": self.history.method, "run": self.runs[index], **report}
            if callback is not None and not goes_on(callback(named)) and report["step"] < self.plan.steps:
                self._note_trust([index])
                self.history.close(index)
                self._give_up(index, "Stopped by the callback.")

    def _evaluate(self) -> dict[int, dict[str, float]]:
        """Record the deployed policy's episodes, unless a checkpoint had them, and give each run's means."""
        step, parts = self.history.steps, self.tables["evaluations"]
        if step > self.evaluated:
            setup, count = self.loop.learner.setup, self.plan.eval_episodes
            arguments = self.eval_envs, setup.spaces, setup.seeds, "evaluation"
            apart = Isolated(*arguments, idle=self.environments.idle, episodes=count)
            self.environments.pause()
            apart.statistics = self.environments.statistics
            apart.restore_statistics(always=True)  # Or the policy would see other units than it learned in.
            episodes = evaluate(
                self.loop.learner,
                self.eval_envs,
                count,
                max_steps=self.horizon or LONGEST_EVALUATION,
                make_environments=lambda *_: apart,
            )
            self._note_failures(apart.errors, "In evaluation: ")
            episodes = episodes.assign(step=step, episode=episodes.groupby("run").cumcount())
            parts.append(episodes[["run", "step", "episode", *_OUTCOMES]])
            self.evaluated = step
            if self.checkpoint is not None and self.paid:
                self._save()  # The journal holds no evaluations.
        latest = pd.DataFrame(parts[-1])
        means = latest[latest.step == step].groupby("run")[_OUTCOMES].mean()
        return means.add_prefix("evaluation/").to_dict("index")

    def _conclude(self) -> None:
        """Record the learner as it is after its last planned step."""
        self.seconds = time.process_time() - self.started
        diagnostics = pd.DataFrame(figures_of(self.loop.learner), pd.Index(self.runs, name="run"))
        self.tables["diagnostics"].append(diagnostics.dropna(how="all").reset_index())
        self.tables["metrics"].append(self.history.metrics)
        self._note_trust(self.environments.active)

    def _note_trust(self, indices: Sequence[int]) -> None:
        if indices and (shares := self.loop.learner.trust()) is not None:
            rows = [(self.runs[index], *entry) for index in indices for entry in enumerate(shares[index])]
            self.tables["trust"].append(pd.DataFrame(rows, columns=["run", "source", "trust"]))
