"""The evidence lower bound: with its KL term in closed form where there is one, and otherwise sampled."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import Trace_ELBO
from torch import Tensor
from torch.distributions import MixtureSameFamily

from pyro_vt.algorithms.external import Sites, log_density, sample_sites
from pyro_vt.guides import SITE, Guide
from pyro_vt.models import first_order

Program = Callable[..., object]


class KLBoundELBO(Trace_ELBO):
    """``loss = -E[log likelihood] + KL(guide || prior)``, summed over runs.

    The likelihood is every observed site and factor in the model's trace. The KL term is exact for
    two Gaussians, and for mixtures it is the upper bound of Hershey and Olsen (2007). With a guide
    from elsewhere, or a prior that is not Gaussian, this is `pyro.infer.Trace_ELBO`.

    Args:
        num_particles: Weight draws from each of the guide's components.
        tighten: Rounds spent tightening the mixture bound; see `pyro_vt.guides.mixture_kl_bound`.
        **options: As for `pyro.infer.ELBO`.

    Attributes:
        terms: The latest expected log value of each factor, and ``"kl"``, by run.
    """

    def __init__(self, num_particles: int = 10, *, tighten: int = 0, **options: Any) -> None:
        super().__init__(num_particles=num_particles, **options)
        self.tighten = tighten
        self.terms: dict[str, Tensor] = {}

    def loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss."""
        with torch.no_grad():
            return float(self.differentiable_loss(model, guide, *args, **kwargs))

    def differentiable_loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> Tensor:
        """Estimate the loss by plain autograd operations."""
        if not _has_bound(guide, args, kwargs):
            return super().differentiable_loss(model, guide, *args, **kwargs)
        return self._bound(model, guide, args, kwargs)

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss and leave its gradient on the parameters, as `SVI.step` expects."""
        if not _has_bound(guide, args, kwargs):
            return super().loss_and_grads(model, guide, *args, **kwargs)
        with guide.backward_only(), first_order():
            loss = self._bound(model, guide, args, kwargs)
        if loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        return loss.item()

    def _bound(self, model: Program, guide: Guide, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        guide.register()
        weights, share = guide.draw(self.num_particles)
        if extra := guide.plate_nesting - len(guide.batch_shape):  # The draws go left of every plate.
            share = share.view(len(share), *(1,) * extra, *guide.batch_shape)
            weights = weights.view(*share.shape, -1)
        with poutine.trace() as tracer, poutine.condition(data={SITE: weights}):
            model(*args, **kwargs)
        terms = {}
        guide.read(sites := sample_sites(tracer.trace))
        for name, site in sites.items():
            if name == SITE:
                kl = guide.kl(site["fn"], tighten=self.tighten)
                terms["kl"] = scale_and_mask(kl, site["scale"], site["mask"])
            else:
                log_prob = log_density(site)
                if log_prob.dim() > share.dim():  # A term for each transition, say.
                    log_prob = log_prob.flatten(share.dim()).sum(-1)
                terms[name] = (log_prob * share).sum_to_size(guide.batch_shape)
        self.terms = {name: term.detach() for name, term in terms.items()}
        loss = terms.pop("kl")
        for term in terms.values():
            loss = loss - term
        return loss.sum()


def _has_bound(guide: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TypeGuard[Guide]:
    if not isinstance(guide, Guide):
        return False
    guide.prepare(*args, **kwargs)
    return guide.has_bound


class SampledELBO(KLBoundELBO):
    """`pyro.infer.Trace_ELBO` that keeps its terms, as its base does when a bound applies.

    Args:
        num_particles: Draws in each estimate.
        sites: The model's.
        tighten: Zero replaces the log density of a mixture prior over the weights by the mean of its
            components'. That is the bound which our own guides follow, so guides compare fairly.
            Anything else gives the true ELBO.

    Attributes:
        weights: The mean of the latest estimate's weight draws, shape ``(size,)``.
    """

    def __init__(self, num_particles: int, sites: Sites, *, tighten: int) -> None:
        nesting = sites.nesting + sites.broadcasts
        super().__init__(
            num_particles, tighten=tighten, vectorize_particles=sites.broadcasts, max_plate_nesting=nesting
        )
        self.weights: Tensor | None = None

    def _get_traces(self, *args: Any) -> Iterator[Any]:
        terms: dict[str, Any] = defaultdict(float)
        drawn = []
        for model_trace, guide_trace in super()._get_traces(*args):
            for name, site in sample_sites(model_trace).items():
                if name == SITE and not self.tighten and isinstance(site["fn"], MixtureSameFamily):
                    _loosen(site)
                if not site["is_observed"]:
                    terms["kl"] -= site["log_prob_sum"].detach()
                elif not site["infer"].get("_deterministic"):
                    terms[name] += site["log_prob_sum"].detach()
            terms["kl"] += sum(site["log_prob_sum"].detach() for site in sample_sites(guide_trace).values())
            weights = model_trace.nodes["_RETURN"]["value"].detach()
            drawn.append(weights.reshape(-1, weights.shape[-1]))
            yield model_trace, guide_trace
        self.terms = {name: total / self.num_particles for name, total in terms.items()}
        self.weights = torch.cat(drawn).mean(0)


def _loosen(site: dict[str, Any]) -> None:
    """Score a mixture's site by Jensen's lower bound on its log density."""
    each = site["fn"].component_distribution.log_prob(site["value"].unsqueeze(-2))
    bound = (site["fn"].mixture_distribution.probs * each).sum(-1)
    site["log_prob"] = scale_and_mask(bound, site["scale"], site["mask"])
    site["log_prob_sum"] = site["log_prob"].sum()
