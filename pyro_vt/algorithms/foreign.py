"""Guides from elsewhere: Pyro's autoguides and users' own. All that is asked of them is to sample."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to

from pyro_vt.algorithms.anchor import Anchor, Anchored
from pyro_vt.algorithms.particles import Draws, Particles, drawing_from, sample_sites
from pyro_vt.algorithms.user_prior import prior_program
from pyro_vt.core.runtime import Scope
from pyro_vt.core.storage import State
from pyro_vt.guides import SITE, DiagonalGuide, GaussianParts, Generators, centre_and_spread
from pyro_vt.models import Batch, GibbsModel

SUMMARY_DRAWS = 255
"""Draws behind a mean or a quantile, for which a guide that only samples has no formula."""


class ForeignGuide:
    """One run's guide of any make, moved so that it starts at the prior.

    Whatever units the guide starts in, each of its continuous sites is shifted and rescaled, in
    unconstrained space, to the prior's centre and spread. The shift goes on being learned. The
    guide's parameters live in a store of their own, so its names never meet anybody else's.

    Args:
        factory: Called as ``factory(model, **options)``, it returns the guide. It may also be a guide.
        model: The model.
        example: A batch to trace it with.
        generator: The source of all randomness, except when the guide is called as Pyro code.
        options: Keywords for `factory`. An ``init_loc_fn`` or ``init_scale`` among them is respected.
        anchor: False leaves the guide exactly as it is written.

    Attributes:
        inner: What the factory returned, in its own units.
        particles: The model's sites.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        model: GibbsModel,
        example: Batch,
        generator: torch.Generator,
        options: Mapping[str, Any],
        *,
        anchor: bool = True,
    ) -> None:
        self.model, self.generator, self._example = model, generator, example
        self._scope = Scope()
        self._anchors: dict[str, Anchor] = {}
        self._summary: tuple[list[int], tuple[Tensor, Tensor, Tensor]] | None = None
        with drawing_from(generator), poutine.block():
            self.particles = Particles(partial(model, example))
            self.inner = self._build(factory, options)
            self._check()
            self.particles.require_broadcasting(partial(model, example))
            self.particles.require_broadcasting(self._unconditional)
            if anchor:
                self._anchor(move="init_loc_fn" not in options, rescale="init_scale" not in options)
            with poutine.trace(param_only=True) as tracer:
                poutine.condition(model, self._unconditional())(example)
        found = (site["value"].unconstrained() for site in tracer.trace.nodes.values())
        self._parameters: list[Tensor] = [x for x in dict.fromkeys(found) if x.requires_grad]

    def _build(self, factory: Callable[..., Any], options: Mapping[str, Any]) -> Any:
        def model(batch: Batch = self._example) -> Tensor:
            return self.model(batch)

        if isinstance(factory, nn.Module):
            raise ValueError(
                f"Each run builds its own guide: pass the class {type(factory).__name__}, or a function "
                "that takes the model and returns a guide."
            )
        with self._scope(), poutine.trace() as tracer:
            try:
                made = factory(model, **options)
            except TypeError as error:
                raise ValueError(f"A guide is built as guide(model, **guide_options): {error}.") from error
        if callable(made):
            return made
        if not sample_sites(tracer.trace):
            raise ValueError(f"The guide's factory must return a guide, but it returned {made!r}.")
        return partial(factory, **options)

    def _check(self) -> None:
        with torch.no_grad():
            self._unconditional()  # An autoguide sets itself up on its first call.
            sites = sample_sites(poutine.trace(self._unconditional).get_trace())
        for name, site in self.particles.latent.items():
            if name not in sites or sites[name]["value"].shape != site["value"].shape:
                found = {n: tuple(x["value"].shape) for n, x in sites.items()}
                raise ValueError(
                    f"The guide must sample {name!r} with shape {tuple(site['value'].shape)}, "
                    f"but it samples {found or 'nothing'}."
                )

    @torch.no_grad()
    def _anchor(self, *, move: bool, rescale: bool) -> None:
        count = 1023 if self.particles.together and self.model.q.size < 5_000 else SUMMARY_DRAWS
        own = self.particles.run(self._unconditional, count).sites
        prior = self.model.prior
        parts = GaussianParts.of(prior) if isinstance(prior, Distribution) else None
        wanted = {} if parts else self.particles.run(partial(prior_program, prior), count).sites
        for name, site in self.particles.latent.items():
            support = site["fn"].support
            if support.is_discrete:
                continue
            unconstrain = biject_to(support).inv
            centre, spread = centre_and_spread(unconstrain(own[name]))
            if wanted:
                to_centre, to_spread = centre_and_spread(unconstrain(wanted[name]))
            else:  # Where our own guides start, which under a mixture is one component wide.
                _, to_centre, to_spread = (
                    x[0, 0] for x in DiagonalGuide(self.model, self._example).marginals()
                )
            gain = torch.where((spread > 0) & rescale, to_spread / spread, 1.0)
            self._anchors[name] = Anchor(support, centre, gain, (to_centre if move else centre).clone())

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample the model's latent sites, as any Pyro guide does. The arguments mirror the model's."""
        with self._scope():
            if isinstance(self.inner, nn.Module) and not isinstance(self.inner, PyroModule):
                pyro.module("guide", self.inner)  # SVI would otherwise leave it untrained, silently.
            for name, anchor in self._anchors.items():
                pyro.param(f"{name}$shift", anchor.shift)
            with Anchored(self._anchors, self.particles) as handler:
                self.inner(*args, **kwargs)
        return handler.values

    def _unconditional(self) -> dict[str, Tensor]:
        return self(self._example)

    @torch.no_grad()
    def draws(self, count: int, generator: torch.Generator, *, scored: bool = False) -> Draws:
        """Draw every site. The result is the weights, and the density the guide's."""
        with drawing_from(generator):
            own = self.particles.run(self._unconditional, count, scored=scored)
            if isinstance(self.model.prior, Distribution):
                return own._replace(result=own.sites[SITE])
            return self.particles.run(self.model.prior, count, own.sites)._replace(log_prob=own.log_prob)

    def sample(self, count: int, generators: Generators = None) -> Tensor:
        """Draw independent weights without gradients, shape ``(count, size)``."""
        weights = self.draws(count, generators[0] if generators else self.generator).result
        assert weights is not None
        return weights

    def _fixed_generator(self) -> torch.Generator:
        return torch.Generator(self.generator.device).manual_seed(0)

    def marginals(self) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate what `pyro_vt.guides.Guide.marginals` gives, as one component, from fixed draws."""
        versions = [parameter._version for parameter in self._parameters]
        if self._summary is None or self._summary[0] != versions:
            weights = self.sample(SUMMARY_DRAWS, [self._fixed_generator()])[:, None, None]
            self._summary = versions, (weights.new_ones(1, 1), weights.mean(0), weights.std(0))
        return self._summary[1]

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Estimate each site's quantiles from fixed draws, shape ``(quantiles, *shape)``."""
        ranks = [round(level * (SUMMARY_DRAWS - 1)) for level in quantiles]
        drawn = self.draws(SUMMARY_DRAWS, self._fixed_generator())
        assert drawn.result is not None
        return {name: x.sort(0).values[ranks] for name, x in (drawn.sites | {SITE: drawn.result}).items()}

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Estimate each site's median."""
        return {name: values[0] for name, values in self.quantiles([0.5]).items()}

    def parameters(self) -> list[Tensor]:
        """List the unconstrained parameters of the guide, and of the prior if it has any."""
        return list(self._parameters)

    def state_dict(self) -> State:
        """Return every tensor that the draws depend on, by position: names need not repeat."""
        buffers = list(self.inner.buffers()) if isinstance(self.inner, nn.Module) else []
        fixed = [x for anchor in self._anchors.values() for x in (anchor.centre, anchor.gain)]
        return {str(index): x.detach() for index, x in enumerate(self._parameters + buffers + fixed)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore `state_dict` into a guide that was built alike."""
        own = self.state_dict()
        shapes = [[tuple(x.shape) for x in tensors.values()] for tensors in (own, state)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The guide and prior hold tensors of shapes {shapes[0]}, but those saved are {shapes[1]}. "
                "Pass the code that the agent was built with."
            )
        for name, tensor in own.items():
            tensor.copy_(state[name])
