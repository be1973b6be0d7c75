"""The ``fvt`` learner: try a drawn candidate, learn values and returns, and deploy what proves itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from pyro_vt.algorithms.fvt.advice import Advice, Advisers, has_values, is_greedy
from pyro_vt.algorithms.fvt.deployment import Deployment
from pyro_vt.algorithms.fvt.features import Inputs, JointBasis
from pyro_vt.algorithms.fvt.returns import CORRECTED, HUGE, Context, Policies, infer_returns
from pyro_vt.algorithms.fvt.selection import DEPLOYED, Selector
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.fvt.trials import Ending, TDErrors, Trials, Units, reference_of
from pyro_vt.algorithms.fvt.values import PIECE, ValueBelief
from pyro_vt.algorithms.inference import Blocks
from pyro_vt.algorithms.q_learner import QLearner, sources_of
from pyro_vt.core.learner import Follower, Setup, Steps
from pyro_vt.core.memory import Memories
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import CorrectedQ, Segment, value_of

FIRST_REBUILD, LONGEST_WAIT = 8, 1_024
"""Rebuilds come as the transitions double, and in the end this far apart."""
SLOWING = 300
"""Updates come one step further apart after each so many steps."""
SAMPLE = 256
"""Visited states that set the scales and the groups."""
LOG_SWEEPS, LOG_BATCH = 60, 4_096
"""Passes over a log, and the rows in each update. A log of over two such batches gets fewer passes."""
UNTRIED = 10
"""Horizons' worth of transitions that it takes to deploy a policy without a trial."""
NOISES = 1.5
"""The return scale is at least this many times the noise in a trial's advantage."""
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
    parts = ("replay", "belief", "errors", "trials", "memories", "deviations", "next_rebuild", "waiting")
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
        count = len(sources_of(setup, 0))
        self.advisers = Advisers(setup)
        self.memories = self.advisers.memories
        self.errors = TDErrors(setup.runs, count, promising=self.advisers.promising)
        per_time = settings.criterion == "average"
        self.trials = Trials(setup.runs, count, setup.gamma, per_time=per_time, patience=settings.patience)
        self.selectors = [
            Selector(self.advisers.greedy, settings, seed.rng("trust"), promised=self.advisers.promising)
            for seed in setup.seeds
        ]
        self.belief = ValueBelief(self.advisers, settings, self.replay, self._components()[0])
        self.inference, self.model = self.belief.inference, self.belief.model
        self.deviations = torch.zeros_like(self.belief.mean())  # Of each trial's draw from a mean that moves.
        self.next_rebuild, self.waiting = FIRST_REBUILD, 0
        self.deployment = Deployment(self.belief, self.selectors)
        self._seen: Seen | None = None
        for run, context in self.contexts(range(setup.runs)).items():
            self.trials.measure_by(run, context.weights, context.offset, context.scale)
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
            each = [(x.members, softmax(x.unbeaten), int(x.acting.members.argmax())) for x in self.selectors]
        members, shares, component = map(np.array, zip(*each, strict=True))
        return members, shares, component

    def _follow(self) -> None:
        """Gather the runs' policies on trial, and pass their beliefs on to the values' prior."""
        self.belief.follow(*self._components())
        self._acting = self.selectors[0].acting.joined(*(x.acting for x in self.selectors[1:]))
        self._bar = np.array([x.bar for x in self.selectors])
        self._unbeaten = np.array([x.unbeaten for x in self.selectors])
        self._learning = (self._acting.kind == CORRECTED) & ~self._acting.frozen
        self._weights: Tensor | None = None
        self._scored: tuple[Seen, Array] | None = None
        if self._seen is not None and self._seen.options is not None:
            self._seen = None  # Its options were those of the sources that were trusted then.

    def _fit(self) -> tuple[Units, Array]:
        """Read the sources' units, and the log likelihood of their TD errors."""
        units, gap = self.errors.units(), self.belief.model.gap.double().cpu().numpy()
        negligible = NEGLIGIBLE * gap**2 * self.advisers.greedy.any()
        return units, self.settings.td_evidence * self.errors.log_likelihood(units, negligible)

    def _td(self, fit: Array) -> Array:
        """Give the TD errors' evidence for each source, and last for none, ``(runs, sources + 1)``.

        Only for Q-values do small errors show that a policy is good. The others count as average.
        """
        td, greedy = np.zeros((len(fit), fit.shape[1] + 1)), np.flatnonzero(self.advisers.greedy)
        if len(greedy):
            average = np.logaddexp.reduce(fit[:, greedy], 1, keepdims=True) - np.log(len(greedy))
            td[:, greedy] = (fit[:, greedy] - average) * self.errors.informative[:, None]
        return td

    def contexts(self, runs: Iterable[int]) -> dict[int, Context]:
        """Say how some runs' trials are to be read, as things stand."""
        (units, fit), horizon = self._fit(), self.trials.horizon
        weights, offset = reference_of(units, fit, self.advisers.valued, self.setup.gamma)
        length, gap = np.minimum(horizon, self.errors.episode_length()), self.belief.model.gap.cpu().numpy()
        scale = length * self.errors.reward_size()
        if promised := self.advisers.promising:
            # A shortfall means little unless it stands out from what TD errors add up to in a trial anyway.
            noise = np.sqrt(length * units.error[:, self.advisers.valued].min(1))
            scale = np.maximum(np.clip(self.belief.size, gap, gap * horizon / 2), NOISES * noise)
        td = self._td(fit)
        counts, promised = (self.replay.lived, self.replay.total), promised and not self.trials.per_time
        return {
            run: Context(
                *counts,
                weights[run],
                offset[run],
                td[run],
                scale[run] if 0 < scale[run] < HUGE else 1.0,
                promised,
            )
            for run in runs
        }

    def _look(self, obs: Array, allowed: Array | None) -> Seen:
        """Ask the sources about one state of each run. The last answer is kept, being needed thrice."""
        seen, limits = self._seen, None if allowed is None else allowed[:, None]
        if seen is None or not all(map(np.array_equal, (seen.obs, seen.advice.allowed), (obs, limits))):  # type: ignore[arg-type]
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
        if self._learning.any():
            if self._weights is None:
                self._weights = self.belief.mean() + self.deviations
            values = self.belief.q.combine(self._weights, *seen.inputs)[:, 0].cpu().numpy()
            scores = np.where(self._learning[:, None], values, scores)
        for run in np.flatnonzero(self._acting.frozen).tolist():
            scores[run] = self.deployment.trial_values(run, seen.advice).numpy()
        self._scored = seen, scores
        return scores

    @torch.no_grad()
    def act(self, obs: Array, allowed: Array | None) -> Array:
        self.memories.see(obs)
        return self.advisers.codec.choose(self._scores(self._look(obs, allowed)), allowed)

    @torch.no_grad()
    def observe(self, steps: Steps) -> None:
        followed = self.advisers.alike(self.act(steps.obs, steps.allowed), steps.action)
        now = self._look(steps.obs, steps.allowed)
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
        endings = self.trials.step(steps, values, followed, own_value, self._learning, self._bar)
        if self.memories.of and (steps.terminated | steps.truncated).any():
            self._seen = None

        self.waiting += 1
        period = min(1 + self.replay.lived // SLOWING, self.settings.longest_period)
        if self.waiting >= period or self.replay.total >= self.next_rebuild:
            self.update(self.belief.batch(self.settings.refresh * period))
        if endings:
            self._advance(endings)
        if self.replay.total >= self.next_rebuild:
            if 0 < self.settings.handover <= self.replay.lived:
                self.belief.distil()
            self._rebuild()
            self._deploy_untried()

    def update(self, batch: Segment) -> None:
        """Take one `SVI.step`."""
        self.belief.update(batch)
        self.waiting, self._weights, self._scored = 0, None, None

    def _learn(self, steps: Steps, now: Seen, later: Seen, slots: Array, *, logged: bool = False) -> None:
        """Show transitions ``(runs, n)`` to the belief about values, and count the sources' TD errors."""
        worth = self.advisers.taken(steps.obs, steps.action, now.advice)
        self.belief.add(steps, (now.inputs, now.options), later.inputs, worth, slots, logged=logged)
        implied = worth - self.setup.gamma * ~steps.terminated[..., None] * later.advice.values
        self.errors.add(steps.reward, implied, steps.terminated)

    def _advance(self, endings: Mapping[int, Ending | None], *, draw: bool = True) -> None:
        """End some runs' trials, deploy what has proved itself, and begin the next."""
        challenged = []
        for run, context in self.contexts(endings).items():
            selector, ending = self.selectors[run], endings[run]
            if ending is not None and ending.trial is not None and selector.credit(ending.trial, context):
                self.errors.fade(run)
            # What is left of an episode makes a poor trial, so it goes to the most probable candidate.
            fresh, challenger = self.trials.whole[run] or not self.trials.episodic[run], selector.challenger
            if selector.advance(ending, context, draw=draw and fresh):
                self.deployment.renew(run)
            self.trials.measure_by(run, context.weights, context.offset, context.scale)
            challenged += [run] * bool(
                selector.challenger is not challenger and selector.challenger.frozen[0]
            )
        self._follow()
        for run in challenged:
            snapshot = self.deployment.snapshot(run, self.selectors[run].challenger, self.belief.mean()[run])
            self.deployment.challengers[run] = snapshot
        for run in endings:
            # In steady use, the mean explores better than a draw does, through the mellowmax.
            selector = self.selectors[run]
            width = self.settings.exploration * min(2 * selector.uncorrected, 1) * selector.content
            self.deviations[run] = (
                width * self.belief.deviation(run) if draw and self._learning[run] and width else 0
            )

    def _rebuild(self) -> None:
        """Fit the units, the features, the correction and the groups to the window."""
        self.next_rebuild = self.replay.total + min(
            self.replay.total, max(LONGEST_WAIT, self.replay.logged // 8)
        )
        self.belief.forget()
        units = self.errors.units()
        visited = self.belief.visited(SAMPLE)
        advice = self.belief.ask(visited.obs, visited.allowed)
        offset = units.shift / max(1 - self.setup.gamma, 1e-3)
        offset = np.where(self.advisers.valued, offset, self.errors.level(self.setup.gamma)[:, None])
        novelty = self.belief.refit(advice, units.scale, offset, self.errors.reward_size())
        for run, agreement in enumerate(self.advisers.agreement(advice, novelty)):
            self.selectors[run].regroup(agreement, novelty.shape[1])
        self.deviations.zero_()
        for run, context in self.contexts(range(self.setup.runs)).items():
            self.selectors[run].rank(context)
            self.trials.scale[run] = context.scale
        self._seen = None
        self._follow()

    @torch.no_grad()
    def fit(self, log: Steps) -> None:
        self.replay.extend(log)
        self._take_in(np.arange(-len(log.reward), 0) + len(self.replay), logged=True)
        self._settle()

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

    def _take_in(self, slots: Array, *, logged: bool) -> None:
        """Learn from transitions that are already in the replay."""
        window = self.belief.window
        window.unlink(slice(None))
        window.reserve(len(window) + len(slots))
        for piece in self._recalled(slots):
            self._learn(*piece, logged=logged)
        window.unlink(slice(None))

    def _settle(self) -> None:
        """Bring both beliefs up to date with many new transitions, and try the most probable candidate."""
        self._rebuild()
        self._advance(dict.fromkeys(range(self.setup.runs)), draw=False)
        for run in range(self.setup.runs):
            self.trials.restart(run, with_episode=True)
        rows = len(self.belief.window)
        sweeps = np.clip(2 * LOG_BATCH * LOG_SWEEPS // rows, LOG_SWEEPS // 6, LOG_SWEEPS)
        for _ in range(sweeps * -(-rows // LOG_BATCH)):
            self.update(self.belief.batch(LOG_BATCH))
        self._deploy_untried()

    def _deploy_untried(self) -> None:
        if self.replay.total >= UNTRIED * self.trials.horizon:
            self.deployment.without_trials(self.contexts(range(self.setup.runs)))

    def interrupt(self, run: int) -> None:
        self.belief.window.unlink(run)

    def reset(self, run: int) -> None:
        self.trials.restart(run, with_episode=True)
        self.memories.reset(run)
        self._seen = None

    def greedy(self, obs: Array, allowed: Array | None) -> Array:
        outputs = []
        for run, (policy, rows) in enumerate(zip(self.deployment.policies, obs, strict=True)):
            memory = self.memories.of.get((run, int(self.selectors[run].deployed.members.argmax())))
            outputs.append(
                policy.actor.outputs(rows, self.setup.spaces) if memory is None else memory.imagine(rows)
            )
        return self.advisers.codec.choose(np.stack(outputs), allowed)

    def policy(self) -> Follower:
        memories = Memories([[x] for x in self.deployment.policies], self.setup.spaces, private=True)
        return memories.follower([0] * self.setup.runs)

    def deployed(self, run: int) -> Source:
        return self.deployment.policies[run]

    def values(self, obs: Tensor) -> Tensor:
        return torch.stack(
            [source.q_network(own.cpu()) for source, own in zip(self.deployment.policies, obs, strict=True)]
        )

    def trust(self) -> Array:
        return softmax(self._unbeaten + self._td(self._fit()[1])[:, :-1], axis=1)

    def metrics(self) -> dict[str, Array]:
        trust = {f"trust/{position}": share for position, share in enumerate(self.trust().T)}
        corrected = 1 - np.array([x.uncorrected for x in self.selectors])
        return self.inference.metrics() | trust | {"corrected": corrected}

    def sample_batch(self) -> Segment:
        """Return the argument of an `SVI.step`: the newest transitions, and the next older ones."""
        return self.belief.batch(self.settings.refresh)

    def sample_weights(self, count: int) -> Tensor:
        """Draw from the guide without moving the learner's streams, shape ``(count, runs, size)``."""
        return self.belief.sample(count)

    def q_draws(self, weights: Tensor, obs: Array, actions: Array | None = None) -> Tensor:
        """Give the optimal values under each draw: of `actions`, of every Discrete one, or the sources'."""
        weights, basis = self.belief.optimal(weights), self.belief.basis
        advice = self.belief.ask(obs, None)
        if not isinstance(basis, JointBasis):
            values = basis.q.combine(weights, *basis.inputs(obs, advice, self._unbeaten)[0])
            return (
                values
                if actions is None
                else value_of(values, torch.as_tensor(actions, device=values.device))
            )
        options = advice.actions if actions is None else actions[:, :, None]
        if actions is None and not self.advisers.codec.shape:
            options = np.tile(np.arange(self.setup.spaces.actions), (*obs.shape[:2], 1))
        values = basis.q.combine(weights, *basis.of_actions(obs, advice, options))
        return values if actions is None else values[..., 0]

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
        return partial(selector.model, selector.evidence(self.contexts([run])[run])[0])

    def advantage_draws(self, count: int) -> Array:
        """Draw how far each source's return exceeds the deployed policy's, ``(count, sources)``, in run 0."""
        selector = self.selectors[0]
        mean, covariance, *_ = infer_returns(selector.model, selector.evidence(self.contexts([0])[0])[0])
        draws = (
            self.setup.seeds[0].rng("inspection").multivariate_normal(mean, covariance, count, method="eigh")
        )
        return draws[:, : selector.count] - draws[:, DEPLOYED, None]

    def blocks(self) -> Blocks:
        """Name the blocks of weights and their axes."""
        q, names = self.belief.q, [self.setup.sources[0].names[i] for i in self.belief.basis.own]
        if not isinstance(q, CorrectedQ):
            return {"trust": {"base": names}, "correction": {"feature": q.width}}
        bases = [*names, "(state value)", "(network)"]
        return {"trust": {"base": bases}, "correction": {"action": q.heads, "feature": q.width}}

    def true_gradients(self) -> AbstractContextManager[None]:
        """Do nothing: with its targets held, the model's gradients are already those of its density."""
        return nullcontext()

    def state_dict(self) -> State:
        selectors = [selector.state_dict() for selector in self.selectors]
        return super().state_dict() | self.deployment.state_dict() | {"selectors": selectors}

    @torch.no_grad()
    def load_state_dict(self, state: State) -> None:
        for selector, own in zip(self.selectors, state["selectors"], strict=True):
            selector.load_state_dict(selector.state_dict() | own)
        if "belief" in state:
            super().load_state_dict(state)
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
