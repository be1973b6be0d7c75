"""Priors that users write."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution, MixtureSameFamily

from pyro_vt.algorithms.particles import sample_sites
from pyro_vt.core.runtime import Scope
from pyro_vt.guides import SITE
from pyro_vt.models import WeightMixture


def user_prior(code: Any, sources: Tensor, options: Mapping[str, Any]) -> Distribution | Callable[[], Tensor]:
    """Turn a user's prior into a `GibbsModel`'s: a plain distribution wherever it amounts to one.

    Args:
        code: A distribution, or Pyro code that returns one or returns the weights. It is given
            `sources` if it takes an argument.
        sources: The sources' weights, shape ``(sources, size)``.
        options: Keywords for the code.
    """
    if isinstance(code, Distribution):
        return _usable(code, sources.shape[-1])
    if not callable(code):
        raise ValueError(f"prior must be a name, a distribution or a function, got {code!r}.")
    signature = inspect.signature(code)
    arguments = [sources.clone()] if signature.parameters.keys() - options.keys() else []
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        raise ValueError(f"A prior is called as prior(sources, **prior_options): {error}.") from None
    program = partial(_sample, partial(code, *arguments, **options), sources.shape[-1], Scope())
    with poutine.block(), torch.no_grad():
        trace = poutine.trace(program).get_trace()
    weights, sites = trace.nodes["_RETURN"]["value"], sample_sites(trace)
    if not isinstance(weights, Tensor) or weights.shape != sources.shape[-1:] or not trace.stochastic_nodes:
        found = f"shape {tuple(weights.shape)}" if isinstance(weights, Tensor) else repr(weights)
        raise ValueError(
            f"A prior must return a distribution over {sources.shape[-1]} weights, or weights that it "
            f"draws with pyro.sample, but it returned {found}."
        )
    if list(sites) == [SITE] and sites[SITE]["value"] is weights and not trace.param_nodes:
        return _usable(sites[SITE]["fn"], sources.shape[-1])
    return program


def prior_program(prior: Distribution | Callable[[], Tensor]) -> Tensor:
    """Run either kind of prior as Pyro code that returns weights."""
    return pyro.sample(SITE, prior) if isinstance(prior, Distribution) else prior()


def _sample(code: Callable[[], Any], size: int, scope: Scope) -> Tensor:
    with scope():
        result = code()
        return pyro.sample(SITE, _usable(result, size)) if isinstance(result, Distribution) else result


def _usable(prior: Distribution, size: int) -> Distribution:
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
