"""Shifting and rescaling a guide's sites from outside, with their densities kept right."""

from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from pyro_vt.algorithms.particles import Particles


class Anchor(Transform):
    """``shift + gain * (x - centre)`` in the unconstrained space of `support`. Only `shift` is learned."""

    bijective = True

    def __init__(self, support: constraints.Constraint, centre: Tensor, gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.domain = self.codomain = support
        self.centre, self.gain, self.shift = centre, gain, shift.requires_grad_()
        self._constrain = biject_to(support)

    def with_cache(self, cache_size: int = 1) -> "Anchor":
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

    def __init__(self, anchors: Mapping[str, Anchor], particles: Particles) -> None:
        super().__init__()
        self.anchors, self.particles = anchors, particles
        self.values: dict[str, Tensor] = {}
        self._used: dict[str, Anchor] = {}

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self.anchors:
            # A cached inverse is exact, as a Delta needs. A score-function gradient needs the real one.
            anchor = self._used[name] = self.anchors[name].with_cache(int(msg["fn"].has_rsample))
            msg["fn"] = dist.TransformedDistribution(msg["fn"], [anchor], validate_args=False)
        elif name in self.particles.sites and name not in self.particles.latent:
            msg["stop"] = True  # Some guides run the model, whose factors are no part of their density.

    def _pyro_post_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self.particles.latent:
            self.values[name] = msg["value"]
        if name in self._used:
            msg["value"] = self._used[name].inv(msg["value"])
