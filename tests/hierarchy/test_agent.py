import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hierarchy_toys import TAXI, trained
from matplotlib.figure import Figure

import pyro_vt as vt
from pyro_vt.envs.agv import AGV
from pyro_vt.envs.agv_small import AGVSmall
from pyro_vt.hierarchy import Action, Subtask, TaskGraph
from pyro_vt.hierarchy.agv import small_graph
from pyro_vt.hierarchy.executor import MOST_VISITS
from pyro_vt.hierarchy.plots import draw_trace
from pyro_vt.reproduce import reproduce


def assert_same(one, other):
    np.testing.assert_equal(one.learner.state_dict(), other.learner.state_dict())
    pd.testing.assert_frame_equal(one.history.episodes, other.history.episodes)


@pytest.fixture(scope="module")
def expert():
    return trained(AGVSmall(), 6_000)


@pytest.mark.parametrize("method", ["har", "rar", "hh", "hdr", "maxq", "rvi", "fcfs-nearby"])
def test_saving_in_the_middle_of_a_call_loses_nothing(method, tmp_path):
    agent = trained(AGV(continuous_time=True), 437, method=method)
    agent.gain(AGV(), 20)
    agent.predict(np.zeros(11, int))
    agent.save(tmp_path / "agent")

    loaded = vt.HierarchicalAgent.load(tmp_path / "agent", agent.env)
    loaded.learn(763)

    assert_same(loaded, trained(AGV(continuous_time=True), 1_200, method=method))


def test_act_and_observe_equal_learn_though_reloaded_between_them(expert, tmp_path):
    sources = [expert, trained(AGVSmall(rewards=(5, 9)), 1_000)]
    whole = trained(AGVSmall(continuous_time=True), 60, sources)
    env = AGVSmall(continuous_time=True)
    agent = vt.HierarchicalAgent(vt.Spaces.of(env), sources, graph="agv-small", seed=0)
    obs, _ = env.reset(seed=agent.learner.setup.seeds[0].integer("reset"))

    for step in range(60):
        action = agent.act(obs)
        if step % 7 == 0:
            agent.save(tmp_path / "agent")
            agent = vt.HierarchicalAgent.load(tmp_path / "agent")
        next_obs, reward, _, _, info = env.step(action)
        agent.observe(obs, action, reward, next_obs, duration=info["duration"])
        obs = next_obs

    assert_same(agent, whole)


def test_ones_own_graph_is_asked_for_again_and_checked(tmp_path):
    agent = trained(gym.make("Taxi-v4"), 333, graph=TAXI)
    agent.save(tmp_path / "agent")

    with pytest.raises(ValueError, match="graph="):
        vt.HierarchicalAgent.load(tmp_path / "agent")
    with pytest.raises(ValueError, match="not the one"):
        vt.HierarchicalAgent.load(tmp_path / "agent", graph=small_graph())
    loaded = vt.HierarchicalAgent.load(tmp_path / "agent", agent.env, graph=TAXI)
    loaded.learn(300)

    assert_same(loaded, trained(gym.make("Taxi-v4"), 633, graph=TAXI))


def test_masks_are_obeyed_even_in_the_middle_of_a_call():
    env, rng = AGVSmall(), np.random.default_rng(0)
    agent = vt.HierarchicalAgent(env, seed=0)
    obs, _ = env.reset(seed=0)
    for _ in range(500):
        allowed = np.arange(4) != rng.integers(4)
        action = agent.act(obs, allowed)
        assert allowed[action]
        assert allowed[agent.predict(obs, allowed)]
        next_obs, reward, *_ = env.step(action)
        agent.observe(obs, action, reward, next_obs)
        obs = next_obs


def test_it_learns_from_a_log_of_another_controller(expert):
    env, rng, rows, control = AGVSmall(), np.random.default_rng(0), [], expert.policy()
    obs, _ = env.reset(seed=0)
    for _ in range(5_000):
        action = control(obs)
        if rng.random() < 0.2:
            action = int(rng.integers(4))
            control.reset()
        next_obs, reward, *_ = env.step(action)
        rows.append((*obs, action, reward))
        obs = next_obs
    log = pd.DataFrame(rows, columns=["row", "column", "load", "action", "reward"])
    agent = vt.HierarchicalAgent(AGVSmall(), seed=0)

    agent.fit(vt.Transitions.from_frame(log, obs=["row", "column", "load"], action="action", reward="reward"))

    assert agent.gain(AGVSmall(), 90) == pytest.approx(1 / 6)


def test_a_call_that_never_returns_has_a_bounded_memory():
    graph = TaskGraph(
        Subtask("R", ["Stuck"]), Subtask("Stuck", ["S"]), Action("S", 1), variables=["a", "b", "c"]
    )

    agent = trained(AGVSmall(), MOST_VISITS + 50, graph=graph)

    assert agent.stack == ("Stuck",)
    assert len(agent.learner.executor.calls[0].visits) == MOST_VISITS


def test_evaluation_and_the_trace_follow_the_stack(expert):
    trace = expert.trace(AGVSmall(), 18)

    calls = [stack[0] for stack in trace["stack"]]
    runs = [name for name, before in zip(calls, [None, *calls], strict=False) if name != before]
    assert runs == ["GoToDoor", "GoToMachine", "GoToDoor", "GoToGoal"]
    assert (trace.time.tolist(), trace.reward.sum(), trace.state[0]) == (list(range(18)), 3, (5, 4, 0))
    assert len(draw_trace(trace, Figure().subplots()).collections) == 3 + 4
    assert expert.evaluate(AGVSmall(), 2, max_steps=23)["return"].tolist() == [3 - 5] * 2
    with pytest.raises(ValueError, match="own environment"):
        expert.gain(expert.env)


def test_a_setting_that_the_method_lacks_is_refused():
    with pytest.raises(ValueError, match="maxq setting 'gain_floor'"):
        vt.HierarchicalAgent(AGVSmall(), method="maxq", gain_floor=-0.5)
    with pytest.raises(ValueError, match="only pyro_vt/AGV-v0"):
        vt.HierarchicalAgent(AGVSmall(), method="fcfs")


def test_experiments_run_the_family_and_transfer_from_files(expert, tmp_path):
    expert.save(tmp_path / "expert")
    methods = {"har": "har", "warm": {"method": "har", "source_files": [str(tmp_path / "expert")]}}

    results = vt.run("agv-small", methods, runs=2, steps=500, eval_every=500, eval_episodes=1)

    assert results.scores().har.max() < -0.5 < results.scores().warm.min()
    assert results.evaluations.query("method == 'warm' and step == 0")["return"].min() > -100
    assert vt.run("agv", runs=1, steps=10).methods == ["har", "maxq", "fcfs", "fcfs-nearby"]


def test_the_small_figure_is_reproduced_and_kept(tmp_path):
    keywords = {"out": tmp_path, "runs": 1, "assignments": ["steps=9000"]}

    table = reproduce("throughput-small", **keywords)["throughput-small"]

    assert table.final.tolist() == pytest.approx([278, 278, 175, 175, 175], rel=0.1)
    assert len(list(tmp_path.glob("*/runs/*"))) == 5
