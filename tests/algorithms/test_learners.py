import gymnasium as gym
import numpy as np
import pytest
import torch

import pyro_vt as vt
from pyro_vt.algorithms.q_learner import new_network
from pyro_vt.core.learner import Setup
from pyro_vt.core.method import Method
from pyro_vt.core.seeds import Seed
from pyro_vt.core.source import Source
from pyro_vt.experiments.experiment import METHODS
from pyro_vt.models import MLP, Features

SPACES = vt.Spaces(gym.spaces.Box(0, 10, (2,)), gym.spaces.Discrete(3))
MAML = {"method": "maml", "meta_tasks": {}, "meta_iterations": 0}


@pytest.mark.parametrize(
    "other", [MLP(Features(2), (4,), 3, "tanh"), MLP(Features(2), (5,), 3)], ids=["activation", "size"]
)
def test_runs_that_drew_different_architectures_each_keep_their_own(other):
    generator = torch.Generator().manual_seed(0)
    drawn = [Source("a", q, q.initial(generator)) for q in (MLP(Features(2), (4,), 3), other)]
    setup = Setup(SPACES, [Seed(0, 0), Seed(0, 1)], [vt.Sources([x], SPACES) for x in drawn], 0.9)
    obs = 10 * torch.rand(2, 200, 2, generator=generator)

    actions = Method.named("1-mgvt", METHODS).build(setup, {}).greedy(obs.numpy(), None)

    for source, seen, chosen in zip(drawn, obs, actions, strict=True):
        np.testing.assert_array_equal(chosen, source.q(source.weights, seen).argmax(-1))


def test_metrics_continue_exactly_when_saved_between_two_updates(tmp_path):
    whole, halted = (
        vt.Agent(gym.make("pyro_vt/Rooms-v0"), method="ddqn", seed=0, train_every=4) for _ in "ab"
    )
    whole.learn(10)

    halted.learn(5)
    halted.save(tmp_path / "agent")
    resumed = vt.Agent.load(tmp_path / "agent", halted.env)

    assert resumed.learn(5).metrics.equals(whole.history.metrics)


@pytest.mark.parametrize(("scale_inputs", "expected"), [(True, [[-1, 1]]), (False, [[0, 10]])])
def test_a_new_network_scales_bounded_inputs_unless_told_not_to(scale_inputs, expected):
    features = new_network(SPACES, None, scale_inputs=scale_inputs).features

    assert features(torch.tensor([[0.0, 10.0]])).tolist() == expected


@pytest.mark.parametrize(
    ("ties", "epsilon", "shares"),
    [("random", 0, [0, 0.5, 0.5]), ("first", 0, [0, 1, 0]), ("first", 0.5, [0, 0.75, 0.25])],
)
def test_ties_among_allowed_actions_follow_the_setting_and_exploration_stays_uniform(ties, epsilon, shares):
    settings = {"hidden": [], "ties": ties, "epsilon_start": epsilon}  # A linear function starts at zero.
    setup = Setup(SPACES, [Seed(0, run) for run in range(20)], [None] * 20, 0.9)
    learner, allowed = (
        Method.named("nt", METHODS).build(setup, settings),
        np.tile([False, True, True], (20, 1)),
    )

    actions = np.concatenate([learner.act(np.ones((20, 2), np.float32), allowed) for _ in range(50)])

    np.testing.assert_allclose(np.bincount(actions, minlength=3) / len(actions), shares, atol=0.05)


def test_maml_never_acts_on_logits_that_overflow():
    agent = vt.Agent(SPACES, seed=0, **MAML)
    agent.learner.weights.mul_(1e30)

    for ask in (agent.act, agent.predict):
        with pytest.raises(ValueError, match="not finite"):
            ask([1.0, 2.0])


@pytest.mark.parametrize("settings", [{"method": "ddqn"}, MAML])
def test_an_unknown_device_is_refused_with_the_usual_ones(settings):
    with pytest.raises(ValueError, match=r"device 'auto'. Use \"cpu\""):
        vt.Agent(SPACES, device="auto", **settings)


def test_values_need_at_least_one_draw():
    with pytest.raises(ValueError, match="draws must"):
        vt.Agent(SPACES, method="ddqn").q_values([1.0, 2.0], draws=0)
