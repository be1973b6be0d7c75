import math

import arviz as az
import gymnasium as gym
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_vt as vt
from pyro_vt.analysis.diagnosis import pareto_khat
from pyro_vt.core.source import Source
from pyro_vt.models import MLP, Features, Linear


def test_the_exact_posterior_raises_no_flag(problem):
    agent, mean, covariance = problem.placed()

    diagnosis = agent.diagnose()

    prior = agent.model.prior
    moved = np.sqrt(np.mean((mean - prior.mean.numpy()) ** 2 / prior.variance.numpy()))
    spread = np.sqrt(np.diag(covariance) / prior.variance.numpy()).mean()
    assert diagnosis.flagged == []
    assert diagnosis.figures["weights_moved"] == pytest.approx(moved, rel=1e-3)
    assert diagnosis.figures["weights_spread"] == pytest.approx(spread, rel=1e-3)
    assert diagnosis.figures["residual_ratio"] == pytest.approx(1, abs=0.3)
    assert diagnosis.figures["khat"] == -math.inf
    assert "R-hat" not in str(diagnosis)


@pytest.mark.parametrize(("factor", "verdict"), [(0.2, "too narrow"), (0.6, "too narrow"), (3, "too wide")])
def test_a_guide_of_the_wrong_width_is_flagged(problem, factor, verdict):
    diagnosis = problem.placed(factor)[0].diagnose()

    assert diagnosis.flagged == ["guide"]
    assert verdict in diagnosis.findings["guide"].text
    assert diagnosis.figures["width"] == pytest.approx(factor, rel=0.05)


def test_narrowness_is_found_where_khat_cannot_be_used(rooms_sources):
    agent = vt.Agent(rooms_sources.spaces, rooms_sources, method="gvt", lam=1e3, seed=0)
    agent.observe([0, 0], 0, 0.0, [0, 1])
    assert "guide" not in agent.diagnose().flagged

    agent.guide.unit.mul_(0.3)

    diagnosis = agent.diagnose()
    assert diagnosis.figures["width"] == pytest.approx(0.3, rel=0.1)
    assert "khat" not in diagnosis.figures
    assert agent.diagnose(khat=True).figures["khat"] > 0.7


def test_a_likelihood_that_is_too_sharp_is_called_overconfident(problem):
    diagnosis = problem.placed(lam=0.02 / 25)[0].diagnose()

    assert diagnosis.flagged == ["residuals"]
    assert diagnosis.figures["residual_ratio"] == pytest.approx(5, rel=0.3)


def test_a_point_estimate_and_an_empty_replay_are_explained(problem):
    agent = problem.agent(guide="AutoDelta")
    assert "no transitions" in agent.diagnose().findings["guide"].text

    problem.feed(agent, 2)

    assert "single point" in agent.diagnose().findings["guide"].text
    assert "sampled SVI" in agent.diagnose().findings["guide"].text


ONE_STATE = vt.Spaces(gym.spaces.Discrete(1), gym.spaces.Discrete(2))


def paid_for_ever(values, noise=0.0, length=10, **settings):
    """An agent that cannot learn, where the first action pays 1 and the second 0: the values are 5 and 4."""
    sources = vt.Sources([Source("only", Linear(Features(1), 2), torch.tensor(values))], ONE_STATE, 0.8)
    agent, rng = vt.Agent(ONE_STATE, sources, seed=0, lr=1e-9, **settings), np.random.default_rng(0)
    for step, action in enumerate(rng.integers(2, size=200), 1):
        agent.observe(0, action, 1 - action + noise * rng.normal(), 0, truncated=step % length == 0)
    return agent.diagnose()


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize(
    ("values", "bandwidth", "fails"),
    [([5.0, 4.0], 1e-4, False), ([3.0, 2.0], 1e-4, True), ([3.0, 2.0], 9, False)],
)
def test_intervals_fail_when_they_miss_the_true_values_whoever_acted(values, bandwidth, fails, noise):
    diagnosis = paid_for_ever(values, noise, method="1-mgvt", bandwidth=bandwidth, factor_lr=0, draws=1)

    assert ("predictions" in diagnosis.flagged) == fails


def test_without_a_posterior_the_error_of_the_values_is_still_measured():
    diagnosis = paid_for_ever([3.0, 2.0], length=200, method="bandit", updates=0)

    assert diagnosis.figures["return_bias"] == pytest.approx(2, abs=0.1)
    assert diagnosis.flagged == []
    assert "no posterior" in str(diagnosis)


def test_a_rule_without_values_is_named():
    env = gym.make("Pendulum-v1")
    agent = vt.Agent(env, vt.Sources.from_policies({"idle": lambda obs: [0.0]}, env), method="bandit", seed=0)
    agent.learn(3)

    assert "idle, has no Q-values" in agent.diagnose().findings["predictions"].text


@pytest.mark.parametrize(("count", "actions"), [(500, 10), (2, 1_000)])
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "1-mgvt", "guide": "diagonal", "draws": 1, "batch_size": 1},
        {"method": "fvt", "hidden_features": 8, "fourier_pairs": 2},
    ],
)
def test_many_sources_or_actions_need_no_huge_array(count, actions, settings):
    spaces, q = (
        vt.Spaces(gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(actions)),
        MLP(Features(1), (16,), actions),
    )
    weights = torch.randn(count, q.size, generator=torch.Generator().manual_seed(0))
    sources = vt.Sources([Source(f"s{i}", q, w, origin="one") for i, w in enumerate(weights)], spaces, 0.9)
    agent = vt.Agent(spaces, sources, seed=0, **settings)
    for obs in np.linspace(-1, 1, 100):
        agent.observe([obs], 0, 0.0, [obs])

    with torch.profiler.profile(profile_memory=True) as profile:
        agent.diagnose()

    assert max(event.self_cpu_memory_usage for event in profile.events()) < 25e6


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_khat_recovers_a_pareto_tail(shape):
    levels = (torch.arange(10_000, dtype=torch.float64) + 0.5) / 10_000
    assert pareto_khat(-shape * levels.log()) == pytest.approx(shape, abs=0.03)


@pytest.mark.parametrize("settings", [{}, {"guide": "AutoNormal"}])
def test_looking_changes_nothing(problem, settings):
    watched, alone = problem.agent(**settings), problem.agent(**settings)
    state = torch.get_rng_state()
    for agent in (watched, alone):
        problem.feed(agent, 3)

    watched.diagnose(), watched.to_arviz(draws=2), watched.nuts(draws=2, warmup=2, chains=1, max_tree_depth=2)

    for agent in (watched, alone):
        problem.feed(agent, 3)
    assert torch.equal(watched.guide.sample(2), alone.guide.sample(2))
    assert torch.equal(torch.get_rng_state(), state)


def test_nuts_finds_the_closed_form_posterior_from_a_guide_that_is_too_narrow(problem):
    agent, mean, covariance = problem.placed(0.3, psi=0.0)

    chains = agent.nuts(draws=150, warmup=60, max_tree_depth=4)

    draws, deviation = chains.posterior["layer0_weight"].values.reshape(-1, 4), np.diag(covariance) ** 0.5
    assert (abs(draws.mean(0) - mean) < 0.35 * deviation).all()
    np.testing.assert_allclose(draws.std(0), deviation, rtol=0.25)
    assert az.rhat(chains)["layer0_weight"].max() < 1.1
    assert not chains.sample_stats["diverging"].any()


def test_nuts_samples_further_sites(problem):
    def prior(sources):
        scale = pyro.sample("scale", dist.LogNormal(-1.0, 0.2))
        return dist.Normal(sources.mean(0), scale.unsqueeze(-1)).to_event(1)

    agent = problem.agent(prior=prior, lam=1e6)
    problem.feed(agent, 2)

    scale = agent.nuts(draws=200, warmup=30, chains=1, max_tree_depth=3).posterior["scale"]

    assert np.log(scale.values).mean() == pytest.approx(-1, abs=0.1)


@pytest.mark.slow
def test_the_cholesky_guide_agrees_with_nuts(problem):
    """The targets bootstrap through the mellowmax here, so the posterior is not Gaussian."""
    agent = problem.agent(draws=64)
    problem.feed(agent, 30, terminated=False)
    problem.converge(agent, 1500)

    guide, chains = agent.to_arviz(draws=10_000), agent.nuts(draws=1500, full_mass=True)

    ours, theirs = (x.posterior["layer0_weight"].values.reshape(-1, 4) for x in (guide, chains))
    offset, ratio = abs(ours.mean(0) - theirs.mean(0)) / theirs.std(0), ours.std(0) / theirs.std(0)
    print(f"Means differ by up to {offset.max():.3f} deviations, deviations by {abs(ratio - 1).max():.1%}.")
    assert offset.max() < 0.1
    assert abs(ratio - 1).max() < 0.1
    assert "guide" not in agent.diagnose().flagged
