import pickle
import sys

import gymnasium as gym
import numpy as np
import onnx
import onnx.parser
import pytest
from gymnasium import spaces as gs

import pyro_vt as vt

PLANE = gs.Box(-5, 5, (2,))
TORQUES = gs.Box(np.float32([-1, 0]), np.float32([1, 2]))
POINTS = np.float32([[0.5, 1.0], [-3.0, 4.0], [2.0, -1.0]])


def lean(obs):
    return int(obs[2] > 0)


class Integrator:
    def __init__(self):
        self.total, self.seen = 0.0, []

    def reset(self):
        self.total = 0.0

    def __call__(self, obs):
        self.seen.append(obs.copy())
        self.total += float(obs[2])
        return np.array([0.01 * self.total])


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=8)


def test_functions_are_named_by_key_by_their_own_name_or_by_import_path():
    spaces = vt.Spaces(PLANE, TORQUES)

    assert vt.Sources.from_policies({"rule": abs}, spaces).names == ["rule"]
    imported = vt.Sources.from_policies("numpy:negative", spaces)
    assert (imported.names, imported.actions([0.5, -1.0]).tolist()) == (["negative"], [[-0.5, 1.0]])
    with pytest.raises(ValueError, match="a name for each"):
        vt.Sources.from_policies([lean, lean], spaces)
    with pytest.raises(TypeError, match="not its class"):
        vt.Sources.from_policies({"pid": Integrator}, spaces)


@pytest.mark.parametrize("batched", [False, True])
def test_box_actions_are_kept_in_their_space_and_within_what_is_allowed(batched):
    shapes = []

    def echo(obs):
        shapes.append(obs.shape)
        return obs

    sources = vt.Sources.from_policies([echo], vt.Spaces(PLANE, TORQUES), batched=batched)
    actions = sources.actions(POINTS)

    assert shapes == ([(3, 2)] if batched else [(2,)] * 3)
    assert all(action in TORQUES for action in actions[0])
    np.testing.assert_array_equal(actions[0], POINTS.clip(TORQUES.low, TORQUES.high))
    np.testing.assert_array_equal(sources.actions(POINTS, allowed=(0, 0.5))[0], POINTS.clip(0, 0.5))


def test_a_forbidden_choice_gives_way_to_the_nearest_allowed_one():
    space = gs.MultiDiscrete([4, 2], start=[1, 0])
    sources = vt.Sources.from_policies({"top": lambda _: [4, 1]}, vt.Spaces(PLANE, space))

    assert sources.actions(POINTS[0])[0] in space
    assert sources.actions(POINTS[0], allowed=([1, 1, 0, 0], [1, 1])).tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (gs.Discrete(2), 2),
        (gs.Discrete(2), 0.5),
        (gs.Discrete(2), None),
        (gs.MultiDiscrete([2, 2]), [0, 2]),
        (TORQUES, [0.0]),
        (TORQUES, [0.0, np.nan]),
    ],
)
def test_a_function_that_returns_no_action_is_named(space, action):
    sources = vt.Sources.from_policies({"broken": lambda _: action}, vt.Spaces(PLANE, space))

    with pytest.raises(ValueError, match="The policy 'broken' returned"):
        sources.actions(POINTS)


def test_kinds_mix_and_what_needs_values_names_the_source_that_lacks_them():
    env, obs = gym.make("CartPole-v1"), np.random.default_rng(0).uniform(-0.2, 0.2, (9, 4))
    valued = vt.Sources.builtin("cartpole")[:1]

    sources = valued + vt.Sources.from_policies({"rule": lean}, env)

    assert sources.actions(obs).tolist() == [
        valued.q_values(obs)[0].argmax(-1).tolist(),
        list(map(lean, obs)),
    ]
    assert vt.Agent(env, sources, seed=0).learn(30).steps == 30
    for ask in (sources.q_values, sources.state_values, lambda _: vt.Agent(env, sources, method="gvt")):
        with pytest.raises(ValueError, match="'rule' is a policy with no"):
            ask(obs)


def test_loading_asks_for_functions_again(tmp_path):
    env, obs = gym.make("CartPole-v1"), np.float32([[0, 0, 1, 0], [0, 0, -1, 0]])
    sources = vt.Sources.from_policies({"rule": lean}, env)
    sources.save(tmp_path / "set")
    vt.Agent(env, sources).save(tmp_path / "agent")

    with pytest.raises(ValueError, match=r"policies=\{'rule'"):
        vt.Sources.load(tmp_path / "set")
    assert vt.Sources.load(tmp_path / "set", policies={"rule": lean}).actions(obs).tolist() == [[1, 0]]
    assert vt.Agent.load(tmp_path / "agent", env, policies={"rule": lean}).predict(obs).tolist() == [1, 0]


@pytest.mark.parametrize("method", [None, "bandit"])
def test_a_controller_with_a_memory_sees_each_real_observation_once(method):
    env, controller, real = pendulum(), Integrator(), []
    sources = vt.Sources.from_policies({"pid": controller, "idle": lambda _: [0.0]}, env)
    agent = vt.Agent(sources.spaces, sources, method=method, seed=0)

    for seed in range(3):
        obs, done, start = env.reset(seed=seed)[0], False, len(real)
        while not done:
            real.append(obs)
            action = agent.act(obs)
            agent.predict(-obs)
            sources.actions(-obs)
            assert controller.total == pytest.approx(sum(x[2] for x in real[start:]), abs=1e-5)
            after, reward, _, done, _ = env.step(action)
            agent.observe(obs, action, reward, after, truncated=done)
            obs = after

    np.testing.assert_array_equal(controller.seen, real)


def test_a_memory_survives_saving_in_the_middle_of_an_episode(tmp_path):
    spaces, (first, second) = vt.Spaces.of(pendulum()), np.float32([[1, 0, 3], [1, 0, 4]])
    agent = vt.Agent(spaces, vt.Sources.from_policies({"pid": Integrator()}, spaces), seed=0)
    agent.observe(first, agent.act(first), 0.0, second)
    agent.save(tmp_path / "agent")

    loaded = vt.Agent.load(tmp_path / "agent", policies={"pid": Integrator()})

    assert loaded.act(second).item() == pytest.approx(0.01 * (3 + 4))


def written(path, signature, body):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}')
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("shape", ["n, 2", "1, 2", "2"])
def test_an_onnx_model_may_take_a_batch_one_row_or_one_observation(shape, tmp_path):
    path = written(tmp_path / "a.onnx", f"(double[{shape}] x) => (double[{shape}] y)", "y = Neg(x)")

    boxed, scored = (
        vt.Sources.from_onnx(path, vt.Spaces(PLANE, x)) for x in (TORQUES, gs.Discrete(2, start=3))
    )

    np.testing.assert_array_equal(boxed.actions(POINTS)[0], (-POINTS).clip(TORQUES.low, TORQUES.high))
    assert scored.actions(POINTS).tolist() == [[3, 3, 4]]
    with pytest.raises(ValueError, match="no Q-values"):
        scored.q_values(POINTS)


def test_onnx_inputs_go_by_key_and_the_output_by_name(tmp_path):
    spaces = vt.Spaces(gs.Dict(a=PLANE, b=PLANE), TORQUES)
    signature = "(float[n, 2] b, float[n, 2] a) => (float[n, 2] sum, float[n, 2] action)"
    path = written(tmp_path / "a.onnx", signature, "sum = Add(a, b) action = Sub(a, b)")
    obs = {"a": [0.5, 1.0], "b": [0.25, 0.5]}

    assert vt.Sources.from_onnx(path, spaces).actions(obs).tolist() == [[0.25, 0.5]]
    assert vt.Sources.from_onnx(path, spaces, output="sum").actions(obs).tolist() == [[0.75, 1.5]]


def test_an_onnx_model_is_stored_whole_with_weights_that_lay_beside_it(tmp_path):
    table = np.float32([[0.0, 1.0], [1.0, 0.0], [0.0, 2.0]])
    model = onnx.load(written(tmp_path / "a.onnx", "(float[n, 3] x) => (float[n, 2] y)", "y = MatMul(x, w)"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "w"))
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, location="a.data", size_threshold=0)
    spaces = vt.Spaces(gs.Discrete(3), gs.Discrete(2))

    agent = vt.Agent(spaces, vt.Sources.from_onnx(tmp_path, spaces))
    agent.save(tmp_path / "agent")
    (tmp_path / "a.data").unlink()

    for copy in (vt.Agent.load(tmp_path / "agent"), pickle.loads(pickle.dumps(agent))):
        assert copy.predict([0, 1, 2]).tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="'a', which is not a Torch network"):
        agent.export()


def test_an_unfit_onnx_file_is_refused_with_its_cause(tmp_path, monkeypatch):
    path = written(tmp_path / "a.onnx", "(float[n, 2] x) => (float[n, 2] y)", "y = Neg(x)")

    with pytest.raises(ValueError, match=r"a\.onnx.*its inputs.*are not observations"):
        vt.Sources.from_onnx(path, gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="neither their actions"):
        vt.Sources.from_onnx(path, vt.Spaces(PLANE, gs.Discrete(3)))
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ValueError, match=r"Cannot use .*a\.onnx"):
        vt.Sources.from_onnx(path, vt.Spaces(PLANE, TORQUES))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"pyro-vt\[onnx\]"):
        vt.Sources.from_onnx(path, vt.Spaces(PLANE, TORQUES))


def test_a_set_is_selected_by_a_mask_and_searched_by_name():
    sources = vt.Sources.from_policies(dict.fromkeys("abc", lean), gym.make("CartPole-v1"))

    assert sources[[True, False, True]].names == sources[np.arange(3) != 1].names == ["a", "c"]
    assert sources[sources.table().weights == 0].names == sources[[0, "b", -1]].names == ["a", "b", "c"]
    assert ("b" in sources, "d" in sources, sources[0] in sources[1:]) == (True, False, False)


def test_training_refuses_a_discount_above_one():
    with pytest.raises(ValueError, match="gamma must lie between"):
        vt.Sources.train(gym.make("CartPole-v1"), 5, gamma=5)
