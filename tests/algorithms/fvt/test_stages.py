import copy

import gymnasium as gym
import numpy as np
import pytest

import pyro_vt as vt
from pyro_vt.algorithms.fvt.stages import Staged


def adding(found, shares, fails=()):
    def work(numbers):
        total = 0
        for number, share in zip(numbers, shares, strict=True):
            yield share
            if fails:
                raise fails.pop()
            total += number
        found.append(total)

    return Staged(work)


@pytest.mark.parametrize(("shares", "turns"), [([0.25] * 4, 1), ([0.5] * 4, 2), ([0.25, 1, 3, 0.25], 4)])
def test_turns_take_what_fits_and_a_loaded_copy_ends_on_the_same_turn(shares, turns):
    found = []
    staged = adding(found, shares)
    staged.start(numbers=[1, 2, 3, 4])
    for _ in range(turns):
        assert not found
        state, staged = staged.state_dict(), adding(found, shares)
        staged.load_state_dict(state)
        staged.turn()
    staged.turn()
    assert found == [10]


def test_a_stage_that_failed_is_taken_again():
    found = []
    staged = adding(found, [0.5, 0.5], [OSError()])
    staged.start(numbers=[1, 2])
    with pytest.raises(OSError):  # noqa: PT011
        staged.turn()
    staged.turn()
    assert found == [3]


def test_an_agent_copied_amid_any_fit_goes_on_exactly():
    def build():
        sources = vt.Sources.builtin("cartpole").sample(2, seed=0)
        sizes = {"hidden_features": 4, "fourier_pairs": 4, "lookahead": 4, "handover": 32}
        return vt.Agent(gym.make("pyro_vt/CartPole-v0"), sources, seed=0, **sizes)

    whole, copied, amid = build(), build(), set()
    whole.learn(100)
    for _ in range(100):
        copied.learn(1)
        works = {"values": copied.learner.rebuilding, "dynamics": copied.learner.ahead[0].fitting}
        if busy := {name for name, work in works.items() if work.given is not None}:
            copied, amid = copy.deepcopy(copied), amid | busy

    assert amid == {"values", "dynamics"}
    obs = np.linspace(-0.1, 0.1, 8).reshape(2, 4)
    np.testing.assert_array_equal(copied.q_values(obs).mean, whole.q_values(obs).mean)
    assert copied.learner.ahead[0].accuracy == whole.learner.ahead[0].accuracy
