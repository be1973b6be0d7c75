"""Masks, durations, interruptions, logs and degenerate sources, on a task with one state."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import pyro_vt as vt
from pyro_vt.core.learner import Setup
from pyro_vt.core.loop import Loop
from pyro_vt.core.method import Method
from pyro_vt.core.seeds import Seed
from pyro_vt.core.source import Source
from pyro_vt.experiments.experiment import METHODS
from pyro_vt.models import Features, Linear

GAMMA, SMALL = 0.9, {"fourier_pairs": 4, "window": 256}


class Levers(gym.Env):
    """Each action pays its own reward, and takes its own time."""

    def __init__(self, rewards, *, durations=None, mask=None, ends=False):
        self.observation_space, self.action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(len(rewards))
        self.rewards, self.durations, self.ends = rewards, durations or [1.0] * len(rewards), ends
        self.info = {} if mask is None else {"action_mask": np.array(mask)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self.info

    def step(self, action):
        return 0, self.rewards[action], self.ends, False, self.info | {"duration": self.durations[action]}


def sources(env, *values):
    q = Linear(Features(1), len(values[0]))
    return vt.Sources([Source(str(x), q, torch.tensor(x).float()) for x in values], vt.Spaces.of(env), GAMMA)


def agent_of(env, *values, **settings):
    return vt.Agent(env, sources(env, *values), seed=0, **SMALL | settings)


def test_a_trial_is_judged_by_the_actions_allowed_at_its_start():
    agent = agent_of(Levers([0.0, 1.0, 5.0], mask=[1, 1, 0], ends=True), [0, 1, 5])

    agent.learn(5)

    record = agent.learner.chooser.records[0]
    assert len(record) == 5
    assert not record.state_dict()["rows"][:, 3].any()  # The surplus: 1 was promised, and paid.


def test_interrupting_a_run_leaves_the_others_masks_alone():
    envs = [Levers([0.0, 1.0, 5.0], mask=[1, 1, 0]) for _ in range(2)]
    setup = Setup(
        vt.Spaces.of(envs[0]), [Seed(0, 0), Seed(0, 1)], [sources(envs[0], [0, 1, 5])] * 2, GAMMA, envs
    )
    loop = Loop(Method.named("fvt", METHODS).build(setup, SMALL), "fvt")
    loop.run(3)

    loop.interrupt(0)
    loop.observe(loop.environments.step(*loop.environments.look(), np.array([1, 1])))

    assert loop.learner.chooser.trials.followed[1] == 4


def test_the_average_criterion_prefers_a_small_quick_reward_to_a_large_slow_one():
    agent = agent_of(Levers([2.0, 1.0], durations=[10.0, 1.0]), [20, 19], [17, 20], criterion="average")

    agent.learn(700)

    assert agent.predict(0) == 1


@pytest.mark.parametrize(("rewards", "values"), [([1.0, 1.0], [0, 0]), ([1.0], [0.5])])
def test_sources_that_prefer_no_action_are_corrected(rewards, values):
    agent = agent_of(Levers(rewards, ends=True), values)

    agent.learn(40)

    assert agent.q_values(0).mean.max() == pytest.approx(1, abs=0.05)


def test_every_row_of_a_log_counts_once_however_small_the_replay():
    rewards = np.random.default_rng(0).random(900)
    log = pd.DataFrame({"s": 0, "a": 0, "r": rewards, "end": True})
    agent = agent_of(Levers([0.0, 1.0]), [0, 1], replay_size=256)

    agent.fit(
        vt.Transitions.from_frame(log, obs=["s"], action="a", reward="r", next_obs=["s"], terminated="end")
    )

    assert agent.learner.chooser.errors[0, 0, 0] == pytest.approx(np.square(rewards).sum())


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_rewards_too_large_to_square_raise_no_warning_from_numpy():
    agent = agent_of(Levers([1e30, -1e30], ends=True), [1, 0], [0, 1])

    assert agent.learn(20, callback=lambda _: None).steps == 20


@pytest.mark.parametrize(("exploration", "found"), [(1.0, True), (0.0, False)])
def test_draws_find_a_better_action_though_the_source_keeps_its_promise(exploration, found):
    env = Levers([1.0, 2.0], ends=True)
    agent = vt.Agent(env, sources(env, [1.0, 0.0]), seed=0, exploration=exploration, **SMALL)

    agent.learn(800)

    assert agent.predict(0) == found
