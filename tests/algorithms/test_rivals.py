import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as gs
from torch import nn

import pyro_vt as vt
from pyro_vt.core.learner import Separately, Setup
from pyro_vt.core.loop import Loop
from pyro_vt.core.method import Method
from pyro_vt.core.seeds import Seed
from pyro_vt.experiments.experiment import METHODS

RIVALS = ["gpi", "mean", "bandit"]
GAMMA = 0.5


class Levers(gym.Env):
    """Lever 2 pays 1 and the others nothing, whatever is seen."""

    observation_space, action_space = gs.Box(0, 1, (2,)), gs.Discrete(3)

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.time += 1
        return self.np_random.random(2, np.float32), float(action == 2), self.time == self.length, False, {}


def fond_of(lever, width=8, normed=False, value=1.0):
    torch.manual_seed(lever)
    middle = [nn.LayerNorm(width)] if normed else []
    net = nn.Sequential(nn.Linear(2, width), *middle, nn.Tanh(), nn.Linear(width, 3))
    net[-1].weight.data *= 0.1
    net[-1].bias.data = value * torch.eye(3)[lever]
    return net


def unlike():
    return [fond_of(0, 12), fond_of(1, normed=True), fond_of(2, 4)]


def agent_for(env, modules, method, **settings):
    return vt.Agent(
        env, vt.Sources.from_modules(modules, env), method=method, seed=0, gamma=GAMMA, **settings
    )


@pytest.mark.parametrize(("method", "combine"), [("gpi", torch.amax), ("mean", torch.mean)])
def test_frozen_rivals_combine_the_sources_values(method, combine):
    modules, obs = [*unlike(), fond_of(1, 12)], torch.rand(7, 2)
    agent = agent_for(Levers(), modules, method, updates=0, warmup=0)

    agent.learn(5)

    expected = combine(torch.stack([module(obs) for module in modules]), 0).detach()
    np.testing.assert_allclose(agent.q_values(obs.numpy()).mean, expected, atol=1e-6)


def test_linear_sources_collapse_to_one_weight_vector():
    modules, obs = [nn.Linear(2, 3) for _ in range(4)], torch.rand(7, 2)

    learned = agent_for(Levers(), modules, "mean").as_source()
    q, weights = learned.q, learned.weights

    assert q.size == 9
    torch.testing.assert_close(q(weights, obs), sum(module(obs) for module in modules) / 4)


@pytest.mark.parametrize("method", RIVALS)
def test_fine_tuning_reaches_the_true_values_from_wrong_sources(method):
    settings = {"lr": 0.02, "updates": 1, "target_period": 20, "epsilon_start": 0.5, "epsilon_end": 0.5}
    settings |= {"commit": 20} if method == "bandit" else {}
    agent = agent_for(Levers(), unlike()[:2], method, warmup=0, **settings)

    agent.learn(350)

    best = 1 / (1 - GAMMA)
    np.testing.assert_allclose(agent.q_values([0.5, 0.5]).mean, [best - 1, best - 1, best], atol=0.1)


def sources_used(agent, steps):
    used = []
    agent.learn(steps, callback=lambda metrics: used.append(int(metrics["source"])))
    return used


@pytest.mark.parametrize("length", [3, None])
def test_the_bandit_tries_each_source_and_keeps_the_one_that_pays(length):
    agent = agent_for(Levers(length), unlike(), "bandit", updates=0, epsilon_start=0, epsilon_end=0)

    used = sources_used(agent, 60)

    assert set(used[:12]) == {0, 1, 2}
    assert set(used[12:]) == {2}


def test_the_bandit_predicts_by_its_best_source_while_it_tries_another():
    modules = [fond_of(2), *(fond_of(0) for _ in range(7))]
    agent = agent_for(Levers(1), modules, "bandit", updates=0, optimism=100.0)

    agent.learn(8)

    trials = [(sources_used(agent, 1)[0], agent.predict([0.5, 0.5])) for _ in range(4)]
    assert {action for _, action in trials} == {2}
    assert {source for source, _ in trials} != {0}


def test_a_source_that_earns_what_it_predicts_is_kept_without_trying_the_rest():
    modules = [fond_of(2) for _ in range(4)]

    assert len(set(sources_used(agent_for(Levers(1), modules, "bandit", keep=0.2), 10))) == 1
    assert len(set(sources_used(agent_for(Levers(1), modules, "bandit"), 10))) == 4


@pytest.mark.parametrize("method", RIVALS)
def test_saving_in_mid_episode_changes_nothing(method, tmp_path):
    whole, halted = (agent_for(Levers(7), unlike(), method, warmup=2, lr=0.05) for _ in range(2))
    whole.learn(45)

    halted.learn(10)
    halted.save(tmp_path / "agent")
    resumed = vt.Agent.load(tmp_path / "agent", halted.env, modules=unlike())
    resumed.learn(35)

    assert torch.equal(resumed.learner.weights, whole.learner.weights)
    assert resumed.history.episodes.equals(whole.history.episodes)


@pytest.mark.parametrize("method", RIVALS)
def test_runs_in_a_batch_learn_as_they_do_alone(method):
    sources = vt.Sources.from_modules([fond_of(lever) for lever in range(3)], Levers())

    def trained(runs):
        seeds, envs = [Seed(0, run) for run in runs], [Levers(3 + run) for run in runs]
        setup = Setup(sources.spaces, seeds, [sources] * len(runs), GAMMA, envs)
        learner = Method.named(method, METHODS).build(setup, {"warmup": 2})
        Loop(learner, method).run(25)
        return learner

    together = trained([0, 1])

    assert not isinstance(together, Separately)
    torch.testing.assert_close(together.deployed(1).weights, trained([1]).deployed(0).weights)


@pytest.mark.parametrize("method", RIVALS)
def test_rivals_need_sources(method):
    with pytest.raises(ValueError, match="ddqn"):
        vt.Agent(Levers(), method=method)
