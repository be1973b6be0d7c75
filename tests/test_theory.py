import itertools
import math

import numpy as np
import pyro
import pytest
import torch
from scipy.spatial.distance import mahalanobis
from scipy.special import logsumexp, softmax

from pyro_vt.core.seeds import Seed
from pyro_vt.models import Batch, Features, GibbsModel, Linear, mixture_prior
from pyro_vt.theory import (
    FiniteMDP,
    contraction_ratio,
    entropy_bound,
    finite_sample_study,
    fixed_point_bound,
    fixed_point_study,
    gaussian_distance,
    inverse_temperature,
    minimise,
    plot_finite_sample,
    softmin_distance,
)


@pytest.fixture(scope="module")
def fixed_points():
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


def test_the_operator_contracts_by_the_discount_and_no_better(fixed_points, mdp):
    assert (fixed_points.contraction <= fixed_points.gamma * (1 + 1e-9)).all()
    q = np.random.default_rng(1).normal(size=(4, 3))
    assert contraction_ratio(mdp, q, q + 2, kappa=5) == pytest.approx(0.9)


@pytest.mark.parametrize("bound", ["bound", "bound_mellow_beta", "entropy_bound"])
def test_the_bounds_hold(fixed_points, bound):
    assert (fixed_points.error <= fixed_points[bound] + 1e-10).all()


def test_the_fixed_points_meet_monotonically(fixed_points):
    assert (fixed_points.groupby("problem").error.diff().dropna() < 0).all()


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


both = pytest.mark.parametrize("distance", [gaussian_distance, softmin_distance])


@pytest.mark.parametrize("count", [1, 3, 20])
def test_gaussian_distance_is_mahalanobis(count):
    rng = np.random.default_rng(0)
    target, sources = rng.normal(size=6), rng.normal(size=(count, 6))
    precision = np.linalg.inv(np.cov(sources.T, bias=True) + 0.01 * np.eye(6))
    expected = mahalanobis(target, sources.mean(0), precision)
    assert gaussian_distance(target, sources, jitter=0.01) == pytest.approx(expected)
    assert gaussian_distance(target, sources, jitter=0.01, squared=True) == pytest.approx(expected**2)


@pytest.mark.parametrize(("squared", "near", "far"), [(False, 1, 5), (True, 1, 25)])
def test_softmin_distance_by_hand(squared, near, far):
    a, b = math.exp(-near / 4), math.exp(-far / 4)
    actual = softmin_distance([0, 0], [[1, 0], [3, 4]], bandwidth=2, squared=squared)
    assert actual == pytest.approx((a * near + b * far) / (a + b) / 2)


def test_one_near_source_is_enough_for_the_mixture_alone():
    sources = np.array([[0.001, 0.0]] + [[30.0, 0.0]] * 9)
    assert softmin_distance([0, 0], sources) == pytest.approx(0.001 / 1e-5)
    assert gaussian_distance([0, 0], sources) == pytest.approx(3, rel=1e-3)


@both
def test_leading_axes_broadcast_and_tensors_are_taken(distance):
    rng = np.random.default_rng(0)
    targets, sources = rng.normal(size=(5, 1, 4)), rng.normal(size=(2, 3, 4))
    expected = [[distance(target[0], group) for group in sources] for target in targets]
    np.testing.assert_allclose(distance(torch.tensor(targets, requires_grad=True), sources), expected)


@both
@pytest.mark.parametrize(
    ("target", "sources", "message"),
    [
        ([0, 0], [0, 0], "must have shape"),
        ([0], [[0, 0]], "must have shape"),
        ([0, 0], np.empty((0, 2)), "at least one source"),
        ([math.nan], [[0]], "finite weights"),
    ],
)
def test_refuses_weights_that_do_not_fit(distance, target, sources, message):
    with pytest.raises(ValueError, match=message):
        distance(target, sources)


def test_refuses_a_variance_of_zero():
    with pytest.raises(ValueError, match="bandwidth must be positive"):
        softmin_distance([0], [[1]], bandwidth=0)


@pytest.fixture(scope="module")
def study():
    return finite_sample_study(problems=3, samples=(32, 512), shifts=(0, 3, 6), steps=200, seed=1)


def test_the_minimiser_is_the_posterior_of_a_linear_regression():
    rng, n, lam, variance = np.random.default_rng(0), 40, 0.1, 0.05
    x, y, source = rng.normal(size=(n, 3)), rng.normal(size=n), np.array([2.0, -1.0, 0.5])
    covariance = np.linalg.inv(2 / lam * x.T @ x + np.eye(3) / variance)
    mean = covariance @ (2 / lam * x.T @ y + source / variance)

    obs, reward, sources = (torch.tensor(a[None], dtype=torch.float32) for a in (x, y, source[None]))
    batch = Batch(obs, torch.zeros(1, n, dtype=torch.long), reward, obs, torch.zeros(1, n), n)
    model = GibbsModel(Linear(Features(3), 1), mixture_prior(sources, bandwidth=variance), gamma=0.5, lam=lam)
    posterior = minimise(model, batch, [Seed(0)], steps=300).get_posterior()

    np.testing.assert_allclose(posterior.mean[0].detach(), mean, atol=0.015)
    np.testing.assert_allclose(posterior.stddev[0].detach(), covariance.diagonal() ** 0.5, rtol=0.2)


def test_error_falls_with_data_and_grows_with_distance(study):
    assert (study.groupby(["method", "problem", "shift"]).error.diff().dropna() < 0).all()
    by_distance = study.sort_values("distance").groupby(["method", "problem", "samples"])
    assert (by_distance.error.diff().dropna() > 0).all()


def test_near_the_sources_the_error_is_the_posteriors_own_spread(study):
    # Each of the 8 weights adds 1/2 to the energy (N / lam) * error.
    np.testing.assert_allclose(study.query("shift == 0 and samples == 512").error, 4 * 0.1 / 512, rtol=0.2)


def test_a_seed_fixes_the_study_and_global_state_is_left_alone():
    state, names = torch.get_rng_state(), set(pyro.get_param_store().keys())
    first, second = (finite_sample_study(1, [8], [1], branching=2, steps=3) for _ in range(2))
    assert first.equals(second)
    assert torch.equal(torch.get_rng_state(), state)
    assert set(pyro.get_param_store().keys()) == names


def test_refuses_an_empty_study():
    with pytest.raises(ValueError, match="must be positive"):
        finite_sample_study(samples=[])


def test_the_plot_shows_the_means(study):
    against_samples, against_distance, _, _ = plot_finite_sample(study).axes
    expected = study.query("method == 'gvt'").pivot_table("error", "shift", "samples").to_numpy()
    for axes, table in ((against_samples, expected), (against_distance, expected.T)):
        np.testing.assert_allclose([bars[0].get_ydata().astype(float) for bars in axes.containers], table)
