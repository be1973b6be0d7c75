"""What an action leads to: a Gaussian process for each entry of the next observation, and for the reward.

Each has a linear part, and a rational quadratic kernel with a length scale for every input. Termination is a
logistic regression on the same kind of kernel of the next observation.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

SCALES = {"length": (0.5, 1.0), "slope": (-0.5, 1.25), "amplitude": (-0.5, 1.25), "noise": (-3.0, 2.0)}
"""The mean and standard deviation of each scale's logarithm under its prior, in the data's own spreads."""
LEAST_NOISE = 1e-3
"""Keeps the covariance of a deterministic task's outcomes invertible."""
SHARPNESS = 30.0
"""The prior scale of the log odds of termination, which is usually certain or impossible."""

Scales = Mapping[str, Tensor]


class Outcomes(NamedTuple):
    """Transitions as `DynamicsModel` takes them, standardised.

    Attributes:
        inputs: The observation, the action and the next observation, ``(n, inputs)``.
        outputs: The change in each entry of the observation, and last the reward, ``(outputs, n)``.
        terminated: 1 where the task ended there.
        stray: Extra variance for outputs that no smooth function explains, as when a wall is hit.
    """

    inputs: Tensor
    outputs: Tensor
    terminated: Tensor
    stray: Tensor | float = 0.0


class Kernel(NamedTuple):
    """The prior covariance of some functions: of a constant, a linear part and a curved one.

    Attributes:
        rate: The reciprocal of the length scale along each input, ``(outputs, 1, inputs)``.
        slope: The scale of the linear part along each, likewise.
        amplitude: That of the curved part, ``(outputs, 1, 1)``.
    """

    rate: Tensor
    slope: Tensor
    amplitude: Tensor

    def linear(self, inputs: Tensor) -> Tensor:
        """Give the features ``(outputs, n, 1 + inputs)`` of the first two parts."""
        return torch.nn.functional.pad(inputs * self.slope, (1, 0), value=1.0)

    def curved(self, first: Tensor, second: Tensor) -> Tensor:
        """Give the last part's covariance ``(outputs, n, m)`` between two sets of inputs."""
        first, second = first * self.rate, second * self.rate
        halves = [(1 + x.square().sum(-1, keepdim=True)) / 2 for x in (first, second)]
        return self.amplitude.square() / torch.baddbmm(halves[0] + halves[1].mT, first, second.mT, alpha=-1)

    def process(self, inputs: Tensor, variance: Tensor) -> dist.Independent:
        """Give the distribution of the functions' values, with noise of `variance` ``(outputs, 1 or n)``."""
        linear, variance = self.linear(inputs), variance.expand(-1, len(inputs))
        covariance = torch.baddbmm(self.curved(inputs, inputs) + variance.diag_embed(), linear, linear.mT)
        return dist.MultivariateNormal(torch.zeros_like(variance), covariance).to_event(1)


@dataclass(frozen=True)
class DynamicsModel:
    """``next ~ GP(obs, action)``, ``reward ~ GP(obs, action, next)``, ``ends ~ Bernoulli(GP(next))``.

    Attributes:
        groups: For each input, which scales it has. The inputs of a one-hot category share theirs.
        causes: How many of the inputs come before the next observation.
        outputs: How many there are.
    """

    groups: Tensor
    causes: int
    outputs: int

    def __call__(self, batch: Outcomes) -> None:
        """Sample the scales, the outcomes and the terminations."""
        self.outcomes(batch)
        arrivals = batch.inputs[:, self.causes :]
        process = self.ending_kernel(arrivals).process(arrivals, arrivals.new_ones(1, 1))
        log_odds = pyro.sample("ending", process)[..., 0, :]
        pyro.sample("terminated", dist.Bernoulli(logits=log_odds).to_event(1), obs=batch.terminated)

    def outcomes(self, batch: Outcomes) -> None:
        """Sample the next observations and the rewards."""
        scales = {
            name: pyro.sample(name, dist.LogNormal(batch.inputs.new_full(shape, mean), spread).to_event(2))
            for (name, shape), (mean, spread) in zip(self.shapes().items(), SCALES.values(), strict=True)
        }
        process = self.kernel(scales).process(batch.inputs, self.noise(scales).square() + batch.stray)
        pyro.sample("outcomes", process, obs=batch.outputs)

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Give the shape of each scale."""
        groups = int(self.groups.max()) + 1
        return {name: (self.outputs, groups if name in ("length", "slope") else 1) for name in SCALES}

    def kernel(self, scales: Scales) -> Kernel:
        """Give the prior of the outcomes' means."""
        length, slope = (scales[name][:, None, self.groups] for name in ("length", "slope"))
        sees = torch.ones_like(length)
        sees[:-1, :, self.causes :] = 0
        # Distances grow with the number of inputs, and so must the lengths.
        return Kernel(
            sees / length / sees.sum(-1, keepdim=True).sqrt(), sees * slope, scales["amplitude"].unsqueeze(-1)
        )

    def noise(self, scales: Scales) -> Tensor:
        """Give each outcome's standard deviation about its mean, ``(outputs, 1)``."""
        return scales["noise"] + LEAST_NOISE

    def ending_kernel(self, arrivals: Tensor) -> Kernel:
        """Give the prior of the log odds of termination."""
        ones = arrivals.new_ones(1, 1, arrivals.shape[1])
        return Kernel(ones / arrivals.shape[1] ** 0.5, SHARPNESS * ones, 3 * SHARPNESS * ones[..., :1])
