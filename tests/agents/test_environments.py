"""Environments as they come."""

from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from agent_toys import (
    CELLS,
    GAMMA,
    GOAL,
    MAIN,
    WITH_VALUES,
    Ring,
    Watched,
    agent_of,
    digest,
    env_for,
    optimal_values,
    ring_sources,
)
from gymnasium import spaces as gs
from gymnasium.wrappers import TransformAction, TransformObservation

import pyro_vt as vt
from pyro_vt.core.source import Source
from pyro_vt.models import MLP, Features

STARTS = np.delete(np.arange(CELLS), GOAL)
ONE_HOT = np.eye(CELLS)

VIEWS = {
    "shifted": (gs.Discrete(CELLS, start=-2), lambda cell: cell - 2),
    "unbounded": (gs.Box(-np.inf, np.inf, (CELLS,), np.float64), lambda cell: ONE_HOT[cell]),
    "scalar": (gs.Box(0, CELLS, (), np.int64), np.array),
    "half": (gs.Box(0, CELLS, (1,), np.float16), lambda cell: np.float16([cell])),
    "flags": (gs.Box(0, 1, (CELLS,), bool), lambda cell: ONE_HOT[cell] > 0),
    "image": (
        gs.Box(0, 255, (CELLS, 2, 3), np.uint8),
        lambda cell: np.full((CELLS, 2, 3), 50 * cell, np.uint8),
    ),
    "tuple": (gs.Tuple([gs.Discrete(3), gs.MultiBinary(1)]), lambda cell: (cell % 3, np.int8([cell // 3]))),
    "dict": (
        gs.Dict(z=gs.MultiDiscrete([2, 3]), a=gs.Tuple([gs.Box(0, CELLS, (1,))])),
        lambda cell: {"a": (np.float32([cell]),), "z": np.array([cell % 2, cell % 3])},
    ),
}


def random_sources(env):
    spaces = vt.Spaces.of(env)
    q = MLP(Features(spaces.inputs), (4,), spaces.actions)
    start = q.initial(torch.Generator().manual_seed(0))
    return vt.Sources(
        [Source(name, q, start * scale) for name, scale in (("a", 1), ("b", 1.1))], spaces, GAMMA
    )


def under(env, sources):
    return vt.Sources(sources, vt.Spaces.of(env), GAMMA)


@pytest.mark.parametrize("method", MAIN)
@pytest.mark.parametrize("view", VIEWS)
def test_any_observation_space_is_learned_from_stored_and_loaded(method, view, tmp_path):
    space, see = VIEWS[view]
    env = Watched(TransformObservation(env_for(method), see, space))
    agent = agent_of(method, env, sources=random_sources(env))

    agent.learn(12, checkpoint=tmp_path / "agent")

    loaded, seen = vt.Agent.load(tmp_path / "agent", env), [see(cell) for cell in range(CELLS)]
    stored = loaded.learner.replay.everything().obs[0].numpy()
    assert np.array_equal(stored, [gs.flatten(space, step[0]) for step in env.taken])
    assert np.array_equal(loaded.q_values(seen).mean, agent.q_values(seen).mean)
    assert loaded.predict(seen).tolist() == [agent.predict(obs) for obs in seen]


@pytest.mark.parametrize("method", WITH_VALUES)
def test_numbering_the_actions_from_elsewhere_changes_nothing_else(method):
    env = TransformAction(env_for(method), lambda action: action + 7, gs.Discrete(2, start=-7))
    plain, shifted = agent_of(method), agent_of(method, env, sources=under(env, ring_sources()))

    plain.learn(12)
    shifted.learn(12)

    assert digest(shifted) == digest(plain)
    assert (shifted.predict(STARTS) + 7 == plain.predict(STARTS)).all()


class Reusing(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.buffer = gs.Box(0, 1, (CELLS,), np.float64), np.zeros(CELLS)

    def observation(self, cell):
        self.buffer[:] = ONE_HOT[cell]
        return self.buffer


@pytest.mark.parametrize("method", MAIN)
def test_a_reused_observation_array_is_copied(method):
    reusing = Reusing(env_for(method))
    copying = TransformObservation(Reusing(env_for(method)), np.copy, reusing.observation_space)
    agents = [agent_of(method, env, sources=under(env, ring_sources())) for env in (reusing, copying)]

    for agent in agents:
        agent.learn(15)

    assert digest(agents[0]) == digest(agents[1])


class OneWay(Ring):
    """Only steps to the right are allowed. The mask comes in one reused array."""

    def reset(self, **keywords):
        self.mask = np.int8([0, 1])
        return super().reset(**keywords)[0], {"action_mask": self.mask}

    def step(self, action):
        assert action == 1
        return *super().step(action)[:4], {"action_mask": self.mask}


@pytest.mark.parametrize("method", WITH_VALUES)
def test_masked_actions_are_never_taken_and_lend_no_value(method):
    corrected = {"head_start": -10.0} if method == "fvt" else {}  # With no choice, any source does well.
    agent = agent_of(method, OneWay(), **corrected)

    agent.learn(200 if method in MAIN else 15)

    assert (agent.evaluate(OneWay(), 3)["return"] == 1).all()
    assert agent.predict(STARTS, allowed=[0, 1]).tolist() == [1] * 4
    if method in MAIN:
        values = agent.q_values(STARTS).mean[:, 1]
        assert values == pytest.approx(GAMMA ** ((GOAL - STARTS) % CELLS - 1), abs=0.08)


@pytest.mark.parametrize("method", MAIN)
@pytest.mark.parametrize(
    ("terminated", "truncated", "value"), [(True, False, 1), (True, True, 1), (False, True, 1 / (1 - 0.5))]
)
def test_only_termination_stops_the_bootstrap(method, terminated, truncated, value):
    corrected = {"head_start": -10.0} if method == "fvt" else {}  # Others' actions put no source on trial.
    agent = agent_of(method, vt.Spaces.of(Ring()), gamma=0.5, **corrected)

    for step in range(150):
        agent.observe(0, step % 2, 1.0, 0, terminated, truncated)

    assert agent.q_values(0).mean == pytest.approx(value, abs=0.1)
    assert len(agent.history.episodes) == 150


@pytest.mark.parametrize("prize", [1e-3, 1e4])
@pytest.mark.parametrize("method", MAIN)
def test_the_scale_of_rewards_does_not_matter(method, prize):
    """Only fvt is free of units. The other methods' step sizes, prior and mellowmax have the values' own."""
    units = {"lr": 0.02 * prize, "kappa": 100 / prize}
    spread = {"bandwidth": 1e-5 * prize**2, "lam": 1e-5 * prize**2, "min_scale": 1e-4 * prize}
    settings = {"fvt": {}, "ddqn": units, "1-mgvt": units | spread}[method]
    env = gym.make("toys/Ring-v0", prize=prize)
    agent = agent_of(method, env, sources=ring_sources(prize=prize), **settings)

    agent.learn(300)

    assert agent.predict(STARTS).tolist() == optimal_values()[STARTS].argmax(1).tolist()


@pytest.mark.parametrize("prize", [0.1, 1e4])
def test_fvt_mostly_copes_with_a_target_that_pays_on_another_scale_than_its_sources(prize):
    def copes(seed):
        agent = agent_of("fvt", gym.make("toys/Ring-v0", prize=prize), seed=seed)
        agent.learn(600)
        return (agent.evaluate(env_for("fvt"), 10)["return"] == 1).all()

    assert len(list(islice(filter(copes, range(5)), 4))) == 4  # The fifth seed is run only if one fails.


class Endless(Ring):
    """Never ends. At best every other step enters the goal, which takes `duration`."""

    def __init__(self, duration=1.0):
        super().__init__()
        self.duration = duration

    def step(self, action):
        cell, reward, *_ = super().step(action)
        return cell, reward, False, False, {"duration": self.duration if reward else 1.0}


@pytest.mark.parametrize("method", MAIN)
@pytest.mark.parametrize("duration", [1.0, 3.0])
def test_the_average_criterion_reaches_the_known_gain_of_a_task_that_never_ends(method, duration):
    env = Watched(Endless(duration))
    wide = {"bandwidth": 0.02, "lam": 0.01} if method == "1-mgvt" else {}  # Only its posterior explores.
    agent = agent_of(method, env, criterion="average", **wide)

    agent.learn(400)

    assert env.resets == 1
    test = Watched(Endless(duration))
    assert agent.evaluate(test, 1, max_steps=46).length.tolist() == [46]
    rewards = np.array([step[2] for step in test.taken[6:]])
    assert rewards.sum() / np.where(rewards, duration, 1).sum() == 1 / (1 + duration)


@pytest.mark.parametrize("method", WITH_VALUES)
def test_sources_with_other_spaces_are_refused_with_both_shown(method):
    env = Watched(gym.make("FrozenLake-v1"))

    with pytest.raises(ValueError, match=r"Discrete\(5\).*Discrete\(16\).*Wrapper"):
        agent_of(method, env)

    assert env.resets == 0


def test_a_dict_with_its_keys_in_another_order_is_not_mistaken_for_the_sources():
    parts = {"a": gs.Box(0, 1, (1,)), "b": gs.Box(0, 1, (1,))}
    ab, ba = (vt.Spaces(gs.Dict(list(x)), gs.Discrete(2)) for x in (parts.items(), reversed(parts.items())))

    with pytest.raises(ValueError, match="spaces of the sources"):
        vt.Agent(ba, random_sources(ab))


@pytest.mark.parametrize(
    ("obs", "cause"),
    [
        ({"z": [0, 0]}, r"the keys \['z', 'a'\], got \['z'\]"),
        ({"z": [0, 0], "a": (3.0,)}, r"a\[0\] must have shape \(1,\), got \(\)"),
        ((VIEWS["dict"][1](0), {}), "that reset returns"),
    ],
)
def test_an_observation_that_does_not_fit_is_told_where(obs, cause):
    agent = vt.Agent(vt.Spaces(VIEWS["dict"][0], gs.Discrete(2)), method="ddqn")

    with pytest.raises(ValueError, match=cause):
        agent.predict(obs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("Pendulum-v1"), "needs Discrete actions, got Box.*bandit.*ActionWrapper"),
        (lambda: TransformAction(Ring(), sum, gs.MultiDiscrete([2, 2])), "got MultiDiscrete.*ActionWrapper"),
        (lambda: TransformObservation(Ring(), str, gs.Text(3)), "got Text.*TransformObservation"),
        (lambda: gym.make_vec("toys/Ring-v0", 2), "vector environment.*MultiDiscrete.*Pass one"),
        (lambda: Watched(gym.wrappers.Autoreset(Ring())), "resets itself.*Remove the Autoreset"),
    ],
)
def test_unusable_environments_are_refused_with_the_remedy(make, message):
    with pytest.raises(ValueError, match=message):
        vt.Agent(make(), method="ddqn")
