import gymnasium as gym
import numpy as np
import pytest
from hierarchy_toys import TAXI, trained

from pyro_vt.envs.agv import AGV
from pyro_vt.envs.agv_small import AGVSmall
from pyro_vt.hierarchy import Action, Subtask, TaskGraph
from pyro_vt.hierarchy.agv import small_graph
from pyro_vt.hierarchy.exact import FiniteTask
from pyro_vt.hierarchy.rules import FLOOR_STEPS, Floor

BEST_CYCLE, NEAREST_CYCLE = (20 - 17) / 18, (20 + 1 - 28) / 30


def test_the_solver_finds_the_cycles_that_can_be_counted_on_the_map():
    cycle = sum(0.9**step * reward for step, reward in enumerate([-1] * 17 + [20]))

    for graph in (None, small_graph()):
        task = FiniteTask.of(AGVSmall(), graph)
        assert task.gain() == pytest.approx(BEST_CYCLE)
        assert task.values(0.9) == pytest.approx({(5, 4, 0): cycle / (1 - 0.9**18)})
    assert FiniteTask.of(AGVSmall(continuous_time=True)).gain() == pytest.approx(BEST_CYCLE / 10)


@pytest.mark.parametrize("continuous_time", [False, True])
@pytest.mark.parametrize(
    ("method", "gain"),
    [
        ("har", BEST_CYCLE),
        ("hdr", BEST_CYCLE),
        ("rvi", BEST_CYCLE),
        ("rar", NEAREST_CYCLE),
        ("maxq", NEAREST_CYCLE),
        ("hh", NEAREST_CYCLE),
    ],
)
def test_each_method_reaches_its_own_optimum(method, gain, continuous_time):
    env = AGVSmall(continuous_time=continuous_time)

    agent = trained(env, {"rvi": 15_000, "hh": 1_250}.get(method, 8_000), method=method)

    assert FiniteTask.under(agent, env).gain() == pytest.approx(gain / env.mean_duration)
    assert agent.gain(AGVSmall(), steps=90) == pytest.approx(gain)


def test_har_needs_its_lookahead_and_rar_its_floor():
    assert trained(AGVSmall(), 8_000, lookahead=False).gain(AGVSmall(), 90) == pytest.approx(NEAREST_CYCLE)
    assert trained(AGVSmall(), 8_000, method="rar", gain_floor="none").gain(AGVSmall(), 900) < -0.5


def test_har_is_stable_at_a_large_step_size_and_any_scale_of_reward():
    env = gym.wrappers.TransformReward(AGVSmall(), lambda reward: 1e-3 * reward)

    assert trained(env, 6_000, alpha=0.6).gain(AGVSmall(), 90) == pytest.approx(BEST_CYCLE)


def test_the_floor_lies_between_wandering_and_the_gain_and_goes_where_nothing_beats_wandering():
    def settled(gain):
        floor = Floor()
        for step in range(3_000 * FLOOR_STEPS):
            floor.add(-10.0 if step % 10 else 5.0, gain, 10.0)
        return floor.value

    assert settled(-0.8) == pytest.approx(-0.9, abs=0.002)
    assert settled(-1.2) is None


def test_taxi_reaches_the_optimum_of_value_iteration():
    taxi = gym.make("Taxi-v4").unwrapped
    _, to, reward, ended = np.array([[taxi.P[s][a][0] for a in range(6)] for s in range(500)]).T
    values = np.zeros(500)
    for _ in range(50):
        values = (reward + 0.99 * (1 - ended) * values[to.astype(int)]).max(0)

    agent = trained(gym.make("Taxi-v4"), 25_000, method="maxq", graph=TAXI)

    ours = FiniteTask.under(agent, taxi).values(0.99)
    assert len(ours) == 300
    assert list(ours.values()) == pytest.approx(values[list(ours)])
    assert FiniteTask.of(taxi).values(0.99) == pytest.approx(ours)
    for start in list(ours)[::10]:  # With no stack and no mask.
        state, total, done, step = start, 0.0, False, 0
        while not done and step < 50:
            _, state, paid, done = taxi.P[state][agent.predict(state)][0]
            total, step = total + 0.99**step * paid, step + 1
        assert total == pytest.approx(values[start])


class Fork(gym.Env):
    """From 0, one action leads to 1 and pays 3 in 6 s, the other to 2 and pays 2 in 1 s. Then back."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return 0, {}

    def step(self, action):
        self.at, reward, duration = (0, 0, 1) if self.at else {5: (1, 3, 6), 6: (2, 2, 1)}[action]
        return self.at, reward, False, False, {"duration": duration}


def fork_graph(**leave):
    return TaskGraph(
        Subtask("Root", ["Leave", "Return"], after={"Return": []}),
        Subtask("Leave", ["Slow", "Quick"], until=lambda s: s.at > 0, **leave),
        Subtask("Return", ["Slow"], until=lambda s: s.at == 0),
        Action("Slow", 5),
        Action("Quick", 6),
        variables=["at"],
    )


@pytest.mark.parametrize("method", ["har", "rar", "hh", "hdr", "rvi"])
def test_time_counts_and_not_steps(method):
    assert trained(Fork(), 2_000, method=method, graph=fork_graph()).gain(Fork(), 10) == pytest.approx(2 / 2)


def test_a_pseudo_reward_steers_its_subtask_and_stays_hidden_from_the_caller():
    graph = fork_graph(pseudo_reward=lambda s: 100.0 * (s.at == 2))

    plain = trained(Fork(), 3_000, method="maxq", gamma=0.5, graph=fork_graph(), epsilon=0.3)
    steered = trained(Fork(), 3_000, method="maxq", gamma=0.5, graph=graph, epsilon=0.3)

    assert (plain.predict(0), steered.predict(0)) == (5, 6)
    assert steered.tables().query("caller == 'Root'")["mean"].max() < 4
    assert steered.tables().query("caller == 'Root' and child == 'Return'").key.tolist() == [()]


def test_the_tables_hold_the_closed_form_discounted_values():
    graph = fork_graph(pseudo_reward=lambda s: 100.0 * (s.at == 2))
    agent = trained(Fork(), 4_000, method="maxq", gamma=0.5, graph=graph, epsilon=0.5, epsilon_steps=10)

    means = agent.tables().set_index(["part", "caller", "child", "key"])["mean"]

    discount = 0.5 ** (4_000 / agent.learner.metrics()["time"][0])
    start = 2 / (1 - discount**2)
    assert means["C", "Root", "Return", ()] == pytest.approx(discount * start, rel=1e-3)
    assert means["E", "Leave", "Quick", (0,)] == pytest.approx(discount * 100, rel=1e-3)


class Jobs(gym.Env):
    """Taking a job lasts 10 s. Finishing pays 10, in 1 s and 8 s by turns. A dropped job is taken again."""

    observation_space, action_space = gym.spaces.MultiDiscrete([2, 2]), gym.spaces.Discrete(3)
    graph = TaskGraph(
        Subtask("Root", ["Get", "Work"]),
        Subtask("Get", ["Take"], until=lambda s: s.held),
        Subtask("Work", ["Finish", "Drop"], until=lambda s: not s.held),
        *(Action(name, action) for action, name in enumerate(["Take", "Finish", "Drop"])),
        variables=["long", "held"],
    )

    def reset(self, *, seed=None, options=None):
        self.long = 0
        return np.array([0, 0]), {}

    def step(self, action):
        reward, duration = [(0, 10), (10, 8 if self.long else 1), (0, 1)][action]
        self.long ^= action == 1
        return np.array([self.long, action == 0]), reward, False, False, {"duration": duration}


def test_rar_finishes_a_job_that_is_slow_for_its_subtask_but_good_for_the_whole():
    capped, uncapped = (
        trained(Jobs(), 3_000, method="rar", graph=Jobs.graph, gain_floor=floor) for floor in ("auto", "none")
    )

    def drops(agent):
        return agent.tables().query("part == 'V' and child == 'Drop'").updates.sum()

    assert capped.gain(Jobs(), 40) == pytest.approx(20 / 29)
    assert drops(capped) < 100 < drops(uncapped)


class Queue(gym.Env):
    """Each wait costs 1 and is served with the chance 0.1. Leaving costs 100. A third action starts again."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(3)
    graph = TaskGraph(
        Subtask("Root", ["Visit", "Rest"]),
        Subtask("Visit", ["Wait", "Leave"], until=lambda s: s.done),
        Subtask("Rest", ["Again"], until=lambda s: not s.done),
        *(Action(name, action) for action, name in enumerate(["Wait", "Leave", "Again"])),
        variables=["done"],
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        done = [self.np_random.random() < 0.1, True, False][action]
        return int(done), [-1, -100, 20][action], False, False, {}


@pytest.mark.parametrize("method", ["har", "hh"])
def test_a_long_wait_is_not_taken_for_a_cycle(method):
    agent = trained(Queue(), 3_000, method=method, graph=Queue.graph)

    actions = agent.trace(Queue(), 3_000)["stack"].str[-1].value_counts()

    assert "Leave" not in actions
    assert actions["Wait"] / actions["Again"] == pytest.approx(10, rel=0.2)


def test_hh_holds_the_expected_cost_of_a_wait():
    agent = trained(Queue(), 8_000, method="hh", graph=Queue.graph, gain_floor=2.0, epsilon=0.01)

    means = agent.tables().set_index(["part", "caller", "child", "key"])["mean"]

    assert means["V", "", "Wait", (0,)] == pytest.approx(-1 - 2)
    assert means["V", "", "Visit", (0,)] == pytest.approx((-1 - 2) / 0.1, rel=0.1)


@pytest.mark.parametrize(("method", "steps"), [("har", 0), ("har", 3_000), ("rar", 3_000), ("maxq", 3_000)])
def test_the_greedy_policy_returns_from_subtasks_that_are_hardly_learned(method, steps):
    agent = trained(AGV(continuous_time=True), steps, method=method)

    rewards = agent.trace(AGV(continuous_time=True), 3_000).reward

    assert (rewards.tail(1_500) > 0).sum() >= 4  # Each job handles two loads.


def test_the_large_task_is_learned_in_a_sliver_of_its_states():
    agent = trained(gym.make("pyro_vt/AGV-v0"), 60_000, method="maxq")

    assert agent.gain(gym.make("pyro_vt/AGV-v0"), 4_000) > 0  # Serving every arrival earns 0.05.
    assert agent.tables().query("caller == 'Root'").key.nunique() < 0.02 * 1_347_192
