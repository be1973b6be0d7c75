"""The controller behind a log, as a candidate: a copy of it, its trials, and when to leave it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pyro_vt.algorithms.fvt.advice import Advice, alike
from pyro_vt.algorithms.fvt.budget import Budget
from pyro_vt.algorithms.fvt.deployment import COPY, Deployment
from pyro_vt.algorithms.fvt.dynamics import ages
from pyro_vt.algorithms.fvt.forecast import PLANNED, Estimate, Forecaster, observed
from pyro_vt.algorithms.fvt.returns import AS_IT_IS, CORRECTED, Context, Policies
from pyro_vt.algorithms.fvt.selection import looking_ahead
from pyro_vt.algorithms.fvt.trials import LONGEST, Trial, Trials, horizon_of
from pyro_vt.algorithms.imitation import imitate
from pyro_vt.core.learner import Steps
from pyro_vt.core.memory import actions_of
from pyro_vt.core.replay import Replay
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State

MOST_INPUTS = 1_024
"""A controller of larger observations, or of images, is not copied."""
EXAMPLES, LOG_TRIALS = 20_000, 12
"""The latest rows, from which the copy learns; and the latest trials, which count as its own."""
CHECKED = 2_000
"""Rows on which a policy's actions are set beside the logged ones."""
FAITHFUL = 0.5
"""A policy stands for the controller if it takes over this share of the actions that a guess would miss."""
SAME = 0.02
"""A source that takes as many of them as the copy does, to within this share, is that controller."""
COVERED = 0.1
"""A log speaks for a policy only if at most this share of its steps would be untried. Beyond the data a
reward can turn, as comfort does past the wanted temperature, and no interval would know."""
CONTENDERS = 4
"""The sources that get a forecast before one is deployed."""


class LoggedController:
    """What every run makes of the controller behind its logs. Of several, that is the one that earned most.

    Attributes:
        positions: By run, the controller's among the sources, or after them its copy's; -1 if neither fits.
        earned: In `PLANNED` steps of its latest log.
    """

    def __init__(self, deployment: Deployment, budgets: Sequence[Budget]) -> None:
        self.deployment, self.selectors, self.budgets = deployment, deployment.selectors, budgets
        self.advisers, self.spaces = deployment.belief.advisers, deployment.spaces
        self.positions, self.earned = np.full(len(self.selectors), -1), 0.0
        self._behind_log: dict[int, Policies] = {}
        self._enough = 1 - (1 - FAITHFUL) * (1 - self.spaces.discrete / self.spaces.actions)

    def imitate(self, log: Steps, replay: Replay) -> bool:
        """Copy the controller behind a `replay`'s latest `log` ``(n,)``, unless an earlier one did better.

        The copy becomes a candidate. But the controller may be a mean of sources that is deployed.

        Returns:
            Whether this log's controller is now the one.
        """
        earned, old, examples = (
            observed(log, PLANNED).mean,
            self.deployment.logged,
            log.take(slice(-EXAMPLES, None)),
        )
        if old is not None and takes(old, self.spaces, examples).mean() > self._enough:
            examples = replay.steps(replay.logged_slots[-EXAMPLES:]).take(0)
            its_own = takes(old, self.spaces, examples)
            its_own[-len(log.reward) :] = True
            examples = examples.take(its_own)
        elif old is not None:
            if earned < self.earned:
                return False
            for selector in self.selectors:
                policies = selector.record.policies
                selector.record.keep((policies.members[:, -1] == 0) | (policies.kind == CORRECTED))
        latest, self._behind_log, self.earned = log.take(slice(-CHECKED, None)), {}, earned
        for run, selector in enumerate(self.selectors):
            mean = selector.deployed.kind[0] == AS_IT_IS and selector.deployed.members.max() < 1
            if mean and takes(self.deployment.policies[run], self.spaces, latest).mean() > 1 - SAME:
                self._behind_log[run] = selector.deployed
        if self.spaces.inputs <= MOST_INPUTS and not self.spaces.pixels.any():
            network = imitate(self.spaces, examples.obs, examples.action)
            self.deployment.add_logged(Source(COPY, policy=network))
            for selector in self.selectors:
                selector.logged = True
        return True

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
        ended, used = [list[Trial]() for _ in contexts], log.action[-EXAMPLES:]
        agreed, rows = np.zeros((len(contexts), len(self.advisers.greedy) + 1)), 0
        for steps, now, later in pieces:
            agreed[:, :-1] += alike(self.advisers.codec, now.actions, steps.action[:, :, None], used).sum(1)
            if (copy := self.deployment.logged) is not None:
                agreed[:, -1] += takes(copy, self.spaces, steps.take(0), used).sum()
            for run, trial in trials.replay(steps, now.values, later.values):
                ended[run].append(trial)
            rows += steps.reward.shape[1]
        self.positions = np.array([_identified(shares, self._enough) for shares in agreed / rows])
        for run in np.flatnonzero(self.positions >= 0).tolist():
            selector, context = self.selectors[run], contexts[run]
            policy = self._behind_log.get(run, selector.single(int(self.positions[run]), context))
            for trial in ended[run][-LOG_TRIALS:]:
                selector.record.add(policy, trial, context, selector.deployed)
            # Stray actions would make the baseline seem to earn less than it does.
            if (
                self.positions[run] == selector.baseline
                and agreed[run, selector.baseline] > (1 - SAME) * rows
            ):
                self.budgets[run].learn_from(log, int(LONGEST * trials.horizon))

    def controller(self, run: int) -> Source | None:
        """Give the source or the copy that stands for it, if either does."""
        return [*self.deployment.sources[run], self.deployment.logged, None][self.positions[run]]

    def only(self, run: int, steps: Steps) -> Source | None:
        """Give that or the baseline, if it took nearly every action. No model then knows what others do."""
        baseline, some = (
            self.selectors[run].baseline,
            steps.take(slice(None, None, 1 + len(steps.reward) // CHECKED)),
        )
        policies = self.controller(run), None if baseline is None else self.deployment.sources[run][baseline]
        return next((x for x in policies if x and takes(x, self.spaces, some).mean() > 1 - SAME), None)

    def deploy(self, run: int, context: Context, replay: Replay) -> None:
        """Deploy the baseline, or else the logged controller, unless the data support another policy."""
        selector, deployment = self.selectors[run], self.deployment
        position = self.positions[run] if selector.baseline is None else selector.baseline
        in_use = selector.single(position, context) if position >= 0 else None
        in_use = self._behind_log.get(run, in_use) if selector.baseline is None else in_use
        ahead = deployment.ahead[run] if deployment.ahead else None
        steps = (
            ahead.experience(replay) if ahead else replay.steps(replay.logged_slots[-CHECKED:], run).take(0)
        )
        informative = self.only(run, steps) is None
        if informative and ahead and ahead.useful:
            self._by_forecasts(run, in_use, context, steps)
        elif in_use is None or replay.lived or selector.deployed.snapshots(CORRECTED)[0]:
            return
        elif not (informative and deployment.outearns(run, deployment.blend(run, in_use))):
            selector.deployed = in_use
            deployment.renew(run)

    def _by_forecasts(self, run: int, in_use: Policies | None, context: Context, steps: Steps) -> None:
        """Keep the deployed policy if it seems the better. Any other must be credibly so."""
        selector, deployment, ahead = self.selectors[run], self.deployment, self.deployment.ahead[run]
        # Only where episodes end is there any hurry.
        gamma = 1.0 if ahead.dynamics.simulator.ending is None else ahead.gamma
        length = max(int(ages(steps).max()) + 1, horizon_of(ahead.gamma))  # A log's rows need not chain.
        forecast = Forecaster(ahead.dynamics, steps, min(length, PLANNED), gamma)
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
        base = selector.leader if selector.deployed.snapshots(CORRECTED)[0] else selector.deployed
        held = held or int(in_use is None)  # Without a controller to fall back on, the deployed one stays.
        for bold in (True, False):
            planned = ahead.snapshot(deployment.blend(run, base), bold=bold, wary=not bold)
            if credible(forecast(planned), estimates[held]):
                selector.deployed = looking_ahead(base, context)
                deployment.look_ahead(run, planned)
                break

    def state_dict(self) -> State:
        """Return what is known of it. The copy is the deployment's."""
        return {"positions": self.positions, "earned": self.earned}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.positions, self.earned = state["positions"], state["earned"]


def takes(policy: Source, spaces: Spaces, steps: Steps, used: Array | None = None) -> Array:
    """Say in which of some transitions ``(n,)`` a policy would have taken the same action; see `alike`."""
    own = actions_of(policy, spaces, steps.obs, steps.allowed, None)
    return alike(spaces.action_codec, own, steps.action, steps.action if used is None else used)


def _identified(agreement: Array, enough: float) -> int:
    """Choose among the sources and last the copy, by the share of the logged actions that each takes."""
    best = int(agreement[:-1].argmax())
    best = best if agreement[best] >= agreement[-1] - SAME else len(agreement) - 1
    return best if agreement[best] > enough else -1
