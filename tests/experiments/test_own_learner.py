import gymnasium as gym
import pandas as pd
import pytest
from study_toys import Always, Corridor, Dice

import pyro_vt as vt


@pytest.mark.parametrize("method", [Dice, "study_toys:Dice"])
def test_a_class_sees_the_environments_own_values_and_its_settings(method):
    agent = vt.Agent(Corridor(), method=method, gamma=0.7, bias=1.0, seed=0)

    agent.learn(3)

    assert agent.learner.own.gamma == 0.7
    assert agent.learner.own.seen == [[x, 6, x == 2, x + 1, x == 2, False] for x in range(3)]
    assert list(agent.evaluate(Corridor(), 2).length) == [3, 3]


def test_a_saved_agent_asks_for_its_class_and_continues(tmp_path):
    whole, parted = (vt.Agent(Corridor(slip=0.2), method="study_toys:Dice", seed=1) for _ in range(2))
    whole.learn(20)
    parted.learn(9)
    parted.save(tmp_path / "agent")

    with pytest.raises(ValueError, match=r"load\(\.\.\., method="):
        vt.Agent.load(tmp_path / "agent")
    with pytest.raises(ValueError, match="not the one"):
        vt.Agent.load(tmp_path / "agent", method=Always)
    loaded = vt.Agent.load(tmp_path / "agent", parted.env, method=Dice)
    loaded.learn(11)
    assert loaded.learner.own.seen == whole.learner.own.seen


def test_a_class_with_fit_gets_a_log_as_transitions():
    agent = vt.Agent(Corridor(), method=Dice)
    log = pd.DataFrame({"x": [0, 1, 0], "a": [6, 5, 5], "r": [0.5, 0.25, 0]})

    agent.fit(vt.Transitions.from_frame(log, obs="x", action="a", reward="r"))

    assert agent.learner.own.seen == [[0, 6, 0.5, 1, False, False], [1, 5, 0.25, 0, False, True]]


def test_what_a_class_cannot_do_is_named(tmp_path):
    class Stubborn(Always):
        def act(self, obs, allowed=None):
            return self.action

    spaces = vt.Spaces(gym.spaces.Discrete(3), gym.spaces.Discrete(2, start=5))
    with pytest.raises(ValueError, match="mask forbids"):
        vt.Agent(spaces, method=Stubborn).act(0, allowed=[1, 0])
    with pytest.raises(ValueError, match="action 0 is not in"):
        vt.Agent(spaces, method=Always, action=0).act(0)
    with pytest.raises(ValueError, match="needs a method state_dict"):
        vt.Agent(spaces, method=Always).save(tmp_path / "agent")
