import numpy as np
import pytest

from pyro_vt.envs.maze import Maze, MazeBatch
from pyro_vt.envs.rooms import Rooms, RoomsBatch


@pytest.mark.parametrize("kind", [RoomsBatch, MazeBatch])
def test_a_batch_steps_as_single_environments_do_on_the_same_noise(kind):
    rng = np.random.default_rng(0)
    envs = [Rooms(rng.uniform(0.5, 9.5, 1 + index % 2), random_start=1) for index in range(100)]
    if kind is MazeBatch:
        envs = [Maze("..G\n.#G\n..G" if index % 2 else index // 5) for index in range(100)]
    envs[0].reset(seed=0)
    for env in envs:
        env.np_random = envs[0].np_random
    batch, live = kind(envs), np.arange(len(envs))
    drawn = envs[0].np_random.bit_generator.state
    starts = [env.reset()[0] for env in envs]
    envs[0].np_random.bit_generator.state = drawn
    np.testing.assert_allclose(batch.reset(), starts, atol=1e-6)
    for time in range(30):
        actions = rng.choice([0, 0, 1, 1, 2, 3] if kind is RoomsBatch else [0, 0, 0, 1, 2], len(live))
        envs[0].np_random.bit_generator.state = np.random.PCG64(time).state
        obs, reward, ended, *_ = zip(
            *(envs[i].step(a) for i, a in zip(live, actions, strict=True)), strict=True
        )
        envs[0].np_random.bit_generator.state = np.random.PCG64(time).state
        going_on, *outcomes = batch.step(live, actions)
        np.testing.assert_equal(outcomes, [np.array(reward), np.array(ended)])
        np.testing.assert_allclose(going_on, np.array(obs)[~np.array(ended)], atol=1e-6)
        live = live[~np.array(ended)]
    assert 10 < len(live) < 90
