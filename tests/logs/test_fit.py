import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import pyro_vt as vt
from pyro_vt.algorithms import td

SPACES = vt.Spaces(gym.spaces.Discrete(3), gym.spaces.Discrete(2))
COLUMNS = {"obs": "state", "action": "action", "reward": "reward"}


def ring_log(rows):
    """Action 1 moves round a ring of three states and pays for leaving the last. Action 0 stays."""
    actions = np.random.default_rng(0).integers(2, size=rows)
    states = (np.cumsum(actions) - actions) % 3
    log = pd.DataFrame({"state": states, "action": actions, "reward": actions * (states == 2)})
    return vt.Transitions.from_frame(log, **COLUMNS)


def ring_values(gamma):
    q = np.zeros((3, 2))
    for _ in range(100):
        q = np.column_stack([gamma * q.max(1), gamma * np.roll(q.max(1), -1) + [0, 0, 1]])
    return q


def test_td_learns_the_optimal_values_from_a_random_controller_and_still_explores():
    agent = vt.Agent(SPACES, method="ddqn", gamma=0.5, seed=0, hidden=(), lr=0.03, target_period=20)

    agent.fit(ring_log(400))

    np.testing.assert_allclose(agent.q_values(np.arange(3)).mean, ring_values(0.5), atol=0.02)
    assert (agent.history.steps, agent.learner.epsilon) == (0, 1)


def test_the_posterior_moves_to_the_optimal_values():
    blank = vt.Sources.from_agents([vt.Agent(SPACES, method="ddqn", seed=seed, hidden=()) for seed in (0, 1)])
    agent = vt.Agent(SPACES, blank, method="gvt", gamma=0.5, seed=0, lr=0.03, lam=1e-6)

    agent.fit(ring_log(300))

    np.testing.assert_allclose(agent.q_values(np.arange(3)).mean, ring_values(0.5), atol=0.1)


def test_updates_are_bounded_and_a_faulty_log_changes_nothing(monkeypatch):
    monkeypatch.setattr(td, "MOST_FIT_UPDATES", 7)
    agent = vt.Agent(SPACES, method="ddqn", seed=0)

    with pytest.raises(ValueError, match="row 1"):
        agent.fit(
            vt.Transitions.from_frame(pd.DataFrame({"state": 0, "action": [0, 2], "reward": 0}), **COLUMNS)
        )
    with pytest.raises(TypeError, match="from_frame"):
        agent.fit(pd.DataFrame())
    agent.fit(ring_log(1_000))

    assert (agent.learner.replay.total, agent.learner.adam.steps) == (999, 7)
