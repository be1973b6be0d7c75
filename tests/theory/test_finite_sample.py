import numpy as np
import pyro
import pytest
import torch

from pyro_vt.core.seeds import Seed
from pyro_vt.models import Batch, Features, GibbsModel, Linear, mixture_prior
from pyro_vt.theory import finite_sample_study, plot_finite_sample
from pyro_vt.theory.finite_sample import minimise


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
