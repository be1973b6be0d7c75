from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

import pyro_vt as vt
from pyro_vt import plots


def learned(sources, steps=60):
    agent = vt.Agent(gym.make("pyro_vt/Rooms-v0"), sources, method="fvt", seed=0)
    agent.learn(steps)
    return agent


@pytest.fixture(scope="module")
def agent(rooms_sources):
    return learned(rooms_sources)


def test_arviz_holds_the_trust_in_each_source_by_name(agent):
    posterior = agent.to_arviz([[1.0, 2.0]], draws=2000).posterior

    drawn = posterior["trust"].mean(["chain", "draw"]).sel(base=list(agent.trust()))
    np.testing.assert_allclose(drawn, list(agent.trust().values()), atol=0.04)
    np.testing.assert_allclose(
        posterior["q"].mean(["chain", "draw"])[0], agent.q_values([1, 2]).mean, atol=0.02
    )
    assert posterior["correction"].dims == ("chain", "draw", "action", "feature")


def test_inspection_leaves_the_learning_as_it_was(rooms_sources):
    watched, alone = learned(rooms_sources), learned(rooms_sources)

    watched.diagnose(), watched.to_arviz(draws=2)
    for name in sorted({*plots.__all__} - {"spent"}):  # That one needs a baseline.
        getattr(plots, name)(watched)
    chains = watched.nuts(draws=5, warmup=10, max_tree_depth=3)

    assert watched.learn(30).metrics.equals(alone.learn(30).metrics)
    assert (chains.posterior["q"].std("draw") > 0).all()


def test_the_residuals_are_judged_in_the_units_of_the_rewards(rooms_sources):
    scaled = vt.Sources([replace(x, weights=x.weights * 1024) for x in rooms_sources], rooms_sources.spaces)
    agents = [vt.Agent(x.spaces, x, method="fvt", gamma=0.99, seed=0) for x in (rooms_sources, scaled)]
    for step in range(6):
        for agent in agents:
            agent.observe([step, 1], 1, 0.0, [step + 1, 1])

    small, large = (agent.diagnose().figures for agent in agents)

    assert large["residual"] == pytest.approx(1024 * small["residual"], rel=0.01)
    assert large["residual_ratio"] == pytest.approx(small["residual_ratio"], rel=0.01)


@pytest.mark.parametrize("method", ["fvt", "gvt"])
def test_an_experiments_diagnostics_do_not_depend_on_the_grouping_of_runs(method):
    together, apart = (vt.run("rooms", method, runs=2, steps=3, chunk_runs=n).diagnostics for n in (2, 1))

    np.testing.assert_allclose(together.iloc[:, 1:], apart.iloc[:, 1:], rtol=0.02, atol=1e-4)
