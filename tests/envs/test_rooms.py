import numpy as np
import pytest

from pyro_vt.envs.rooms import Rooms


def outcomes(env, start, action, count=2_000):
    env.reset(seed=0)
    steps = []
    for _ in range(count):
        env.state = start
        steps.append(env.step(action)[:3])
    return map(np.array, zip(*steps, strict=True))


@pytest.mark.parametrize(("action", "move"), list(enumerate([(0, 1), (1, 0), (0, -1), (-1, 0)])))
def test_a_move_is_one_unit_plus_noise(action, move):
    positions, _, _ = outcomes(Rooms(doors=[5]), (5.0, 2.5), action)
    np.testing.assert_allclose(positions.mean(0), np.add((5, 2.5), move), atol=0.02)
    np.testing.assert_allclose(positions.std(0), 0.2, atol=0.01)


def test_walls_lie_where_the_doors_leave_them():
    assert Rooms(doors=3).walls.tolist() == [[[0, 5], [2.5, 5]], [[3.5, 5], [10, 5]]]
    np.testing.assert_allclose(
        Rooms(doors=np.array([0.5, 8])).walls,
        [[[1, 10 / 3], [10, 10 / 3]], [[0, 20 / 3], [7.5, 20 / 3]], [[8.5, 20 / 3], [10, 20 / 3]]],
    )


@pytest.mark.parametrize("doors", [(2.0, 8.0), (6.0,)])
def test_exactly_the_moves_that_meet_a_wall_are_undone(doors):
    def side(a, b, c):
        return np.sign((b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]))

    env, rng, blocked = Rooms(doors), np.random.default_rng(0), 0
    for seed in range(1_500):
        start, action = rng.uniform(0, 10, 2), seed % 4
        noise = np.random.default_rng(seed).normal(0, 0.2, 2)
        end = np.clip(start + [(0, 1), (1, 0), (0, -1), (-1, 0)][action] + noise, 0, 10)
        hit = any(
            side(start, end, a) != side(start, end, b) and side(a, b, start) != side(a, b, end)
            for a, b in env.walls
        )
        env.reset(seed=seed)
        env.state = tuple(start.tolist())
        np.testing.assert_allclose(env.step(action)[0], start if hit else end, atol=1e-6)
        blocked += hit
    assert blocked > 50


def test_the_goal_pays_and_terminates():
    positions, rewards, terminated = outcomes(Rooms(), (8.2, 9.4), 1)
    np.testing.assert_array_equal(terminated, np.linalg.norm(positions - 10, axis=1) < 1)
    np.testing.assert_array_equal(rewards, terminated)
    assert 0.2 < terminated.mean() < 0.8


@pytest.mark.parametrize("share", [0.0, 0.7, 1.0])
def test_random_start_is_a_probability(share):
    env = Rooms(random_start=share)
    env.reset(seed=0)
    starts = np.array([env.reset()[0] for _ in range(2_000)])
    assert starts.any(1).mean() == pytest.approx(share, abs=0.03)
    assert starts.mean() == pytest.approx(5 * share, abs=0.2)
    assert np.linalg.norm(starts - 10, axis=1).min() >= 1
