"""The belief about dynamics: `DynamicsModel` fitted to one run's transitions, and its measured errors."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyro_vt.algorithms.fvt.simulator import Reward, Simulator, inputs_of, is_one_hot
from pyro_vt.algorithms.fvt.sparse import POINTS, Functions, Inducing, opposed, spread_out
from pyro_vt.algorithms.fvt.stages import LEAST_SHARE, Stages, share
from pyro_vt.algorithms.optim import Adam
from pyro_vt.core.learner import Steps
from pyro_vt.core.replay import Replay
from pyro_vt.core.seeds import Seed
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import State
from pyro_vt.models import DynamicsModel, Outcomes
from pyro_vt.models.dynamics import SCALES

MOST_INPUTS = 64
"""Larger observations, such as images, get no model."""
DRAWS = 32
"""Draws that a `Simulator` holds besides the mean."""
BATCH, STEP_SIZE, STEEPEST = 128, 0.3, 5.0
"""Adam's work on the scales: the transitions in a step, its step size, and where gradients are clipped."""
ENOUGH = 60
"""Steps that fit the scales from their prior."""
PIECE = 256
"""Transitions whose features are computed at once."""
SAMPLE = 2_048
"""The most transitions from which outliers and terminations are learned."""
KEPT = 256
"""Transitions from which noise and limits are drawn."""
BEYOND = 4.0, 0.25
"""How far outside the range seen an observation and a reward are imagined, in widths of that range."""
OUTLIER, USUAL = 4.0, 0.95
"""A change in the observation gets less weight if its error is so many times that quantile of them all."""
SURE = 0.05
"""That is only where the model's doubt was below this share of the changes' standard deviation."""
BELIEVED = 0.5
"""A predicted observation is believed while its squared error is below this share of the variance."""


class Accuracy(NamedTuple):
    """How the model's mean did along real stretches of steps, given their actions.

    Attributes:
        horizon: The steps for which its observations can be believed.
        error: That of the return over the horizon, with the value at its end, as a standard deviation. It
            comes from the mean absolute error, since an unstable plant throws a few stretches far off.
        bias: The mean error of a reward.
        value_error: The standard deviation of the real such return about the value at its start.
    """

    horizon: int
    error: float
    bias: float
    value_error: float


def can_model(spaces: Spaces) -> bool:
    """Say whether a task's observations and actions are few enough numbers."""
    return max(spaces.inputs, spaces.action_codec.example.size) <= MOST_INPUTS and not spaces.pixels.any()


def experience(replay: Replay, run: int, latest: int) -> Steps:
    """Return the logs' transitions, and then so many of a run's own."""
    return replay.steps(np.append(replay.logged_slots, replay.latest(latest)), run).take(0)


def ages(steps: Steps) -> Array:
    """Count the steps that come before each of some transitions ``(n,)`` in its unbroken stretch."""
    over = steps.terminated | steps.truncated
    begins = np.append(True, over[:-1] | (steps.next_obs[:-1] != steps.obs[1:]).any(-1))
    rows = np.arange(len(begins))
    return rows - np.maximum.accumulate(rows * begins)


def time_limit(steps: Steps) -> int | None:
    """Find the length at which episodes terminate in any state, if several have and none was longer.

    Episodes that reach a goal can be equally long by chance. But then as many end a little sooner, or the
    goal pays what no other step does.
    """
    age, ends = ages(steps), steps.terminated
    last = age == age.max()
    if last.sum() < 2 or not ends[last].all():
        return None
    if ends.all():
        return 1
    usual, sooner = steps.reward[~ends], ends & ~last & (age >= 0.9 * age.max() - 1)
    pays = abs(steps.reward[last].mean() - usual.mean()) > 2 * np.ptp(usual)
    return None if pays or 2 * sooner.sum() >= last.sum() else int(age.max()) + 1


class DynamicsBelief:
    """The posterior of one run's `DynamicsModel`: its scales at their mode, and sparse processes given them.

    Attributes:
        simulator: Draws from it, once it is `fitted`.
        kept: Some of the transitions that it was fitted to.
        limit: See `time_limit`.
    """

    _ARRAYS = ("_inputs", "_outputs", "_seen")
    simulator: Simulator
    kept: Steps

    def __init__(self, spaces: Spaces, seed: Seed, reward: Reward | None) -> None:
        self.spaces, self.reward, self.rng, self.fitted = spaces, reward, seed.rng("dynamics"), False
        codec, (low, high, categorical) = spaces.action_codec, spaces.entries
        states = np.where(categorical, high - low + 1, 1).astype(int).tolist()
        causes = states + [1] * codec.example.size + [codec.width] * is_one_hot(spaces)
        groups = np.repeat(np.arange(len(causes + states)), causes + states)
        self.model = DynamicsModel(torch.from_numpy(groups), sum(causes), spaces.size + 1)
        shapes = self.model.shapes()
        first = [torch.full(shapes[name], mean, dtype=torch.float64) for name, (mean, _) in SCALES.items()]
        self._widths, self._log_scales = [shape[1] for shape in shapes.values()], torch.cat(first, -1)
        self._adam = Adam(self._log_scales, STEP_SIZE)

    def scales(self, log_scales: Tensor | None = None) -> dict[str, Tensor]:
        """Give the values of the model's sites for the scales."""
        values = (self._log_scales if log_scales is None else log_scales).exp()
        return dict(zip(SCALES, values.split(self._widths, -1), strict=True))

    def _raw(self, steps: Steps) -> tuple[Array, Array]:
        causes = inputs_of(self.spaces, steps.obs, steps.action)
        reward = steps.reward - self._bonus * steps.terminated
        return (
            np.hstack([causes, self.spaces.encode(steps.next_obs)], dtype=float),
            np.hstack([steps.next_obs - steps.obs, reward[:, None]], dtype=float),
        )

    def batch(self, steps: Steps) -> Outcomes:
        """Standardise transitions ``(n,)`` for the model."""
        inputs, outputs = self._raw(steps)
        inputs, outputs = (inputs - self._inputs[0]) / self._inputs[1], (outputs - self._outputs[0]).T
        parts = inputs, outputs / self._outputs[1, :, None], steps.terminated.astype(float)
        return Outcomes(*map(torch.from_numpy, parts))

    @property
    def noise(self) -> Array:
        """The standard deviation of each output about its mean, in its own units."""
        return self.model.noise(self.scales())[:, 0].numpy() * self._outputs[1]

    def _some(self, steps: Steps, count: int) -> Steps:
        return steps.take(np.sort(self.rng.permutation(len(steps.reward))[:count]))

    def fitting(self, steps: Steps, updates: int | None = None) -> Stages:
        """Fit the model afresh to transitions ``(n,)``, with so many of Adam's steps or else enough."""
        count = len(steps.reward)
        updates = min(count // 4, ENOUGH) if updates is None else updates
        yield LEAST_SHARE
        self.limit = time_limit(steps)
        if self.limit is not None:
            steps = steps._replace(terminated=steps.terminated & (ages(steps) + 1 < self.limit))
        self._standardise(steps)
        for update in range(updates):
            yield share(min(count, BATCH), 2 * BATCH)
            self._adam.lr = STEP_SIZE * min(2 * (1 - update / updates), 1)
            self._climb(self.batch(self._some(steps, BATCH)))
        yield share(count, SAMPLE)
        inputs = self.batch(self._some(steps, 4 * POINTS)).inputs
        self._inducing = Inducing(self.model.kernel(self.scales()), inputs[spread_out(inputs.numpy())])
        self._gram = inputs.new_zeros(self.model.outputs, self._inducing.size, self._inducing.size + 1)
        self._ending = self._fit_ending(steps) if steps.terminated.any() else None
        self._seen = np.outer([np.inf, -np.inf], np.ones(self.model.outputs))
        self.kept, self.fitted = self._some(steps, KEPT), True
        # A first fit finds the outliers. Where it has seen them all, each is judged with itself left out.
        for piece in _pieces(self._some(steps, SAMPLE)):
            yield share(len(piece.reward), 2 * PIECE)
            self._count(piece, None)
        first, self._gram = self._posterior(), torch.zeros_like(self._gram)
        for piece in _pieces(steps):
            yield share(len(piece.reward), 2 * PIECE)
            self._count(piece, first, seen=count <= SAMPLE)
        yield LEAST_SHARE
        self._draw()

    def _standardise(self, steps: Steps) -> None:
        ends, states = steps.terminated, self.spaces.inputs
        usual = steps.reward[~ends].mean(dtype=float) if not ends.all() else 0.0
        self._bonus = float(steps.reward[ends].mean(dtype=float) - usual) if ends.any() else 0.0
        inputs, outputs = self._raw(steps)
        # Actions and categories keep the scale of their whole range, however little they have varied.
        spread, varied = np.ones(inputs.shape[1]), np.vstack([inputs[:, :states], inputs[:, -states:]]).std(0)
        numbers = np.bincount(self.model.groups)[self.model.groups[:states]] == 1
        spread[:states] = spread[-states:] = np.where(numbers & (varied > 0), varied, 1)
        self._inputs = np.stack([inputs.mean(0), spread])
        self._outputs = np.stack([outputs.mean(0), outputs.std(0) + 1e-6 * abs(outputs).max(0) + 1e-30])

    def _climb(self, batch: Outcomes) -> None:
        """Take one step toward the mode of the scales' logarithms, by the density of the model's trace."""
        with pyro.validation_enabled(False):
            trace = poutine.trace(poutine.condition(self.model.outcomes, self.scales())).get_trace(batch)
        precision = torch.cholesky_inverse(trace.nodes["outcomes"]["fn"].base_dist.scale_tril)
        left_out = 1 / precision.diagonal(0, 1, 2)  # The variance of each outcome, given all the others.
        batch = batch._replace(
            stray=_stray(
                left_out * (precision @ batch.outputs[..., None])[..., 0],
                left_out,
                self.model.noise(self.scales()).square(),
            )
        )
        with torch.enable_grad(), pyro.validation_enabled(False):
            log_scales = self._log_scales.clone().requires_grad_()
            given = poutine.condition(self.model.outcomes, self.scales(log_scales))
            density = poutine.trace(given).get_trace(batch).log_prob_sum() + log_scales.sum()
            self._adam.step(torch.autograd.grad(-density, log_scales)[0].clamp(-STEEPEST, STEEPEST))
        self._log_scales.clamp_(-9, 5)

    def _fit_ending(self, steps: Steps) -> Functions:
        """Find the mode of the log odds of termination by Newton's method, with ordinary rows thinned."""
        rows, ends = np.arange(len(steps.reward)), np.flatnonzero(steps.terminated)
        kept = ends[-SAMPLE // 8 :]
        near = np.isin(rows, kept - np.arange(3)[:, None])
        chosen = near | (self.rng.random(len(rows)) < SAMPLE / len(rows))
        counts = torch.from_numpy(np.where(near[chosen], 1, max(len(rows) / SAMPLE, 1)))
        batch, causes = self.batch(steps.take(chosen)), self.model.causes
        arrivals = batch.inputs[:, causes:]
        points = torch.cat([arrivals[:: len(arrivals) // KEPT + 1], arrivals[batch.terminated > 0][-KEPT:]])
        inducing = Inducing(self.model.ending_kernel(points), points[spread_out(points.numpy(), POINTS // 2)])
        features = inducing.features(arrivals)[0][0]
        weights, prior = torch.zeros_like(features[0]), torch.eye(inducing.size)
        for _ in range(12):
            chance = (features @ weights).sigmoid()
            curvature = (features.T * (counts * chance * (1 - chance))) @ features + prior
            weights += torch.linalg.solve(
                curvature, (counts * (batch.terminated - chance)) @ features - weights
            )
        return inducing.functions(weights[None, :, None], self._inputs[:, causes:], np.array([[0.0], [1.0]]))

    def contradicted(self, steps: Steps) -> float:
        """Give the share of some transitions that are outliers where the model is sure."""
        return self._judged(self.batch(steps), self._posterior())[2] / len(steps.reward)

    def add(self, steps: Steps) -> float:
        """Condition on further transitions, at a cost that does not grow with those before.

        Returns:
            The share of them that `contradicted` it.
        """
        judge = self._posterior()
        contradicted = sum(self._count(piece, judge) for piece in _pieces(steps))
        self._draw()
        return contradicted / len(steps.reward)

    def _posterior(self) -> tuple[Tensor, Tensor]:
        """Give the Cholesky factor of the weights' precision, and their mean times its transpose."""
        gram, moments = self._gram[..., :-1], self._gram[..., -1:]
        root = torch.linalg.cholesky(gram + (1 + 1e-13 * gram.diagonal(0, 1, 2)).diag_embed())
        return root, torch.linalg.solve_triangular(root, moments, upper=False)

    def _judged(
        self, batch: Outcomes, judge: tuple[Tensor, Tensor] | None, *, seen: bool = False
    ) -> tuple[Tensor, Tensor, int]:
        """Give the features and variances of transitions, and how many contradict a `_posterior`.

        That has `seen` them or not, and judges which stray.
        """
        features, left = self._inducing.features(batch.inputs)
        variance = self.model.noise(self.scales()).square() + left
        if judge is None:
            return features, variance, 0
        whitened = torch.linalg.solve_triangular(judge[0], features.mT, upper=False)
        errors, doubt = batch.outputs - (judge[1].mT @ whitened)[:, 0], whitened.square().sum(1)
        others = (1 - doubt / variance).clamp_min(1e-9)
        errors, claimed = (errors / others, variance / others) if seen else (errors, variance + doubt)
        stray = _stray(errors, claimed, variance - left)
        contradicted = (stray > 0) & (doubt + left < 2 * (variance - left))
        return features, variance + stray, int(contradicted.any(0).sum())

    def _count(self, steps: Steps, judge: tuple[Tensor, Tensor] | None, *, seen: bool = False) -> int:
        """Add transitions to the sums, as they are `_judged`."""
        features, variance, contradicted = self._judged(batch := self.batch(steps), judge, seen=seen)
        self._gram.baddbmm_(
            (features / variance[..., None]).mT, torch.cat([features, batch.outputs[..., None]], -1)
        )
        reward = self._raw(steps)[1][:, -1:]
        values = np.vstack([np.hstack([obs, reward]) for obs in (steps.obs, steps.next_obs)])
        self._seen = np.stack(
            [np.minimum(self._seen[0], values.min(0)), np.maximum(self._seen[1], values.max(0))]
        )
        return contradicted

    def _draw(self) -> None:
        """Draw a `Simulator` from the posterior."""
        (root, whitened), kept = self._posterior(), self.kept
        noise = torch.from_numpy(opposed(self.rng, root.shape[:2], 1 + DRAWS))
        weights = torch.linalg.solve_triangular(root.mT, whitened + noise, upper=True)
        outcome = self._inducing.functions(weights, self._inputs, self._outputs, self.rng)
        change = outcome.part(slice(-1), self.model.causes)
        predicted = change.take([0])(inputs_of(self.spaces, kept.obs, kept.action)[None])[0]
        residuals = kept.next_obs - kept.obs - predicted
        residuals *= abs(residuals) <= OUTLIER * np.quantile(abs(residuals), USUAL, axis=0)
        self.simulator = Simulator(
            self.spaces,
            self.reward,
            change,
            outcome.part(slice(-1, None), len(self.model.groups)),
            self._ending,
            self._bonus,
            (residuals - residuals.mean(0)).astype(np.float32),
            self._bounds(),
            _circles(kept.next_obs),
            kept.obs,
            kept.allowed,
        )

    def _bounds(self) -> Array:
        """Keep imagination near the data, and within the space's bounds unless the task oversteps them."""
        (least, most), (low, high, _) = self._seen, self.spaces.entries
        beyond = (most - least) * np.repeat(BEYOND, [self.spaces.size, 1])
        low = np.maximum(np.append(low, -np.inf), least - beyond)
        high = np.minimum(np.append(high, np.inf), most + beyond)
        return np.stack([np.minimum(low, least), np.maximum(high, most)]).astype(np.float32)

    def accuracy(
        self,
        mean: Simulator,
        steps: Steps,
        most: int,
        value: Callable[[Array], Array],
        gamma: float,
        stretches: int,
    ) -> Accuracy:
        """Replay stretches of up to `most` transitions ``(n,)`` in a `mean`, and `value` where they end."""
        age, count = ages(steps), len(steps.reward)
        starts = np.arange(0, count, -(-count // stretches))
        rows = np.minimum(starts + np.arange(most)[:, None], count - 1)
        # A stretch that reaches the end of its episode stays there.
        going = np.minimum.accumulate(age[rows] == age[starts] + np.arange(most)[:, None])
        rollout = mean.roll_out(
            lambda _, step: steps.action[rows[step]][None], steps.obs[starts], np.zeros(most, np.float32)
        )
        last = going.cumsum(0) - 1, np.arange(len(starts))
        imagined, real = rollout.obs[1:, 0][last], steps.next_obs[rows][last]
        strayed = np.square(imagined - real).mean(1) / (self.kept.next_obs.var(0) + 1e-30)
        horizon = int(np.append(strayed.clip(max=1).mean(1) < BELIEVED, False).argmin())
        if steps.terminated.all():  # No second step has ever followed, so there is nothing to look through.
            horizon = min(horizon, 1)
        missed = ((rollout.reward[:, 0] * rollout.alive[:-1, 0] - steps.reward[rows]) * going).cumsum(0)
        end = max(horizon - 1, 0)
        goes_on = rollout.alive[1:, 0][last][end], ~steps.terminated[rows][last][end]
        error = missed[end] + goes_on[0] * value(imagined[end]) - (later := goes_on[1] * value(real[end]))
        discounts, first = gamma ** np.arange(end + 1)[:, None] * going[: end + 1], value(steps.obs[starts])
        earned = (discounts * steps.reward[rows[: end + 1]]).sum(0)
        advantage = earned + gamma ** going[: end + 1].sum(0) * later - first
        figures = np.nan_to_num(
            [
                abs(error).mean() * (np.pi / 2) ** 0.5,
                missed[-1].sum() / going.sum(),
                advantage.std() * bool(np.ptp(first)),
            ]
        )
        return Accuracy(horizon, *figures.tolist())

    def carried(self) -> State:
        """Return the part of `state_dict` that the next fit goes on from."""
        return {
            "scales": self._log_scales,
            "adam": self._adam.state_dict(),
            "rng": self.rng.bit_generator.state,
        }

    def state_dict(self) -> State:
        """Return the scales, the sums over the transitions, and the draws."""
        state = self.carried()
        if not self.fitted:
            return state
        state |= {"points": self._inducing.points, "gram": self._gram, "limit": self.limit}
        arrays = {name[1:]: getattr(self, name) for name in self._ARRAYS}
        return state | arrays | {"kept": list(self.kept), "simulator": self.simulator.state_dict()}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self._log_scales.copy_(torch.as_tensor(state["scales"]))
        self._adam.load_state_dict(state["adam"])
        self.rng.bit_generator.state, self.fitted = state["rng"], "gram" in state
        if self.fitted:
            vars(self).update({name: state[name[1:]] for name in self._ARRAYS})
            self._inducing = Inducing(self.model.kernel(self.scales()), torch.tensor(state["points"]))
            self._gram, self.limit, self.kept = (
                torch.tensor(state["gram"]),
                state["limit"],
                Steps(*state["kept"]),
            )
            self.simulator = Simulator.from_state(state["simulator"], self.spaces, self.reward)
            self._ending, self._bonus = self.simulator.ending, self.simulator.bonus


def _pieces(steps: Steps) -> Iterator[Steps]:
    """Deal transitions into pieces, each of which is a fair sample when outliers are judged."""
    count = -(-len(steps.reward) // PIECE)
    return (steps.take(slice(first, None, count)) for first in range(count))


def _circles(obs: Array) -> Array:
    """Find the pairs of entries that move, and whose squares always add up to 1."""
    squares, varied = np.square(obs), np.array([len(np.unique(x)) > 4 for x in obs.T])
    found = abs(squares[:, :, None] + squares[:, None] - 1).max(0) < 1e-4
    return np.array(np.nonzero(np.triu(found & varied, 1)))


def _stray(errors: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    """Give the extra variance that explains each outlier among errors ``(outputs, n)``.

    Most of them must lie closer, or it is the model that is wrong. Where its `variance` was well above that
    of the `noise`, as for a new action, an error is news. So is a rare reward.
    """
    usual = (
        (errors.square() / variance).quantile(USUAL, 1, keepdim=True).clamp_min(1)
        if errors.shape[1] > 32
        else 1
    )
    stray = (errors.square() - OUTLIER**2 * usual * variance).clamp_min(0) * (variance - noise < SURE**2)
    stray[-1] = 0
    return stray
