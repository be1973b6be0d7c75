"""The mellow Bellman operator: its contraction, and Theorem 1 of Tirinzoni et al. (2018)."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import expit

from pyro_vt.theory.mdp import Array, FiniteMDP, state_values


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
        advantage = below_best - state_values(below_best, 1.0)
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
