"""Pyro code from outside this package: running it many times, and starting a guide of it at the prior."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import MixtureSameFamily, Transform, biject_to, constraints

from pyro_vt.core.runtime import Scope
from pyro_vt.core.storage import State
from pyro_vt.guides import SITE, DiagonalGuide, GaussianParts, Generators, centre_and_spread

Model = Callable[[Any], Tensor]
"""Pyro code that takes a batch and returns the weights that it drew."""

PART_OF_PRIOR = "part_of_prior"
"""Marks, in their ``infer`` dictionaries, the sites of a prior that is more than one distribution."""
SUMMARY_DRAWS = 255
"""Draws behind a mean or a quantile, for which a guide that only samples has no formula."""


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Make `generator` stand in for Torch's global one, which Pyro's `sample` always uses."""
    device = generator.device
    shared = torch.default_generator
    if device.type != "cpu":
        shared = torch.get_device_module(device).default_generators[device.index or 0]
    with Scope()():  # For its lock, which keeps other agents' threads off the global generator.
        callers = shared.get_state()
        shared.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(shared.get_state())
            shared.set_state(callers)


def sample_sites(trace: poutine.Trace) -> dict[str, Any]:
    """Return a trace's sample sites, observed ones included, without those that plates add."""
    return {
        n: site for n, site in trace.nodes.items() if site["type"] == "sample" and not site_is_subsample(site)
    }


def log_density(site: Mapping[str, Any]) -> Tensor:
    """Score a traced sample site, with its scale and mask."""
    return scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])


class Draws(NamedTuple):
    """Runs of a model or a guide, along a leading axis.

    Attributes:
        sites: The values of the model's latent and deterministic sites, ``(count, *shape)`` each.
        log_prob: The log density of each whole trace, ``(count,)``; zero unless asked for.
        weights: Shape ``(count, size)``; of no size if the code returned none.
    """

    sites: dict[str, Tensor]
    log_prob: Tensor
    weights: Tensor


class Sites:
    """The sites of a model, and how to run one run's model or guide many times.

    Args:
        model: The model.
        example: A batch to trace it with.
        broadcasts: Whether draws can share a plate. Otherwise they take turns.

    Attributes:
        all: Every sample site, from one trace.
        latent: Those that a guide must sample.
        size: The number of weights.
        direct: Whether the weights are the value of the site ``"weights"``.
        simple: Whether that site is the whole prior, and all there is to infer or to record.
        nesting: How many axes the model's own plates take.
    """

    def __init__(self, model: Model, example: Any, *, broadcasts: bool = True) -> None:
        with poutine.block(), torch.no_grad():
            trace = poutine.trace(model).get_trace(example)
        weights, self.all, self.broadcasts = trace.nodes["_RETURN"]["value"], sample_sites(trace), broadcasts
        if not isinstance(weights, Tensor) or not weights.dim():
            raise ValueError(
                f"A model must return the weights that it drew, but it returned {weights!r:.80}."
            )
        self.latent = {name: site for name, site in self.all.items() if not site["is_observed"]}
        self._kept = [n for n, x in self.all.items() if n in self.latent or x["infer"].get("_deterministic")]
        self.size = weights.shape[-1]
        self.direct = SITE in self.latent and self.latent[SITE]["value"] is weights
        alone = self.direct and self._kept == [SITE] and not trace.param_nodes
        self.simple = alone and not self.all[SITE]["infer"].get(PART_OF_PRIOR)
        frames = [frame for site in self.all.values() for frame in site["cond_indep_stack"]]
        self.nesting: int = max((-frame.dim for frame in frames if frame.vectorized), default=0)

    def run(
        self,
        program: Callable[[], Any],
        count: int,
        given: Mapping[str, Tensor] | None = None,
        *,
        scored: bool = False,
    ) -> Draws:
        """Run the model or a guide `count` times, unseen by the caller's handlers.

        Args:
            program: Either, with its batch bound.
            count: How many times.
            given: Values for latent sites, ``(count, *shape)`` each.
            scored: Also compute the log density.
        """
        given = {name: value for name, value in (given or {}).items() if name in self.latent}
        if self.broadcasts:
            data = {name: x.reshape(self._plated(name, count)) for name, x in given.items()}
            return self._once(program, data, count, scored)
        each = [self._once(program, {n: x[i] for n, x in given.items()}, None, scored) for i in range(count)]
        sites, *others = zip(*each, strict=True)
        return Draws({n: torch.cat([one[n] for one in sites]) for n in sites[0]}, *map(torch.cat, others))

    def _plated(self, name: str, count: int) -> tuple[int, ...]:
        site = self.latent[name]
        return (count, *(1,) * (self.nesting - len(site["fn"].batch_shape)), *site["value"].shape)

    def _once(
        self, program: Callable[[], Any], data: dict[str, Tensor], count: int | None, scored: bool
    ) -> Draws:
        with (
            poutine.block(),
            poutine.trace() as tracer,
            poutine.condition(data=data),
            pyro.plate("particles", count, dim=-self.nesting - 1) if count else nullcontext(),
        ):
            result = program()
        found, rows = sample_sites(tracer.trace), count or 1
        for name, site in self.latent.items():
            expected = self._plated(name, count) if count else tuple(site["value"].shape)
            if name not in found or found[name]["value"].shape != expected:
                shapes = {n: tuple(x["value"].shape) for n, x in found.items()}
                raise ValueError(f"it must sample {name!r} with shape {expected}, not {shapes or 'nothing'}")
        sites = {
            n: found[n]["value"].reshape(rows, *self.all[n]["value"].shape) for n in self._kept if n in found
        }
        log_prob = next(iter(sites.values())).new_zeros(rows, dtype=torch.float64)
        for site in found.values() if scored else ():
            log_prob = log_prob + log_density(site).reshape(rows, -1).sum(1)
        weights = result.reshape(rows, -1) if isinstance(result, Tensor) else log_prob.new_empty(rows, 0)
        return Draws(sites, log_prob, weights)

    @torch.no_grad()
    def check(self, program: Callable[[], Any], what: str) -> None:
        """Refuse a model or a guide whose sites have the wrong shapes, alone or in a plate of draws."""
        remedy = ""
        try:
            self._once(program, {}, None, scored=True)
            remedy = (
                ". Write it to broadcast over a leading axis of draws, or set the attribute "
                "broadcasts = False on your function, so that the draws take turns"
            )
            for count in (2, 3) * self.broadcasts:  # No wrong axis can have both lengths.
                self.run(program, count, scored=True)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"The {what} failed: {error}{remedy}.") from error


class ExternalGuide:
    """One run's guide of any make, moved so that it starts at the prior.

    Whatever units the guide starts in, each of its continuous sites is shifted and rescaled, in
    unconstrained space, to the prior's centre and spread. The shift goes on being learned. The
    guide's parameters live in a store of their own, so its names never meet anybody else's.

    Args:
        build: Makes the guide from the model.
        model: The model.
        example: A batch to trace it with.
        sites: Its sites.
        generator: The source of all randomness, except when the guide is called as Pyro code.

    Attributes:
        inner: What `build` returned, in its own units.
    """

    def __init__(
        self,
        build: Callable[[Model], Any],
        model: Model,
        example: Any,
        sites: Sites,
        generator: torch.Generator,
    ) -> None:
        self.sites, self.generator = sites, generator
        self._model, self._guide = partial(model, example), partial(self, example)
        self._scope = Scope()
        self._anchors: dict[str, Anchor] = {}
        self._summary: tuple[list[int], tuple[Tensor, Tensor, Tensor]] | None = None
        with drawing_from(generator), poutine.block(), self._scope():
            # Randomness that a guide keeps outside its parameters, such as a flow's permutation, is drawn
            # again on loading. So stored agents need every draw up to its first call to stay as it is.
            self._model()
            self.inner = build(lambda batch=example: model(batch))  # type: ignore[misc]
            if not callable(self.inner):
                raise ValueError(
                    f"A guide's factory must return a guide, but it returned {self.inner!r:.80}."
                )
            with torch.no_grad():
                self._guide()  # An autoguide sets itself up on its first call.
            sites.check(self._guide, "guide")
        self._parameters = self._traced_parameters()

    def _traced_parameters(self) -> list[Tensor]:
        with drawing_from(self._fixed_generator()), poutine.block(), poutine.trace(param_only=True) as tracer:
            poutine.condition(self._model, self._guide())()
        found = (site["value"].unconstrained() for site in tracer.trace.nodes.values())
        return [x for x in dict.fromkeys(found) if x.requires_grad]

    def anchor(self, *, move: bool = True, rescale: bool = True) -> None:
        """Move each continuous site's centre to the prior's, and rescale its spread to the prior's."""
        sites = self.sites
        count = 1023 if sites.broadcasts and sites.size < 5_000 else SUMMARY_DRAWS
        with drawing_from(self.generator), poutine.block(), torch.no_grad():
            own = sites.run(self._guide, count).sites
            wanted = (
                {}
                if sites.simple and GaussianParts.of(sites.all[SITE]["fn"])
                else sites.run(self._model, count).sites
            )
            for name, site in sites.latent.items():
                prior = site["fn"]
                if prior.support.is_discrete:
                    continue
                unconstrain = biject_to(prior.support).inv
                centre, spread = centre_and_spread(unconstrain(own[name]))
                if not wanted or (name == SITE and isinstance(prior, MixtureSameFamily)):
                    # Where our own guides start, which under a mixture is one component wide.
                    start = DiagonalGuide(partial(pyro.sample, SITE), prior)
                    _, to_centre, to_spread = (x[0, 0] for x in start.marginals())
                else:
                    to_centre, to_spread = centre_and_spread(unconstrain(wanted[name]))
                gain = torch.where((spread > 0) & rescale, to_spread / spread, 1.0)
                self._anchors[name] = Anchor(
                    prior.support, centre, gain, (to_centre if move else centre).clone()
                )
        self._parameters = self._traced_parameters()

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample the model's latent sites, as any Pyro guide does. The arguments mirror the model's."""
        with self._scope():
            if isinstance(self.inner, nn.Module) and not isinstance(self.inner, PyroModule):
                pyro.module("guide", self.inner)  # SVI would otherwise leave it untrained, silently.
            for name, anchor in self._anchors.items():
                pyro.param(f"{name}$shift", anchor.shift)
            with Anchored(self._anchors, self.sites) as handler:
                self.inner(*args, **kwargs)
        return handler.values

    @torch.no_grad()
    def draws(self, count: int, generator: torch.Generator, *, scored: bool = False) -> Draws:
        """Draw every site and the weights. The density is the guide's."""
        with drawing_from(generator):
            own = self.sites.run(self._guide, count, scored=scored)
            if self.sites.simple:
                return own._replace(weights=own.sites[SITE])
            return self.sites.run(self._model, count, own.sites)._replace(log_prob=own.log_prob)

    def sample(self, count: int, generators: Generators = None) -> Tensor:
        """Draw independent weights without gradients, shape ``(count, size)``."""
        generator = generators[0] if generators else self.generator
        if not self.sites.direct:
            return self.draws(count, generator).weights
        with torch.no_grad(), drawing_from(generator):
            return self.sites.run(self._guide, count).sites[SITE]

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
        return {name: x.sort(0).values[ranks] for name, x in (drawn.sites | {SITE: drawn.weights}).items()}

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Estimate each site's median."""
        return {name: values[0] for name, values in self.quantiles([0.5]).items()}

    def parameters(self) -> list[Tensor]:
        """List the unconstrained parameters of the guide, and of the model if it has any."""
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


class Anchor(Transform):
    """``shift + gain * (x - centre)`` in the unconstrained space of `support`. Only `shift` is learned."""

    bijective = True

    def __init__(self, support: constraints.Constraint, centre: Tensor, gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.domain = self.codomain = support
        self.centre, self.gain, self.shift = centre, gain, shift.requires_grad_()
        self._constrain = biject_to(support)

    def with_cache(self, cache_size: int = 1) -> Anchor:
        twin = Anchor(self.domain, self.centre, self.gain, self.shift)
        Transform.__init__(twin, cache_size)
        return twin

    def _call(self, x: Tensor) -> Tensor:
        return self._constrain(self.shift + self.gain * (self._constrain.inv(x) - self.centre))

    def _inverse(self, y: Tensor) -> Tensor:
        return self._constrain(self.centre + (self._constrain.inv(y) - self.shift) / self.gain)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        constrain = self._constrain
        before, after = (constrain.log_abs_det_jacobian(constrain.inv(value), value) for value in (x, y))
        stretch = self.gain.log().reshape(
            *self.gain.shape[: self.gain.dim() - constrain.domain.event_dim], -1
        )
        return after - before + stretch.sum(-1)


class Anchored(Messenger):
    """Shows the handlers outside a guide its anchored sites, while the guide sees its own values.

    Attributes:
        values: The anchored values of the model's latent sites.
    """

    def __init__(self, anchors: Mapping[str, Anchor], sites: Sites) -> None:
        super().__init__()
        self.anchors, self.sites = anchors, sites
        self.values: dict[str, Tensor] = {}
        self._used: dict[str, Anchor] = {}

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self.anchors:
            # A cached inverse is exact, as a Delta needs. A score-function gradient needs the real one.
            anchor = self._used[name] = self.anchors[name].with_cache(int(msg["fn"].has_rsample))
            msg["fn"] = dist.TransformedDistribution(msg["fn"], [anchor], validate_args=False)
        elif name in self.sites.all and name not in self.sites.latent:
            msg["stop"] = True  # Some guides run the model, whose factors are no part of their density.

    def _pyro_post_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self.sites.latent:
            self.values[name] = msg["value"]
        if name in self._used:
            msg["value"] = self._used[name].inv(msg["value"])
