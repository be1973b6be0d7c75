import gymnasium as gym
import numpy as np
import pytest
from matplotlib.figure import Figure

import pyro_vt as vt
from pyro_vt.hierarchy import Action, Subtask, TaskGraph
from pyro_vt.hierarchy.agv import large_graph, small_graph
from pyro_vt.hierarchy.values import Tables, Values

GO = Action("Go", 0)
SPACES = vt.Spaces(gym.spaces.Discrete(5), gym.spaces.Discrete(2))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([Subtask("R", ["A"]), Subtask("A", ["B"]), Subtask("B", ["A"])], "cycle: (A -> B -> A|B -> A -> B)"),
        ([Subtask("R", ["Go"]), Subtask("Lost", ["Go"]), GO], "'Lost'.* cannot be reached"),
        ([Subtask("R", ["go"]), GO], "children of 'R'.*Did you mean 'Go'"),
        ([Subtask("R", "Go"), GO], "children of 'R' must be a list"),
        ([Subtask("R", [])], "'R' has no children"),
        ([Subtask("R", ["Go"]), GO, GO], "'Go' more than once"),
        ([Subtask("R", ["Go"], variables=["y"]), GO], "variables of 'R'.*'y'"),
        ([Subtask("R", ["Go"], after={"Stop": []}), GO], "after= of 'R'.*'Stop'"),
        ([Subtask("R", ["Go"], until=bool), GO], "root 'R'.*until="),
        ([Subtask("R", ["A"]), Subtask("A", ["Go"], until=3), GO], "until= of 'A' must be a function"),
        ([GO], "starts with its root"),
    ],
)
def test_a_faulty_graph_is_refused_by_name(nodes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TaskGraph(*nodes, variables=["x"])


def test_a_state_with_no_admissible_child_is_refused_by_name_and_changes_nothing():
    graph = TaskGraph(Subtask("R", ["A"]), Subtask("A", ["Go"], until=lambda s: s.x > 2), GO, variables=["x"])
    agent = vt.HierarchicalAgent(SPACES, graph=graph, seed=0)

    with pytest.raises(ValueError, match=r"'R' has no admissible child in State\(x=3\)"):
        agent.observe(2, agent.act(2), 1.0, 3)

    assert agent.history.steps == agent.tables().updates.sum() == 0


def test_an_action_outside_the_space_and_a_missing_graph_are_refused():
    with pytest.raises(ValueError, match="'Jump' is 2"):
        vt.HierarchicalAgent(
            SPACES, graph=TaskGraph(Subtask("R", ["Jump"]), Action("Jump", 2), variables=["x"])
        )
    with pytest.raises(ValueError, match="needs a task graph"):
        vt.HierarchicalAgent(SPACES)


@pytest.mark.parametrize("obs", [np.array([1, 2]), np.float32([1, 2]), (True, 2), {"y": np.int8(2), "x": 1}])
def test_observations_become_named_whole_numbers(obs):
    state = TaskGraph(Subtask("R", ["Go"]), GO, variables=["x", "y"]).state(obs)

    assert repr(state) == "State(x=1, y=2)"


@pytest.mark.parametrize("obs", [np.array([1.5, 2]), 3, {"x": 1}])
def test_other_observations_ask_for_a_decoder(obs):
    with pytest.raises(ValueError, match="decode="):
        TaskGraph(Subtask("R", ["Go"]), GO, variables=["x", "y"]).state(obs)


def test_only_subtasks_that_see_their_callers_variables_look_ahead_unasked():
    def looking(graph, lookahead):
        return [path for path, node in Values(graph, Tables(1), lookahead).nodes.items() if node.looks_ahead]

    assert looking(small_graph(), "auto") == ["Root > GoToMachine", "Root > GoToDoor", "Root > GoToGoal"]
    assert looking(large_graph(), "auto") == []
    assert sum(path.endswith("ToWarehouse") for path in looking(large_graph(), True)) == 3


def test_a_graph_draws_each_node_below_its_callers():
    graph = large_graph()

    ax = graph.draw(Figure().subplots())

    heights = {text.get_text(): text.get_position()[1] for text in ax.texts}
    calls = [(name, child) for name, task in graph.subtasks.items() for child in task.children]
    assert heights.keys() == graph.nodes.keys()
    assert len(ax.lines) == len(calls)
    assert all(heights[caller] > heights[child] for caller, child in calls)
