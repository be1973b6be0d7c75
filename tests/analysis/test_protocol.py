"""A learner written from the two contracts alone, for Box actions and sources without values."""

from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_vt as vt
from pyro_vt import plots
from pyro_vt.algorithms.inference import Inference, InferenceSettings
from pyro_vt.algorithms.q_learner import QLearner, QSettings


class RegressionSettings(InferenceSettings, QSettings):
    pass


class Regression(QLearner):
    """The value is the reward, which is linear in the observation and the action. It always plays 0.5."""

    settings_type, any_actions = RegressionSettings, True
    act = values = deployed = None

    def __init__(self, setup, settings):
        super().__init__(setup, settings)
        example, generators = self.replay.example().map(lambda x: x[0]), [torch.Generator().manual_seed(0)]
        optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.98})
        self.inference = Inference(self.model, example, generators, settings, lambda guide: optim)

    def model(self, batch):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        pyro.factor("td", -self.td_errors(weights, batch).square().mean(-1) * batch.total / 0.02)
        return weights

    def observe(self, steps):
        self.replay.add(steps)
        self.inference.step(self.sample_batch())

    def greedy(self, obs, allowed):
        return np.full((*obs.shape[:2], 1), 0.5)

    def sample_batch(self):
        return self.batch_at(self.replay.spread())

    def batch_at(self, slots):
        return self.replay.at(slots).map(lambda x: x[0])

    def td_errors(self, weights, batch):
        return batch.reward - weights @ torch.cat([batch.obs, batch.action], -1).T

    def td_noise(self, batch):
        return torch.tensor(0.1)

    def q_draws(self, weights, obs, actions=None):
        return weights @ torch.tensor(np.hstack([obs[0], actions[0]])).float().T

    def blocks(self):
        return {"slope": {"input": ["x", "y", "push"]}}

    def true_gradients(self):
        return nullcontext()

    def trust(self):
        return np.ones((1, 1))


@pytest.fixture(scope="module")
def agent():
    spaces = vt.Spaces(gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (1,)))
    sources = vt.Sources.from_policies({"rule": lambda obs: [0.0]}, spaces)
    agent, rng = vt.Agent(spaces, sources, method=Regression, seed=0), np.random.default_rng(0)
    for x, y, push in rng.uniform(-1, 1, (200, 3)):
        agent.observe([x, y], [push], x - y / 2 + push / 4 + 0.1 * rng.normal(), [0, 0], terminated=True)
    return agent


def test_arviz_gives_the_value_of_the_deployed_action(agent):
    data = agent.to_arviz([[1.0, 1.0]], draws=100)

    assert data.posterior["slope"].sel(input="push").mean() == pytest.approx(0.25, abs=0.04)
    assert data.posterior["q"].mean() == pytest.approx(0.625, abs=0.05)
    assert data.constant_data["action_deployed"].values.tolist() == [[0.5]]
    np.testing.assert_allclose(data.observed_data["td"], data.constant_data["reward"], atol=1e-5)


def test_its_predictions_and_residuals_pass(agent):
    diagnosis = agent.diagnose()

    assert not {"predictions", "residuals"} & set(diagnosis.flagged)
    assert diagnosis.figures["return_error"] < 0.05


def test_it_is_drawn(agent):
    values, doubt = (
        f(agent, cells=2).collections[0].get_array() for f in (plots.value_map, plots.uncertainty_map)
    )

    np.testing.assert_allclose(values, np.array([[-0.25, 0.75], [-0.75, 0.25]]) + 0.125, atol=0.04)
    assert (doubt < 0.1).all()
    assert len(plots.projection(agent).collections[1].get_offsets()) == 0
