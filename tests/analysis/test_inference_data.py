import json

import arviz as az
import gymnasium as gym
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from pyro.infer.inspect import get_model_relations
from scipy import stats

import pyro_vt as vt


@pytest.fixture(scope="module")
def cartpole():
    sources = vt.Sources.builtin("cartpole").sample(3, seed=0)
    agent = vt.Agent(gym.make("pyro_vt/CartPole-v0"), sources, method="2-mgvt", seed=0, batch_size=8)
    agent.learn(12)
    return agent


def test_named_weights_give_the_q_values_beside_them(cartpole):
    obs = np.array([[0.0, 0.1, 0.02, -0.1], [0.5, 0.0, -0.05, 0.2]], np.float32)
    features = cartpole.model.q.features(torch.tensor(obs)).numpy()

    data = cartpole.to_arviz(obs, draws=5)

    assert isinstance(data, xr.DataTree)
    for group in (data.posterior, data.prior):
        inputs = xr.DataArray(features, dims=("state", "feature"))
        hidden = np.maximum(xr.dot(group["layer0_weight"], inputs, dim="feature") + group["layer0_bias"], 0)
        q = xr.dot(group["layer1_weight"], hidden, dim="layer0_unit") + group["layer1_bias"]
        np.testing.assert_allclose(q.transpose("chain", "draw", "state", "action"), group["q"], rtol=1e-4)


def test_it_round_trips_through_netcdf_and_goes_into_arviz(cartpole, tmp_path):
    data = cartpole.to_arviz(draws=50)

    data.to_netcdf(str(tmp_path / "agent.nc"))
    loaded = az.from_netcdf(str(tmp_path / "agent.nc"))

    for group in (
        "posterior",
        "prior",
        "posterior_predictive",
        "log_likelihood",
        "observed_data",
        "constant_data",
    ):
        for name, values in data[group].data_vars.items():
            xr.testing.assert_equal(loaded[group][name], values)
    assert json.loads(loaded.attrs["settings"])["batch_size"] == 8
    summary = az.summary(loaded, var_names=["layer1_bias"], kind="stats", round_to=6)
    np.testing.assert_allclose(
        summary["mean"], data.posterior["layer1_bias"].mean(["chain", "draw"]), atol=1e-4
    )


def test_td_residuals_are_rewards_less_values_where_episodes_end(problem):
    agent = problem.agent()
    design, rewards = problem.feed(agent, 6)

    data = agent.to_arviz(draws=3)

    weights = data.posterior["layer0_weight"].values.reshape(3, 4)
    np.testing.assert_allclose(
        data.posterior_predictive["td_residual"][0], rewards - weights @ design.T, atol=1e-5
    )


@pytest.mark.parametrize("freedom", [None, 5.0])
def test_td_is_observed_replicated_and_scored_under_the_models_likelihood(problem, freedom):
    agent = problem.agent(model=freedom and problem.observed(lambda: dist.StudentT(freedom, 0.0, 0.1)))
    design, rewards = problem.feed(agent, 6)

    data = agent.to_arviz(draws=500)

    predicted = data.posterior["layer0_weight"].values.reshape(-1, 4) @ design.T
    noise = stats.t(freedom, scale=0.1) if freedom else stats.norm(scale=0.1)
    np.testing.assert_allclose(data.observed_data["td"], rewards, atol=1e-5)
    np.testing.assert_allclose(data.log_likelihood["td"][0], noise.logpdf(rewards - predicted), atol=1e-3)
    assert (
        stats.kstest((data.posterior_predictive["td"][0].values - predicted).ravel(), noise.cdf).pvalue
        > 0.001
    )


def test_loo_is_the_exact_one_and_compare_prefers_the_true_noise(problem):
    agents = {lam: problem.placed(count=40, lam=lam)[0] for lam in (0.02, 0.5)}
    design, rewards = problem.feed(problem.agent(), 40)
    exact = 0
    for row, (x, y) in enumerate(zip(design, rewards, strict=True)):
        mean, covariance = problem.exact(agents[0.02], np.delete(design, row, 0), np.delete(rewards, row))
        exact += stats.norm(x @ mean, (x @ covariance @ x + 0.01) ** 0.5).logpdf(y)

    data = {str(lam): agent.to_arviz() for lam, agent in agents.items()}

    loo = az.loo(data["0.02"], var_name="td")
    assert loo.elpd == pytest.approx(exact, abs=1)
    assert az.compare(data, var_name="td").index[0] == "0.02"
    assert "predictive_dist" in az.plot_ppc_dist(data["0.02"], var_names=["td"], num_samples=3).viz


def test_a_factor_of_ones_own_is_never_scored_as_the_gaussian(problem, caplog):
    def absolute(model):
        def edited(batch):
            weights = pyro.poutine.block(model, hide=["td"])(batch)
            pyro.factor("td", -model.td_error(weights, batch).abs().mean(-1) * batch.total)
            return weights

        return edited

    replaced, kept = (problem.agent(model=edit) for edit in (absolute, lambda model: model))
    for agent in (replaced, kept):
        problem.feed(agent, 3)

    assert "log_likelihood" in kept.to_arviz(draws=2)
    assert "log_likelihood" not in replaced.to_arviz(draws=2)
    assert "obs=errors" in caplog.text


@pytest.mark.parametrize("guide", ["cholesky", "AutoNormal"])
def test_pyros_own_tools_predict_q_values_and_draw_the_model(problem, guide):
    agent = problem.agent(guide=guide)
    problem.feed(agent, 3)
    batch = agent.sample_batch()

    with pyro.get_param_store().scope():
        drawn = pyro.infer.Predictive(agent.model, guide=agent.guide, num_samples=3)(batch)

    torch.testing.assert_close(drawn["q"], batch.obs @ drawn["weights"].view(3, 2, 2).mT)
    assert get_model_relations(agent.model, (batch,))["sample_sample"] == {"weights": [], "td": ["weights"]}


@pytest.mark.parametrize("method", ["gvt", "1-mgvt"])
def test_prior_draws_have_the_priors_moments(problem, method):
    agent = problem.agent(method=method, bandwidth=0.01)

    draws = agent.to_arviz(draws=8000).prior["layer0_weight"].values.reshape(-1, 4)

    sources = problem.sources.weights.numpy()
    np.testing.assert_allclose(draws.mean(0), sources.mean(0), atol=0.015)
    np.testing.assert_allclose(np.cov(draws.T), np.cov(sources.T, ddof=0) + 0.01 * np.eye(4), atol=0.008)


def test_further_sites_reach_arviz(problem):
    def prior(sources):
        scale = pyro.sample("prior/scale", dist.LogNormal(-2.0, 0.1))
        unit = pyro.sample("q", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        pyro.deterministic("variance", scale**2, event_dim=0)
        return sources[0] + scale.unsqueeze(-1) * unit

    data = problem.agent(prior=prior).to_arviz(draws=7)

    for group in (data.posterior, data.prior):
        scale, weights = group["prior_scale"].values, group["layer0_weight"].values.reshape(1, 7, 4)
        expected = problem.sources.weights[0].numpy() + scale[..., None] * group["q_site"].values
        np.testing.assert_allclose(weights, expected, atol=1e-6)
        np.testing.assert_allclose(group["variance"], scale**2)


def test_a_module_keeps_its_own_parameter_names(problem):
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.q = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.tensor(3.0))

        def forward(self, obs):
            return self.head(obs.sin()) * self.q

    sources = vt.Sources.from_modules(Gated(), problem.sources.spaces)

    posterior = vt.Agent(sources.spaces, sources, method="gvt", seed=0).to_arviz(draws=9).posterior

    assert set(posterior.data_vars) == {"head.weight", "head.bias", "q_weight", "q"}
    np.testing.assert_allclose(
        posterior["q"][0, :, 0], (posterior["head.bias"] * posterior["q_weight"])[0], rtol=1e-5
    )


def test_a_method_without_a_posterior_says_which_have_one(problem):
    with pytest.raises(ValueError, match="keeps no posterior"):
        vt.Agent(problem.sources.spaces, method="ddqn").to_arviz()
