import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pyro_vt.envs import agv
from pyro_vt.envs.agv import AGV
from pyro_vt.envs.agv_small import AGVSmall


def play(env, *names):
    """Take actions by name; a number is so many moves forward."""
    actions = [x for name in names for x in (["Forward"] * name if isinstance(name, int) else [name])]
    return [env.step(agv.ACTIONS.index(action)) for action in actions]


@pytest.mark.parametrize("name", ["AGVSmall", "AGV"])
@pytest.mark.parametrize("continuous_time", [False, True])
def test_the_plants_keep_gymnasiums_contract_and_report_durations(name, continuous_time):
    env = gym.make(f"pyro_vt/{name}-v0", continuous_time=continuous_time, render_mode="rgb_array").unwrapped
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    before = env.render()

    durations = [env.step(action % 3)[4]["duration"] for action in range(400)]

    assert (env.render() != before).any()
    assert sum(durations) == pytest.approx(env.clock)
    expected = (6, 10, 14) if continuous_time else (1, 1, 1)
    assert (min(durations), np.mean(durations), max(durations)) == pytest.approx(expected, abs=0.3)


def test_the_small_tasks_best_cycle_takes_eighteen_steps():
    env = AGVSmall()
    start, _ = env.reset(seed=0)

    steps = [env.step("NSWE".index(move)) for move in "NWWWWNNNN" + "SSSSEEEES"]

    assert [reward for _, reward, *_ in steps] == [-1] * 17 + [20]
    assert steps[8][0].tolist() == [0, 0, 1]
    assert steps[-1][0].tolist() == start.tolist()
    assert (len(env.P), env.delivered) == (78, 1)


@pytest.mark.parametrize(("turn", "length"), [("Right", 22), ("Left", 21), ("Forward", 25)])
def test_the_loops_have_the_papers_size(turn, length):
    env = AGV()
    env.reset(seed=0)

    locations = [obs[0] for obs, *_ in play(env, 6, turn, length - 7)]

    assert locations.index(0) == length - 1
    assert env.observation_space.nvec.prod() == 1_347_192


def test_a_part_goes_from_the_warehouse_through_its_machine_to_the_dock():
    env = AGV(arrival_gap=2, part_mix=(0, 1, 0), assembly_times=(1, 10, 1), rewards=(1, 7, 1))
    env.reset(seed=0)

    steps = play(env, *["Left"] * 9, "Idle", "Load1", "Load2", 6, "Left", 1, "Put1", "Put2", 2, "Pick2")
    steps += play(env, *["Left"] * 9, "Pick2", "Unload", 6, "Unload")

    assert [reward for _, reward, *_ in steps if reward != -1] == [-5, -5, 7, -5, 7, -5, 7, -5, 7]
    assert env.delivered == 1


def test_a_machine_blocks_and_then_its_part_cannot_be_loaded():
    env = AGV(arrival_gap=1, part_mix=(0, 1, 0), assembly_times=(5, 5, 5))
    env.reset(seed=0)
    play(env, *["Left"] * 9)

    rounds = [play(env, "Load2", 6, "Left", 1, "Put2", 13) for _ in range(6)]

    assert [steps[0][1] for steps in rounds] == [20] * 5 + [-5]  # Two in each buffer, one in the machine.
    assert rounds[-1][-1][0][[agv.DROP_OFF + 1, agv.PICK_UP + 1]].tolist() == [2, 2]


@pytest.mark.parametrize(
    "bad",
    [{"part_mix": (0, 0, 0)}, {"rewards": (1, 2)}, {"assembly_times": (1, 0, 1)}, {"continuous_time": "no"}],
)
def test_a_bad_plant_is_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        AGV(**bad)


def test_every_location_is_drawn_in_a_place_of_its_own():
    assert min(itertools.starmap(np.hypot, np.diff(sorted(agv.POINTS), axis=0))) >= 1
    assert len(agv.POINTS) == agv.LOCATIONS
