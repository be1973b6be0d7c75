"""Running Pyro code of unknown make: many times over, and on a random stream of our choosing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_vt.core.runtime import Scope

Program = Callable[[], Any]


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


class Draws(NamedTuple):
    """Runs of a program, along a leading axis.

    Attributes:
        sites: The values of the model's latent and deterministic sites, ``(count, *shape)`` each.
        log_prob: The log density of each whole trace, ``(count,)``; None unless asked for.
        result: What the program returned, ``(count, size)``; None unless that is a tensor.
    """

    sites: dict[str, Tensor]
    log_prob: Tensor | None
    result: Tensor | None


class Particles:
    """The sites of one run's model, and how to run that model or its guide many times.

    Args:
        model: The model, with its arguments bound.

    Attributes:
        sites: Every sample site, from one trace.
        latent: Those that a guide must sample.
        nesting: How many axes the model's own plates take.
        together: Whether the runs share one plate. Otherwise they take turns.
    """

    def __init__(self, model: Program) -> None:
        with poutine.block(), torch.no_grad():
            self.sites = sample_sites(poutine.trace(model).get_trace())
        self.latent = {name: site for name, site in self.sites.items() if not site["is_observed"]}
        self._kept = [
            n for n, site in self.sites.items() if n in self.latent or site["infer"].get("_deterministic")
        ]
        frames = [frame for site in self.sites.values() for frame in site["cond_indep_stack"]]
        self.nesting: int = max((-frame.dim for frame in frames if frame.vectorized), default=0)
        self.together = True

    def require_broadcasting(self, program: Program) -> None:
        """Give up the shared plate unless `program` keeps its shapes inside one."""
        try:
            with torch.no_grad():
                for count in (2, 3):  # No wrong axis can have both lengths.
                    self.run(program, count, scored=True)
        except (RuntimeError, ValueError, IndexError):
            self.together = False

    def run(
        self, program: Program, count: int, given: Mapping[str, Tensor] | None = None, *, scored: bool = False
    ) -> Draws:
        """Run `program` `count` times, unseen by the caller's handlers.

        Args:
            program: The model, its prior or a guide.
            count: How many times.
            given: Values for latent sites, ``(count, *shape)`` each.
            scored: Also compute the log density.
        """
        given = {name: value for name, value in (given or {}).items() if name in self.latent}
        if self.together:
            data = {name: x.reshape(self._plated(name, count)) for name, x in given.items()}
            return self._once(program, data, count, scored)
        each = [self._once(program, {n: x[i] for n, x in given.items()}, None, scored) for i in range(count)]
        sites, *others = zip(*each, strict=True)
        log_prob, result = (None if parts[0] is None else torch.cat(parts) for parts in others)
        return Draws({name: torch.cat([one[name] for one in sites]) for name in sites[0]}, log_prob, result)

    def _plated(self, name: str, count: int) -> tuple[int, ...]:
        site = self.latent[name]
        return (count, *(1,) * (self.nesting - len(site["fn"].batch_shape)), *site["value"].shape)

    def _once(self, program: Program, data: dict[str, Tensor], count: int | None, scored: bool) -> Draws:
        with (
            poutine.block(),
            poutine.trace() as tracer,
            poutine.condition(data=data),
            pyro.plate("particles", count, dim=-self.nesting - 1) if count else nullcontext(),
        ):
            result = program()
        found, rows = sample_sites(tracer.trace), count or 1
        for name in self.latent.keys() & found.keys():
            expected = self._plated(name, count) if count else self.latent[name]["value"].shape
            if found[name]["value"].shape != expected:
                raise ValueError(
                    f"The site {name!r} has shape {tuple(found[name]['value'].shape)}, not {tuple(expected)}."
                )
        sites = {
            n: found[n]["value"].reshape(rows, *self.sites[n]["value"].shape)
            for n in self._kept
            if n in found
        }
        log_prob = None
        if scored:
            terms = [
                scale_and_mask(x["fn"].log_prob(x["value"]), x["scale"], x["mask"]) for x in found.values()
            ]
            log_prob = torch.stack([term.reshape(rows, -1).sum(1).double() for term in terms]).sum(0)
        return Draws(sites, log_prob, result.reshape(rows, -1) if isinstance(result, Tensor) else None)
