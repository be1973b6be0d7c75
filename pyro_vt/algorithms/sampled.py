"""Plain sampled SVI, for guides and priors that have no closed-form KL divergence."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask
from pyro.optim import PyroOptim
from torch import Tensor
from torch.distributions import MixtureSameFamily

from pyro_vt.algorithms.adam import Adam
from pyro_vt.algorithms.elbo import KLBoundELBO
from pyro_vt.algorithms.particles import Particles, sample_sites
from pyro_vt.core.storage import State
from pyro_vt.guides import SITE


class SampledELBO(KLBoundELBO):
    """`pyro.infer.Trace_ELBO` that keeps its terms, as its base does when a bound applies.

    Args:
        num_particles: Draws in each estimate.
        particles: The model's sites.
        tighten: Zero replaces the log density of a mixture prior over the weights by the mean of its
            components'. That is the bound which our own guides follow, so guides compare fairly.
            Anything else gives the true ELBO.

    Attributes:
        weights: The mean of the latest estimate's weight draws, shape ``(size,)``.
    """

    def __init__(self, num_particles: int, particles: Particles, *, tighten: int) -> None:
        nesting = particles.nesting + particles.together
        super().__init__(
            num_particles, tighten=tighten, vectorize_particles=particles.together, max_plate_nesting=nesting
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


class AdamOnEach(PyroOptim):
    """Adam on a fixed list of parameters, whose state is kept by position rather than by name.

    Args:
        parameters: The unconstrained parameters.
        loss_scale: Returns lambda / N, which keeps the gradients level as the replay grows.
        lr: The step size.
    """

    def __init__(self, parameters: Iterable[Tensor], loss_scale: Callable[[], float], *, lr: float) -> None:
        super().__init__(torch.optim.Adam, {"lr": lr})
        self.adams = {parameter: Adam(parameter, lr) for parameter in parameters}
        self.loss_scale = loss_scale

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        for parameter in params:
            if parameter.grad is None:
                continue
            if parameter not in self.adams:
                raise ValueError("A guide or prior must create all of its parameters on its first call.")
            self.adams[parameter].step(parameter.grad.mul_(self.loss_scale()))

    def get_state(self) -> State:
        return {"each": [adam.state_dict() for adam in self.adams.values()]}

    def set_state(self, state_dict: State) -> None:
        for adam, state in zip(self.adams.values(), state_dict["each"], strict=True):
            adam.load_state_dict(state)
