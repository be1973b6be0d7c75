"""Variational transfer (Tirinzoni et al., 2018, algorithm 1): draw weights, act greedily, store, update."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from pyro_vt.algorithms.inference import Blocks, Inference, InferenceSettings, custom_prior
from pyro_vt.algorithms.optim import AdamSGD
from pyro_vt.algorithms.q_learner import MOST_FIT_UPDATES, QLearner, QSettings, sources_of
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.runtime import TorchStreams
from pyro_vt.core.settings import require_known
from pyro_vt.core.source import Source, common_architecture
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import (
    MLP,
    Batch,
    Criterion,
    GibbsModel,
    QFunction,
    gaussian_prior,
    has_closed_form,
    mixture_prior,
    value_of,
)

PRIORS = ("gaussian", "mixture")

LEAST_LIKENESS = 0.1
"""The least correlation between matching units that counts."""

STANDARD_ERRORS = 3.0
"""How far that correlation must stand above what shuffled units give."""

COPIES = 0.9
"""A correlation that counts however few the units."""


class VariationalSettings(InferenceSettings, QSettings):
    """Settings of ``gvt`` and ``C-mgvt``.

    Attributes:
        prior: ``"gaussian"`` fits one Gaussian to the sources; ``"mixture"`` puts one on each.
            Or a distribution, Pyro code or its ``module:name``, which is given the sources' weights.
        bandwidth: Variance of each component of the mixture prior.
        jitter: Added to each variance of the Gaussian prior.
        components: Gaussians in the guide.
        tighten: Rounds spent tightening the mixture bound. With none, the guide starts at the mean
            of the sources and is drawn toward it. With some, each component keeps to one source.
        lam: Lambda in the Gibbs posterior. Smaller trusts the data more.
        kappa: Sharpness of the mellowmax.
        psi: Share of the gradient that flows through the TD target.
        criterion: ``"discounted"``, or ``"average"`` for reward per unit of time.
        batch_size: Transitions in each update.
        split_batch: Give each draw its own share of the batch.
        factor_lr: Step size on the covariance's factor.
        min_scale: Floor of the factor's diagonal.
    """

    prior: Any = "mixture"
    bandwidth: float = Field(1e-5, gt=0)
    jitter: float = Field(1e-4, gt=0)
    components: int = Field(1, ge=1, le=1_000)
    tighten: int = Field(0, ge=0, le=1_000)
    lam: float = Field(1e-5, gt=0)
    kappa: float = Field(100.0, gt=0)
    psi: float = Field(0.5, ge=0, le=1)
    criterion: Criterion = "discounted"
    batch_size: int = Field(50, ge=1, le=1_000_000)
    split_batch: bool = False
    factor_lr: float = Field(1e-4, ge=0)
    min_scale: float = Field(1e-4, gt=0)


class VariationalLearner(QLearner):
    """``gvt`` and ``C-mgvt``: a posterior over the weights of the sources' own architecture.

    Attributes:
        model: The Gibbs model, before any edit. With one run, it and its batches have no ``runs`` axis.
        inference: Its guide, and the steps that fit that.
    """

    settings_type = VariationalSettings
    parts = ("replay", "noise")
    settings: VariationalSettings

    @classmethod
    def can_batch(cls, setup: Setup, settings: VariationalSettings) -> bool:
        shapes = {(x.architecture, len(x)) for x in (sources_of(setup, run) for run in range(setup.runs))}
        return Inference.can_batch(settings) and settings.prior in PRIORS and len(shapes) == 1

    def __init__(self, setup: Setup, settings: VariationalSettings) -> None:
        super().__init__(setup, settings)
        each = [sources_of(setup, run) for run in range(setup.runs)]
        if settings.prior in PRIORS and (settings.prior == "gaussian" or not settings.tighten):
            for sources in each:
                require_related(sources)
        self.noise = TorchStreams(setup.seeds, "weights", setup.device)
        self.source_weights = torch.stack([sources.weights for sources in each]).to(setup.device)
        shared = {
            name: getattr(settings, name) for name in ("lam", "kappa", "psi", "criterion", "split_batch")
        }
        self.model = GibbsModel(each[0].architecture, self._prior(), setup.gamma, **shared)
        self.inference = Inference(
            self.model,
            self._shaped(self.replay.example()),
            self.noise.generators,
            settings,
            partial(AdamSGD, lr=settings.lr, factor_lr=settings.factor_lr, min_scale=settings.min_scale),
            components=settings.components,
            tighten=settings.tighten,
        )
        self._scale_loss()

    def _prior(self) -> Any:
        prior, options, weights = (
            self.settings.prior,
            self.settings.prior_options,
            self.source_weights.squeeze(0),
        )
        if not isinstance(prior, str) or ":" in prior:
            return custom_prior(prior, weights, options, self.noise.generators[0])
        require_known(prior, [*PRIORS, "module:name"], "prior")
        if options:
            raise ValueError(
                f"prior_options are for your own prior. The {prior} one takes bandwidth or jitter."
            )
        if prior == "gaussian":
            return gaussian_prior(weights, jitter=self.settings.jitter)
        return mixture_prior(weights, bandwidth=self.settings.bandwidth)

    def _shaped(self, batch: Batch) -> Batch:
        return batch if self.setup.runs > 1 else batch.map(lambda x: x[0])

    def _scale_loss(self) -> None:
        self.inference.optim.loss_scale = self.settings.lam / max(self.replay.total, 1)

    def act(self, obs: Array, allowed: Array | None) -> Array:
        # Other people's code may keep what it makes, and that must not be an inference tensor.
        ours = self.inference.closed_form and has_closed_form(self.model.q)
        with torch.inference_mode() if ours else torch.no_grad():
            weights = self.inference.sample(1)[0]
            return self.best(self.model.q(weights, self.encode(obs[:, None]))[:, 0], allowed)

    def observe(self, steps: Steps) -> None:
        self.replay.add(steps)
        self.update(self.sample_batch())

    def fit(self, log: Steps) -> None:
        self.replay.extend(log)
        for _ in range(min(len(log.reward), MOST_FIT_UPDATES)):
            self.update(self.sample_batch())

    def update(self, batch: Batch) -> None:
        """Take one `SVI.step`."""
        self._scale_loss()
        if not math.isfinite(self.inference.step(batch)):
            warnings.warn(
                "An update overflowed and was left out. Rescale the rewards, or raise lam.", stacklevel=2
            )

    def sample_batch(self) -> Batch:
        """Draw the argument of the next `SVI.step`."""
        return self._shaped(self.replay.sample(self.settings.batch_size))

    def mean_weights(self) -> Tensor:
        """Return the weights that greedy actions follow, shape ``(runs, size)``."""
        means = self.inference.component_means()
        # A tight bound leaves components at different sources, and the mean of those is none of them.
        return means[:, 0] if self.settings.tighten else means.mean(1)

    def values(self, obs: Tensor) -> Tensor:
        return self.model.q(self.mean_weights(), obs)

    def value_sampler(self, count: int) -> Callable[[Array, Array | None], Tensor]:
        generators = TorchStreams(self.setup.seeds, "inspection", self.setup.device).generators
        return partial(self.q_draws, self.inference.sample(count, generators))

    def deployed(self, run: int) -> Source:
        return Source("learned", self.model.q, self.mean_weights()[run].cpu().clone())

    def trust(self) -> Array:
        """Give each source's share in the `Blend` nearest to a component's mean, averaged over those."""
        return self._blend(self.inference.component_means())

    @cached_property
    def _blend(self) -> Blend:
        return Blend(self.source_weights)

    def metrics(self) -> dict[str, Array]:
        if not (metrics := self.inference.metrics()):
            return metrics
        trust = self._blend(self.inference.component_means(rough=True))
        return metrics | {f"trust/{position}": share for position, share in enumerate(trust.T)}

    def batch_at(self, slots: Array) -> Batch:
        """Return the replay's transitions in `slots`, as the model takes them."""
        return self._shaped(self.replay.at(slots))

    def td_errors(self, weights: Tensor, batch: Batch) -> Tensor:
        """Compute the errors ``(draws, runs, n)`` under `weights` ``(draws, runs, size)``."""
        return self.model.td_error(weights, batch if self.setup.runs > 1 else batch.map(lambda x: x[None]))

    def td_noise(self, batch: Batch) -> Tensor:
        """Return the standard deviation that the Gibbs factor gives each TD error."""
        return self.source_weights.new_tensor(math.sqrt(self.model.lam / 2))

    def q_draws(self, weights: Tensor, obs: Array, actions: Array | None = None) -> Tensor:
        """Give the values of every action at packed `obs`, or of `actions`, under each of `weights`."""
        values = self.model.q(weights, self.encode(obs))
        return values if actions is None else value_of(values, torch.as_tensor(actions, device=values.device))

    def blocks(self) -> Blocks:
        """Name the blocks of weights and their axes. Layers that meet share the name of their units."""
        q = self.model.q
        if not isinstance(q, MLP):
            return {name: {f"{name}_dim_{i}": n for i, n in enumerate(x)} for name, x in q.blocks.items()}
        sides = ["feature", *(f"layer{layer}_unit" for layer in range(len(q.hidden))), "action"]
        layers = {name: int(name.partition("_")[0].removeprefix("layer")) for name in q.blocks}
        return {x: dict(zip((sides[i + 1], sides[i]), q.blocks[x], strict=False)) for x, i in layers.items()}

    @contextmanager
    def true_gradients(self) -> Iterator[None]:
        """Make the model's gradients those of its density, with every draw scored on the whole batch."""
        model, before = self.model, (self.model.psi, self.model.split_batch)
        model.psi, model.split_batch = 1.0, False
        try:
            yield
        finally:
            model.psi, model.split_batch = before

    def state_dict(self) -> State:
        return super().state_dict() | self.inference.state_dict()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.inference.load_state_dict(state)
        self._scale_loss()


class Blend:
    """The least-squares blend of sources that sums to one, with negative parts cut off.

    So the sources' mean has equal shares, and a source has all of its own.

    Args:
        sources: Their weights, shape ``(runs, sources, size)``.
    """

    def __init__(self, sources: Tensor) -> None:
        sources = sources.to(torch.float64, copy=True)
        centre = sources.mean(1, keepdim=True)
        # Through the Gram matrix, since decomposing the weights themselves is slow for a large network.
        inverse = torch.linalg.pinv(sources.sub_(centre) @ sources.mT, rtol=1e-10, hermitian=True)
        self._centre, self._projection = centre.float(), (inverse @ sources).float().mT

    def __call__(self, weights: Tensor) -> Array:
        """Give the sources' mean shares ``(runs, sources)`` in `weights` of shape ``(runs, k, size)``."""
        offsets = torch.bmm(weights - self._centre, self._projection)
        shares = (offsets + 1 / offsets.shape[-1]).clamp_(min=0)
        return (shares / shares.sum(-1, keepdim=True)).mean(1).cpu().numpy()


def require_related(sources: Iterable[Source]) -> None:
    """Raise unless the sources share an architecture, and an origin or weights that show one."""
    q, (first, *others) = common_architecture(sources), sources
    for other in others:
        if first.origin is not None and other.origin == first.origin:
            continue
        likeness, error = unit_likeness(q, first.q_network.weights, other.q_network.weights)
        if likeness < min(max(STANDARD_ERRORS * error, LEAST_LIKENESS), COPIES):
            raise ValueError(
                f"Sources {first.name!r} and {other.name!r} are unrelated networks: their hidden units do "
                f"not line up (correlation {likeness:.2f}), so the mean of their weights, where this method "
                'starts, would act like neither. Use method="fvt", which works on their outputs; or C-mgvt '
                "with tighten=3, which keeps each component to one source; or train all sources from the "
                "same initial weights, as Sources.train does (from_modules takes origin= to say so)."
            )


def unit_likeness(q: QFunction, first: Tensor, second: Tensor) -> tuple[float, float]:
    """Correlate two networks' hidden units position by position.

    Returns:
        The mean correlation, and its standard deviation were one network's units shuffled.
        Without hidden units there is no order to differ in, and they are 1 and 0.
    """
    if torch.equal(first, second):
        return 1.0, 0.0
    total, variance, count = 0.0, 0.0, 0
    for ours, theirs in zip(_units(q, first), _units(q, second), strict=True):
        cosines = ours @ theirs.T
        total += float(cosines.trace() - cosines.sum() / len(cosines))
        variance += float(cosines.square().sum() / len(cosines))
        count += len(cosines) - 1
    return (total / count, math.sqrt(variance) / count) if count else (1.0, 0.0)


def _units(q: QFunction, weights: Tensor) -> list[Tensor]:
    """Describe each hidden layer's units by the direction in which their weights differ from the layer's."""
    pieces = weights.split([math.prod(shape) for shape in q.blocks.values()])
    matrices = [
        x.view(shape[0], -1) for x, shape in zip(pieces, q.blocks.values(), strict=True) if len(shape) > 1
    ]
    # The last matrix's rows are actions, which always line up. Its columns are hidden units.
    layers = [*matrices[:-1], matrices[-1].T] if len(matrices) > 1 else []
    return [torch.nn.functional.normalize(units - units.mean(0), dim=1) for units in layers]
