import gymnasium as gym
import numpy as np
import pytest
import torch

import pyro_vt as vt
from pyro_vt.algorithms.policy_gradient import (
    DAMPING,
    FISHER_STRIDE,
    Episodes,
    MetaObjective,
    Policy,
    Samples,
    advantages,
    trust_region_step,
)
from pyro_vt.models import MLP, Features


class Lever(gym.Env):
    """One pull; the lever named by the task pays."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(4, start=1)

    def __init__(self, pays):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action == self.pays), True, False, {}


def lever(pays):
    return gym.make(gym.envs.registration.EnvSpec("Lever-v0", Lever, max_episode_steps=1), pays=pays)


@pytest.fixture
def problem():
    generator = torch.Generator().manual_seed(0)

    def samples():
        features, advantage = (torch.randn(3, 30, *tail, generator=generator).double() for tail in [(2,), ()])
        action = torch.randint(3, (3, 30), generator=generator)
        return Samples(features, action, advantage, torch.full_like(advantage, 1 / 30))

    policy = Policy(MLP(Features(2), (4,), 3), lr=0.5)
    weights = policy.network.initial(generator).double()
    return policy, weights, MetaObjective(policy, weights, samples(), samples())


def differences(function, x, h=1e-6):
    steps = h * torch.eye(len(x), dtype=x.dtype)
    return torch.stack([(function(x + step) - function(x - step)) / (2 * h) for step in steps], -1)


def test_inner_step_follows_the_policy_gradient(problem):
    policy, weights, objective = problem
    batch = objective.before

    def surrogate(x):
        log_probs = policy.network(x, batch.features[1]).log_softmax(-1)
        return (log_probs[torch.arange(30), batch.action[1]] * batch.advantage[1]).mean()

    torch.testing.assert_close(objective.adapted[1], weights + 0.5 * differences(surrogate, weights))


def test_meta_gradient_includes_the_inner_steps_curvature(problem):
    _, weights, objective = problem
    start = weights.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(objective(start)[0], start)
    torch.testing.assert_close(gradient, differences(lambda x: objective(x)[0], weights))


def test_fisher_product_matches_the_covariance_of_the_scores(problem):
    policy, weights, objective = problem
    features = objective.after.features[:, ::FISHER_STRIDE]

    def log_probs(shift):
        return policy.network(objective.adapted + shift, features).log_softmax(-1)

    scores = differences(log_probs, 0 * weights)
    fisher = torch.einsum("tna,tnai,tnaj->ij", log_probs(0).exp(), scores, scores) / features[..., 0].numel()
    torch.testing.assert_close(objective.fisher()(weights), fisher @ weights + DAMPING * weights)


def test_outer_step_gains_within_its_trust_region(problem):
    _, weights, objective = problem
    gain, divergence = objective(trust_region_step(objective, weights, 0.01))
    assert gain > objective(weights)[0]
    assert 0.002 < divergence <= 0.01


def test_advantages_at_the_two_ends_of_the_trace():
    reward, value = np.array([1.0, 0, 2, 0]), np.array([3.0, 1, 4, 0])
    returns_less_value = [1 + 0.25 * 2 - 3, 0.5 * 2 - 1, 2 - 4, 0]
    one_step_errors = [1 + 0.5 * 1 - 3, 0.5 * 4 - 1, 2 - 4, 0]
    np.testing.assert_allclose(advantages(reward, value, gamma=0.5, trace=1), returns_less_value)
    np.testing.assert_allclose(advantages(reward, value, gamma=0.5, trace=0), one_step_errors)


def test_padding_does_not_change_the_inner_step(problem):
    policy, weights, _ = problem
    rng = np.random.default_rng(0)
    alive = np.arange(9) < rng.integers(1, 10, (2, 8, 1))
    obs = rng.normal(size=(*alive.shape, 2))
    both = Episodes(obs, rng.integers(3, size=alive.shape), rng.random(alive.shape) * alive, alive)

    def step(episodes):
        samples = Samples.of(episodes, Features(2), gamma=0.9, trace=0.9)
        return policy.adapted(weights.expand(len(episodes.obs), -1), samples)

    alone = torch.cat([step(Episodes(*(x[task, None] for x in both))) for task in range(2)])
    torch.testing.assert_close(step(both), alone)


def maml(pays, iterations, seed=0):
    tasks = {"pays": {"choice": [1, 2]}}
    settings = {"meta_tasks": tasks, "meta_iterations": iterations, "meta_batch": 2, "max_kl": 0.02}
    return vt.Agent(lever(pays), method="maml", seed=seed, inner_lr=0.3, episodes=100, **settings)


def test_meta_training_raises_the_return_after_one_step():
    def after_one_step(iterations):
        agents = [maml(pays, iterations, seed) for pays in (1, 2) for seed in range(3)]
        return np.mean([agent.learn(200).episodes["return"].iloc[100:] for agent in agents])

    # No policy that ignores its rewards can earn more than a half, on average over the two tasks.
    assert after_one_step(8) > max(after_one_step(0) + 0.15, 0.65)


def test_a_saved_agent_continues_exactly(tmp_path):
    whole, halted = maml(1, 2), maml(1, 2)
    halted.learn(130)
    halted.save(tmp_path / "agent")
    resumed = vt.Agent.load(tmp_path / "agent", lever(1))
    assert resumed.learn(130).episodes.equals(whole.learn(260).episodes)
    assert torch.equal(resumed.learner.weights, whole.learner.weights)


def test_missing_tasks_are_named():
    with pytest.raises(ValueError, match="meta_tasks"):
        vt.Agent(lever(1), method="maml")


def test_meta_training_in_rooms_is_alike_in_a_batch_and_sees_wrappers():
    def first_return(env):
        tasks = {"doors": {"choice": [[2.0, 8.0], [7.0]]}, "random_start": 1.0}
        agent = vt.Agent(env, method="maml", seed=0, meta_tasks=tasks, meta_iterations=1, episodes=150)
        agent.learn(1)
        return agent.learner.meta_returns[0]

    plain = gym.make("pyro_vt/Rooms-v0", max_episode_steps=5)
    doubled = gym.wrappers.TransformReward(gym.make(plain.spec), lambda reward: 2 * reward)
    assert first_return(doubled) == pytest.approx(2 * first_return(plain), rel=0.3)
