"""Box and MultiDiscrete actions, what is allowed of them, and controllers with a memory."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from agent_toys import FLAT, MAIN, Watched, agent_of, digest, env_for
from gymnasium import spaces as gs

import pyro_vt as vt

BOX = gs.Box(np.float32([-0.3, 1]), np.float32([0.7, 5]))
SPACES = {
    "box": BOX,
    "matrix": gs.Box(-1, 1, (2, 2), np.float64),
    "whole": gs.Box(-2, 3, (2,), np.int16),
    "multi": gs.MultiDiscrete([3, 2], np.int8, start=[-1, 4]),
}
each_method = pytest.mark.parametrize("method", ["bandit", None], ids=["bandit", "default"])
each_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


class Drift(gym.Env):
    """A level that the action pushes about. It takes only actions of its space."""

    observation_space = gs.Box(-9, 9, (1,))

    def __init__(self, space=BOX):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.steps = self.np_random.normal(), 0
        return np.float32([self.level]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.level, self.steps = (
            0.5 * self.level + 0.1 * action.flat[0] + self.np_random.normal(),
            self.steps + 1,
        )
        return np.float32([self.level]), -abs(self.level), False, self.steps == 6, {}


class PID:
    """Its integral starts anew in each episode, and its gain wears for good."""

    def __init__(self):
        self.gain, self.seen = 1.0, []

    def reset(self):
        self.integral = 0.0

    def __call__(self, obs):
        self.seen.append(float(obs[0]))
        self.integral, self.gain = self.integral + float(obs[0]), 0.9 * self.gain
        return [-0.1 * self.gain * self.integral, 2 + self.gain]


def rules(space):
    """Two controllers. In a Box they ask for far more than it has."""
    if isinstance(space, gs.Box):
        return {
            "up": lambda obs: np.full(space.shape, 99.0),
            "down": lambda obs: np.full(space.shape, -9 * obs[0]),
        }
    return {"up": lambda obs: [1, 5], "down": lambda obs: [-int(obs[0] > 0), 4]}


def new(env, method, policies=None):
    sources = vt.Sources.from_policies(policies or rules(env.action_space), env)
    return vt.Agent(env, sources, method=method, seed=0, gamma=0.8)


@each_method
@each_space
def test_actions_are_valid_and_a_reload_changes_none(space, method, tmp_path):
    steady, first = new(Watched(Drift(space)), method), new(Drift(space), method)
    steady.learn(20)
    first.learn(9, checkpoint=tmp_path / "agent")

    second = vt.Agent.load(tmp_path / "agent", first.env, policies=rules(space))
    second.learn(11)

    assert digest(second) == digest(steady)
    assert len(second.evaluate(Drift(space), 2)) == 2
    assert all(map(space.contains, [second.act([0.5]), second.policy()([0.5]), *second.predict([[-3], [3]])]))


@each_method
@each_space
def test_a_log_of_actions_is_stored_as_they_were_lived(space, method):
    lived, told = new(Watched(Drift(space)), method), new(Drift(space), method)
    lived.learn(12)
    names = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]

    told.fit(vt.Transitions.from_frame(pd.DataFrame(lived.env.taken, columns=names)))

    for ours, theirs in zip(*(x.learner.replay.steps(np.arange(12))[:7] for x in (lived, told)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@each_method
def test_limits_narrow_a_box_for_one_step(method):
    agent, low, high = new(Drift(), method, {"up": rules(BOX)["up"]}), [-np.inf, 2], [0.1, 2]

    for choose in (agent.act, agent.predict, agent.policy()):
        narrowed = choose([0.0], allowed=(low, high))

        assert BOX.contains(narrowed)
        assert (narrowed.astype(float) <= high).all()  # As a float32, 0.1 is more than 0.1.
        assert narrowed[1] == 2
        with pytest.raises(ValueError, match="allow no action"):
            choose([0.0], allowed=(6, 7))
    assert agent.predict([0.0]).tolist() == BOX.high.tolist()


@each_method
def test_a_mask_holds_for_each_entry_of_a_multidiscrete(method):
    agent = new(Drift(SPACES["multi"]), method)

    for mask in ([0, 1, 0, 1, 0], (np.int8([0, 1, 0]), np.int8([1, 0]))):
        assert agent.act([1.0], mask).tolist() == agent.predict([1.0], mask).tolist() == [0, 4]


@each_method
def test_an_agent_keeps_to_the_narrower_bounds_of_a_new_environment(method):
    agent, narrow = new(Drift(), method), gs.Box(np.float32([0, 2]), np.float32([0.5, 3]))
    agent.evaluate(Drift(narrow), 1)

    agent.env = Drift(narrow)
    agent.learn(8)

    assert all(narrow.contains(choose([1.0])) for choose in (agent.act, agent.predict))


@each_method
def test_an_action_outside_the_space_is_refused_and_changes_nothing(method):
    agent = new(Drift(), method)
    before = digest(agent)

    for action in ([0.8, 2], [0, np.nan], [0], "up"):
        with pytest.raises(ValueError, match="is not in Box"):
            agent.observe([0], action, 0.0, [1])

    assert digest(agent) == before


@each_method
def test_a_pid_sees_each_real_observation_once_whoever_is_followed(method):
    pid, env = PID(), Watched(Drift())
    agent = new(env, method, {"pid": pid, **rules(BOX)})

    for _ in range(4):
        agent.learn(5)
        agent.predict([[7.0], [8.0]])
        agent.evaluate(Drift(), 1)

    assert pid.seen == [obs[0] for obs, *_ in env.taken]
    assert pid.integral == pytest.approx(sum(pid.seen[18:]))


@each_method
def test_a_pid_sees_a_reading_again_when_it_really_recurs(method):
    pid = PID()
    agent = new(Drift(), method, {"pid": pid})

    agent.act([1.0])  # Its outcome is never reported.
    for obs, next_obs in [(2.0, 2.0), (2.0, 1.0), (1.0, 3.0)]:
        agent.observe([obs], agent.act([obs]), 0.0, [next_obs])

    assert pid.seen == [1, 2, 2, 1]


@each_method
def test_a_new_pid_takes_over_all_that_the_old_one_remembered(method, tmp_path):
    steady, agent = (new(Drift(), method, {"pid": PID()}) for _ in range(2))
    steady.learn(16)

    for steps in (4, 2, 0, 10):
        agent.learn(steps)
        agent.save(tmp_path / "agent")
        agent = vt.Agent.load(tmp_path / "agent", agent.env, policies={"pid": PID()})

    assert digest(agent) == digest(steady)


@pytest.mark.parametrize("method", [name for name in FLAT if name not in ("fvt", "bandit")])
@pytest.mark.parametrize("space", [BOX, SPACES["multi"]], ids=["box", "multi"])
def test_the_other_methods_refuse_with_the_remedy(space, method):
    with pytest.raises(ValueError, match=r'needs Discrete actions.*default method or "bandit"'):
        new(Drift(space), method)


class OneWay(gym.Wrapper):
    """Forbids stepping left from an odd cell and right from an even one, as sb3-contrib asks."""

    def action_masks(self):
        return np.arange(2) == self.unwrapped.cell % 2


@pytest.mark.parametrize("method", [*MAIN, "bandit"])
def test_action_masks_is_obeyed_beneath_other_wrappers(method):
    env, other = (Watched(OneWay(env_for(method))) for _ in range(2))
    agent = agent_of(method, env)

    for _ in range(10):
        agent.learn(2)
        agent.act(env.obs)
    agent.evaluate(other, 2)

    assert all(action == obs % 2 for obs, action, *_ in env.taken + other.taken)
