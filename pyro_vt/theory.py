"""The theorems of Tirinzoni et al. (2018) as functions, and experiments that check them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from pyro.infer import SVI
from pyro.optim import ClippedAdam
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor

from pyro_vt.algorithms.elbo import KLBoundELBO
from pyro_vt.core.runtime import Scope
from pyro_vt.core.seeds import Seed
from pyro_vt.core.spaces import Array
from pyro_vt.guides import CholeskyGuide
from pyro_vt.models import Batch, Features, GibbsModel, Linear, gaussian_prior, mellowmax, mixture_prior

# The problems of `finite_sample_study`.
STATES, ACTIONS, SOURCES = 4, 2, 5
KAPPA = 100.0
VARIANCE = 0.05  # The Gaussian prior's jitter, the mixture's bandwidth, and the scatter of the sources.


def _state_values(q: ArrayLike, kappa: float = math.inf) -> Array:
    """Reduce ``(..., actions)`` to ``(...)`` by the mellowmax, or by the maximum at infinite `kappa`."""
    values = np.array(q, dtype=np.float64)
    return values.max(-1) if kappa == math.inf else mellowmax(torch.from_numpy(values), kappa=kappa).numpy()


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """A discounted Markov decision process given by its tables.

    Attributes:
        transitions: The next state's probabilities, shape ``(states, actions, states)``.
        rewards: Shape ``(states, actions)``.
        gamma: The discount, in ``[0, 1)``.
    """

    transitions: Array
    rewards: Array
    gamma: float

    def __post_init__(self) -> None:
        for name in ("transitions", "rewards"):
            object.__setattr__(self, name, np.array(getattr(self, name), dtype=np.float64))
        shape = self.rewards.shape
        if len(shape) != 2 or 0 in shape or self.transitions.shape != (*shape, shape[0]):
            raise ValueError(
                "transitions must have shape (states, actions, states) and rewards (states, actions), "
                f"got {self.transitions.shape} and {shape}"
            )
        if (self.transitions < 0).any() or not np.allclose(self.transitions.sum(-1), 1, rtol=0, atol=1e-6):
            raise ValueError("transitions must be probabilities that sum to 1 over the last axis")
        if not np.isfinite(self.rewards).all():
            raise ValueError("rewards must be finite")
        if not 0 <= self.gamma < 1:
            raise ValueError(f"gamma must be at least 0 and below 1, got {self.gamma}")

    @classmethod
    def random(
        cls, states: int, actions: int, *, gamma: float, branching: int, rng: np.random.Generator
    ) -> FiniteMDP:
        """Draw an MDP with rewards uniform in ``(-1, 1)``, where each action has `branching` outcomes."""
        if not 1 <= branching <= states:
            raise ValueError(f"branching must be from 1 to the number of states, {states}, got {branching}")
        transitions = np.zeros((states, actions, states))
        transitions[..., :branching] = rng.dirichlet(np.ones(branching), (states, actions))
        return cls(rng.permuted(transitions, axis=-1), rng.uniform(-1, 1, (states, actions)), gamma)

    def backup(self, q: ArrayLike, kappa: float = math.inf) -> Array:
        """Apply the mellow Bellman operator, or the optimal one, to ``(..., states, actions)``."""
        return self.rewards + self.gamma * np.inner(_state_values(q, kappa), self.transitions)

    def fixed_point(self, kappa: float = math.inf) -> Array:
        """Find the operator's fixed point by value iteration, shape ``(states, actions)``.

        The error is below ``1e-13`` times the bound on values, ``max|reward| / (1 - gamma)``.
        """
        q = self.rewards.copy()
        for _ in range(math.ceil(math.log(1e-13, self.gamma)) if self.gamma else 0):
            q = self.backup(q, kappa)
        return q


def contraction_ratio(mdp: FiniteMDP, q: ArrayLike, other: ArrayLike, *, kappa: float) -> Array:
    """Compute ``|T q - T other| / |q - other|`` in the maximum norm. It never exceeds the discount.

    Args:
        mdp: The process.
        q: Action values, shape ``(..., states, actions)``.
        other: Different action values, of the same shape.
        kappa: Sharpness of the mellowmax in the operator ``T``.

    Returns:
        Shape ``(...)``.
    """
    after = np.abs(mdp.backup(q, kappa) - mdp.backup(other, kappa)).max((-2, -1))
    return after / np.abs(np.subtract(q, other)).max((-2, -1))


def inverse_temperature(q: ArrayLike, *, kappa: float) -> Array:
    """Find the beta at which the Boltzmann policy's mean value is the mellowmax (Asadi & Littman, 2017).

    Args:
        q: Action values, shape ``(..., actions)``.
        kappa: Sharpness of the mellowmax.

    Returns:
        Shape ``(...)``, between 0 and `kappa`. Where actions tie, any beta serves and this is its
        limit, ``kappa / 2``.
    """

    def solve(values: Array) -> float:
        below_best = kappa * (values - values.max())
        if below_best.min() > -1e-5:
            return kappa / 2
        advantage = below_best - _state_values(below_best, 1.0)
        return kappa * brentq(lambda share: advantage @ np.exp(share * below_best), 0, 1, xtol=1e-300)

    if not 0 < kappa < math.inf:
        raise ValueError(f"kappa must be positive and finite, got {kappa}")
    return np.apply_along_axis(solve, -1, np.asarray(q, dtype=np.float64))


def fixed_point_bound(mdp: FiniteMDP, *, kappa: float, beta: ArrayLike | None = None) -> float:
    """Compute Theorem 1's bound on ``|Q* - mellow Q|`` in the maximum norm.

    It is ``2 gamma R / (1 - gamma)^2 * max_s 1 / (1 + exp(beta(s) g(s)) / actions)``, where ``R``
    bounds the rewards and ``g`` is the gap in ``Q*`` between a state's two best actions.

    Args:
        mdp: The process.
        kappa: Sharpness of the mellowmax.
        beta: One inverse temperature, or one for each state. By default, those that `kappa` induces
            on ``Q*``, for which the bound always holds.
    """
    actions = mdp.rewards.shape[1]
    if actions == 1:
        return 0.0
    optimal = np.sort(mdp.fixed_point())
    if beta is None:
        beta = inverse_temperature(optimal, kappa=kappa)
    mistake = expit(math.log(actions) - np.multiply(beta, optimal[:, -1] - optimal[:, -2]))
    return float(2 * mdp.gamma * np.abs(mdp.rewards).max() / (1 - mdp.gamma) ** 2 * mistake.max())


def entropy_bound(mdp: FiniteMDP, *, kappa: float) -> float:
    """Compute ``gamma log(actions) / (kappa (1 - gamma))``, another bound on ``Q* - mellow Q``.

    The mellowmax lies at most ``log(actions) / kappa`` below the maximum, and reaches that as `kappa`
    grows wherever one action is best. So this is also the rate at which the fixed points meet.
    """
    return mdp.gamma * math.log(mdp.rewards.shape[1]) / (kappa * (1 - mdp.gamma))


def fixed_point_study(
    problems: int = 100, kappas: Sequence[float] = (0.1, 1, 10, 100, 1_000, 10_000), seed: int = 0
) -> pd.DataFrame:
    """Check the contraction and Theorem 1 against value iteration on random MDPs.

    The MDPs have 2 to 10 states, 2 to 5 actions, any branching, and a discount from 0.1 to 0.95.

    Returns:
        One row for each ``problem`` and ``kappa``, with ``states``, ``actions``, ``gamma`` and

        - ``contraction``: the largest `contraction_ratio` among 100 random pairs;
        - ``error``: ``|Q* - mellow Q|``;
        - ``bound``: Theorem 1, with beta induced on ``Q*``;
        - ``bound_mellow_beta``: the same, with beta induced on the mellow fixed point;
        - ``bound_kappa_as_beta``: the same, with kappa in the place of beta;
        - ``entropy_bound``: see `entropy_bound`.
    """
    rows = []
    for problem in range(problems):
        rng = np.random.default_rng([seed, problem])
        states, actions, gamma = int(rng.integers(2, 11)), int(rng.integers(2, 6)), rng.uniform(0.1, 0.95)
        mdp = FiniteMDP.random(states, actions, gamma=gamma, branching=int(rng.integers(states)) + 1, rng=rng)
        optimal = mdp.fixed_point()
        # Offsets of every size make some pairs differ by nearly a constant, which contracts least.
        q = rng.normal(size=(100, states, actions))
        other = q + rng.normal(size=q.shape) + np.geomspace(1e-2, 1e3, len(q))[:, None, None]
        for kappa in kappas:
            mellow = mdp.fixed_point(kappa)
            mellow_beta = inverse_temperature(mellow, kappa=kappa)
            rows.append(
                {
                    "problem": problem,
                    "kappa": kappa,
                    "states": states,
                    "actions": actions,
                    "gamma": gamma,
                    "contraction": contraction_ratio(mdp, q, other, kappa=kappa).max(),
                    "error": np.abs(optimal - mellow).max(),
                    "bound": fixed_point_bound(mdp, kappa=kappa),
                    "bound_mellow_beta": fixed_point_bound(mdp, kappa=kappa, beta=mellow_beta),
                    "bound_kappa_as_beta": fixed_point_bound(mdp, kappa=kappa, beta=kappa),
                    "entropy_bound": entropy_bound(mdp, kappa=kappa),
                }
            )
    return pd.DataFrame(rows)


def gaussian_distance(
    target: ArrayLike | Tensor, sources: ArrayLike | Tensor, *, jitter: float = 1e-4, squared: bool = False
) -> Array:
    """Compute the Mahalanobis distance from a task's weights to the mean of GVT's prior.

    Args:
        target: The task's optimal weights, shape ``(..., size)``.
        sources: The sources' weights, shape ``(..., sources, size)``. Leading axes broadcast.
        jitter: What the prior adds to each variance.
        squared: Give the square, which is what enters the KL divergence. The theorem prints the norm.

    Returns:
        Shape ``(...)``.
    """
    weights, known = _checked(target, sources, "jitter", jitter)
    prior = gaussian_prior(known, jitter=jitter)
    square = 2 * (prior.log_prob(prior.mean) - prior.log_prob(weights)).clamp_min(0)
    return (square if squared else square.sqrt()).numpy()[()]


def softmin_distance(
    target: ArrayLike | Tensor, sources: ArrayLike | Tensor, *, bandwidth: float = 1e-5, squared: bool = False
) -> Array:
    """Compute the smoothed distance to the nearest source that governs MGVT (the paper's equation 5).

    With ``d_j`` the Euclidean distance to source ``j``, it is
    ``sum_j softmax(-d / (2 bandwidth))_j d_j / bandwidth``. Its units are not those of `gaussian_distance`.

    Args:
        target: The task's optimal weights, shape ``(..., size)``.
        sources: The sources' weights, shape ``(..., sources, size)``. Leading axes broadcast.
        bandwidth: The variance of each of the prior's components.
        squared: Square each ``d_j``, as the KL divergence does. The theorem prints the norm.

    Returns:
        Shape ``(...)``.
    """
    weights, known = _checked(target, sources, "bandwidth", bandwidth)
    squares = (weights.unsqueeze(-2) - known).square().sum(-1)
    scaled = (squares if squared else squares.sqrt()) / bandwidth
    return ((-scaled / 2).softmax(-1) * scaled).sum(-1).numpy()[()]


def _checked(target: object, sources: object, name: str, variance: float) -> tuple[Tensor, Tensor]:
    """Return both as float64 tensors, refusing arguments that have no distance."""
    weights, known = (
        torch.from_numpy(np.array(x.detach().cpu().numpy() if isinstance(x, Tensor) else x, dtype=np.float64))
        for x in (target, sources)
    )
    if known.dim() < 2 or not known.numel() or weights.shape[-1:] != known.shape[-1:]:
        raise ValueError(
            "target must have shape (..., size) and sources (..., sources, size), with at least one source; "
            f"got {tuple(weights.shape)} and {tuple(known.shape)}"
        )
    np.broadcast_shapes(weights.shape[:-1], known.shape[:-2])
    if not (weights.isfinite().all() and known.isfinite().all()):
        raise ValueError("target and sources must hold finite weights")
    if not 0 < variance < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {variance}")
    return weights, known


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
    return torch.eye(STATES)[state.tolist()], torch.tensor(action), reward, torch.from_numpy(next_obs).float()


def plot_finite_sample(study: pd.DataFrame) -> Figure:
    """Draw the mean Bellman error against N and against distance, with 95% intervals over problems.

    Args:
        study: What `finite_sample_study` returns.

    Returns:
        A figure with one row of two panels for each method. It needs no display; call ``savefig``.
    """
    cells = study.groupby(["method", "samples", "shift"], as_index=False).agg(
        distance=("distance", "mean"), error=("error", "mean"), sem=("error", "sem"), n=("error", "size")
    )
    cells["margin"] = cells["sem"] * stats.t.ppf(0.975, cells["n"] - 1)
    methods = study["method"].unique()
    figure = Figure(figsize=(9, 3.2 * len(methods)), layout="constrained")
    panels = (("samples", "shift", "transitions, N"), ("distance", "samples", "distance to the sources"))
    for method, row in zip(
        methods, figure.subplots(len(methods), 2, sharey=True, squeeze=False), strict=True
    ):
        for axes, (x, by, label) in zip(row, panels, strict=True):
            for level, line in cells[cells["method"] == method].groupby(by):
                axes.errorbar(line[x], line["error"], line["margin"], marker="o", capsize=2, label=f"{level}")
            axes.set(xlabel=label, xscale="log" if x == "samples" else "linear", yscale="log", title=method)
            axes.legend(title=by, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        row[0].set_ylabel("expected Bellman error")
    return figure
