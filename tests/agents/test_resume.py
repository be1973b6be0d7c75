"""Saving, loading and checkpoints: no paid step is lost, and none is invented."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from agent_toys import (
    EVERY,
    FLAT,
    MAIN,
    WITH_VALUES,
    Ring,
    Watched,
    agent_of,
    class_of,
    digest,
    env_for,
    ring_sources,
)

import pyro_vt as vt
from pyro_vt.core import families
from pyro_vt.core.storage import load_state, save_state

CONTINUE = """
import json, pickle, sys
from pathlib import Path
from agent_toys import class_of, digest, env_for

digests = {}
for path in Path(sys.argv[1]).glob("*.agent"):
    method, place = path.stem, path.with_suffix(".env")
    env = pickle.loads(place.read_bytes()) if place.exists() else env_for(method)
    agent = class_of(method).load(path, env)
    agent.learn(40 - agent.history.steps)
    digests[method] = digest(agent)
print(json.dumps(digests))
"""


def uninterrupted(method, steps, **settings):
    agent = agent_of(method, **settings)
    agent.learn(steps)
    return digest(agent)


def stored_transitions(agent):
    batch = agent.learner.replay.everything()
    columns = (
        batch.obs.argmax(-1),
        batch.action,
        batch.reward,
        batch.next_obs.argmax(-1),
        batch.continues == 0,
    )
    return list(zip(*(column[0].tolist() for column in columns), strict=True))


def test_every_method_continues_exactly_in_a_new_process(tmp_path):
    expected = {}
    for method in EVERY:
        agent = agent_of(method)
        if method in FLAT:  # At an episode's end, a fresh environment will do.
            agent.learn(40, callback=lambda report: report["step"] < 15 or "length" not in report)
        else:
            agent.learn(15)
            (tmp_path / f"{method}.env").write_bytes(pickle.dumps(agent.env))
        agent.save(tmp_path / f"{method}.agent")
        agent.learn(40 - agent.history.steps)
        expected[method] = digest(agent)

    command = [sys.executable, "-c", CONTINUE, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)

    assert json.loads(done.stdout) == expected


@pytest.mark.parametrize("method", EVERY)
def test_reloading_between_any_two_steps_changes_nothing(method, tmp_path):
    agent = agent_of(method)
    for _ in range(10):
        agent.learn(1)
        agent.save(tmp_path / "agent")
        agent = class_of(method).load(tmp_path / "agent", agent.env)

    assert digest(agent) == uninterrupted(method, 10)


@pytest.mark.parametrize("method", [*MAIN, "bandit", "har"])
def test_a_driven_agent_can_be_reloaded_between_act_and_observe(method, tmp_path):
    env, path = Watched(env_for(method)), tmp_path / "agent"
    steady, reloaded = agent_of(method, env), agent_of(method)
    steady.learn(12)

    for obs, action, *outcome in env.taken:
        assert reloaded.act(obs) == action
        reloaded.save(path)
        reloaded = class_of(method).load(path)
        reloaded.observe(obs, action, *outcome)

    assert digest(reloaded) == digest(steady)


def test_fvt_continues_exactly_with_a_full_window_and_its_network(tmp_path):
    agent = agent_of("fvt", handover=256, replay_size=300)
    agent.learn(500)
    agent.save(tmp_path / "agent")
    loaded = vt.Agent.load(tmp_path / "agent", pickle.loads(pickle.dumps(agent.env)))

    agent.learn(30)
    loaded.learn(30)

    assert digest(loaded) == digest(agent)


def test_an_agent_saved_by_its_callback_continues_exactly(tmp_path):
    agent, envs = agent_of("fvt"), {}

    def keep(report):
        agent.save(tmp_path / str(report["step"]))
        envs[report["step"]] = pickle.dumps(agent.env)

    agent.learn(6, callback=keep)

    for step, env in envs.items():
        loaded = vt.Agent.load(tmp_path / str(step), pickle.loads(env))
        loaded.learn(6 - step)
        assert digest(loaded) == digest(agent) == uninterrupted("fvt", 6)


def in_an_episode(method, env):
    agent = agent_of(method, env)
    agent.learn(50, callback=lambda report: "length" in report or report["step"] < 5)
    return agent


class Forgetful(Ring):
    """Ignores its seed, and keeps its position out of sight."""

    def reset(self, *, seed=None, options=None):
        self.hidden = {"cell": 0}
        return 0, {}

    def step(self, action):
        self.hidden["cell"] = (self.hidden["cell"] + 1) % 5
        return self.hidden["cell"], 0.0, False, False, {}


@pytest.mark.parametrize(
    ("method", "make"), [*((x, lambda x=x: env_for(x)) for x in EVERY), ("fvt", Ring), ("fvt", Forgetful)]
)
def test_a_fresh_environment_is_reset_and_no_transition_joins_the_two(method, make, tmp_path):
    first, fresh = Watched(make()), Watched(make())
    saved = in_an_episode(method, first)
    saved.save(tmp_path / "agent")

    agent = class_of(method).load(tmp_path / "agent", fresh)
    agent.learn(3)

    assert fresh.resets >= 1
    assert saved.history.steps in agent.history.episodes.end_step.tolist()
    if method in WITH_VALUES:
        assert stored_transitions(agent) == [step[:5] for step in first.taken + fresh.taken]


@pytest.mark.parametrize(
    "meddle",
    [
        lambda agent: agent.env.unwrapped.step(0),
        lambda agent: agent.evaluate(agent.env.unwrapped, 1, max_steps=5),
        lambda agent: agent.observe(1, 1, 0.0, 2),
    ],
)
def test_an_episode_is_dropped_once_the_agent_no_longer_knows_where_it_stands(meddle):
    env = Watched(Ring())
    agent = in_an_episode("ddqn", env)
    resets = env.resets

    meddle(agent)
    agent.learn(1)

    assert env.resets == resets + 1


def test_other_bounds_leave_a_loaded_agent_as_it_was(tmp_path):
    agent, wider = vt.Agent(gym.make("CartPole-v1"), method="ddqn", seed=0), gym.make("CartPole-v1")
    wider.observation_space = gym.spaces.Box(-50, 50, (4,))
    agent.save(tmp_path / "agent")

    loaded = vt.Agent.load(tmp_path / "agent", wider)

    assert np.array_equal(loaded.q_values(np.ones(4)).mean, agent.q_values(np.ones(4)).mean)
    with pytest.raises(ValueError, match=r"spaces of the environment .*Discrete\(5\)"):
        vt.Agent.load(tmp_path / "agent", Ring())


@pytest.mark.parametrize("family", ['[settings."gvt mgvt"]\nlam = 0.5\nkappa = 3.0', None])
def test_a_loaded_agent_keeps_its_settings_when_its_family_changes_or_goes(family, tmp_path, monkeypatch):
    agent = vt.Agent(
        gym.make("pyro_vt/Rooms-v0"), vt.Sources.builtin("rooms")[:2], method="1-mgvt", guide="diagonal"
    )
    agent.save(tmp_path / "agent")
    monkeypatch.setattr(families, "FOLDER", tmp_path)
    if family:
        (tmp_path / "rooms.toml").write_text(family)

    assert vt.Agent.load(tmp_path / "agent").settings == agent.settings


@pytest.mark.parametrize("method", ["fvt", "1-mgvt"])
def test_an_agent_from_another_device_keeps_its_beliefs_and_goes_on(method, tmp_path):
    agent, path = agent_of(method), tmp_path / "agent"
    agent.learn(5)
    agent.save(path)
    state = load_state(path, "agent")
    learner = state["loop"]["learner"]
    learner.get("belief", learner)["noise"]["positions"] = np.ones(
        (1, 16), np.uint8
    )  # A CUDA generator's size.
    save_state(path, "agent", state)

    loaded = vt.Agent.load(path, agent.env)

    assert np.array_equal(loaded.q_values(0).mean, agent.q_values(0).mean)
    assert loaded.learn(5).steps == 10
    with pytest.raises(ValueError, match="device 'cuda:99' cannot be used"):
        vt.Agent.load(path, device="cuda:99")


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def crash(_):
    raise ConnectionError("the plant is offline")


def during_update(agent, step, disturb):
    """Call `disturb` once the learner has begun to take in that step."""
    observe = agent.learner.observe

    def disturbed(steps):
        if agent.history.steps + 1 == step:
            disturb()
        observe(steps)

    agent.learner.observe = disturbed


@pytest.mark.parametrize(("method", "where"), [*((x, "update") for x in EVERY), ("fvt", "environment")])
def test_ctrl_c_finishes_the_step_and_loses_nothing(method, where, tmp_path):
    env, handler = (
        Watched(env_for(method), {7: ctrl_c} if where == "environment" else {}),
        signal.getsignal(2),
    )
    agent = agent_of(method, env)
    if where == "update":
        during_update(agent, 7, ctrl_c)

    with pytest.raises(KeyboardInterrupt):
        agent.learn(12, checkpoint=tmp_path / "agent")

    assert signal.getsignal(2) is handler
    assert len(env.taken) == agent.history.steps == 7
    again = agent_of(method, env)
    again.learn(12, checkpoint=tmp_path / "agent")
    assert len(env.taken) == 12
    assert digest(again) == uninterrupted(method, 12)


def test_ctrl_c_waits_for_observe_too():
    plain, agent = agent_of("fvt"), agent_of("fvt")
    during_update(agent, 1, ctrl_c)
    plain.observe(2, 1, 1.0, 3, True)

    with pytest.raises(KeyboardInterrupt):
        agent.observe(2, 1, 1.0, 3, True)

    assert digest(agent) == digest(plain)


def test_a_second_ctrl_c_does_not_wait_and_half_an_update_is_never_the_checkpoint(tmp_path):
    agent = agent_of("fvt")
    during_update(agent, 7, lambda: (ctrl_c(), ctrl_c()))

    with pytest.raises(KeyboardInterrupt, match="update after step 7"):
        agent.learn(12, checkpoint=tmp_path / "agent", checkpoint_every=3)

    assert digest(vt.Agent.load(tmp_path / "agent")) == uninterrupted("fvt", 6)


def test_a_request_to_terminate_writes_the_checkpoint(tmp_path):
    def terminate(_):
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        agent_of("fvt", Watched(env_for("fvt"), {5: terminate})).learn(12, checkpoint=tmp_path / "agent")

    assert digest(vt.Agent.load(tmp_path / "agent")) == uninterrupted("fvt", 5)


@pytest.mark.parametrize("method", EVERY)
def test_an_exception_from_the_environment_keeps_every_step_before_it(method, tmp_path):
    env = Watched(env_for(method), {7: crash})
    agent = agent_of(method, env)

    with pytest.raises(ConnectionError, match="At step 7"):
        agent.learn(12, checkpoint=tmp_path / "agent")

    assert digest(class_of(method).load(tmp_path / "agent")) == digest(agent)
    resets = env.resets
    assert agent.learn(1).steps == 7
    assert env.resets == resets + 1
    if method in WITH_VALUES:
        assert stored_transitions(agent) == [step[:5] for step in env.taken]


def test_a_full_disk_leaves_the_last_checkpoint_and_a_sound_agent(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    env = Watched(env_for("fvt"), {5: lambda _: monkeypatch.setattr(os, "fsync", no_space)})
    agent, path = agent_of("fvt", env), tmp_path / "agent"

    with pytest.raises(OSError, match=f"Cannot write {path}.*No space") as caught:
        agent.learn(12, checkpoint=path, checkpoint_every=3)

    assert caught.value.errno == errno.ENOSPC
    assert list(tmp_path.iterdir()) == [path]
    assert digest(vt.Agent.load(path)) == uninterrupted("fvt", 3)
    agent.learn(6)
    assert digest(agent) == uninterrupted("fvt", 12)


@pytest.mark.parametrize("seed", [0, None])
def test_a_script_with_several_calls_takes_only_the_steps_that_are_missing(seed, tmp_path):
    env = Watched(env_for("fvt"), {13: ctrl_c})

    def script():
        agent = agent_of("fvt", env, seed)
        for _ in range(4):
            agent.learn(5, checkpoint=tmp_path / "agent")
        return agent

    with pytest.raises(KeyboardInterrupt):
        script()
    finished, unchanged = script(), script()

    assert len(env.taken) == 20
    assert digest(finished) == digest(unchanged) == uninterrupted("fvt", 20, seed=finished.seed)


def test_checkpoints_follow_the_clock_by_default(tmp_path, monkeypatch):
    env, seen = Watched(env_for("ddqn")), []
    monkeypatch.setattr("time.monotonic", lambda: 11.0 * len(env.taken))

    def look(_):
        seen.append(load_state(tmp_path / "agent", "agent")["loop"]["history"]["steps"])

    agent_of("ddqn", env).learn(7, checkpoint=tmp_path / "agent", callback=look)

    assert seen == [0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize(
    ("other", "differing"),
    [
        (lambda: agent_of("fvt", seed=1), "seed"),
        (lambda: agent_of("fvt", lam=2.0), "settings"),
        (lambda: agent_of("fvt", sources=ring_sources(prize=2.0)), "sources"),
        (lambda: agent_of("fvt", gym.make("toys/Ring-v0", goal=2)), "environment"),
    ],
)
def test_another_agents_checkpoint_is_neither_taken_nor_overwritten(other, differing, tmp_path):
    path = tmp_path / "agent"
    agent_of("fvt").learn(3, checkpoint=path)
    before = path.read_bytes()

    with pytest.raises(ValueError, match=rf"another agent \(differing in {differing}\)"):
        other().learn(5, checkpoint=path)

    assert path.read_bytes() == before


def test_a_bad_checkpoint_path_is_found_before_any_step(tmp_path):
    env, notes = Watched(env_for("fvt")), tmp_path / "notes.txt"
    notes.write_text("mine")

    with pytest.raises(ValueError, match=r"notes\.txt"):
        agent_of("fvt", env).learn(5, checkpoint=notes)
    with pytest.raises(OSError, match=r"notes\.txt"):
        agent_of("fvt", env).learn(5, checkpoint=notes / "agent")

    assert (env.taken, notes.read_text()) == ([], "mine")


def test_a_stock_guide_continues_exactly(tmp_path):
    before, agent = torch.get_rng_state(), agent_of("1-mgvt", guide="AutoNormal")
    agent.learn(4, checkpoint=tmp_path / "agent")

    loaded = vt.Agent.load(tmp_path / "agent", agent.env)
    loaded.learn(4)

    assert digest(loaded) == uninterrupted("1-mgvt", 8, guide="AutoNormal")
    assert torch.equal(torch.get_rng_state(), before)
