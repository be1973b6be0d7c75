import itertools
import math

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from pyro_vt.theory import (
    FiniteMDP,
    contraction_ratio,
    entropy_bound,
    fixed_point_bound,
    fixed_point_study,
    inverse_temperature,
)


@pytest.fixture(scope="module")
def study():
    return fixed_point_study(problems=25)


@pytest.fixture
def mdp():
    return FiniteMDP.random(4, 3, gamma=0.9, branching=2, rng=np.random.default_rng(0))


def test_value_iteration_finds_the_best_of_all_policies(mdp):
    states = np.arange(4)
    values = [
        np.linalg.solve(np.eye(4) - 0.9 * mdp.transitions[states, policy], mdp.rewards[states, policy])
        for policy in itertools.product(range(3), repeat=4)
    ]
    np.testing.assert_allclose(mdp.fixed_point().max(-1), np.max(values, axis=0), atol=1e-10)
    assert ((mdp.transitions > 0).sum(-1) == 2).all()


def test_the_mellow_fixed_point_is_the_value_of_its_boltzmann_policy(mdp):
    q = mdp.fixed_point(kappa=3.0)
    policy = softmax(inverse_temperature(q, kappa=3.0)[:, None] * q, axis=-1)
    following = (mdp.transitions[..., None] * policy).reshape(12, 12)
    np.testing.assert_allclose(q.ravel(), np.linalg.solve(np.eye(12) - 0.9 * following, mdp.rewards.ravel()))


@pytest.mark.parametrize("kappa", [1e-3, 1.0, 1e6])
def test_inverse_temperature_of_two_actions(kappa):
    best_share = (logsumexp([0, kappa]) - math.log(2)) / kappa
    expected = math.log(best_share / (1 - best_share))
    assert inverse_temperature([0, 1], kappa=kappa) == pytest.approx(expected, rel=1e-6)
    assert inverse_temperature([1, 1], kappa=kappa) == kappa / 2


def test_the_operator_contracts_by_the_discount_and_no_better(study, mdp):
    assert (study.contraction <= study.gamma * (1 + 1e-9)).all()
    q = np.random.default_rng(1).normal(size=(4, 3))
    assert contraction_ratio(mdp, q, q + 2, kappa=5) == pytest.approx(0.9)


@pytest.mark.parametrize("bound", ["bound", "bound_mellow_beta", "entropy_bound"])
def test_the_bounds_hold(study, bound):
    assert (study.error <= study[bound] + 1e-10).all()


def test_the_fixed_points_meet_monotonically(study):
    assert (study.groupby("problem").error.diff().dropna() < 0).all()


def test_one_state_shows_that_convergence_is_not_exponential():
    mdp, kappa = FiniteMDP([[[1.0], [1.0]]], [[1.0, 0.0]], gamma=0.5), 100.0
    error = np.abs(mdp.fixed_point() - mdp.fixed_point(kappa)).max()
    assert error == pytest.approx(math.log(2) / kappa)
    assert error == pytest.approx(entropy_bound(mdp, kappa=kappa))
    odds = kappa / math.log(2) - 1  # exp(beta * gap), as in the test of two actions.
    assert fixed_point_bound(mdp, kappa=kappa) == pytest.approx(4 / (1 + odds / 2))
    assert fixed_point_bound(mdp, kappa=kappa, beta=kappa) < 1e-40 < error


@pytest.mark.parametrize(
    ("transitions", "rewards", "gamma", "message"),
    [
        ([[1.0]], [[0.0]], 0.5, "must have shape"),
        ([[[0.5]]], [[0.0]], 0.5, "sum to 1"),
        ([[[1.0]]], [[math.nan]], 0.5, "finite"),
        ([[[1.0]]], [[0.0]], 1.0, "below 1"),
    ],
)
def test_refuses_what_is_no_mdp(transitions, rewards, gamma, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP(transitions, rewards, gamma)
