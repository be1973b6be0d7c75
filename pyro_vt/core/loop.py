"""The one loop: look, act, step, observe."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from pyro_vt.core.environments import Environments
from pyro_vt.core.history import History
from pyro_vt.core.identity import Experience
from pyro_vt.core.learner import BatchLearner, Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

if TYPE_CHECKING:
    import pandas as pd

LONGEST_EVALUATION = 10_000
"""Steps after which an evaluation episode is cut off, unless the caller says otherwise."""


class Loop:
    """A learner, its environments if it has any, and the record of what they did.

    Args:
        learner: The learner; its setup names the environments.
        label: The method's name in the history.
        window: See `History`.

    Attributes:
        torn: An update was cut short by an exception, so the learner may hold only part of it.
        experience: Where each step is counted, if anywhere.
    """

    def __init__(self, learner: BatchLearner, label: str, window: int | None = None) -> None:
        setup = learner.setup
        self.learner = learner
        self.environments = Environments(setup.envs, setup.spaces, setup.seeds)
        self.history = History(label, [seed.run for seed in setup.seeds], setup.gamma, window)
        self._chained = [False] * setup.runs  # Whether each run's last transition awaits a successor.
        self.torn = False
        self.experience: Experience | None = None

    def run(self, steps: int, after_step: Callable[[Steps], bool | None] | None = None) -> None:
        """Take `steps` steps in every run, or stop early when `after_step` returns False."""
        environments = self.environments
        environments.resume()
        for run, obs in enumerate(environments.obs):
            if obs is None:
                if self._chained[run]:
                    with self.learner.context():
                        self.learner.reset(run)
                self.interrupt(run)
        try:
            for _ in range(steps):
                transitions = self._step()
                self._take_in(transitions)
                if after_step is not None and after_step(transitions) is False:
                    break
        finally:
            environments.pause()

    def _step(self) -> Steps:
        try:
            obs, allowed = self.environments.look()
            with self.learner.context():
                actions = self.learner.act(obs, allowed)
            return self.environments.step(obs, allowed, actions)
        except BaseException as error:
            self._chained = [True] * len(self._chained)  # An action may be waiting for its outcome.
            where = f"At step {self.history.steps + 1}"
            if type(error) is ValueError:
                raise ValueError(f"{where}: {error}") from error
            error.add_note(where)
            raise

    def _take_in(self, steps: Steps) -> None:
        try:
            self.observe(steps)
        except BaseException as error:
            if self.torn:
                self._record(steps)  # The step was taken, whatever the learner has made of it.
                self.environments.obs = [None] * len(self.environments.obs)
                self._chained = [True] * len(self._chained)
                error.add_note(f"In the update after step {self.history.steps}, which is incomplete")
            raise

    def observe(self, steps: Steps) -> None:
        """Learn from, and record, one transition of each run."""
        self.torn = True
        with self.learner.context():
            self.learner.observe(steps)
        self._record(steps)
        self._chained = (~(steps.terminated | steps.truncated)).tolist()
        self.torn = False
        if self.history.wants_metrics and (metrics := self.metrics()):
            self.history.record_metrics(metrics)

    def _record(self, steps: Steps) -> None:
        self.history.record(steps)
        if self.experience is not None:
            self.experience.add(steps)

    def metrics(self) -> dict[str, Array]:
        """Return the learner's diagnostics of the latest step."""
        with self.learner.context():
            return self.learner.metrics()

    def interrupt(self, run: int) -> None:
        """End a run's episode where it stands, so that nothing joins it to the next."""
        if self._chained[run]:
            self._chained[run] = False
            with self.learner.context():
                self.learner.interrupt(run)
            self.history.close(run)

    def state_dict(self) -> State:
        """Return all that a loop built alike needs in order to continue exactly."""
        return {
            "learner": self.learner.state_dict(),
            "environments": self.environments.state_dict(),
            "history": self.history.state_dict(),
            "chained": self._chained,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        with self.learner.context():
            self.learner.load_state_dict(state["learner"])
        self.environments.load_state_dict(state["environments"])
        self.history.load_state_dict(state["history"])
        self._chained = state["chained"]


def evaluate(
    learner: BatchLearner,
    envs: Sequence[gym.Env[Any, Any]],
    episodes: int,
    *,
    label: str = "",
    max_steps: int = LONGEST_EVALUATION,
    statistics: Sequence[list[State]] = (),
    make_environments: Callable[..., Environments] = Environments,
) -> pd.DataFrame:
    """Run the greedy policy for `episodes` episodes per run, leaving the learner as it was.

    Every call meets the same episodes' seeds. The columns are those of `History.episodes`. Normalising
    wrappers that have seen less are given the training environments' `statistics`.
    """
    setup = learner.setup
    environments = make_environments(envs, setup.spaces, setup.seeds, "evaluation")
    environments.statistics = list(statistics)
    environments.resume()
    history = History(label, [seed.run for seed in setup.seeds], setup.gamma, window=max_steps)
    finished = np.zeros(setup.runs, int)
    with learner.context():
        policy = learner.policy()
    while finished.min() < episodes:
        starting = np.array([obs is None for obs in environments.obs])
        obs, allowed = environments.look()
        with learner.context():
            actions = policy(obs, allowed, starting)
        history.record(environments.step(obs, allowed, actions))
        for run, (length, *_) in enumerate(history.open):
            if not length:
                finished[run] += 1
                environments.obs[run] = None
    return history.episodes.groupby("run").head(episodes).reset_index(drop=True)
