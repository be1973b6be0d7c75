import base64
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import pyro_vt as vt
from pyro_vt import plots
from pyro_vt.core.source import Source
from pyro_vt.models import Features, Linear


@pytest.fixture(scope="module")
def agent(rooms_sources):
    env = gym.make("pyro_vt/Rooms-v0", doors=(2.0, 8.0))
    agent = vt.Agent(env, rooms_sources, method="1-mgvt", guide="diagonal", seed=0)
    agent.learn(60)
    return agent


def cells(ax):
    mesh = ax.collections[0]
    corners = mesh.get_coordinates()
    return np.asarray(corners[:-1, :-1] + corners[1:, 1:]) / 2, mesh.get_array()


def test_maps_show_what_the_agent_answers(agent):
    centres, values = cells(plots.value_map(agent, cells=5))
    _, doubt = cells(plots.uncertainty_map(agent, cells=5))
    arrows = plots.policy_map(agent, cells=5).collections[0]

    belief, greedy = agent.q_values(centres, 1024), agent.predict(centres)
    np.testing.assert_allclose(values, belief.mean.max(-1), atol=2e-3)
    np.testing.assert_allclose(
        doubt, np.take_along_axis(belief.std, greedy[..., None], -1)[..., 0], rtol=0.35
    )
    assert (arrows.U - 2 * arrows.V).tolist() == [[-2, 1, 2, -1][action] for action in greedy.flat]


def test_walls_are_drawn_only_on_the_floor_plan(agent):
    walls = plots.value_map(agent).collections[-1].get_segments()

    np.testing.assert_array_equal(walls, agent.env.unwrapped.walls)
    assert len(plots.value_map(agent, dims=(1, 0)).collections) == 1


def test_a_maze_map_leaves_out_the_walls_and_leaves_the_robot_in_place():
    env = gym.make("pyro_vt/Maze-v0", maze="G.#\n...")
    robot = vt.Agent(env, method="nt", seed=0)
    robot.learn(1)
    state = env.unwrapped.state

    _, values = cells(plots.value_map(robot, cells=6))

    assert np.argwhere(values.mask).tolist() == [[y, x] for y in (3, 4, 5) for x in (4, 5)]
    assert len(plots.policy_map(robot, cells=6).collections[0].U) == 30
    assert env.unwrapped.state == state


def linear_agent(space, weights):
    spaces = vt.Spaces(space, gym.spaces.Discrete(2))
    source = Source("only", Linear(Features(spaces.inputs), 2), torch.tensor(weights).float().flatten())
    return vt.Agent(spaces, vt.Sources([source], spaces), method="1-mgvt", seed=0)


def test_any_two_dimensions_with_the_rest_held():
    agent = linear_agent(gym.spaces.Box(-np.inf, np.inf, (3,)), [[1, 10, 100], [-1e3, -1e3, -1e3]])

    centres, values = cells(plots.value_map(agent, (2, 0), at=[0, 3, 0], limits=[(0, 1), (2, 4)], cells=3))

    np.testing.assert_allclose(values, 100 * centres[..., 0] + centres[..., 1] + 30, rtol=1e-5)
    with pytest.raises(ValueError, match="limits"):
        plots.value_map(agent)
    with pytest.raises(ValueError, match="two different"):
        plots.value_map(agent, (0, 3))


def test_a_dicts_entries_go_by_their_names():
    unit = gym.spaces.Box(0, 1, ())
    agent = linear_agent(gym.spaces.Dict({"stock": unit, "clock": unit}), [[1, 10], [-1, -1]])

    ax = plots.value_map(agent, ("stock", "clock"), cells=3)

    centres, values = cells(ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("stock", "clock")
    np.testing.assert_allclose(values, 10 * centres[..., 0] + centres[..., 1], rtol=1e-5)
    with pytest.raises(ValueError, match="Did you mean 'stock'"):
        plots.value_map(agent, ("stok", 0))


def test_a_discrete_observation_is_a_strip():
    agent = linear_agent(gym.spaces.Discrete(3, start=5), [[1, 2, 3], [0, 4, 0]])

    centres, actions = cells(plots.policy_map(agent))

    assert centres[0, :, 0].tolist() == [5, 6, 7]
    assert actions.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    ("space", "rule"),
    [
        (gym.spaces.Box(-1, 1, (2,)), lambda obs: [0.0, obs[0] - obs[1]]),
        (gym.spaces.MultiDiscrete([2, 3], start=[0, 4]), lambda obs: [0, 5 + (obs[0] > obs[1])]),
    ],
)
def test_a_rules_actions_are_mapped_entry_by_entry_and_its_lack_of_values_is_named(space, rule):
    spaces = vt.Spaces(gym.spaces.Box(0, 1, (2,)), space)
    agent = vt.Agent(spaces, vt.Sources.from_policies({"rule": rule}, spaces), method="bandit", seed=0)
    agent.observe([0, 0], agent.act([0, 0]), 0.0, [0, 1])

    centres, shown = cells(plots.policy_map(agent, cells=3, entry=1))

    first = getattr(space, "start", [0, 0])[1]
    np.testing.assert_allclose(shown + first, [[rule(obs)[1] for obs in row] for row in centres], atol=1e-6)
    assert [text.get_text() for text in plots.trust(agent).get_legend().texts] == ["rule"]
    with pytest.raises(ValueError, match="'rule' is a policy with no values"):
        plots.value_map(agent)


def test_traces_name_the_sources_and_the_terms(agent):
    names = [text.get_text() for text in plots.trust(agent).get_legend().texts]
    loss, td, kl = (line.get_ydata() for line in plots.elbo(agent).lines)

    assert sorted(names) == sorted(agent.sources.names)
    np.testing.assert_allclose(loss, td + kl, rtol=1e-4)


def test_the_projection_keeps_the_distance_from_the_sources_mean(agent):
    _, sources, posterior, *_ = (x.get_offsets() for x in plots.projection(agent).collections)

    offset = agent.posterior.mean_weights()[0] - agent.sources.weights.mean(0)
    np.testing.assert_allclose(sources.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(posterior.mean(0), [offset.square().mean().sqrt(), 0], atol=1e-4)


def test_a_rollout_has_a_frame_for_each_step_and_leaves_the_agents_world_alone(agent, tmp_path):
    state = agent.env.unwrapped.state

    film = plots.rollout(agent, max_steps=4)
    film.save(tmp_path / "film.gif", writer="pillow")

    shown = base64.b64decode(film._repr_html_().partition("base64,")[2].rstrip('">'))
    assert len(film.frames) == 5
    assert Image.open(io.BytesIO(shown)).size == Image.open(tmp_path / "film.gif").size == (400, 400)
    assert agent.env.unwrapped.state == state


def test_a_rollout_needs_an_environment_that_draws(agent):
    with pytest.raises(ValueError, match="draws no frames"):
        plots.rollout(agent, gym.Env())


def test_one_runs_curve_is_the_running_mean(problem):
    agent = problem.agent()
    with pytest.raises(ValueError, match="No episode"):
        agent.history.plot()
    _, rewards = problem.feed(agent, 6)

    line = plots.learning_curve(agent, last=3).lines[0]

    assert line.get_ydata()[-1] == pytest.approx(rewards[-3:].mean())
