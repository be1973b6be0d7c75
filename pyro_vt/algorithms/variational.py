"""Variational transfer (Tirinzoni et al., 2018, algorithm 1): draw weights, act greedily, store, update."""

import logging
from contextlib import nullcontext
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from pydantic import Field
from torch import Tensor
from torch.distributions import Distribution

from pyro_vt.algorithms import guide_choice
from pyro_vt.algorithms.alignment import require_related
from pyro_vt.algorithms.blend import Blend
from pyro_vt.algorithms.elbo import KLBoundELBO
from pyro_vt.algorithms.foreign import ForeignGuide
from pyro_vt.algorithms.optim import AdamSGD
from pyro_vt.algorithms.particles import drawing_from
from pyro_vt.algorithms.posterior import PosteriorLearner
from pyro_vt.algorithms.q_learner import QSettings, sources_of
from pyro_vt.algorithms.sampled import AdamOnEach, SampledELBO
from pyro_vt.algorithms.user_prior import user_prior
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.settings import import_object, require_known
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.guides import GaussianParts
from pyro_vt.models import (
    Batch,
    Criterion,
    GibbsModel,
    gaussian_prior,
    has_closed_form,
    mixture_prior,
)

LARGEST_CHOLESKY = 2_000
"""Above this many weights the default guide is low-rank."""

PRIORS = ("gaussian", "mixture")

logger = logging.getLogger(__name__)
_announced: WeakValueDictionary[int, Any] = WeakValueDictionary()


class VariationalSettings(QSettings):
    """Settings of ``gvt`` and ``C-mgvt``.

    Attributes:
        prior: ``"gaussian"`` fits one Gaussian to the sources; ``"mixture"`` puts one on each.
            Or a distribution, Pyro code or its ``module:name``; see `pyro_vt.algorithms.user_prior`.
        prior_options: Keywords for such code.
        bandwidth: Variance of each component of the mixture prior.
        jitter: Added to each variance of the Gaussian prior.
        guide: ``"cholesky"``, ``"low-rank"``, ``"diagonal"``, a stock autoguide such as
            ``"AutoNormal"``, or a factory or its ``module:name``. By default the first up to 2,000
            weights and the second beyond, or the third if the prior has no closed form.
        guide_options: Keywords for the guide, such as ``rank``.
        anchor: Shift and rescale a guide from elsewhere so that it starts at the prior.
        components: Gaussians in the guide.
        tighten: Rounds spent tightening the mixture bound. With none, the guide starts at the mean
            of the sources and is drawn toward it. With some, each component keeps to one source.
        lam: Lambda in the Gibbs posterior. Smaller trusts the data more.
        kappa: Sharpness of the mellowmax.
        psi: Share of the gradient that flows through the TD target.
        criterion: ``"discounted"``, or ``"average"`` for reward per unit of time.
        batch_size: Transitions in each update.
        draws: Weight draws from each component in each update.
        split_batch: Give each draw its own share of the batch.
        lr: Adam's step size on the means, and on every parameter where the ELBO is sampled.
        factor_lr: Step size on the covariance's factor.
        min_scale: Floor of the factor's diagonal.
    """

    prior: Any = "mixture"
    prior_options: dict[str, Any] = Field(default_factory=dict)
    bandwidth: float = Field(1e-5, gt=0)
    jitter: float = Field(1e-4, gt=0)
    guide: Any = None
    guide_options: dict[str, Any] = Field(default_factory=dict)
    anchor: bool = True
    components: int = Field(1, ge=1, le=1_000)
    tighten: int = Field(0, ge=0, le=1_000)
    lam: float = Field(1e-5, gt=0)
    kappa: float = Field(100.0, gt=0)
    psi: float = Field(0.5, ge=0, le=1)
    criterion: Criterion = "discounted"
    batch_size: int = Field(50, ge=1, le=1_000_000)
    draws: int = Field(10, ge=1, le=10_000)
    split_batch: bool = False
    lr: float = Field(1e-3, gt=0)
    factor_lr: float = Field(1e-4, ge=0)
    min_scale: float = Field(1e-4, gt=0)


class VariationalLearner(PosteriorLearner):
    """``gvt`` and ``C-mgvt``: a posterior over the weights of the sources' own architecture.

    Attributes:
        sampled: Why the KL divergence is estimated by sampling; empty where it has a closed form.
    """

    settings_type = VariationalSettings
    parts = ("replay", "noise")
    settings: VariationalSettings

    @classmethod
    def can_batch(cls, setup: Setup, settings: VariationalSettings) -> bool:
        ours = settings.guide is None or guide_choice.is_ours(guide_choice.guide_factory(settings.guide))
        shapes = {(x.architecture, len(x)) for x in (sources_of(setup, run) for run in range(setup.runs))}
        return ours and settings.prior in PRIORS and len(shapes) == 1

    def __init__(self, setup: Setup, settings: VariationalSettings) -> None:
        super().__init__(setup, settings)
        each = [sources_of(setup, run) for run in range(setup.runs)]
        q = each[0].architecture
        if settings.prior in PRIORS and (settings.prior == "gaussian" or not settings.tighten):
            for sources in each:
                require_related(sources)
        self.source_weights = torch.stack([sources.weights for sources in each]).to(setup.device)
        shared = {
            name: getattr(settings, name) for name in ("lam", "kappa", "psi", "criterion", "split_batch")
        }
        prior = self._prior(self.shaped(self.source_weights))
        self.model = GibbsModel(q, prior, setup.gamma, **shared)
        gaussian = settings.prior in PRIORS or (isinstance(prior, Distribution) and GaussianParts.of(prior))
        default = "diagonal" if not gaussian else "cholesky" if q.size <= LARGEST_CHOLESKY else "low-rank"
        factory = guide_choice.guide_factory(default if settings.guide is None else settings.guide)
        self.sampled = ""
        if gaussian and guide_choice.is_ours(factory):
            self._use_bound(factory)
        else:
            self._use_sampling(factory)
        self._start_svi()

    def _prior(self, weights: Tensor) -> Any:
        prior, options = self.settings.prior, self.settings.prior_options
        if not isinstance(prior, str) or ":" in prior:
            code = import_object(prior) if isinstance(prior, str) else prior
            with drawing_from(self.noise.generators[0]):
                return user_prior(code, weights, guide_choice.imported(options))
        require_known(prior, [*PRIORS, "module:name"], "prior")
        if options:
            raise ValueError(
                f"prior_options are for your own prior. The {prior} one takes bandwidth or jitter."
            )
        if prior == "gaussian":
            return gaussian_prior(weights, jitter=self.settings.jitter)
        return mixture_prior(weights, bandwidth=self.settings.bandwidth)

    def _loss_scale(self) -> float:
        return self.settings.lam / max(self.replay.total, 1)

    def _use_bound(self, family: Any) -> None:
        settings = self.settings
        try:
            self.guide = family(
                self.model,
                self.shaped(self.replay.example()),
                components=settings.components,
                start="components" if settings.tighten else "mean",
                generators=self.noise.generators,
                **guide_choice.imported(settings.guide_options),
            )
        except TypeError as error:
            raise ValueError(f"Bad guide_options for {family.__name__}: {error}.") from error
        self.optim = AdamSGD(
            self.guide,
            self._loss_scale,
            lr=settings.lr,
            factor_lr=settings.factor_lr,
            min_scale=settings.min_scale,
        )
        self.elbo = KLBoundELBO(settings.draws, tighten=settings.tighten)

    def _use_sampling(self, factory: Any) -> None:
        settings, options = self.settings, guide_choice.imported(self.settings.guide_options)
        ours = guide_choice.is_ours(factory)
        if ours and isinstance(self.model.prior, Distribution):
            options["components"] = settings.components
        elif settings.components > 1:
            raise ValueError(
                f"A mixture of {settings.components} needs one of our guides and a prior with no further "
                'latent sites. Use method="1-mgvt".'
            )
        else:
            factory = guide_choice.for_every_site(factory)
        guide_choice.require_room(factory, self.model.q.size)
        name = getattr(getattr(factory, "func", factory), "__name__", "given")
        self.sampled = f"the guide {name} has no closed-form KL divergence from this prior"
        example, generator = self.shaped(self.replay.example()), self.noise.generators[0]
        self.guide = ForeignGuide(factory, self.model, example, generator, options, anchor=settings.anchor)
        self.optim = AdamOnEach(self.guide.parameters(), self._loss_scale, lr=settings.lr)
        self.elbo = SampledELBO(settings.draws, self.guide.particles, tighten=settings.tighten)
        if id(settings) not in _announced:  # An experiment builds many learners from the same ones.
            _announced[id(settings)] = settings
            logger.warning("Using sampled SVI (Trace_ELBO and Adam), which is slower: %s.", self.sampled)

    def act(self, obs: Array, allowed: Array | None) -> Array:
        # Other people's code may keep what it makes, and that must not be an inference tensor.
        ours = not self.sampled and has_closed_form(self.model.q)
        with torch.inference_mode() if ours else torch.no_grad():
            weights = self.guide.sample(1).view(self.setup.runs, -1)
            return self.best(self.model.q(weights, self.encode(obs[:, None]))[:, 0], allowed)

    def observe(self, steps: Steps) -> None:
        self.replay.add(steps)
        self.update(self.sample_batch())

    def update(self, batch: Batch) -> None:
        with drawing_from(self.noise.generators[0]) if self.sampled else nullcontext():
            super().update(batch)

    def _component_means(self) -> Tensor:
        if self.sampled:
            return self.guide.marginals()[1]
        return self.guide.loc.detach().view(self.setup.runs, self.settings.components, -1)

    def mean_weights(self) -> Tensor:
        locs = self._component_means()
        # A tight bound leaves components at different sources, and the mean of those is none of them.
        return locs[:, 0] if self.settings.tighten else locs.mean(1)

    def trust(self) -> Array:
        """Give each source's share in the `Blend` nearest to a component's mean, averaged over those."""
        return self._shares(self._component_means())

    def _shares(self, means: Tensor) -> Array:
        return self._blend(means).mean(1).cpu().numpy()

    @cached_property
    def _blend(self) -> Blend:
        return Blend(self.source_weights)

    def metrics(self) -> dict[str, Array]:
        if not (metrics := super().metrics()):
            return metrics
        latest = getattr(self.elbo, "weights", None)  # Sampling a mean afresh would cost more than a step.
        trust = self.trust() if latest is None else self._shares(latest[None, None])
        return metrics | {f"trust/{position}": share for position, share in enumerate(trust.T)}

    def deployed(self, run: int) -> Source:
        return Source("learned", self.model.q, self.mean_weights()[run].cpu().clone())

    def state_dict(self) -> State:
        return super().state_dict() | {"guide": self.guide.state_dict(), "optim": self.optim.get_state()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.guide.load_state_dict({name: torch.as_tensor(value) for name, value in state["guide"].items()})
        self.optim.set_state(state["optim"])
