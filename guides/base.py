"""What `KLBoundELBO` asks of a guide, and the AutoGuide conventions that all ours share."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.params import param_with_module_name
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution

SITE = "weights"
Generators = Sequence[torch.Generator] | None


class Guide(nn.Module, ABC):
    """A belief over a model's ``"weights"`` site that knows its own KL divergence from the prior.

    Args:
        model: A Pyro model. Its prior, found by tracing it, is the starting point.
        *args: Arguments to trace it with. Without any, the guide is set up by its first call.
        generators: One per run, for `draw` and `sample`. By default Torch's global one is used.

    Attributes:
        batch_shape: ``(runs,)``, or ``()`` for a model without a plate of runs.
        plate_nesting: How many axes the model's plates take, counting from the right.
        has_bound: Whether `kl` applies to the model's prior.
    """

    def __init__(self, model: Callable[..., object], *args: Any, generators: Generators = None) -> None:
        super().__init__()
        # Pyro finds parameters by name, so two guides must never share one.
        self.name = f"guide-{uuid.uuid4().hex}"
        self._model = (model,)  # A tuple hides a model that is itself a module from `parameters`.
        self.generators = generators
        self.has_bound = True
        self._ready = False
        if args:
            self.prepare(*args)

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Trace the model and create the parameters, unless that has been done."""
        if self._ready:
            return
        with poutine.block(), torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            trace = poutine.trace(self._model[0]).get_trace(*args, **kwargs)
            latent = [n for n in trace.stochastic_nodes if not site_is_subsample(trace.nodes[n])]
            if latent != [SITE] or len(trace.nodes[SITE]["fn"].event_shape) != 1:
                raise ValueError(
                    f"{type(self).__name__} needs a model whose one latent site is a vector named {SITE!r}, "
                    f"but this one has {latent}. Use a stock Pyro autoguide."
                )
            prior = trace.nodes[SITE]["fn"]
            self._plates = trace.nodes[SITE]["cond_indep_stack"]
            dims = [
                -f.dim for site in trace.nodes.values() for f in site.get("cond_indep_stack", ()) if f.dim
            ]
            self.batch_shape: torch.Size = prior.batch_shape
            self.plate_nesting: int = max([len(self.batch_shape), *dims])
            self.size: int = prior.event_shape[0]
            self._setup(prior)
        self._ready = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Guide:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(deepcopy(vars(self), memo) | {"name": f"guide-{uuid.uuid4().hex}"})
        return twin

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample the site, as any Pyro guide does. The arguments mirror the model's."""
        self.prepare(*args, **kwargs)
        self.register()
        with ExitStack() as stack:
            for frame in self._plates:
                stack.enter_context(pyro.plate(frame.name, frame.size, dim=frame.dim))
            return {SITE: pyro.sample(SITE, self.get_posterior())}

    def register(self) -> None:
        """Show the parameters to Pyro, so that the running `SVI.step` updates them."""
        for name, parameter in self.own_parameters.items():
            if parameter.requires_grad:
                pyro.param(param_with_module_name(self.name, name), parameter)

    def read(self, sites: Mapping[str, Any]) -> None:
        """Take note of the model's sample sites, as `KLBoundELBO` has just scored them."""

    def backward_only(self) -> AbstractContextManager[None]:
        """Return a context whose results will be differentiated once, by ``.backward()``, which is faster."""
        return nullcontext()

    @property
    def own_parameters(self) -> Mapping[str, Any]:
        """The parameters by name. Walking a module's tree, where it has none, would slow each step."""
        return dict(self.named_parameters()) if self._modules else self._parameters

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Return each weight's median, shape ``(*runs, size)``."""
        return {SITE: self.quantiles([0.5], *args, **kwargs)[SITE][0]}

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float] | Tensor, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Return each weight's quantiles, shape ``(quantiles, *runs, size)``."""
        self.prepare(*args, **kwargs)
        share, loc, scale = self.marginals()
        levels = torch.as_tensor(quantiles).to(loc).view(-1, 1, 1, 1)
        each = loc + scale * torch.special.ndtri(levels)
        low, high = each.amin(-2, keepdim=True), each.amax(-2, keepdim=True)
        for _ in range(40 if loc.shape[-2] > 1 else 0):  # A mixture's quantile lies between its parts'.
            middle = (low + high) / 2
            mass = (share.unsqueeze(-1) * torch.special.ndtr((middle - loc) / scale)).sum(-2, keepdim=True)
            low, high = torch.where(mass < levels, middle, low), torch.where(mass < levels, high, middle)
        return {SITE: low.view(len(levels), *self.batch_shape, self.size)}

    def _noise(self, like: Tensor, shape: tuple[int, ...], generators: Generators) -> Tensor:
        """Draw standard normals of shape ``(runs, *shape)``, each run from its own generator."""
        noise = like.new_empty(self.batch_shape.numel(), *shape)
        if generators is None:
            return noise.normal_()
        for row, generator in zip(noise.unbind(), generators, strict=True):
            row.normal_(generator=generator)
        return noise

    @abstractmethod
    def _setup(self, prior: Distribution) -> None:
        """Create the parameters, as near to `prior` as the family allows."""

    @abstractmethod
    def get_posterior(self, *args: Any, **kwargs: Any) -> Distribution:
        """Return the belief as a distribution with batch shape ``runs`` and event shape ``(size,)``."""

    @abstractmethod
    def marginals(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the components' shares ``(runs, components)``, means and standard deviations."""

    @abstractmethod
    def sample(self, count: int, generators: Generators = None) -> Tensor:
        """Draw independent weights without gradients, shape ``(count, *runs, size)``."""

    @abstractmethod
    def draw(self, particles: int) -> tuple[Tensor, Tensor]:
        """Draw weights for estimating an expectation and its gradient.

        Args:
            particles: Draws from each component.

        Returns:
            Weights ``(draws, *runs, size)``, and shares ``(draws, *runs)`` that sum to one over draws.
        """

    @abstractmethod
    def kl(self, prior: Distribution, *, tighten: int = 0) -> Tensor:
        """Bound ``KL(guide || prior)`` from above, shape ``runs``. It is exact for two Gaussians."""
