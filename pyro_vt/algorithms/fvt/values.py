"""The belief about values: a Gibbs posterior, fitted by one `SVI.step` for each update."""

from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_vt.algorithms.fvt.advice import Advice, Advisers
from pyro_vt.algorithms.fvt.evaluation import ValueIteration
from pyro_vt.algorithms.fvt.features import Basis, CorrectedBasis, Inputs, JointBasis
from pyro_vt.algorithms.fvt.natural import (
    Gram,
    NaturalGradient,
    covariance_root,
    regression_in,
)
from pyro_vt.algorithms.fvt.settings import FVTSettings
from pyro_vt.algorithms.fvt.stages import Stages, share
from pyro_vt.algorithms.fvt.window import Window
from pyro_vt.algorithms.inference import Blocks, Inference, custom_prior
from pyro_vt.algorithms.optim import AdamSGD
from pyro_vt.core.learner import Steps
from pyro_vt.core.replay import Replay
from pyro_vt.core.runtime import TorchStreams
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State, copied
from pyro_vt.guides import SITE, RegressionGuide
from pyro_vt.models import CorrectedQ, FunctionSpaceModel, Segment, trust_prior, value_of
from pyro_vt.models.function_space import CORRECTION_SCALE

PIECE = 512
"""Transitions whose inputs are computed at once."""
SPREAD_DOUBT = 16.0
"""The weight of the sources' disagreement in the estimate of the spread, in fitted degrees of freedom."""
FACTOR_LR = 2e-3
"""The step size on a Gaussian guide's covariance factor, a fifth of the largest that is stable."""
CARRIED = 16
"""Draws by which the doubt in later states' values is carried back to earlier ones'."""


class ValueBelief:
    """The Q-function, its model and guide, and the transitions that they are fitted to.

    Attributes:
        conjugate: Whether updates have a closed form. Otherwise Adam follows the ELBO's gradient.
        size: The root mean square of the sources' state values, by run.
    """

    @torch.no_grad()
    def __init__(self, advisers: Advisers, settings: FVTSettings, replay: Replay, members: Array) -> None:
        setup = advisers.setup
        self.advisers, self.settings, self.replay = advisers, settings, replay
        self.noise = TorchStreams(setup.seeds, "weights", setup.device)
        self.basis: Basis = (CorrectedBasis if advisers.greedy.any() else JointBasis)(advisers, settings)
        self.q, self.tensor = self.basis.q, self.basis.tensor
        shared = {name: getattr(settings, name) for name in ("lam", "kappa", "criterion", "trace_decay")}
        ones = self.tensor(np.ones(setup.runs))
        self.model = FunctionSpaceModel(self.q, None, ones, ones.clone(), setup.gamma, **shared)
        self.conjugate = False
        self._optimal: tuple[Tensor, Tensor] | None = None

        steps = replay.example_steps()
        advice, sources = self.ask(steps.obs, None), np.ones((setup.runs, len(advisers.greedy)))
        self._rescale(advice, sources, 0 * sources, np.ones(setup.runs))
        now, options = self.basis.inputs(steps.obs, advice, sources)
        taken, head, option = self.basis.taken(now, options, steps.action, advice.values)
        example = Window(inputs := _in_order(taken, now))
        example.add(steps, inputs, head, option, np.zeros(1, int), logged=False)
        self.new_window = partial(Window, inputs)
        self.window = self.new_window()

        self._prior = self.model.prior = self._trust_prior(members, np.ones(members.shape[:2]))
        if isinstance(settings.prior, str) and ":" not in settings.prior:
            raise ValueError(
                f"fvt takes a distribution or Pyro code as its prior, not {settings.prior!r}. "
                "The named priors are for the method 1-mgvt and its kin."
            )
        if settings.prior is not None:
            trusts = self.basis.trusts(np.eye(sources.shape[1] + 1)[self.basis.own])
            points = torch.nn.functional.pad(self.tensor(trusts), (0, self.q.size - self.q.bases))
            self.model.prior = custom_prior(
                settings.prior, points, settings.prior_options, self.noise.generators[0]
            )
        self.inference = Inference(
            self.model,
            example.at(self.q.length.new_zeros(setup.runs, self.q.size)),
            self.noise.generators,
            settings,
            self._optimiser,
            exact=self._exact,
        )
        self.conjugate = isinstance(self.inference.guide, RegressionGuide)

    def _exact(self, sites: Mapping[str, Any]) -> Any:
        """Give the exact guide, if the trace of the model as the user has edited it allows one."""
        if regression_in(sites) is None or sites[SITE]["fn"] is not self._prior:
            return None
        return RegressionGuide, {"bases": self.q.bases, "heads": self.q.heads}

    def _optimiser(self, guide: Any) -> Any:
        if isinstance(guide, RegressionGuide):
            return NaturalGradient(guide)
        return AdamSGD(guide, lr=self.settings.lr, factor_lr=FACTOR_LR, min_scale=1e-5)

    def ask(self, obs: Array, allowed: Array | None, known: Mapping[int, Array] | None = None) -> Advice:
        """Ask the sources about packed `obs` ``(runs, n, size)``."""
        return self.advisers.ask(obs, allowed, self.basis.hidden, known)

    def _trust_prior(self, members: Array, shares: Array) -> Distribution:
        arrays = self.basis.trusts(members), np.log(np.maximum(shares, 1e-30))
        trusts, log_shares = (self.tensor(x if len(x) > 1 else x[0]) for x in arrays)
        return trust_prior(trusts, log_shares, self.q.size - self.q.bases)

    def follow(self, members: Array, shares: Array, component: Array) -> None:
        """Give the prior new components, unless the user has replaced it.

        Args:
            members: The blends of sources, ``(runs, components, sources + 1)``.
            shares: Their probabilities.
            component: The one in each run whose values the targets follow.
        """
        before, self._prior, self._optimal = self._prior, self._trust_prior(members, shares), None
        for model in (self.model, self.inference.model):  # An edit may have made a copy.
            if isinstance(model, FunctionSpaceModel) and model.prior is before:
                model.prior = self._prior
        if self.conjugate:
            self.inference.guide.follow(self._prior)
            self.inference.guide.fitted.copy_(torch.as_tensor(component))

    def mean(self) -> Tensor:
        """Return the mean weights of the component that the targets follow, ``(runs, size)``."""
        if self.conjugate:
            return self.inference.guide.means(self.inference.guide.fitted.unsqueeze(-1))[:, 0].detach()
        return self.inference.mean()

    def deviation(self, run: int) -> Tensor:
        """Draw one run's deviation from that mean, as though the prior were one action gap wide."""
        if self.conjugate:
            noise = self.q.length.new_empty(1, 1, self.q.size - self.q.bases)
            noise = noise.normal_(generator=self.noise.generators[run])
            deviation = self.inference.guide.deviations(noise, slice(run, run + 1))[0, 0]
            deviation = torch.nn.functional.pad(deviation, (self.q.bases, 0))
        else:
            deviation = self.inference.sample(1)[0, run] - self.mean()[run]
        return deviation * (self.model.gap / self.model.spread)[run]

    def add(
        self,
        steps: Steps,
        now: tuple[Inputs, Array | None],
        later: Inputs,
        worth: Array,
        slots: Array,
        *,
        logged: bool = False,
        window: Window | None = None,
    ) -> None:
        """Store transitions ``(runs, n)``, given their inputs and each source's value of the actions."""
        taken, head, option = self.basis.taken(*now, steps.action, worth)
        steps = steps if now[1] is None else steps._replace(next_allowed=None)  # Options are all allowed.
        (self.window if window is None else window).add(
            steps, _in_order(taken, later), head, option, slots, logged=logged
        )

    def batch(self, older: int | None = None) -> Segment:
        """Return the newest transitions and the next so many older ones, or all, holding the `mean`."""
        return self.window.at(self.mean()) if older is None else self.window.due(self.mean(), older)

    def update(self, batch: Segment) -> None:
        """Take one `SVI.step`."""
        self.inference.optim.loss_scale = self.model.lam / len(self.window)
        # The closed form needs no gradient. A user's code may keep what it makes, unlike ours.
        ours = self.conjugate and self.settings.model is None
        with torch.inference_mode() if ours else torch.set_grad_enabled(not self.conjugate):
            self.inference.step(batch)
        self._optimal = None

    def visited(self, most: int) -> Steps:
        """Return evenly spaced transitions of the window."""
        rows = np.unique(np.linspace(0, len(self.window) - 1, most).astype(int))
        return self.replay.steps(np.array(self.window.slots)[rows])

    def forget(self) -> None:
        """Drop the rows that have left the window, or the replay."""
        left = self.window.forget(min(self.settings.window, self.settings.replay_size))
        if left is not None and self.conjugate:
            optim = self.inference.optim
            optim.targets = optim.targets[:, left[left < optim.targets.shape[1]]]

    def measure(
        self, advice: Advice, scale: Array, offset: Array, reward: Array, *, distil: bool
    ) -> tuple[State, Array]:
        """Fit the features and scales to visited states, but leave them to `refitting` to take into use.

        Args:
            advice: The sources' at those states.
            scale: Converts each source's values to the target's units, ``(runs, sources)``.
            offset: Is then added.
            reward: The typical size of a reward, by run.
            distil: Also teach the network the targets' excess over the sources that they follow.

        Returns:
            The arguments of `refitting`, and how unusual each of the states is, so that a place where the
            agent lingered can count once.
        """
        given: State = {"rows": len(self.window), "lessons": None}
        if distil and self.conjugate and isinstance(self.basis, CorrectedBasis):
            batch, trust = self.batch(), self.mean()[:, None, : self.q.bases - 1]
            wanted = self.inference.optim.targets - (batch.bases[..., :-1] * trust).sum(-1)
            given["lessons"] = [wanted, self.basis.lessons(len(self.window), self.noise.generators)]
        before = copied(self._measures())
        features = self._rescale(advice, scale, offset, reward)
        given["measures"] = copied(self._measures())
        self._adopt(before)
        novelty = 1 / (features @ features.mT).clamp_min(0).pow(4).sum(-1).clamp_min(0.1)
        return given, novelty.cpu().numpy()

    def refitting(self, rows: int, lessons: list[Array] | None, measures: State) -> Stages:
        """Describe the window anew by what `measure` found, and in the last stage solve for all of it."""
        described, gram = [], Gram()
        if isinstance(self.basis, CorrectedBasis):
            if lessons is not None:
                wanted, batches = (torch.tensor(x, device=self.q.length.device) for x in lessons)
                weights = yield from self.basis.distilling(self.batch(), wanted, batches)
                measures = measures | {"basis": measures["basis"] | copied({"network_weights": weights})}
            basis = copy(self.basis)
            basis.q = copy(basis.q)
            basis.load_state_dict(measures["basis"])
            for piece in _pieces(0, rows):
                yield share(piece.stop - piece.start, 2 * PIECE)
                described.append((piece, inputs := self._described(basis, piece)))
                if self.conjugate and self.settings.model is None:  # An edit may regress on other features.
                    gram.add(inputs[0], self.batch().head[:, piece])
        yield share(rows, 2 * PIECE)
        self._adopt(measures)
        if isinstance(self.basis, CorrectedBasis):
            described += [(x, self._described(self.basis, x)) for x in _pieces(rows, len(self.window))]
        for piece, inputs in described:
            self.window.rewrite(piece, inputs)
        if self.conjugate:
            self.inference.optim.afresh = gram
            self.update(self.batch())

    def _described(self, basis: CorrectedBasis, rows: slice) -> list[Tensor]:
        steps = self.replay.steps(np.array(self.window.slots[rows]))
        encoded = (self.tensor(self.advisers.spaces.encode(obs)) for obs in (steps.obs, steps.next_obs))
        now, later = (basis.q.inputs(x, *basis.q.hidden(x)) for x in encoded)
        return _in_order(basis.taken(now, None, steps.action, steps.reward)[0], later)

    def _measures(self) -> State:
        scales = {"gap": self.model.gap, "spread": self.model.spread, "size": self.size}
        return scales | {"basis": self.basis.state_dict()}

    def _adopt(self, measures: State) -> None:
        self.basis.load_state_dict(measures["basis"])
        self.model.gap.copy_(self.tensor(measures["gap"]))
        self.model.spread.copy_(self.tensor(measures["spread"]))
        self.size, self._optimal = measures["size"], None

    def _rescale(self, advice: Advice, scale: Array, offset: Array, reward: Array) -> Tensor:
        """Measure the sources, and infer the spread from their disagreement and the correction so far."""
        own = self.basis.own
        values = (advice.values * scale[:, None] + offset[:, None])[..., own]
        self.size = np.sqrt(np.square(values).mean((1, 2)))
        if advice.learned is None:
            gap, apart = reward, values.var(2).mean(1) + values.var(1).mean(1)
            apart = np.maximum(apart, reward**2 / max(1 - self.model.gamma, 1e-2))
        else:
            possible = self.advisers.possible(advice)[:, :, own].min(2, keepdims=True)
            each = np.where(possible, advice.outputs[:, :, own] * scale[:, None, own, None], 0)
            count = np.maximum(possible.sum(-1), 1)
            best = np.where(possible, each, each.min(-1, keepdims=True)).max(-1)
            gap = (best - each.sum(-1) / count).mean((1, 2))
            apart = ((each + offset[:, None, own, None]).var(2) * possible[:, :, 0]).sum(-1)
            apart = (apart / count[..., 0]).mean(1)
        flat = gap <= 1e-5 * self.size  # Sources that prefer no action say nothing of how much one matters.
        gap = np.nan_to_num(np.where(flat, np.maximum(reward, 1e-5 * self.size), gap)).clip(1e-15, 1e15)
        square, dof = np.zeros(len(gap)), np.zeros(len(gap))
        if self.conjugate:
            guide = self.inference.guide
            square = (
                (self.mean()[:, self.q.bases :] * self.q.length[:, 0]).double().square().sum(-1).cpu().numpy()
            )
            dof = (self.q.size - self.q.bases - guide.trace / guide.scale**2).clamp_min(0).cpu().numpy()
        # The target differs from one source by twice the variance that each has about their mean.
        spread = np.sqrt((SPREAD_DOUBT * np.maximum(2 * apart, gap**2) + square) / (SPREAD_DOUBT + dof))
        self.model.gap.copy_(self.tensor(gap))
        self.model.spread.copy_(self.tensor(np.nan_to_num(spread).clip(1e-15, 1e15)))
        self.q.length = self.model.spread.view(-1, 1, 1) / CORRECTION_SCALE
        return self.basis.refit(advice, scale, offset)

    def sample(self, count: int) -> Tensor:
        """Draw weights ``(count, runs, size)`` without moving the learner's streams."""
        return self.inference.sample(count, self._inspection())

    def _inspection(self, purpose: str = "inspection") -> list[torch.Generator]:
        return TorchStreams(self.advisers.setup.seeds, purpose, self.advisers.setup.device).generators

    def iteration(self) -> ValueIteration:
        """Prepare value iteration on the transitions that the guide has taken in."""
        batch = self.batch()
        if self.conjugate and (known := self.inference.optim.targets.shape[1]) < batch.total:
            batch = self.window.at(batch.held, np.arange(known))
        regression = self.model.regression(batch)
        root = (
            self.inference.guide.root
            if self.conjugate
            else covariance_root(regression, self.q.heads, CORRECTION_SCALE, Gram())[0]
        )
        # The guide's own targets may lag behind. But an edit may have changed them, and must not be undone.
        targets = (
            self.inference.optim.targets
            if self.conjugate and self.settings.model is None
            else regression.targets
        )
        return ValueIteration(self.model, batch, root, targets)

    @torch.no_grad()
    def optimal(self, weights: Tensor) -> Tensor:
        """Turn draws of the weights into draws of the optimal values' weights."""
        if not len(self.window):
            return weights
        if self._optimal is None:
            iteration = self.iteration()
            draws = self.inference.sample(CARRIED, self._inspection("carried draws"))
            self._optimal = iteration.shift, iteration.carried(draws)
        shift, carried = self._optimal
        mix = [
            torch.randn(len(weights), CARRIED, generator=g, device=shift.device)
            for g in self._inspection("carried")
        ]
        # Centred, so that a single set of weights, such as a mean, is only shifted.
        return (
            weights
            + shift
            + torch.einsum("rdk,krs->drs", torch.stack([x - x.mean(0) for x in mix]), carried) / CARRIED**0.5
        )

    def q_draws(self, weights: Tensor, obs: Array, actions: Array | None, trust: Array) -> Tensor:
        """Give the optimal values under each draw: of `actions`, of every Discrete one, or the sources'."""
        weights, basis = self.optimal(weights), self.basis
        advice = self.ask(obs, None)
        if not isinstance(basis, JointBasis):
            values = basis.q.combine(weights, *basis.inputs(obs, advice, trust)[0])
            return (
                values
                if actions is None
                else value_of(values, torch.as_tensor(actions, device=values.device))
            )
        options = advice.actions if actions is None else actions[:, :, None]
        if actions is None and not self.advisers.codec.shape:
            options = np.tile(np.arange(self.advisers.spaces.actions), (*obs.shape[:2], 1))
        values = basis.q.combine(weights, *basis.of_actions(obs, advice, options))
        return values if actions is None else values[..., 0]

    def blocks(self) -> Blocks:
        """Name the blocks of weights and their axes."""
        q, names = self.q, [self.advisers.setup.sources[0].names[i] for i in self.basis.own]
        if not isinstance(q, CorrectedQ):
            return {"trust": {"base": names}, "correction": {"feature": q.width}}
        bases = [*names, "(state value)", "(network)"]
        return {"trust": {"base": bases}, "correction": {"action": q.heads, "feature": q.width}}

    def state_dict(self) -> State:
        """Return the features, the window and the guide."""
        parts = {name: getattr(self, name).state_dict() for name in ("noise", "window", "inference")}
        return parts | self._measures() | {"terms": self.inference.elbo.terms}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`. The prior must then be made to `follow` again."""
        for name in ("noise", "window", "inference"):
            getattr(self, name).load_state_dict(state[name])
        self._adopt(state)
        self.inference.elbo.terms = {name: self.tensor(term) for name, term in state["terms"].items()}


def _pieces(start: int, stop: int) -> list[slice]:
    return [slice(first, min(first + PIECE, stop)) for first in range(start, stop, PIECE)]


def _in_order(taken: Inputs, later: Inputs) -> list[Tensor]:
    """List a transition's inputs as a `Window` takes them."""
    return [taken[1], taken[0], later[1], later[0]]
