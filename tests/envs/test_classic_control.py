"""Our scalar dynamics against Gymnasium's own."""

import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, MountainCarEnv

from pyro_vt.envs.cart_pole import CartPole
from pyro_vt.envs.mountain_car import MountainCar


def play_both(ours, theirs, policy, seed):
    """Step both to the episode's end, comparing every step, and return the states."""
    ours.reset(seed=seed)
    theirs.reset(seed=seed)
    theirs.state, states = np.array(ours.state), []
    for _ in range(1_000):
        action = policy(ours.state)
        actual, expected = ours.step(action), theirs.step(action)
        np.testing.assert_allclose(ours.state, theirs.state, atol=1e-9)
        assert actual[1:] == expected[1:]
        states.append(ours.state)
        if actual[2]:
            return np.array(states)
    raise AssertionError("the episode never ended")


@pytest.mark.parametrize(("cart", "pole", "length"), [(1.0, 0.1, 0.5), (0.5, 0.3, 0.2), (1.5, 0.2, 1.0)])
def test_cart_pole_is_gymnasiums(cart, pole, length):
    ours, theirs, rng = CartPole(cart, pole, length), CartPoleEnv(), np.random.default_rng(0)
    theirs.masscart, theirs.masspole, theirs.length = cart, pole, length
    theirs.total_mass, theirs.polemass_length = cart + pole, pole * length
    assert ours.observation_space == theirs.observation_space
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    for seed in range(10):
        play_both(ours, theirs, lambda _: int(rng.integers(2)), seed)


def test_cart_pole_ends_at_the_edge_of_the_track():
    env = CartPole()
    env.state = (2.39, 1.0, 0.0, 0.0)
    assert env.step(0)[1:3] == (1.0, True)


@pytest.mark.parametrize("force", [0.001, 0.0015])
def test_mountain_car_is_gymnasiums(force):
    ours, theirs = MountainCar(force), MountainCarEnv()
    theirs.force = force
    assert ours.observation_space == theirs.observation_space
    episodes = [play_both(ours, theirs, lambda state: 2 * (state[1] >= 0), seed) for seed in range(10)]
    assert np.concatenate(episodes)[:, 0].min() == -1.2  # The left edge was tested too.


def test_mountain_car_starts_at_rest_across_the_valley():
    env = MountainCar()
    starts = np.array([env.reset(seed=seed)[0] for seed in range(300)])
    np.testing.assert_allclose([starts.min(0), starts.max(0)], [[-0.9, 0], [0, 0]], atol=0.02)
    assert not starts[:, 1].any()
