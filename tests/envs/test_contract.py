"""What every environment with scalar dynamics promises."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pyro_vt.envs import base

HORIZONS = {"Rooms": 50, "CartPole": 100, "MountainCar": 200, "Maze": 100}
every_env = pytest.mark.parametrize("name", HORIZONS)


def make(name, **task):
    return gym.make(f"pyro_vt/{name}-v0", **task)


def rollout(env, seed):
    return np.array([env.reset(seed=seed)[0], *(env.step(step % 2)[0] for step in range(8))])


@every_env
@pytest.mark.filterwarnings("error", "ignore:.*infinity")
def test_passes_gymnasiums_checks(name):
    env = make(name)
    check_env(env.unwrapped)
    assert env.spec.max_episode_steps == HORIZONS[name]


@every_env
def test_a_seed_fixes_an_episode_whatever_came_before(name):
    env = make(name)
    first, other = rollout(env, 1), rollout(env, 2)
    np.testing.assert_array_equal(rollout(env, 1), first)
    assert first.dtype == np.float32
    assert not np.array_equal(first, other)


@every_env
def test_observations_stay_in_their_space(name):
    env, rng = make(name), np.random.default_rng(0)
    env.reset(seed=0)
    for action in rng.integers(env.action_space.n, size=1_000):
        obs, _, terminated, truncated, _ = env.step(action)
        assert obs in env.observation_space
        if terminated or truncated:
            env.reset()


@every_env
def test_the_picture_follows_the_agent(name):
    env = make(name, render_mode="rgb_array")
    env.reset(seed=0)
    before = env.render()
    for _ in range(8):
        env.step(0)
    assert (env.render() == base.AGENT).all(-1).any()
    assert not np.array_equal(before, env.render())


def test_canvas_draws_true_shapes_with_y_upwards():
    canvas = base.Canvas((0, 0), (4, 2), size=400)
    canvas.disc((1, 1.5), 0.4, base.AGENT)
    rows, columns = (canvas.pixels == base.AGENT).all(-1).nonzero()
    assert canvas.pixels.shape == (200, 400, 3)
    assert len(rows) == pytest.approx(np.pi * 40**2, rel=0.01)
    assert (rows.mean(), columns.mean()) == pytest.approx((49.5, 99.5))


@every_env
@pytest.mark.parametrize("action", [-1, 4, 0.5, "up", None, np.array([0, 1])])
def test_refuses_an_action_outside_the_space(name, action):
    env = make(name).unwrapped
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action must be an integer from 0 to"):
        env.step(action)


@every_env
def test_asks_for_a_reset_first(name):
    with pytest.raises(gym.error.ResetNeeded):
        make(name).unwrapped.step(0)


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("Rooms", {"doors": ()}, "one or two door centres"),
        ("Rooms", {"doors": (1, 2, 3)}, "one or two door centres"),
        ("Rooms", {"doors": (2, 11)}, "between 0.5 and 9.5"),
        ("Rooms", {"doors": "2,8"}, "doors must be a finite number"),
        ("Rooms", {"random_start": 2}, "random_start must be between 0 and 1"),
        ("CartPole", {"cart_mass": 0}, "cart_mass must be positive"),
        ("CartPole", {"pole_mass": float("nan")}, "pole_mass must be a finite number"),
        ("CartPole", {"pole_length": -1}, "pole_length must be positive"),
        ("MountainCar", {"force": "0.001"}, "force must be a finite number"),
        ("Maze", {"maze": 20}, "index from 0 to 19"),
        ("Maze", {"maze": -1}, "index from 0 to 19"),
        ("Maze", {"maze": 1.5}, "index from 0 to 19"),
    ],
)
def test_refuses_a_bad_task(name, task, message):
    with pytest.raises(ValueError, match=message):
        make(name, **task)


def test_registering_loads_no_dynamics_and_no_torch():
    code = "import sys, pyro_vt; print({'torch', 'pyro_vt.envs.maze'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
