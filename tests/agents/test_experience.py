"""Every transition is held exactly once, whatever is learned, fitted, saved or run again."""

import copy
import itertools
import os
import pickle
import shutil
import threading
import time
import tracemalloc

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from agent_toys import MAIN, Watched, agent_of, digest, env_for
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_vt as vt

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
LOGGED, OBSERVED = 10_000, 20_000


class Meter(gym.Env):
    """Pays each step its own serial number, from a count that outlives it."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)
    taken = 0

    def __init__(self, config=None):
        self.config = config

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        paid = Meter.taken = Meter.taken + 1
        return np.float32([paid]), paid, paid % 4 == 0, False, {}


gym.register("toys/Meter-v0", Meter, disable_env_checker=True)


def still(obs):
    return 0


SOURCES = vt.Sources.from_policies([still], Meter())


def new(env=None, **settings):
    return vt.Agent(env or Meter(), SOURCES, method="bandit", seed=0, **settings)


def load(path):
    return vt.Agent.load(path, Meter(), policies=[still])


def log(start, stop):
    """The transitions numbered from `start` up to `stop` of one long record."""
    numbers = LOGGED + np.arange(start, stop + 1)
    return vt.Transitions.from_frame(pd.DataFrame({"obs": numbers, "action": 0, "reward": numbers}))


def observe(agent, number):
    agent.act([OBSERVED + number])
    agent.observe([OBSERVED + number], 1, OBSERVED + number, [OBSERVED + number + 1])


def held(agent):
    replay = agent.learner.replay
    return sorted(replay.everything().reward[0].int().tolist()) if len(replay) else []


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experience")
    return (folder / str(number) for number in itertools.count())


def calls(*names):
    return st.lists(
        st.tuples(st.sampled_from(names), st.integers(0, 40), st.integers(1, 6)), min_size=4, max_size=14
    )


@seeded
@given(calls("learn", "checkpoint", "fit", "observe", "save", "load", "pickle", "restart"))
def test_any_sequence_of_calls_holds_each_transition_once_and_no_file_loses_one(paths, calls):
    Meter.taken, path, agent = 0, next(paths), new()
    own, filed = set(), set()
    for number, (call, start, count) in enumerate(calls):
        first = Meter.taken + 1
        if call in ("learn", "checkpoint"):
            try:
                agent.learn(count, checkpoint=path if call == "checkpoint" else None)
            except ValueError:
                assert own - filed
                assert filed - own
                continue
            own |= set(range(first, Meter.taken + 1))
            if call == "checkpoint":
                own, filed = own | filed, own | filed
        elif call == "fit":
            agent.fit(log(start, start + 3 * count))
            own |= set(range(LOGGED + start, LOGGED + start + 3 * count))
        elif call == "observe":
            observe(agent, number)
            own.add(OBSERVED + number)
        elif call == "save" and filed <= own:
            agent.save(path)
            filed = set(own)
        elif call == "save":
            with pytest.raises(FileExistsError, match="overwrite=True"):
                agent.save(path)
        elif call == "load" and path.exists():
            agent, own = load(path), set(filed)
        elif call == "pickle":
            agent = pickle.loads(pickle.dumps(agent))
        elif call == "restart":
            agent, own = new(), set()

        assert held(agent) == sorted(own)
    assert not path.exists() or held(load(path)) == sorted(filed)


@seeded
@given(calls("learn", "checkpoint", "fit", "observe", "save"), st.lists(st.integers(0, 14), max_size=2))
def test_a_script_that_is_stopped_and_run_again_ends_with_what_it_asked_for(paths, calls, stops):
    Meter.taken, path = 0, next(paths)
    calls = [("checkpoint", 0, 1), *calls, ("save", 0, 0)]

    def run(stop=None):
        agent = new()
        for number, (call, start, count) in enumerate(calls[:stop]):
            if call in ("learn", "checkpoint"):
                agent.learn(count, checkpoint=path if call == "checkpoint" else None)
            elif call == "fit":
                agent.fit(log(start, start + count))
            elif call == "observe":
                observe(agent, number)
            else:
                agent.save(path)
        return held(agent)

    for stop in stops:
        run(stop)
    finished, taken = run(), Meter.taken

    logged = {LOGGED + start + x for call, start, count in calls if call == "fit" for x in range(count)}
    observed = [OBSERVED + number for number, (call, *_) in enumerate(calls) if call == "observe"]
    steps = sum(count for call, _, count in calls if call in ("learn", "checkpoint"))
    assert (len(set(finished[:steps])), finished[steps:]) == (steps, sorted(logged) + observed)
    assert (run(), held(load(path)), Meter.taken) == (finished, finished, taken)


def test_a_log_that_a_script_gains_or_drops_stays_in_its_checkpoint(tmp_path):
    path, first, second = tmp_path / "agent", new(), new()
    first.fit(log(0, 5))
    first.save(path)
    new().learn(3, checkpoint=path)

    second.fit(log(50, 52))
    second.learn(4, checkpoint=path)

    assert held(load(path))[4:] == [LOGGED + x for x in (0, 1, 2, 3, 4, 50, 51)]


def test_a_log_of_the_agents_own_steps_adds_nothing_even_without_their_last_observations():
    env = Watched(Meter())
    agent = new(env)
    agent.learn(12)
    before, frame = (
        held(agent),
        pd.DataFrame(env.taken, columns=["obs", "action", "reward", "end", "terminated", "truncated"]),
    )

    agent.fit(vt.Transitions.from_frame(frame))

    assert held(agent) == before


def test_transitions_that_recur_by_chance_all_count_and_a_grown_log_only_by_its_new_rows():
    agent, actions = agent_of("bandit"), np.random.default_rng(0).integers(2, size=(2, 60))
    first, second = (pd.DataFrame({"obs": (x.cumsum() - x) % 5, "action": x, "reward": 0}) for x in actions)

    for frame in (first[:4], first[:30], second, first, second):
        agent.fit(vt.Transitions.from_frame(frame))

    assert len(agent.learner.replay) == 2 * 59


def test_a_long_log_is_kept_whole_and_evicts_no_step():
    agent = new(replay_size=8)
    agent.learn(8)
    lived = held(agent)

    agent.fit(log(0, 20_000))

    assert held(agent) == lived + list(range(LOGGED, LOGGED + 20_000))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("bakery", "clinic"),
        ({"kind": "bakery"}, {"kind": "clinic"}),
        (np.zeros(2), np.ones(2)),
        ([0, 1], [5, 2]),
    ],
    ids=["text", "dictionary", "array", "list"],
)
@pytest.mark.parametrize(
    "make", [Meter, lambda x: gym.make("toys/Meter-v0", config=x)], ids=["class", "make"]
)
def test_another_tasks_checkpoint_is_refused(make, ours, theirs, tmp_path):
    path = tmp_path / "agent"
    new(make(theirs)).learn(3, checkpoint=path)
    before = path.read_bytes()

    with pytest.raises(ValueError, match="differing in environment"):
        new(make(ours)).learn(3, checkpoint=path)

    assert path.read_bytes() == before
    assert new(make(theirs)).learn(0, checkpoint=path).steps == 3


def with_attributes(**attributes):
    env = Meter()
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize("clock", [time.time, time.time_ns, time.monotonic, time.perf_counter, os.getpid])
def test_a_rerun_knows_its_checkpoint_whenever_its_environment_started(clock, tmp_path, monkeypatch):
    def script(mass):
        env = with_attributes(started=clock(), record={"since": clock(), "mass": mass})
        return new(env).learn(3, checkpoint=tmp_path / "agent")

    script(1.5)
    taken, pid = Meter.taken, os.getpid()
    monkeypatch.setattr(os, "getpid", lambda: pid + 1)
    clock = getattr(os, clock.__name__, clock)

    assert (script(1.5).steps, Meter.taken) == (3, taken)
    with pytest.raises(ValueError, match=r"Meter\.record"):
        script(2.5)


def test_a_time_long_past_is_part_of_the_task(tmp_path):
    new(with_attributes(season=time.time() - 1e7)).learn(3, checkpoint=tmp_path / "agent")

    with pytest.raises(ValueError, match=r"Meter\.season"):
        new(with_attributes(season=time.time())).learn(3, checkpoint=tmp_path / "agent")


def test_a_fingerprint_stands_for_an_environments_attributes(tmp_path):
    path = tmp_path / "agent"
    new(with_attributes(port=40_123)).learn(3, checkpoint=path)
    with pytest.raises(ValueError, match="give the environment a fingerprint"):
        new(with_attributes(port=51_877)).learn(3, checkpoint=path)

    for port in (51_877, 33_001):
        assert new(with_attributes(port=port, fingerprint="kiln 1")).learn(0, checkpoint=path).steps == 3
    with pytest.raises(ValueError, match=r"Meter\.fingerprint"):
        new(with_attributes(port=33_001, fingerprint="kiln 2")).learn(3, checkpoint=path)


def test_a_second_writer_replaces_more_experience_only_when_asked(tmp_path):
    path = tmp_path / "agent"
    new().learn(2, checkpoint=path)
    long, short = load(path), load(path)
    long.learn(30, checkpoint=path)
    short.learn(1)

    with pytest.raises(FileExistsError, match="32 steps"):
        short.save(path)
    assert load(path).history.steps == 32
    short.save(path, overwrite=True)
    assert load(path).history.steps == 3


def test_a_writer_that_is_overtaken_while_it_learns_leaves_the_longer_checkpoint(tmp_path):
    def overtake(report):
        if report["step"] == 2:
            agent_of("bandit").learn(20, checkpoint=tmp_path / "agent")

    agent_of("bandit").learn(5, checkpoint=tmp_path / "agent", callback=overtake)

    assert vt.Agent.load(tmp_path / "agent").history.steps == 20


@pytest.mark.parametrize("order", [1, -1])
def test_agents_and_sources_never_replace_each_other_unasked(order, tmp_path):
    (first, second), path = (new(), SOURCES)[::order], tmp_path / "file"
    first.save(path)
    before = path.read_bytes()

    with pytest.raises(FileExistsError, match="holds pyro-vt"):
        second.save(path)

    assert path.read_bytes() == before


@pytest.mark.parametrize("driven", [True, False], ids=["observe", "learn"])
def test_every_file_that_another_thread_saves_is_the_agent_after_a_whole_step(driven, tmp_path):
    env, expected = Watched(env_for("fvt")), {}
    steady, agent = agent_of("fvt", env), agent_of("fvt")

    def autosave():
        for number in range(8):
            begun.acquire()
            agent.save(tmp_path / "agent")
            shutil.copy(tmp_path / "agent", tmp_path / str(number))

    begun, saver = threading.Semaphore(0), threading.Thread(target=autosave)
    steady.learn(40, callback=lambda report: expected.update({report["step"]: digest(steady)["replay"]}))
    saver.start()
    if driven:
        for obs, *outcome in env.taken:
            agent.act(obs)
            agent.observe(obs, *outcome)
            begun.release()
    else:
        agent.learn(40, callback=lambda _: begun.release())
    saver.join()

    assert digest(agent) == digest(steady)
    for saved in (vt.Agent.load(tmp_path / str(number)) for number in range(8)):
        assert digest(saved)["replay"] == expected[saved.history.steps]


@pytest.mark.parametrize("method", [*MAIN, "bandit", "har"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_pickled_or_copied_agent_goes_on_alike_and_alone(method, duplicate):
    agent = agent_of(method)
    agent.learn(7)

    twin = duplicate(agent)
    agent.learn(7)
    twin.learn(7)

    assert twin.env is not agent.env
    assert digest(twin) == digest(agent)


def normalised():
    env = gym.make("pyro_vt/MountainCar-v0", max_episode_steps=10)
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


@pytest.mark.parametrize("route", ["load", "load after a reset", "checkpoint"])
def test_normalising_wrappers_go_on_from_their_statistics(route, tmp_path):
    first, env, path = vt.Agent(normalised(), method="ddqn", seed=0), normalised(), tmp_path / "agent"
    first.learn(20, checkpoint=path)
    if route == "load after a reset":
        env.reset(seed=1)

    second = vt.Agent(env, method="ddqn", seed=0) if route == "checkpoint" else vt.Agent.load(path, env)
    if route == "checkpoint":
        second.learn(20, checkpoint=path)

    assert np.array_equal(env.env.obs_rms.mean, first.env.env.obs_rms.mean)
    assert first.evaluate(normalised(), 1).equals(second.evaluate(normalised(), 1))
    first.learn(10)
    second.learn(10)
    assert digest(second) == digest(first)


@pytest.mark.parametrize("settings", [{"method": "bandit"}, {"fourier_pairs": 2}], ids=["bandit", "fvt"])
def test_frames_take_a_byte_a_pixel_and_saving_copies_none(settings, tmp_path):
    spaces = vt.Spaces(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(2))
    frames = np.random.default_rng(0).integers(256, size=(256, 4, 84, 84), dtype=np.uint8)
    agent = vt.Agent(spaces, vt.Sources.from_policies([still], spaces), seed=0, **settings)
    tracemalloc.start()
    for obs, next_obs in itertools.pairwise(frames):
        agent.observe(obs, 0, 0.0, next_obs)
    agent.save(tmp_path / "agent")
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    tracemalloc.start()
    agent.save(tmp_path / "agent")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert kept < 1.5 * frames.nbytes
    assert peak < frames.nbytes / 4
    assert (tmp_path / "agent").stat().st_size < 1.1 * frames.nbytes
    replay = vt.Agent.load(tmp_path / "agent", policies=[still]).learner.replay
    assert np.array_equal(replay.observations()[0], frames[:-1].reshape(255, -1))
