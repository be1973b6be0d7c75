"""What each candidate policy earns: a Gaussian process over policies, observed through trials.

Policies that act alike earn alike, as in active offline policy selection (Konyushkova et al., 2021).
"""

from dataclasses import dataclass
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

OWN = 0.4
"""The share of a blend's variance that is its own, however like another it acts."""
UNLIKE = 0.25
"""The disagreement between two blends at which the rest of their correlation falls to 1 / e."""
INHERITED, SPECIFIC = 0.4, 0.25
"""The share of its blend's effect that a correction keeps, and of any gain that is tied to the blend."""
FROZEN = 0.5
"""The variance of a snapshot's return about that of the policy that it was taken from."""
LOG_NOISE, SCALE_PRIOR = -0.5, 1.0
"""The log noise's prior mean less the log amplitude's, and the prior standard deviation of each."""


class Evidence(NamedTuple):
    """What `ReturnsModel` is called with. The first six list the candidates, and then each trial's policy.

    Attributes:
        members: The share of each source in the blend that a policy follows, and last the share of none.
        kind: 0 for the blend as it is, and 1 for a correction of its values. Any other number names a way of
            improving on its actions, which also learns.
        trained: The transitions that such a policy has learned from, and otherwise 1.
        frozen: 1 for a snapshot, which has stopped learning.
        step: When it acts.
        expected: What rollouts in a model of the dynamics add to its prior mean.
        log_prior: For each candidate, that it is the best one. Minus infinity keeps it out of that contest.
        td: The log likelihood of the TD errors if it is.
        advantage: What each trial earned beyond what an untried policy is expected to.
        weight: The share of a whole episode that it stands for.
        luck: Measures of its first and last states that may explain what it earned, ``(trials, some)``.
        agreement: Between the sources' preferences, and none, as cosines.
        guess: At how far apart returns lie, before any are seen.
    """

    members: Tensor
    kind: Tensor
    trained: Tensor
    frozen: Tensor
    step: Tensor
    expected: Tensor
    log_prior: Tensor
    td: Tensor
    advantage: Tensor
    weight: Tensor
    luck: Tensor
    agreement: Tensor
    guess: Tensor


@dataclass
class ReturnsModel:
    """``returns ~ GP(policies)``; each trial is a noisy reading of one; and one candidate is the best.

    Attributes:
        drift: The share of a return's variance that changes with the plant.
        memory: Steps over which that share changes.
    """

    drift: float
    memory: float

    def __call__(self, evidence: Evidence) -> Tensor:
        """Sample the returns of the candidates, and then of the trials."""
        count, log_guess = len(evidence.log_prior), evidence.guess.log()
        amplitude = pyro.sample("amplitude", dist.LogNormal(log_guess, SCALE_PRIOR, validate_args=False))
        noise = pyro.sample("noise", dist.LogNormal(log_guess + LOG_NOISE, SCALE_PRIOR, validate_args=False))
        kernel = self.kernel(evidence)
        kernel[count:, count:] += evidence.luck @ evidence.luck.T
        prior = dist.MultivariateNormal(torch.zeros_like(kernel[0]), kernel, validate_args=False)
        returns = evidence.expected + amplitude.unsqueeze(-1) * pyro.sample("effects", prior)
        spread = noise.unsqueeze(-1) * evidence.weight.rsqrt()
        trials = dist.Normal(returns[..., count:], spread, validate_args=False)
        pyro.sample("trials", trials.to_event(1), obs=evidence.advantage)

        best = pyro.sample("best", dist.Categorical(logits=evidence.log_prior, validate_args=False))
        pyro.factor("td", evidence.td[best])
        highest = torch.where(evidence.log_prior.isfinite(), returns[..., :count], -torch.inf).argmax(-1)
        pyro.factor("is_best", (best == highest).to(returns).log())
        return returns

    def kernel(self, evidence: Evidence) -> Tensor:
        """Give the prior covariance of the policies' returns, in squared amplitudes."""
        members, kind, trained, frozen, step = evidence[:5]
        # Sources that cancel out still resemble themselves.
        products = torch.addmm(members, members, evidence.agreement, beta=1e-3) @ members.T
        lengths = products.diagonal().sqrt()
        apart = 1 - products / lengths.outer(lengths)
        alike = (1 - OWN) * (apart / -UNLIKE).exp() + OWN * (apart < 1e-9).to(apart)
        learns = (kind > 0).to(apart)
        inherited = 1 + (INHERITED - 1) * (kind == 1)
        blend = alike * inherited.outer(inherited)
        # What learning adds changes as the experience behind it multiplies.
        persistence = (-(trained.log() - trained.log()[:, None]).abs()).exp()
        gain = (1 - SPECIFIC + SPECIFIC * alike) * persistence * (kind == kind[:, None]) * learns
        snapshot = FROZEN * frozen.outer(frozen) * (trained == trained[:, None])
        lasting = 1 - self.drift + self.drift * ((step - step[:, None]).abs() / -self.memory).exp()
        return (blend + gain + snapshot) * lasting + torch.full_like(kind, 1e-6).diag()
