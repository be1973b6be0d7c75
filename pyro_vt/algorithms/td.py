"""Epsilon-greedy TD learning of one Q-function: from scratch, or by fine-tuning the sources."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from pyro_vt.algorithms.optim import Adam
from pyro_vt.algorithms.q_learner import MOST_FIT_UPDATES, QLearner, QSettings, new_network, sources_of
from pyro_vt.core.actions import NO_ACTION
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.runtime import TorchStreams
from pyro_vt.core.seeds import Streams
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import (
    MLP,
    Batch,
    Criterion,
    Ensemble,
    Layers,
    QFunction,
    double_td_error,
    double_td_gradient,
    has_closed_form,
    mellow_td_error,
    mellow_td_gradient,
)


class TDSettings(QSettings):
    """Settings of the methods that keep no posterior.

    Attributes:
        start: ``"scratch"``, or ``"source"`` for one source chosen at random.
        target: ``"mellow"`` is the paper's residual-gradient TD error; ``"double"`` is Double DQN's.
        hidden: Widths of a new network's hidden layers; ``()`` for a linear function. By default the
            sources' architecture where they share a plain one, and otherwise two layers of 64.
        grid: Put this many radial features along each axis of a bounded observation.
        scale_inputs: Map bounded observations to [-1, 1] in a new network. The sources' architecture keeps
            its own scaling, unless `hidden` is given.
        kappa: Sharpness of the mellowmax.
        psi: Share of the gradient that flows through the mellow target.
        criterion: ``"discounted"``, or ``"average"`` for reward per unit of time.
        target_period: Updates between copies to Double DQN's frozen network.
        batch_size: Transitions in each update.
        updates: Updates after each step.
        train_every: Update only after every so many steps.
        warmup: Transitions to gather before the first update.
        lr: Adam's step size.
        epsilon_start: Probability of a random action at first.
        epsilon_end: The same after `explore_steps`.
        explore_steps: Steps over which it falls.
        ties: Which of equally good actions to take while learning: a ``"random"`` one, or the ``"first"``.
    """

    start: Literal["scratch", "source"] = "scratch"
    target: Literal["mellow", "double"] = "mellow"
    hidden: tuple[PositiveInt, ...] | None = None
    grid: int | None = Field(None, ge=2)
    scale_inputs: bool = True
    kappa: float = Field(100.0, gt=0)
    psi: float = Field(0.5, ge=0, le=1)
    criterion: Criterion = "discounted"
    target_period: int = Field(500, ge=1)
    batch_size: int = Field(50, ge=1, le=1_000_000)
    updates: int = Field(1, ge=0, le=1_000)
    train_every: int = Field(1, ge=1)
    warmup: int = Field(0, ge=0)
    lr: float = Field(1e-3, gt=0)
    epsilon_start: float = Field(1.0, ge=0, le=1)
    epsilon_end: float = Field(0.02, ge=0, le=1)
    explore_steps: int = Field(3_000, ge=1)
    ties: Literal["random", "first"] = "random"


class TDLearner(QLearner):
    """Minimises the squared TD error of one weight vector per run, by Adam."""

    settings_type: ClassVar[type[TDSettings]] = TDSettings
    parts: ClassVar[tuple[str, ...]] = ("replay", "exploration", "weights", "frozen", "adam")
    settings: TDSettings

    def __init__(self, setup: Setup, settings: TDSettings) -> None:
        super().__init__(setup, settings)
        starts = [self.starting_point(setup, settings, run) for run in range(setup.runs)]
        self.q = starts[0][0]
        self.network_size = self.q.size
        self.weights = torch.stack([weights for _, weights in starts]).to(setup.device).requires_grad_()
        self.frozen = self.weights.detach().clone()
        self.adam = Adam(self.weights, settings.lr)
        self.exploration = Streams(setup.seeds, "exploration")
        self._bellman: dict[str, Any] = {"gamma": setup.gamma, "criterion": settings.criterion}
        if settings.target == "mellow":
            self._bellman |= {"kappa": settings.kappa, "psi": settings.psi}
        self._errors: Tensor | None = None
        self._views: tuple[Layers, Layers] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": None}  # A copy of a view need not follow the copied weights.

    def _layers(self, q: MLP) -> tuple[Layers, Layers]:
        """Return views of the weights and of the frozen ones, which only ever change in place."""
        if self._views is None:
            self._views = q.layers(self.weights.detach().unsqueeze(1)), q.layers(self.frozen.unsqueeze(1))
        return self._views

    @staticmethod
    def starting_point(setup: Setup, settings: Any, run: int) -> tuple[QFunction, Tensor]:
        """Return a run's architecture and first weights."""
        seed = setup.seeds[run]
        if settings.start == "source":
            sources = sources_of(setup, run)
            source = sources[int(seed.rng("start").integers(len(sources)))].q_network
            return source.q, source.weights
        shapes = {source.q for source in setup.sources[run] or ()}
        q = shapes.pop() if len(shapes) == 1 and settings.hidden is None and settings.grid is None else None
        if not isinstance(q, MLP):
            q = new_network(setup.spaces, settings.hidden, settings.grid, scale_inputs=settings.scale_inputs)
        return q, q.initial(TorchStreams([seed], "initial").generators[0])

    @classmethod
    def can_batch(cls, setup: Setup, settings: Any) -> bool:
        return len({cls.starting_point(setup, settings, run)[0] for run in range(setup.runs)}) == 1

    def start_from(self, weights: Tensor) -> None:
        """Replace the weights, given shape ``(runs, size)`` or ``(size,)``."""
        self.weights.data.copy_(weights)
        self.frozen.copy_(weights)

    @property
    def epsilon(self) -> float:
        """The probability of a random action. A log may cover few actions, so it does not lower this."""
        settings = self.settings
        done = min(self.replay.lived / settings.explore_steps, 1.0)
        return settings.epsilon_start + done * (settings.epsilon_end - settings.epsilon_start)

    def acting_values(self, obs: Array) -> Array:
        """Give the values ``(runs, actions)`` of the weights in training, for packed `obs`."""
        q, inputs = self.q, self.encode(obs[:, None])
        with torch.inference_mode():
            if has_closed_form(q):
                return q.activations(self._layers(q)[0], q.features(inputs).mT)[-1].cpu().numpy()[..., 0]
        return q(self.weights.detach(), inputs)[:, 0].cpu().numpy()

    def act(self, obs: Array, allowed: Array | None) -> Array:
        draws = self.exploration.uniform(1 + self.setup.spaces.actions)
        exploring = draws[:, :1] < self.epsilon
        values = np.where(exploring, 0, self.acting_values(obs))
        if allowed is not None:
            values = np.where(allowed, values, -np.inf)
        # Exploring makes all actions tie, and those ties are always broken at random.
        priority = draws[:, 1:] if self.settings.ties == "random" else draws[:, 1:] * exploring
        most = values.max(-1, keepdims=True)
        chosen = np.where(values == most, priority, -1).argmax(-1)
        return np.where(np.isfinite(most[:, 0]), chosen, NO_ACTION)

    def observe(self, steps: Steps) -> None:
        self.replay.add(steps)
        if self.replay.total % self.settings.train_every == 0 and self.replay.total >= self.settings.warmup:
            for _ in range(self.settings.updates):
                self.update()

    def fit(self, log: Steps) -> None:
        self.replay.extend(log)
        for _ in range(min(len(log.reward) * self.settings.updates, MOST_FIT_UPDATES)):
            self.update()

    def update(self) -> None:
        """Take one gradient step on a fresh batch."""
        settings, batch = self.settings, self.replay.sample(self.settings.batch_size)
        if settings.target == "double" and self.adam.steps % settings.target_period == 0:
            self.frozen.copy_(self.weights.detach())
        closed_form = has_closed_form(self.q)
        with torch.inference_mode(closed_form):
            self._errors, gradient = (self._closed_form if closed_form else self._autograd)(batch)
            self.adam.step(gradient.mul_(2 / settings.batch_size))

    def _closed_form(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Give the errors ``(runs, n)``, and the gradient of half their sum of squares."""
        q = self.q
        assert has_closed_form(q)
        if self.settings.target == "double":
            return double_td_gradient(q, *self._layers(q), batch, **self._bellman)
        error, gradient = mellow_td_gradient(q, self.weights.unsqueeze(1), batch, **self._bellman)
        return error.squeeze(1), gradient.squeeze(1)

    @torch.enable_grad()
    def _autograd(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Do the same for any architecture."""
        if self.settings.target == "double":
            error = double_td_error(self.q, self.weights, self.frozen, batch, **self._bellman)
        else:
            error = mellow_td_error(self.q, self.weights, batch, **self._bellman)
        return error.detach(), torch.autograd.grad(error, self.weights, error.detach())[0]

    def values(self, obs: Tensor) -> Tensor:
        return self.q(self.weights.detach(), obs)

    def deployed(self, run: int) -> Source:
        return Source("learned", self.q, self.weights[run].detach().cpu().clone())

    def metrics(self) -> dict[str, Array]:
        if self._errors is None:
            return {}
        loss = self._errors.square().mean(-1).cpu().numpy()
        return {"td_loss": loss, "epsilon": np.full(self.setup.runs, self.epsilon)}

    def state_dict(self) -> State:
        return super().state_dict() | {"errors": self._errors}  # For the metrics, until the next update.

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._errors = None if state["errors"] is None else self.frozen.new_tensor(state["errors"])


class FineTuningSettings(TDSettings):
    """Settings of the methods that fine-tune the sources greedily. ``updates=0`` keeps them frozen."""

    start: Literal["source"] = "source"
    epsilon_start: float = Field(0.02, ge=0, le=1)


class MeanSettings(FineTuningSettings):
    """Settings of ``mean``."""

    updates: int = Field(2, ge=0, le=1_000)


def _together(sources: Iterable[Source], combine: Literal["mean", "max"]) -> tuple[QFunction, Tensor]:
    # In order of size, so that like architectures are neighbours and runs that drew them alike batch.
    members = sorted((source.q_network for source in sources), key=lambda network: network.q.size)
    return Ensemble(tuple(x.q for x in members), combine), torch.cat([x.weights for x in members])


class GPILearner(TDLearner):
    """Generalised policy improvement: each action is worth the most that any source says it is.

    An update moves the source that gives that maximum.
    """

    settings_type = FineTuningSettings

    @staticmethod
    def starting_point(setup: Setup, settings: Any, run: int) -> tuple[QFunction, Tensor]:
        return _together(sources_of(setup, run), "max")


class MeanLearner(TDLearner):
    """The mean of the sources' values, with all their weights trained through it."""

    settings_type = MeanSettings

    @staticmethod
    def starting_point(setup: Setup, settings: Any, run: int) -> tuple[QFunction, Tensor]:
        sources = sources_of(setup, run)
        q, *others = {source.q_network.q for source in sources}
        if not others and isinstance(q, MLP) and not q.hidden:  # A mean of linear functions is one.
            return q, sources.weights.mean(0)
        return _together(sources, "mean")
