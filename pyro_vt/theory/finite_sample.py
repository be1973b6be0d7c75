"""Theorem 2 of Tirinzoni et al. (2018) as an experiment: Bellman error against data and distance."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from pyro.infer import SVI
from pyro.optim import ClippedAdam
from torch import Tensor

from pyro_vt.algorithms.elbo import KLBoundELBO
from pyro_vt.core.runtime import Scope
from pyro_vt.core.seeds import Seed
from pyro_vt.guides import CholeskyGuide
from pyro_vt.models import Batch, Features, GibbsModel, Linear, gaussian_prior, mixture_prior
from pyro_vt.theory.distance import gaussian_distance, softmin_distance
from pyro_vt.theory.mdp import FiniteMDP

STATES, ACTIONS, SOURCES = 4, 2, 5
KAPPA = 100.0
VARIANCE = 0.05
"""The Gaussian prior's jitter, the mixture's bandwidth, and the sources' scatter about their mean."""


def finite_sample_study(
    problems: int = 10,
    samples: Sequence[int] = (16, 64, 256, 1024),
    shifts: Sequence[float] = (0, 1, 2, 4, 8),
    *,
    gamma: float = 0.5,
    lam: float = 0.1,
    branching: int = 1,
    steps: int = 300,
    seed: int = 0,
) -> pd.DataFrame:
    """Measure the expected Bellman error of the variational posterior on small linear problems.

    A problem is a random MDP of four states and two actions with one-hot features, so its best weights
    are its mellow fixed point and the approximation error is zero. Five sources are scattered about
    a point at some distance from those weights. State-action pairs are drawn, and errors weighted, uniformly.

    Args:
        problems: How many MDPs.
        samples: The sizes N of the data set. Each set contains the smaller ones.
        shifts: Euclidean distances from the best weights to the mean of the sources.
        gamma: The discount.
        lam: Lambda, the weight of the prior.
        branching: Outcomes of each action. With one, the theorem's variance term is zero.
        steps: Optimiser steps for each posterior.
        seed: Fixes everything.

    Returns:
        One row for each ``method`` (``gvt``, ``1-mgvt``), ``samples``, ``problem`` and ``shift``, with
        ``distance``, that method's distance to the sources as the theorem prints it, and ``error``, the
        mean squared mellow Bellman error, exact for each of 1,000 draws from the posterior.
    """
    if min(problems, steps, min(samples, default=0), len(shifts)) < 1 or not lam > 0:
        raise ValueError(
            "problems, steps, lam and every one of samples must be positive; shifts needs a value"
        )
    seeds = [Seed(seed, problem) for problem in range(problems)]
    mdps = [
        FiniteMDP.random(STATES, ACTIONS, gamma=gamma, branching=branching, rng=s.rng("mdp")) for s in seeds
    ]
    runs = [(problem, shift) for problem in range(problems) for shift in shifts]
    best = torch.from_numpy(np.stack([mdp.fixed_point(KAPPA).T.ravel() for mdp in mdps])).float()
    best = best.repeat_interleave(len(shifts), 0)
    sources = best.unsqueeze(1) + torch.stack([_offsets(shift, seeds[problem]) for problem, shift in runs])
    data = [_transitions(mdps[problem], max(samples), seeds[problem]) for problem, _ in runs]
    obs, action, reward, next_obs = map(torch.stack, zip(*data, strict=True))
    methods = {
        "gvt": (gaussian_prior(sources, jitter=VARIANCE), gaussian_distance(best, sources, jitter=VARIANCE)),
        "1-mgvt": (
            mixture_prior(sources, bandwidth=VARIANCE),
            softmin_distance(best, sources, bandwidth=VARIANCE),
        ),
    }
    q, every_state = Linear(Features(STATES), ACTIONS), torch.eye(STATES).expand(len(runs), -1, -1)
    rows = []
    for method, (prior, distances) in methods.items():
        model = GibbsModel(q, prior, gamma=gamma, lam=lam, kappa=KAPPA, psi=1.0)
        for n in samples:
            batch = Batch(
                obs[:, :n], action[:, :n], reward[:, :n], next_obs[:, :n], torch.ones(len(runs), n), n
            )
            guide = minimise(model, batch, [seeds[problem] for problem, _ in runs], steps=steps)
            tables = q(guide.sample(1_000), every_state).transpose(0, 1).numpy()
            for (problem, shift), distance, table in zip(runs, distances, tables, strict=True):
                error = np.mean((mdps[problem].backup(table, KAPPA) - table) ** 2)
                rows.append((method, n, problem, shift, distance, error))
    return pd.DataFrame(rows, columns=["method", "samples", "problem", "shift", "distance", "error"])


def minimise(model: GibbsModel, batch: Batch, seeds: Sequence[Seed], *, steps: int) -> CholeskyGuide:
    """Minimise the paper's equation 2 on a whole data set, with one seed for each of its runs."""
    generators = [torch.Generator().manual_seed(seed.integer("guide")) for seed in seeds]
    # The step size falls 300-fold, and Adam's short memory forgets the large early gradients.
    optim = ClippedAdam({"lr": 0.3, "lrd": 300 ** (-1 / steps), "betas": (0.8, 0.9), "clip_norm": np.inf})
    with Scope()():
        guide = CholeskyGuide(model, batch, generators=generators)
        svi = SVI(model, guide, optim, KLBoundELBO(num_particles=4, tighten=1))
        for _ in range(steps):
            svi.step(batch)
    return guide


def _offsets(shift: float, seed: Seed) -> Tensor:
    """Scatter ``(sources, size)`` points whose mean lies `shift` from the origin."""
    rng = seed.rng("sources")
    direction = rng.normal(size=STATES * ACTIONS)
    scatter = rng.normal(0, VARIANCE**0.5, (SOURCES, len(direction)))
    return torch.from_numpy(scatter - scatter.mean(0) + shift * direction / np.linalg.norm(direction)).float()


def _transitions(mdp: FiniteMDP, count: int, seed: Seed) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Draw independent one-hot states, actions, rewards and one-hot next states."""
    state, action = seed.rng("pairs").integers((STATES, ACTIONS), size=(count, 2)).T
    next_obs = seed.rng("outcomes").multinomial(1, mdp.transitions[state, action])
    reward = torch.from_numpy(mdp.rewards[state, action]).float()
    return torch.eye(STATES)[state], torch.tensor(action), reward, torch.from_numpy(next_obs).float()
