"""The controller behind a log, as a candidate: a copy of it, its trials, and when to leave it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pyro_vt.algorithms.fvt.advice import Advice, alike
from pyro_vt.algorithms.fvt.budget import Budget
from pyro_vt.algorithms.fvt.deployment import COPY, Deployment
from pyro_vt.algorithms.fvt.dynamics import ages
from pyro_vt.algorithms.fvt.forecast import PLANNED, Estimate, Forecaster, observed
from pyro_vt.algorithms.fvt.returns import AS_IT_IS, Context, Policies
from pyro_vt.algorithms.fvt.selection import looking_ahead
from pyro_vt.algorithms.fvt.trials import LONGEST, Trial, Trials
from pyro_vt.algorithms.imitation import imitate
from pyro_vt.core.learner import Steps
from pyro_vt.core.replay import Replay
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

MOST_INPUTS = 1_024
"""A controller of larger observations, or of images, is not copied."""
EXAMPLES, LOG_TRIALS = 20_000, 12
"""The latest rows, from which the copy learns; and the latest trials, which count as its own."""
FAITHFUL = 0.5
"""A policy stands for the controller if it takes more than this share of the logged actions."""
SAME = 0.02
"""A source that takes as many of them as the copy does, to within this share, is that controller."""
COVERED = 0.1
"""A log speaks for a policy only if at most this share of its steps would be untried. Beyond the data a
reward can turn, as comfort does past the wanted temperature, and no interval would know."""
CONTENDERS = 4
"""The sources that get a forecast before one is deployed."""


class LoggedController:
    """What every run makes of the latest log.

    Attributes:
        positions: By run, the controller's among the sources, or after them its copy's; -1 if neither fits.
        exact: By run, whether there is no other log, and that policy took all the actions in it.
    """

    def __init__(self, deployment: Deployment, budgets: Sequence[Budget]) -> None:
        self.deployment, self.selectors, self.budgets = deployment, deployment.selectors, budgets
        self.advisers, self.spaces = deployment.belief.advisers, deployment.spaces
        self.positions = np.full(len(self.selectors), -1)
        self.exact = np.zeros(len(self.selectors), bool)
        self._behind_log: dict[int, Policies] = {}

    def imitate(self, log: Steps) -> None:
        """Copy the controller behind transitions ``(n,)``, and make the copy a candidate.

        It may be a mean of sources that is deployed, which then needs no copy.
        """
        latest, self._behind_log = log.take(slice(-EXAMPLES // 10, None)), {}
        for run, selector in enumerate(self.selectors):
            if selector.deployed.kind[0] == AS_IT_IS and selector.deployed.members.max() < 1:
                own = self.deployment.actions(run, latest.obs, latest.allowed, None)
                if alike(self.advisers.codec, own, latest.action).mean() > 1 - SAME:
                    self._behind_log[run] = selector.deployed
        if self.spaces.inputs <= MOST_INPUTS and not self.spaces.pixels.any():
            network = imitate(self.spaces, log.obs[-EXAMPLES:], log.action[-EXAMPLES:])
            self.deployment.add_logged(Source(COPY, policy=network))
            for selector in self.selectors:
                selector.logged = True

    def credit(
        self,
        pieces: Iterable[tuple[Steps, Advice, Advice]],
        log: Steps,
        trials: Trials,
        contexts: Mapping[int, Context],
    ) -> None:
        """Find the controller among the candidates, and count its episodes as trials of that one.

        Args:
            pieces: The log's latest transitions ``(runs, n)``, with the advice before and after each.
            log: All of them, ``(n,)``.
            trials: To divide them by.
            contexts: What each run's trials are read by.
        """
        ended, agreed, rows = (
            [list[Trial]() for _ in contexts],
            np.zeros((len(contexts), len(self.advisers.greedy) + 1)),
            0,
        )
        for steps, now, later in pieces:
            agreed[:, :-1] += alike(self.advisers.codec, now.actions, steps.action[:, :, None]).sum(1)
            if (copy := self.deployment.logged) is not None:
                own = steps.take(0)
                actions = self.spaces.action_codec.choose(
                    copy.actor.outputs(own.obs, self.spaces), own.allowed
                )
                agreed[:, -1] += alike(self.advisers.codec, actions, own.action).sum()
            for run, trial in trials.replay(steps, now.values, later.values):
                ended[run].append(trial)
            rows += steps.reward.shape[1]
        self.positions = np.array([_identified(shares) for shares in agreed / rows])
        self.exact = (agreed.max(1) / rows > 1 - SAME) & (
            contexts[0].trained - contexts[0].step == len(log.reward)
        )
        for run in np.flatnonzero(self.positions >= 0).tolist():
            selector, context = self.selectors[run], contexts[run]
            policy = self._behind_log.get(run, selector.single(self.positions[run], context))
            for trial in ended[run][-LOG_TRIALS:]:
                selector.record.add(policy, trial, context, selector.deployed)
            if self.positions[run] == selector.baseline:
                self.budgets[run].learn_from(log, int(LONGEST * trials.horizon))

    def controller(self, run: int) -> Source | None:
        """Give the source or the copy that stands for it, if either does."""
        return [*self.deployment.sources[run], self.deployment.logged, None][self.positions[run]]

    def only(self, run: int, replay: Replay) -> Source | None:
        """Give that if it took every action there has been. A model then cannot tell what others would do."""
        return self.controller(run) if self.exact[run] and not replay.lived else None

    def deploy(self, run: int, context: Context, replay: Replay) -> None:
        """Deploy the baseline, or else the logged controller, unless the data support another policy."""
        selector, deployment = self.selectors[run], self.deployment
        position = self.positions[run] if selector.baseline is None else selector.baseline
        in_use = selector.single(position, context) if position >= 0 else None
        in_use = self._behind_log.get(run, in_use) if selector.baseline is None else in_use
        if self.only(run, replay) is None and deployment.ahead and deployment.ahead[run].useful:
            self._by_forecasts(run, in_use, context, deployment.ahead[run].experience(replay))
        elif in_use is not None and not (replay.lived or selector.deployed.frozen[0]):
            selector.deployed = in_use
            deployment.renew(run)

    def _by_forecasts(self, run: int, in_use: Policies | None, context: Context, steps: Steps) -> None:
        """Keep the deployed policy if it seems the better. Any other must be credibly so."""
        selector, deployment, ahead = self.selectors[run], self.deployment, self.deployment.ahead[run]
        # Only where episodes end is there any hurry.
        gamma = 1.0 if ahead.dynamics.simulator.ending is None else ahead.gamma
        forecast = Forecaster(ahead.dynamics, steps, min(int(ages(steps).max()) + 1, PLANNED), gamma)
        likely = np.lexsort([-context.td[:-1], -ahead.imagined[:-1]])[:CONTENDERS]
        policies = [
            in_use or selector.deployed,
            selector.deployed,
            *(selector.single(x, context) for x in likely),
        ]
        estimates = [
            observed(steps, forecast.length, gamma)
            if in_use is None
            else forecast(deployment.blend(run, in_use)),
            forecast(deployment.planned.get(run, deployment.policies[run])),
            *(forecast(deployment.blend(run, policy)) for policy in policies[2:]),
        ]

        def credible(
            estimate: Estimate, other: Estimate, chance: float = selector.settings.credibility
        ) -> bool:
            return estimate.untried <= COVERED and estimate.p_better(other) > chance

        held = int(credible(estimates[1], estimates[0], 0.5))
        better = [row for row, estimate in enumerate(estimates) if credible(estimate, estimates[held])]
        held = max(better, key=lambda row: estimates[row].mean - estimates[row].std, default=held)
        if policies[held] is not selector.deployed:
            selector.deployed = policies[held]
            deployment.renew(run)
        base = selector.leader if selector.deployed.frozen[0] else selector.deployed
        held = held or int(in_use is None)  # Without a controller to fall back on, the deployed one stays.
        for bold in (True, False):
            planned = ahead.snapshot(deployment.blend(run, base), bold=bold)
            if credible(forecast(planned), estimates[held]):
                selector.deployed = looking_ahead(base, context)
                deployment.look_ahead(run, planned)
                break

    def state_dict(self) -> State:
        """Return what is known of it. The copy is the deployment's."""
        return {"positions": self.positions, "exact": self.exact}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.positions, self.exact = state["positions"], state["exact"]


def _identified(agreement: Array) -> int:
    """Choose among the sources and last the copy, by the share of the logged actions that each takes."""
    best = int(agreement[:-1].argmax())
    best = best if agreement[best] >= agreement[-1] - SAME else len(agreement) - 1
    return best if agreement[best] > FAITHFUL else -1
