"""The ``fvt`` learner: try a drawn candidate, learn values and returns, and deploy what proves itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from pyro_vt.algorithms.fvt.advice import Advice, Advisers, alike, has_values, is_greedy
from pyro_vt.algorithms.fvt.budget import Budget
from pyro_vt.algorithms.fvt.deployment import Deployment
from pyro_vt.algorithms.fvt.dynamics import can_model
from pyro_vt.algorithms.fvt.features import Inputs
from pyro_vt.algorithms.fvt.logged import LOG_TRIALS, LoggedController
from pyro_vt.algorithms.fvt.lookahead import LookAhead
from pyro_vt.algorithms.fvt.planning import Reference
from pyro_vt.algorithms.fvt.returns import (
    AS_IT_IS,
    CORRECTED,
    HUGE,
    LOOKING_AHEAD,
    NOISES,
    SPREAD,
    Context,
    Outlook,
    Policies,
    infer_returns,
)
from pyro_vt.algorithms.fvt.selection import DEPLOYED, Selector, looking_ahead
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.fvt.stages import Staged, Stages
from pyro_vt.algorithms.fvt.trials import (
    LONGEST_EPISODE,
    Ending,
    TDErrors,
    Trials,
    Units,
    reference_of,
)
from pyro_vt.algorithms.fvt.values import PIECE, ValueBelief
from pyro_vt.algorithms.inference import Blocks
from pyro_vt.algorithms.q_learner import QLearner, sources_of
from pyro_vt.core.display import progress
from pyro_vt.core.learner import Follower, Setup, Steps
from pyro_vt.core.memory import Memories
from pyro_vt.core.settings import require_known
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import Segment

FIRST_REBUILD, LONGEST_WAIT = 8, 1_024
"""Rebuilds come as the transitions double, and in the end this far apart."""
SLOWING, IDLE = 300, 4
"""Updates come one step further apart after each so many steps, and so much further if unused."""
SAMPLE = 256
"""Visited states that set the scales and the groups."""
LOG_SWEEPS, LOG_BATCH = 60, 4_096
"""Passes over a log, and the rows in each update. A log of over two such batches gets fewer passes."""
LONG_LOG = 10_000
"""Rows beyond which a log gets a progress bar."""
UNTRIED = 10
"""Horizons' worth of transitions that it takes to deploy a policy without a trial."""
REFERENCES = 2
"""Sources whose values are asked for at the end of a plan."""
NEGLIGIBLE = 0.2
"""A mean squared TD error well below this many squared action gaps is as good as none."""


class Seen(NamedTuple):
    """One state of each run, with all that is computed from it."""

    obs: Array
    advice: Advice
    inputs: Inputs
    options: Array | None


class FVTLearner(QLearner):
    """Beliefs about values and about the candidates' returns, and the policy that is deployed."""

    settings_type = FVTSettings
    parts = (
        "replay",
        "belief",
        "errors",
        "trials",
        "memories",
        "deviations",
        "logged",
        "rebuilding",
        "next_rebuild",
        "waiting",
    )
    any_actions = True
    settings: FVTSettings

    @classmethod
    def can_batch(cls, setup: Setup, settings: FVTSettings) -> bool:
        kinds = {
            tuple((x.q, is_greedy(x), has_values(x), x.critic is None, x.gamma) for x in sources or ())
            for sources in setup.sources
        }
        return len(kinds) == 1 and settings.guide is settings.prior is settings.model is None

    @torch.no_grad()
    @np.errstate(all="ignore")
    def __init__(self, setup: Setup, settings: FVTSettings) -> None:
        super().__init__(setup, settings)
        torch.broadcast_shapes(())  # Its first call imports SymPy, for which no step should wait.
        count = len(sources_of(setup, 0))
        self.advisers = Advisers(setup)
        self.memories = self.advisers.memories
        self.errors = TDErrors(setup.runs, count, promising=self.advisers.promising)
        per_time = settings.criterion == "average"
        self.trials = Trials(setup.runs, count, setup.gamma, per_time=per_time, patience=settings.patience)
        self.selectors = [
            Selector(
                self.advisers.greedy,
                settings,
                seed.rng("trust"),
                promised=self.advisers.promising,
                baseline=baseline,
            )
            for seed, baseline in zip(setup.seeds, _baselines(setup, settings), strict=True)
        ]
        self.belief = ValueBelief(self.advisers, settings, self.replay, self._components()[0])
        self.inference, self.model = self.belief.inference, self.belief.model
        self.deviations = torch.zeros_like(self.belief.mean())  # Of each trial's draw from a mean that moves.
        self.rebuilding, self.next_rebuild, self.waiting = Staged(self._rebuilding), FIRST_REBUILD, 0
        modelled = range(setup.runs if settings.lookahead and can_model(setup.spaces) else 0)
        self.ahead = [LookAhead(setup, settings, run, self.memories) for run in modelled]
        self.deployment = Deployment(self.belief, self.selectors, self.ahead)
        self.budgets = [
            Budget(
                settings.budget,
                LONGEST_EPISODE * self.trials.horizon,
                x.baseline,
                self.ahead[run] if self.ahead else None,
            )
            for run, x in enumerate(self.selectors)
            if x.baseline is not None
        ]
        self.logged = LoggedController(self.deployment, self.budgets)
        self._seen: Seen | None = None
        for run, context in self.contexts(range(setup.runs)).items():
            self.trials.measure_by(run, context.weights, context.offset, context.scale)
            if self.ahead and not self.budgets:
                self.selectors[run].acting = looking_ahead(self.selectors[run].acting, context)
        self._follow()

    @contextmanager
    def context(self) -> Iterator[None]:
        # Values that overflow are refused when they are acted on, and must not stop the other runs before.
        with super().context(), np.errstate(all="ignore"):
            yield

    def _components(self) -> tuple[Array, Array, Array]:
        """List the blends of the values' prior, their probabilities, and the one in use, by run."""
        if self.advisers.greedy.any():
            each = [(x.corrected, x.shares, x.component) for x in self.selectors]
        else:
            each = [
                (x.members[: x.count], softmax(x.unbeaten), int(x.acting.members[0, :-1].argmax()))
                for x in self.selectors
            ]
        members, shares, component = map(np.array, zip(*each, strict=True))
        return members, shares, component

    def _follow(self) -> None:
        """Gather the runs' policies on trial, and pass their beliefs on to the values' prior."""
        self.belief.follow(*self._components())
        self._acting = self.selectors[0].acting.joined(*(x.acting for x in self.selectors[1:]))
        self._bar = np.array([x.bar for x in self.selectors])
        self._unbeaten = np.array([x.unbeaten for x in self.selectors])
        self._learning = (self._acting.kind == CORRECTED) & ~self._acting.frozen
        self._looking = np.flatnonzero((self._acting.kind == LOOKING_AHEAD) & ~self._acting.frozen).tolist()
        self._fixed = np.flatnonzero(self._acting.snapshots(LOOKING_AHEAD)).tolist()
        self._planned: tuple[Seen, Array] | None = None
        for run in self._looking:
            self.ahead[run].follow(self.deployment.blend(run, self.selectors[run].acting))
        self._weights: Tensor | None = None
        self._scored: tuple[Seen, Array] | None = None
        if self._seen is not None and self._seen.options is not None:
            self._seen = None  # Its options were those of the sources that were trusted then.

    def _evidence(self, error: Array) -> Array:
        """Give the log likelihood of the sources' mean squared TD errors."""
        gap = self.belief.model.gap.double().cpu().numpy()
        negligible = NEGLIGIBLE * gap**2 * self.advisers.greedy.any()
        return self.settings.td_evidence * self.errors.log_likelihood(error, negligible)

    def _fit(self) -> tuple[Units, Array]:
        """Read the sources' units, and how well their values would serve as a reference."""
        return (units := self.errors.units()), self._evidence(units.error)

    def _td(self, units: Units | None = None) -> Array:
        """Give the TD errors' evidence for each source, and last for none, ``(runs, sources + 1)``.

        Only for Q-values do small errors show that a policy is good. The others count as average.
        """
        greedy = np.flatnonzero(self.advisers.greedy)
        td = np.zeros((self.setup.runs, len(self.advisers.greedy) + 1))
        if len(greedy):
            fit = self._evidence(self.errors.bias(units or self.errors.units()))
            average = np.logaddexp.reduce(fit[:, greedy], 1, keepdims=True) - np.log(len(greedy))
            td[:, greedy] = (fit[:, greedy] - average) * self.errors.informative[:, None]
        return td

    def contexts(self, runs: Iterable[int]) -> dict[int, Context]:
        """Say how some runs' trials are to be read, as things stand."""
        (units, fit), horizon = self._fit(), self.trials.horizon
        weights, offset = reference_of(units, fit, self.advisers.valued, self.setup.gamma)
        length, gap = np.minimum(horizon, self.errors.episode_length()), self.belief.model.gap.cpu().numpy()
        stake = scale = length * self.errors.reward_size()
        if promised := self.advisers.promising:
            # A shortfall means little unless it stands out from what TD errors add up to in a trial anyway.
            noise = np.sqrt(length * units.error[:, self.advisers.valued].min(1))
            stake = np.clip(self.belief.size, gap, gap * horizon / 2)
            scale = np.maximum(stake, NOISES * noise)
        td, most = self._td(units), self.errors.rewards[:, 1]
        ceiling = np.where(
            (most > 0) & (not self.trials.per_time), most / max(1 - self.trials.gamma, 1e-3), HUGE
        )
        counts, promised = (self.replay.lived, self.replay.total), promised and not self.trials.per_time
        return {
            run: Context(
                *counts,
                weights[run],
                offset[run],
                td[run],
                stake[run] if 0 < stake[run] < HUGE else 1.0,
                scale[run] if 0 < scale[run] < HUGE else 1.0,
                promised,
                promised and bool(self.errors.terminates[run]),
                ceiling[run],
                self.ahead[run].outlook() if self.ahead else Outlook(np.zeros(weights.shape[1] + 1)),
            )
            for run in runs
        }

    def _look(self, obs: Array, allowed: Array | None) -> Seen:
        """Ask the sources about one state of each run. The last answer is kept, being needed thrice."""
        seen, limits = self._seen, None if allowed is None else allowed[:, None]
        same = seen and np.array_equal(seen.obs, obs) and np.array_equal(seen.advice.allowed, limits)  # type: ignore[arg-type]
        if seen is None or not same:
            advice = self.belief.ask(obs[:, None], limits)
            seen = self._seen = Seen(
                obs, advice, *self.belief.basis.inputs(obs[:, None], advice, self._unbeaten)
            )
        return seen

    @torch.inference_mode()
    def _scores(self, seen: Seen) -> Array:
        """Give the outputs ``(runs, width)`` of the policies on trial. The last are kept, like `_look`'s."""
        if self._scored is not None and self._scored[0] is seen:
            return self._scored[1]
        members = self._acting.members[:, :-1, None]
        scores = (np.where(members > 0, seen.advice.outputs[:, 0], 0) * members).sum(1)
        for run in np.flatnonzero(self._acting.members[:, -1] * (self._acting.kind != CORRECTED)).tolist():
            assert self.deployment.logged is not None
            scores[run] = self.deployment.logged.actor.outputs(seen.obs[run, None], self.setup.spaces)[0]
        if self._learning.any():
            if self._weights is None:
                self._weights = self.belief.mean() + self.deviations
            values = self.belief.q.combine(self._weights, *seen.inputs)[:, 0].cpu().numpy()
            scores = np.where(self._learning[:, None], values, scores)
        for run in np.flatnonzero(self._acting.snapshots(CORRECTED)).tolist():
            scores[run] = self.deployment.trial_values(run, seen.advice).numpy()
        self._scored = seen, scores
        return scores

    @torch.no_grad()
    def act(self, obs: Array, allowed: Array | None) -> Array:
        self.memories.see(obs)
        seen = self._look(obs, allowed)
        actions = self.advisers.codec.choose(scores := self._scores(seen), allowed)
        if self._fixed:
            if self._planned is None or self._planned[0] is not seen:
                each = [self.deployment.trial_action(run, obs, allowed) for run in self._fixed]
                self._planned = seen, np.concatenate(each)
            actions[self._fixed] = self._planned[1]
        for run in self._looking:
            state = obs[run], None if allowed is None else allowed[run], scores[run]
            actions[run] = self.ahead[run].act(*state, self.replay.total, softmax(self._unbeaten[run]))
        return actions

    @torch.no_grad()
    def observe(self, steps: Steps) -> None:
        followed = alike(self.advisers.codec, self.act(steps.obs, steps.allowed), steps.action)
        now = self._look(steps.obs, steps.allowed)
        searched = [run for run in self._looking if self.ahead[run].searching]
        if self._looking:
            plain = alike(
                self.advisers.codec,
                self.advisers.codec.choose(self._scores(now), steps.allowed),
                steps.action,
            )
            goes_on = followed & ~(steps.terminated | steps.truncated)
            for run in self._looking:
                self.ahead[run].advance(followed=goes_on[run], departed=not plain[run])
        self.memories.observe(steps)
        if self.memories.of:  # A controller may answer the same observation otherwise the next time.
            self._seen = None
        later = self._look(steps.next_obs, steps.next_allowed)
        self.replay.add(steps)
        self._learn(steps.take((slice(None), None)), now, later, np.array([self.replay.newest]))

        own_value, corrected = np.zeros(self.setup.runs), self._acting.kind == CORRECTED
        if self.advisers.greedy.any():
            allowed = True if steps.next_allowed is None else steps.next_allowed
            own_value = np.where(allowed, self._scores(later), -np.inf).max(-1)
            own_value *= corrected | (self._acting.members[:, :-1] @ self.advisers.greedy > 0)
        values = now.advice.values[:, 0], later.advice.values[:, 0]
        halted = self._account(steps, now.advice)
        endings = self.trials.step(steps, values, followed, own_value, self._learning, self._bar, halted)
        if self.memories.of and (steps.terminated | steps.truncated).any():
            self._seen = None

        self.waiting += 1
        period = min(1 + self.replay.lived // SLOWING, self.settings.longest_period)
        # Without Q-values no policy acts on the belief about values, which can then wait.
        due = period if self.advisers.greedy.any() else min(IDLE * period, self.replay.lived)
        rebuild = self.replay.total >= self.next_rebuild and self.rebuilding.given is None
        if self.waiting >= due or rebuild:
            self.update(self.belief.batch(self.settings.refresh * period))
        modelled = [ahead for ahead in self.ahead if ahead.run not in self._fixed]  # Those are slow enough.
        self._refit([ahead.run for ahead in modelled if ahead.is_due(self.replay)])
        for ahead in modelled:
            ahead.upkeep(
                self.replay, in_use=ahead.run in self._looking, busy=rebuild or ahead.run in searched
            )
        if endings:
            self._advance(endings)
        if rebuild:
            self._rebuild(distil=0 < self.settings.handover <= self.replay.lived, at_once=False)
        if not (rebuild and len(self.belief.window) > PIECE):  # That step has done enough.
            self.rebuilding.turn()

    def _account(self, steps: Steps, advice: Advice) -> Array:
        """Enter a step in each run's budget, and say which runs must go back to the baseline."""
        halted, longest = np.zeros(self.setup.runs, bool), self.trials.longest
        for run, budget in enumerate(self.budgets):
            acting = self._acting.take(run)
            exploring = acting.kind != AS_IT_IS or acting.members[budget.baseline] < 1
            same = np.allclose(advice.actions[run, 0, budget.baseline], steps.action[run])
            ends = steps.terminated[run] or steps.truncated[run] or budget.age + 1 >= longest[run]
            budget.step(
                steps.obs[run],
                steps.reward[run],
                departed=bool(exploring and not same),
                ends=ends,
                terminated=steps.terminated[run],
                truncated=steps.truncated[run],
            )
            halted[run] = exploring and budget.halted
        return halted

    def _refit(self, runs: list[int], *, logged: bool = False) -> None:
        """Begin to fit some runs' dynamics afresh. Plans end on the few sources' values that fit best."""
        if not runs:
            return
        (units, fit), valued, gamma = self._fit(), self.advisers.valued, self.setup.gamma
        best = np.argsort(np.argsort(np.where(valued, -fit, np.inf), kind="stable")) < REFERENCES
        weights, offset = reference_of(units, fit, valued & best, gamma)
        offset = offset if valued.any() else self.errors.level(gamma)
        for run in runs:
            if run not in self._looking:
                self.ahead[run].follow(self.deployment.blend(run, self.selectors[run].leader))
            reference = Reference(self.memories.sources[run], weights[run], float(offset[run]))
            trust = self._unbeaten[run] + self._td(units)[run, :-1]
            self.ahead[run].refit(self.replay, reference, trust, in_use=run in self._looking, logged=logged)

    def update(self, batch: Segment) -> None:
        """Take one `SVI.step`."""
        self.belief.update(batch)
        self.waiting, self._weights, self._scored = 0, None, None

    def _learn(self, steps: Steps, now: Seen, later: Seen, slots: Array, *, logged: bool = False) -> None:
        """Show transitions ``(runs, n)`` to the belief about values, and count the sources' TD errors."""
        worth = self.advisers.taken(steps.obs, steps.action, now.advice)
        self.belief.add(steps, (now.inputs, now.options), later.inputs, worth, slots, logged=logged)
        implied = worth - self.setup.gamma * ~steps.terminated[..., None] * later.advice.values
        self.errors.add(steps.reward, worth, implied, steps.terminated)

    def _advance(self, endings: Mapping[int, Ending | None], *, draw: bool = True) -> None:
        """End some runs' trials, deploy what has proved itself, and begin the next."""
        challenged = []
        for run, context in self.contexts(endings).items():
            selector, ending = self.selectors[run], endings[run]
            departed = bool(self.ahead) and self.ahead[run].end_trial()
            if ending and ending.trial and selector.credit(ending.trial, context, departed=departed):
                self.errors.fade(run)
            # What is left of an episode makes a poor trial, so it goes to the most probable candidate.
            fresh, challenger = self.trials.is_fresh(run), selector.challenger
            if self.budgets:
                self.budgets[run].guess = SPREAD * context.scale
            allowance = self.budgets[run].allowance if self.budgets else HUGE
            if selector.advance(ending, context, allowance, draw=draw and fresh):
                self.deployment.renew(run)
            self.trials.measure_by(run, context.weights, context.offset, context.scale)
            challenged += [run] * bool(
                selector.challenger is not challenger and selector.challenger.frozen[0]
            )
        self._follow()
        for run in challenged:
            self.deployment.challenge(run)
        if challenged:  # A look-ahead's snapshot may follow another source.
            self._follow()
        for run in endings:
            # In steady use, the mean explores better than a draw does, through the mellowmax.
            selector = self.selectors[run]
            width = self.settings.exploration * min(2 * selector.uncorrected, 1) * selector.content
            self.deviations[run] = (
                width * self.belief.deviation(run) if draw and self._learning[run] and width else 0
            )

    def _rebuild(self, *, distil: bool = False, at_once: bool = True) -> None:
        """Begin to fit the units, the features, the correction and the groups to the window."""
        self.next_rebuild = self.replay.total + min(
            self.replay.total, max(LONGEST_WAIT, self.replay.logged // 8)
        )
        self.belief.forget()
        units = self.errors.units()
        visited = self.belief.visited(SAMPLE)
        advice = self.belief.ask(visited.obs, visited.allowed)
        offset = units.shift / max(1 - self.setup.gamma, 1e-3)
        offset = np.where(self.advisers.valued, offset, self.errors.level(self.setup.gamma)[:, None])
        values, novelty = self.belief.measure(
            advice, units.scale, offset, self.errors.reward_size(), distil=distil
        )
        agreement = self.advisers.agreement(advice, novelty)
        self.rebuilding.start(values=values, agreement=agreement, states=novelty.shape[1], lived=not at_once)
        # The replay must not overwrite the window's rows while the stages still read them.
        room = self.settings.replay_size - min(self.replay.lived, self.settings.window)
        if at_once or room < LONGEST_WAIT + len(self.belief.window) // PIECE:
            self.rebuilding.turn(to_the_end=True)

    def _rebuilding(self, values: State, agreement: Array, states: int, lived: bool) -> Stages:
        yield from self.belief.refitting(**values)
        for selector, own in zip(self.selectors, agreement, strict=True):
            selector.regroup(own, states)
        self.deviations.zero_()
        for run, context in self.contexts(range(self.setup.runs)).items():
            self.selectors[run].rank(context)
            self.trials.scale[run] = context.scale
        self._seen = None
        self._follow()
        if lived:
            self._deploy_untried()

    @torch.no_grad()
    def fit(self, log: Steps) -> None:
        self.replay.extend(log)
        slots, runs = np.arange(-len(log.reward), 0) + len(self.replay), range(self.setup.runs)
        with progress("Fitting", 1, shown=len(slots) > LONG_LOG) as advance:
            self._take_in(slots, logged=True, advance=advance)
            leads = self.logged.imitate(log, self.replay)
            self._refit(list(range(len(self.ahead))), logged=True)
            advance(0.1)
            self._settle(advance)
            if leads:
                latest = self._recalled(slots[-LOG_TRIALS * int(self.trials.longest.max()) :])
                pieces = ((steps, now.advice, later.advice) for steps, now, later, _ in latest)
                self.logged.credit(pieces, log, self.trials.alike(), self.contexts(runs))
            for run, context in self.contexts(runs).items():
                self.logged.deploy(run, context, self.replay)
            self._advance(dict.fromkeys(runs), draw=False)

    def _recalled(self, slots: Array) -> Iterator[tuple[Steps, Seen, Seen, Array]]:
        """Ask the sources about transitions in the replay, a piece at a time."""
        memories = Memories(self.setup.sources, self.setup.spaces, private=True)
        for start in range(0, len(slots), PIECE):
            steps, seen = self.replay.steps(slots[start : start + PIECE + 1]), []
            steps.truncated[:, :-1] |= (steps.next_obs[:, :-1] != steps.obs[:, 1:]).any(-1)
            steps = steps.take((slice(None), slice(PIECE)))
            states = (steps.obs, steps.allowed), (steps.next_obs, steps.next_allowed)
            for (obs, allowed), known in zip(states, self.advisers.rehearse(steps, memories), strict=True):
                advice = self.belief.ask(obs, allowed, known)
                seen.append(Seen(obs, advice, *self.belief.basis.inputs(obs, advice, self._unbeaten)))
            yield steps, seen[0], seen[1], slots[start : start + PIECE]

    def _take_in(self, slots: Array, *, logged: bool, advance: Callable[[float], object] = float) -> None:
        """Learn from transitions that are already in the replay."""
        window = self.belief.window
        window.unlink(slice(None))
        window.reserve(len(window) + len(slots))
        for piece in self._recalled(slots):
            self._learn(*piece, logged=logged)
            advance(0.3 * len(piece[-1]) / len(slots))
        window.unlink(slice(None))

    def _settle(self, advance: Callable[[float], object] = float) -> None:
        """Bring both beliefs up to date with many new transitions, and try the most probable candidate."""
        self._rebuild()
        self._advance(dict.fromkeys(range(self.setup.runs)), draw=False)
        for run in range(self.setup.runs):
            self.trials.restart(run, with_episode=True)
        rows = len(self.belief.window)
        sweeps = np.clip(2 * LOG_BATCH * LOG_SWEEPS // rows, LOG_SWEEPS // 6, LOG_SWEEPS)
        for _ in range(updates := sweeps * -(-rows // LOG_BATCH)):
            self.update(self.belief.batch(LOG_BATCH))
            advance(0.3 / updates)
        self._deploy_untried()

    def _deploy_untried(self) -> None:
        if self.replay.total >= UNTRIED * self.trials.horizon and not self.budgets:
            self.deployment.without_trials(self.contexts(range(self.setup.runs)))

    def interrupt(self, run: int) -> None:
        self.belief.window.unlink(run)

    def reset(self, run: int) -> None:
        self.trials.restart(run, with_episode=True)
        self.memories.reset(run)
        if self.ahead:
            self.ahead[run].advance(followed=False, departed=False)
        if self.budgets:
            self.budgets[run].abandon()
        self._seen = None

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        each = enumerate(obs)
        return np.stack(
            [self.deployment.actions(run, x, None if allowed is None else allowed[run]) for run, x in each]
        )

    def policy(self) -> Follower:
        return self.deployment.follower()

    def deployed(self, run: int) -> Source:
        planned = self.deployment.planned.get(run)
        return self.deployment.policies[run] if planned is None else planned.distilled

    def values(self, obs: Tensor) -> Tensor:
        return torch.stack(
            [source.q_network(own.cpu()) for source, own in zip(self.deployment.policies, obs, strict=True)]
        )

    def trust(self) -> Array:
        return softmax(self._unbeaten + self._td()[:, :-1], axis=1)

    def metrics(self) -> dict[str, Array]:
        trust = {f"trust/{position}": share for position, share in enumerate(self.trust().T)}
        corrected = 1 - np.minimum([x.uncorrected for x in self.selectors], 1)
        metrics = self.inference.metrics() | trust | {"corrected": corrected}
        if self.ahead:
            metrics["lookahead"] = np.array(
                [x.accuracy.horizon * (x.run in self._looking) for x in self.ahead]
            )
        if self.budgets:
            metrics |= {
                name: np.array([getattr(x, name) for x in self.budgets]) for name in ("spent", "left")
            }
        return metrics

    def sample_batch(self) -> Segment:
        """Return the argument of an `SVI.step`: the newest transitions, and the next older ones."""
        return self.belief.batch(self.settings.refresh)

    def sample_weights(self, count: int) -> Tensor:
        """Draw from the guide without moving the learner's streams, shape ``(count, runs, size)``."""
        return self.belief.sample(count)

    def q_draws(self, weights: Tensor, obs: Array, actions: Array | None = None) -> Tensor:
        """See `ValueBelief.q_draws`."""
        return self.belief.q_draws(weights, obs, actions, self._unbeaten)

    def value_sampler(self, count: int) -> Callable[[Array, Array | None], Tensor]:
        return partial(self.q_draws, self.sample_weights(count))

    @torch.no_grad()
    def batch_at(self, slots: Array) -> Segment:
        """Return the replay's transitions in `slots`, as the model takes them."""
        window = self.belief.new_window()
        for steps, now, later, piece in self._recalled(slots):
            worth = self.advisers.taken(steps.obs, steps.action, now.advice)
            self.belief.add(steps, (now.inputs, now.options), later.inputs, worth, piece, window=window)
        return window.at(self.belief.mean())._replace(total=len(self.belief.window))

    def td_errors(self, weights: Tensor, batch: Segment) -> Tensor:
        """Compute the errors ``(draws, runs, n)`` under `weights` ``(draws, runs, size)``."""
        return self.model.td_error(weights, batch)

    def td_noise(self, batch: Segment) -> Tensor:
        """Return the standard deviation that the Gibbs factor gives each TD error."""
        return self.model.noise

    def returns_model(self, run: int = 0) -> Callable[[], Tensor]:
        """Return the Pyro model of a run's returns, given its trials so far."""
        selector = self.selectors[run]
        return partial(selector.model, selector.evidence(self.contexts([run])[run], selector.record)[0])

    def advantage_draws(self, count: int) -> Array:
        """Draw how far each source's return exceeds the deployed policy's, ``(count, sources)``, in run 0."""
        selector = self.selectors[0]
        mean, covariance, *_ = infer_returns(
            selector.model, selector.evidence(self.contexts([0])[0], selector.record)[0]
        )
        draws = (
            self.setup.seeds[0].rng("inspection").multivariate_normal(mean, covariance, count, method="eigh")
        )
        return draws[:, : selector.count] - draws[:, DEPLOYED, None]

    def blocks(self) -> Blocks:
        """Name the blocks of weights and their axes."""
        return self.belief.blocks()

    def true_gradients(self) -> AbstractContextManager[None]:
        """Do nothing: with its targets held, the model's gradients are already those of its density."""
        return nullcontext()

    def state_dict(self) -> State:
        each = {
            name: [x.state_dict() for x in getattr(self, name)] for name in ("selectors", "ahead", "budgets")
        }
        return super().state_dict() | self.deployment.state_dict() | each

    @torch.no_grad()
    def load_state_dict(self, state: State) -> None:
        for selector, own in zip(self.selectors, state["selectors"], strict=True):
            selector.load_state_dict(selector.state_dict() | own)
        if "belief" in state:
            super().load_state_dict(state)
            for name in ("ahead", "budgets"):
                for part, own in zip(getattr(self, name), state[name], strict=True):
                    part.load_state_dict(own)
        else:  # A migration gives only the experience, the trials and the deployed policy.
            self.replay.load_state_dict(state["replay"])
            self._take_in(self.replay.logged_slots, logged=True)
            self._take_in(self.replay.lived_slots[-self.settings.window :], logged=False)
            if self.replay.total:
                self._settle()
            for selector, own in zip(self.selectors, state["selectors"], strict=True):
                selector.deployed = Policies(*own["deployed"])
        self.deployment.load_state_dict(state)
        self._seen = None
        self._follow()


def _baselines(setup: Setup, settings: FVTSettings) -> list[int | None]:
    """Find the baseline among each run's sources."""
    if settings.baseline is None:
        return [None] * setup.runs
    for sources in setup.sources:
        require_known(settings.baseline, sources.names, "baseline")
    return [sources.names.index(settings.baseline) for sources in setup.sources]
