"""Variational inference over a model's weights, with any guide, any prior and any edit of the model.

A learner builds a model and hands it to an `Inference`, which it then feeds batches. The contract:

- A **model** is Pyro code that takes a batch and returns the weights that it drew, ``(..., size)``. Its
  data enter as factors or observed sites. Several runs share one model, in a plate, only where
  `Inference.can_batch`. With one run there is no such plate.
- An **edit**, the setting ``model``, is called as ``edit(model)`` and returns a model.
- A **prior** is a distribution, or is called as ``prior(sources, **prior_options)``; see `custom_prior`.
- A **guide** is built as ``factory(model, **guide_options)``. It is called with a batch, and samples every
  latent site of the model.
- All such code broadcasts over a leading axis of draws, as under Pyro's ``vectorize_particles``. A function
  that cannot says so with the attribute ``broadcasts = False``, and the draws then take turns.

Every update is one `pyro.infer.SVI.step`. Where the model's only unknown is a site ``"weights"`` whose prior
is a Gaussian or a mixture of them, and the guide is a `pyro_vt.guides.Guide`, the loss is `KLBoundELBO` and
the optimiser is the learner's. Otherwise the KL term is sampled, and Adam moves every parameter.
"""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyro
import torch
from pydantic import Field
from pyro import poutine
from pyro.infer import SVI, autoguide
from torch import Tensor, nn
from torch.distributions import Distribution, MixtureSameFamily

from pyro_vt.algorithms.elbo import KLBoundELBO, SampledELBO
from pyro_vt.algorithms.external import PART_OF_PRIOR, ExternalGuide, Model, Sites, drawing_from, sample_sites
from pyro_vt.algorithms.optim import ScaledAdam
from pyro_vt.core.runtime import Scope
from pyro_vt.core.settings import Settings, import_object, require_known
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.guides import GUIDES, SITE, GaussianGuide, GaussianParts, Generators, Guide
from pyro_vt.models import WeightMixture

Blocks = dict[str, dict[str, int | Sequence[str]]]
"""The consecutive blocks of a weight vector by name: for each, its axes' lengths or labels by name."""

LARGEST_CHOLESKY = 2_000
"""Above this many weights the default guide is low-rank."""
LARGEST_DENSE = 12_000
"""Above this many weights, a stock guide's square matrices would take more than 2 GiB with Adam's state."""

_PIECES = {"Callable", "Continuous", "DiscreteParallel", "Guide", "GuideList", "Messenger"}
STOCK = {
    name: getattr(autoguide, name)
    for name in autoguide.__all__
    if name.startswith("Auto") and name.removeprefix("Auto") not in _PIECES
}
"""Pyro's autoguides that are complete as they stand."""

_DENSE = [STOCK[f"Auto{name}"] for name in ("Gaussian", "IAFNormal", "MultivariateNormal", "Structured")]
_FOR_EVERY_SITE: dict[Any, Any] = {
    GUIDES["cholesky"]: autoguide.AutoMultivariateNormal,
    GUIDES["low-rank"]: autoguide.AutoLowRankMultivariateNormal,
    GUIDES["diagonal"]: autoguide.AutoNormal,
}

logger = logging.getLogger(__name__)
_announced: WeakValueDictionary[int, Any] = WeakValueDictionary()


class InferenceSettings(Settings):
    """Settings of every variational method.

    Attributes:
        prior: A distribution, Pyro code or its ``module:name``. By default the method's own.
        prior_options: Keywords for a prior's code.
        guide: ``"cholesky"``, ``"low-rank"``, ``"diagonal"``, a stock autoguide such as
            ``"AutoNormal"``, or a factory or its ``module:name``. ``fvt`` has an exact default. Otherwise
            it is the first up to 2,000 weights, the second beyond, or the third without a closed-form KL.
        guide_options: Keywords for the guide, such as ``rank``.
        anchor: Shift and rescale a guide from elsewhere so that it starts at the prior.
        model: A function, or its ``module:name``, that takes the method's Pyro model and returns another.
        draws: Weight draws from each of the guide's components in each update.
        lr: Adam's step size on the means, and on every parameter where the ELBO is sampled.
    """

    prior: Any = None
    prior_options: dict[str, Any] = Field(default_factory=dict)
    guide: Any = None
    guide_options: dict[str, Any] = Field(default_factory=dict)
    anchor: bool = True
    model: Any = None
    draws: int = Field(default=10, ge=1, le=10_000)
    lr: float = Field(default=1e-3, gt=0)


class Inference:
    """A guide for a model, and the steps that fit it. The module's docstring has the contract.

    Args:
        model: The learner's own model.
        example: A batch to trace it with.
        generators: One for each run, behind every draw.
        settings: The user's choice of guide, and any edit of the model.
        optimiser: Makes the `pyro.optim.PyroOptim` for a guide whose KL term has a closed form.
        components: Gaussians in the guide.
        tighten: As for `KLBoundELBO`.
        exact: Gives the default guide and its options, if the model's sample sites allow an exact one.

    Attributes:
        model: The model as edited.
        guide: A `pyro_vt.guides.Guide` if `closed_form`, and otherwise an `ExternalGuide`.
        closed_form: Whether the KL term has one.
    """

    guide: Any
    optim: Any
    elbo: KLBoundELBO

    @staticmethod
    def can_batch(settings: InferenceSettings) -> bool:
        """Say whether several runs can share one instance, given that their priors are Gaussian."""
        return settings.model is None and (settings.guide is None or _is_ours(_guide_factory(settings.guide)))

    def __init__(
        self,
        model: Model,
        example: Any,
        generators: Sequence[torch.Generator],
        settings: InferenceSettings,
        optimiser: Callable[[Any], Any],
        *,
        components: int = 1,
        tighten: int = 0,
        exact: Callable[[Mapping[str, Any]], Any] = lambda sites: None,
    ) -> None:
        self.example, self.generators, self._scope = example, generators, Scope()
        factory = None if settings.guide is None else _guide_factory(settings.guide)
        edit, options = (
            _imported(settings.model),
            {k: _imported(x) for k, x in settings.guide_options.items()},
        )
        broadcasts = all(getattr(x, "broadcasts", True) for x in (factory, edit, _imported(settings.prior)))
        # Tracing must not move the first run's stream, or that run would depend on those beside it.
        with drawing_from(torch.Generator(generators[0].device).manual_seed(0)):
            self.model = model if edit is None else _edited(model, edit)
            self.sites = sites = Sites(self.model, example, broadcasts=broadcasts)
            gaussian = sites.simple and broadcasts and GaussianParts.of(sites.all[SITE]["fn"]) is not None
            default = (
                "diagonal" if not gaussian else "cholesky" if sites.size <= LARGEST_CHOLESKY else "low-rank"
            )
            if factory is None:
                factory, needed = (gaussian and exact(sites.all)) or (GUIDES[default], {})
                options |= needed
            self.closed_form = gaussian and _is_ours(factory)
            if edit is not None or not self.closed_form:
                sites.check(partial(self.model, example), "model")
            if _is_ours(factory, GaussianGuide) and sites.simple:
                options["components"] = components
            elif components > 1:
                raise ValueError(
                    f"A mixture of {components} needs one of our guides and a model with no further "
                    'latent sites. Use method="1-mgvt".'
                )
            else:
                factory = _FOR_EVERY_SITE.get(factory, factory)
            if self.closed_form:
                options |= {"start": "components"} if tighten and "components" in options else {}
                self.guide = _built(factory, options | {"generators": generators}, self.model, example)
                self.optim, self.elbo = optimiser(self.guide), KLBoundELBO(settings.draws, tighten=tighten)
        if not self.closed_form:
            self.guide = self._external(factory, options, settings)
            self.optim = ScaledAdam(self.guide.parameters(), lr=settings.lr)
            self.elbo = SampledELBO(settings.draws, sites, tighten=tighten)
        self._svi = SVI(self.model, self.guide, self.optim, self.elbo)

    def _external(self, factory: Any, options: dict[str, Any], settings: InferenceSettings) -> ExternalGuide:
        name, size = getattr(getattr(factory, "func", factory), "__name__", "given"), self.sites.size
        if size > LARGEST_DENSE and factory in _DENSE:
            raise ValueError(
                f"{name} holds {size:,} x {size:,} matrices. Above {LARGEST_DENSE:,} weights, "
                'use guide="low-rank", "diagonal" or "AutoLowRankMultivariateNormal".'
            )
        build = partial(_built, factory, options)
        guide = ExternalGuide(build, self.model, self.example, self.sites, self.generators[0])
        if settings.anchor:
            guide.anchor(move="init_loc_fn" not in options, rescale="init_scale" not in options)
        if id(settings) not in _announced:  # An experiment builds many learners from the same ones.
            _announced[id(settings)] = settings
            logger.warning(
                "Using sampled SVI (Trace_ELBO and Adam), which is slower: the guide %s has no closed-form "
                "KL divergence from this prior.",
                name,
            )
        return guide

    def step(self, batch: Any) -> float:
        """Take one `SVI.step`, and return its loss."""
        with self._scope() if self.closed_form else drawing_from(self.generators[0]):
            return self._svi.step(batch)

    def sample(self, count: int, generators: Generators = None) -> Tensor:
        """Draw weights ``(count, runs, size)``. Other `generators` leave the learning undisturbed."""
        return self.guide.sample(count, generators).view(count, len(self.generators), -1)

    def component_means(self, *, rough: bool = False) -> Tensor:
        """Return the means of the guide's components, ``(runs, components, size)``.

        Args:
            rough: Where they must be estimated, which costs more than a step, reuse the latest step's draws.
        """
        if isinstance(self.guide, GaussianGuide):
            return self.guide.loc.detach().view(len(self.generators), self.guide.components, -1)
        if rough and isinstance(self.elbo, SampledELBO) and self.elbo.weights is not None:
            return self.elbo.weights[None, None]
        return self.guide.marginals()[1]

    def mean(self) -> Tensor:
        """Return the mean of the weights, ``(runs, size)``."""
        if isinstance(self.guide, GaussianGuide):
            return self.component_means().mean(1)
        shares, means, _ = self.guide.marginals()
        return (shares.unsqueeze(-1) * means).sum(1)

    @np.errstate(over="ignore", invalid="ignore")  # Terms that overflowed show as they are.
    def metrics(self) -> dict[str, Array]:
        """Return the latest step's ``elbo``, its ``kl`` and each of its factors, by run."""
        terms = {name: term.cpu().numpy().reshape(-1) for name, term in self.elbo.terms.items()}
        return terms and {"elbo": sum(terms.values()) - 2 * terms["kl"], **terms}  # The KL counts against.

    def state_dict(self) -> State:
        """Return the parameters and the optimiser's state. The generators are their owner's to save."""
        return {"guide": self.guide.state_dict(), "optim": self.optim.get_state()}

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict` into an instance that was built alike."""
        tensors = {name: torch.as_tensor(value) for name, value in state["guide"].items()}
        if any(x.isnan().any() for x in tensors.values()):
            raise ValueError("its guide is not finite")
        self.guide.load_state_dict(tensors)
        self.optim.set_state(state["optim"])


def custom_prior(
    code: Any, sources: Tensor, options: Mapping[str, Any], generator: torch.Generator
) -> Distribution | Callable[[], Tensor]:
    """Turn a user's prior into a distribution, where it amounts to one, or else into code that draws weights.

    Args:
        code: A distribution; or Pyro code, or its ``module:name``, that returns one or returns the weights.
            It is given `sources` if it takes an argument.
        sources: The sources as points among the weights, shape ``(sources, size)``.
        options: Keywords for the code.
        generator: Behind any randomness of its first call.
    """
    code, size, options = _imported(code), sources.shape[-1], {k: _imported(x) for k, x in options.items()}
    if isinstance(code, Distribution):
        return _over_weights(code, size)
    if not callable(code):
        raise ValueError(f"prior must be a name, a distribution or a function, got {code!r}.")
    signature = inspect.signature(code)
    arguments = [sources.clone()] if signature.parameters.keys() - options.keys() else []
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        raise ValueError(f"A prior is called as prior(sources, **prior_options): {error}.") from None

    @Scope()()
    def program() -> Tensor:
        result = code(*arguments, **options)
        return pyro.sample(SITE, _over_weights(result, size)) if isinstance(result, Distribution) else result

    with drawing_from(generator), poutine.block(), torch.no_grad():
        trace = poutine.trace(program).get_trace()
    weights, sites = trace.nodes["_RETURN"]["value"], sample_sites(trace)
    if not isinstance(weights, Tensor) or weights.shape != (size,) or not trace.stochastic_nodes:
        found = f"shape {tuple(weights.shape)}" if isinstance(weights, Tensor) else repr(weights)
        raise ValueError(
            f"A prior must return a distribution over {size} weights, or weights that it "
            f"draws with pyro.sample, but it returned {found}."
        )
    if list(sites) == [SITE] and sites[SITE]["value"] is weights and not trace.param_nodes:
        return _over_weights(sites[SITE]["fn"], size)
    return poutine.infer_config(program, config_fn=lambda site: {PART_OF_PRIOR: True})


def _over_weights(prior: Distribution, size: int) -> Distribution:
    """Check that `prior` is over vectors of weights, and give it what Pyro's inference needs."""
    if not callable(prior):
        raise ValueError(f"Take the prior's {type(prior).__name__} from pyro.distributions, not from Torch.")
    if not prior.event_shape and prior.batch_shape[-1:] == (size,):
        prior = prior.to_event(1)  # type: ignore[attr-defined]
    if prior.event_shape != (size,):
        raise ValueError(f"The prior must have event shape ({size},), but has {tuple(prior.event_shape)}.")
    if isinstance(prior, MixtureSameFamily):
        return WeightMixture(prior.mixture_distribution, prior.component_distribution, validate_args=False)
    return prior


def _edited(model: Model, edit: Any) -> Model:
    """Apply an edit, and keep any parameters that it adds in a store of their own."""
    scope = Scope()
    with scope():
        edited = edit(model) if callable(edit) else edit
    if not callable(edited):
        raise ValueError(
            f"model must be a function that takes a Pyro model and returns one, got {edited!r:.80}."
        )
    return scope()(edited)


def _imported(value: Any) -> Any:
    """Import a value of the form ``module:name``, by which a config names code. Pass any other through."""
    return import_object(value) if isinstance(value, str) and ":" in value else value


def _guide_factory(guide: Any) -> Callable[..., Any]:
    """Resolve one of our names, a stock autoguide's class name or ``module:name``; pass code through."""
    if isinstance(guide := _imported(guide), str):
        name = guide.removeprefix("pyro.infer.autoguide.")
        require_known(name, [*GUIDES, *STOCK, "module:name"], "guide")
        return (GUIDES | STOCK)[name]
    if isinstance(guide, nn.Module):
        raise ValueError(
            f"Each run builds its own guide: pass the class {type(guide).__name__}, or a function "
            "that takes the model and returns a guide."
        )
    if not callable(guide):
        raise ValueError(f"guide must be a name, a class or a function of the model, got {guide!r}.")
    return guide


def _is_ours(factory: Any, base: type = Guide) -> bool:
    return isinstance(factory, type) and issubclass(factory, base)


def _built(factory: Callable[..., Any], options: Mapping[str, Any], *arguments: Any) -> Any:
    try:
        return factory(*arguments, **options)
    except TypeError as error:
        raise ValueError(f"A guide is built as guide(model, **guide_options): {error}.") from error
