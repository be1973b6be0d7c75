"""Variational transfer (Tirinzoni et al., 2018, algorithm 1): draw weights, act greedily, store, update."""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.settings import require_known
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.guides import GUIDES, GaussianGuide
from pyro_vt.inference.elbo import KLBoundELBO
from pyro_vt.inference.optim import AdamSGD
from pyro_vt.learners.base import QSettings
from pyro_vt.learners.posterior import PosteriorLearner
from pyro_vt.models import GibbsModel, QFunction, gaussian_prior, mixture_prior

LARGEST_CHOLESKY = 2_000
"""Above this many weights the default guide is low-rank."""


class VariationalSettings(QSettings):
    """Settings of ``gvt`` and ``C-mgvt``.

    Attributes:
        prior: ``"gaussian"`` fits one Gaussian to the sources; ``"mixture"`` puts one on each.
        bandwidth: Variance of each component of the mixture prior.
        jitter: Added to each variance of the Gaussian prior.
        guide: ``"cholesky"``, ``"low-rank"``, ``"diagonal"`` or a class. By default the first up to
            2,000 weights, and the second beyond.
        guide_options: Keywords for the guide, such as ``rank``.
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
        lr: Adam's step size on the means.
        factor_lr: Step size on the covariance's factor.
        min_scale: Floor of the factor's diagonal.
    """

    prior: Any = "mixture"
    bandwidth: float = Field(1e-5, gt=0)
    jitter: float = Field(1e-4, gt=0)
    guide: Any = None
    guide_options: dict[str, Any] = Field(default_factory=dict)
    components: int = Field(1, ge=1, le=1_000)
    tighten: int = Field(0, ge=0, le=1_000)
    lam: float = Field(1e-5, gt=0)
    kappa: float = Field(100.0, gt=0)
    psi: float = Field(0.5, ge=0, le=1)
    criterion: Literal["discounted", "average"] = "discounted"
    batch_size: int = Field(50, ge=1, le=1_000_000)
    draws: int = Field(10, ge=1, le=10_000)
    split_batch: bool = False
    lr: float = Field(1e-3, gt=0)
    factor_lr: float = Field(1e-4, ge=0)
    min_scale: float = Field(1e-4, gt=0)


class VariationalLearner(PosteriorLearner):
    """``gvt`` and ``C-mgvt``: a posterior over the weights of the sources' own architecture."""

    settings_type = VariationalSettings
    parts = ("replay", "noise")
    settings: VariationalSettings

    def __init__(self, setup: Setup, settings: VariationalSettings) -> None:
        super().__init__(setup, settings)
        if None in setup.sources:
            raise ValueError('This method transfers from sources. Pass some, or use method="ddqn".')
        q = setup.sources[0].architecture
        self.source_weights = torch.stack([sources.weights for sources in setup.sources]).to(setup.device)
        shared = {
            name: getattr(settings, name) for name in ("lam", "kappa", "psi", "criterion", "split_batch")
        }
        self.model = GibbsModel(q, self._prior(self.shaped(self.source_weights)), setup.gamma, **shared)
        self.guide = self._guide(q)
        self.optim = AdamSGD(
            self.guide,
            lambda: settings.lam / max(self.replay.total, 1),
            lr=settings.lr,
            factor_lr=settings.factor_lr,
            min_scale=settings.min_scale,
        )
        self.elbo = KLBoundELBO(settings.draws, tighten=settings.tighten)
        self._start_svi()

    def _prior(self, weights: Tensor) -> Any:
        require_known(self.settings.prior, ["gaussian", "mixture"], "prior")
        if self.settings.prior == "gaussian":
            return gaussian_prior(weights, jitter=self.settings.jitter)
        return mixture_prior(weights, bandwidth=self.settings.bandwidth)

    def _guide(self, q: QFunction) -> GaussianGuide:
        family = self.settings.guide or ("cholesky" if q.size <= LARGEST_CHOLESKY else "low-rank")
        if isinstance(family, str):
            require_known(family, GUIDES, "guide")
            family = GUIDES[family]
        return family(
            self.model,
            self.shaped(self.replay.example()),
            components=self.settings.components,
            start="components" if self.settings.tighten else "mean",
            generators=self.noise.generators,
            **self.settings.guide_options,
        )

    @torch.no_grad()
    def act(self, obs: Array, allowed: Array | None) -> Array:
        weights = self.guide.sample(1).view(self.setup.runs, -1)
        return self.best(self.model.q(weights, self.encode(obs[:, None]))[:, 0], allowed)

    def observe(self, steps: Steps) -> None:
        self.replay.add(steps)
        self.update(self.sample_batch())

    def mean_weights(self) -> Tensor:
        locs = self.guide.loc.detach().view(self.setup.runs, self.settings.components, -1)
        # A tight bound leaves components at different sources, and the mean of those is none of them.
        return locs[:, 0] if self.settings.tighten else locs.mean(1)

    def trust(self) -> Array:
        """Share out the guide's components among the sources, by the mixture prior's responsibilities."""
        distances = torch.cdist(self.guide.marginals()[1], self.source_weights).square()
        return (distances / (-2 * self.settings.bandwidth)).softmax(-1).mean(1).cpu().numpy()

    def point_estimate(self, run: int) -> tuple[QFunction, Tensor]:
        return self.model.q, self.mean_weights()[run].clone()

    def state_dict(self) -> State:
        return super().state_dict() | {"guide": self.guide.state_dict(), "optim": self.optim.get_state()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.guide.load_state_dict({name: torch.as_tensor(value) for name, value in state["guide"].items()})
        self.optim.set_state(state["optim"])
