"""The evidence lower bound, with its KL term bounded in closed form."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import Trace_ELBO
from pyro.poutine.util import site_is_subsample
from torch import Tensor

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
            loss = self._bound(model, guide, args, kwargs, fused=True)
        return super().loss(model, guide, *args, **kwargs) if loss is None else loss.item()

    def differentiable_loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> Tensor:
        """Estimate the loss by plain autograd operations."""
        loss = self._bound(model, guide, args, kwargs, fused=False)
        return super().differentiable_loss(model, guide, *args, **kwargs) if loss is None else loss

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        """Estimate the loss and leave its gradient on the parameters, as `SVI.step` expects."""
        loss = self._bound(model, guide, args, kwargs, fused=True)
        if loss is None:
            return super().loss_and_grads(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        return loss.item()

    def _bound(
        self, model: Program, guide: Program, args: tuple[Any, ...], kwargs: dict[str, Any], *, fused: bool
    ) -> Tensor | None:
        """Return the loss, or None where no closed-form bound applies."""
        if not isinstance(guide, Guide):
            return None
        guide.prepare(*args, **kwargs)
        if not guide.has_bound:
            return None
        guide.register()
        weights, share = guide.draw(self.num_particles, fused=fused)
        if extra := guide.plate_nesting - len(guide.batch_shape):  # The draws go left of every plate.
            share = share.view(len(share), *(1,) * extra, *guide.batch_shape)
            weights = weights.view(*share.shape, -1)
        order = first_order() if fused else nullcontext()
        with poutine.trace() as tracer, poutine.condition(data={SITE: weights}), order:
            model(*args, **kwargs)
        terms = {}
        for name, site in tracer.trace.nodes.items():
            if name == SITE:
                kl = guide.kl(site["fn"], tighten=self.tighten, fused=fused)
                terms["kl"] = scale_and_mask(kl, site["scale"], site["mask"])
            elif site["type"] == "sample" and not site_is_subsample(site):
                log_prob = scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])
                terms[name] = (log_prob * share).sum_to_size(guide.batch_shape)
        self.terms = {name: term.detach() for name, term in terms.items()}
        loss = terms.pop("kl")
        for term in terms.values():
            loss = loss - term
        return loss.sum()
