import base64
import io
import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as gs
from sb3_contrib import ARS, QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import pyro_vt as vt

VECTOR = gs.Box(np.float32([-1.5, -np.inf]), np.float32([2.0, np.inf]))
IMAGE = gs.Box(0, 255, (36, 40, 3), np.uint8)
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}


class Noise(gym.Env):
    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or gs.Discrete(3)
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def dqn(env, policy="MlpPolicy", seed=0, **policy_kwargs):
    return DQN(policy, env, buffer_size=300, seed=seed, policy_kwargs={"net_arch": [16, 8], **policy_kwargs})


def saved(model, path):
    model.save(path)
    return path


def their_values(model, observations):
    with torch.no_grad():
        return torch.cat([model.q_net(model.policy.obs_to_tensor(obs)[0]) for obs in observations])


def our_values(sources, observations):
    return torch.as_tensor(np.stack([sources.q_values(obs)[0] for obs in observations]))


def rewritten(path, out, compression=zipfile.ZIP_STORED, **changes):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(out, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition(".pth")[0], old.read(name)))
    return out


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return saved(dqn("CartPole-v1").learn(200), tmp_path_factory.mktemp("sb3") / "pole.zip")


@pytest.mark.parametrize(
    ("space", "policy", "options"),
    [
        (VECTOR, "MlpPolicy", {}),
        (VECTOR, "MlpPolicy", {"activation_fn": torch.nn.Tanh}),
        (VECTOR, "MlpPolicy", {"activation_fn": torch.nn.LeakyReLU, "net_arch": [4] * 6}),
        (gs.Box(-1, 1, (40, 30)), "MlpPolicy", {"net_arch": []}),
        (gs.Discrete(7), "MlpPolicy", {}),
        (gs.Box(-np.inf, np.inf, (2,), np.int64), "MlpPolicy", {}),
        (gs.Dict({"it's": VECTOR, 'a "b", (c)': gs.Box(0, 1, (2, 2))}), "MultiInputPolicy", {}),
        (gs.Box(0, 255, (7, 5, 3), np.uint8), "MlpPolicy", {}),
        (gs.MultiDiscrete([2, 4]), "MlpPolicy", {}),
        (gs.MultiBinary([4]), "MlpPolicy", {}),
        (gs.Dict(z=VECTOR, a=gs.Discrete(3), m=gs.MultiDiscrete([2, 3])), "MultiInputPolicy", {}),
        (IMAGE, "CnnPolicy", SMALL_CNN),
        (gs.Box(0, 255, (2, 36, 44), np.uint8), "CnnPolicy", SMALL_CNN),
        (gs.Box(0, 1, (1, 36, 36)), "CnnPolicy", {**SMALL_CNN, "normalize_images": False}),
        (gs.Dict(a=VECTOR, eye=IMAGE, z=gs.Discrete(3)), "MultiInputPolicy", {}),
    ],
)
def test_values_equal_those_of_stable_baselines_and_survive_storage(space, policy, options, tmp_path):
    env = Noise(space)
    model = dqn(env, policy, **options)
    needs_env = "uint8" in str(space)

    vt.Sources.from_sb3([saved(model, tmp_path / "a.zip")], env if needs_env else None).save(tmp_path / "set")
    sources = vt.Sources.load(tmp_path / "set")

    observations = [space.sample() for _ in range(4)]
    assert sources.spaces.observation_space == space
    torch.testing.assert_close(our_values(sources, observations), their_values(model, observations))


def test_images_need_the_environment(tmp_path):
    path = saved(dqn(Noise(IMAGE), "CnnPolicy", **SMALL_CNN), tmp_path / "a.zip")

    with pytest.raises(ValueError, match=r"channels first or last.*from_sb3\(paths, env\)"):
        vt.Sources.from_sb3(path)


def test_names_discount_and_differing_architectures(archive, tmp_path):
    other = saved(dqn("CartPole-v1", net_arch=[5]), tmp_path / "pole.zip")

    sources = vt.Sources.from_sb3([archive.with_suffix(""), other])

    assert sources.names == [f"{archive.parent.name}/pole", f"{tmp_path.name}/pole"]
    assert (sources.gamma, sources[1].q.hidden) == (0.99, (5,))
    with pytest.raises(ValueError, match="The spaces of the archive are"):
        vt.Sources.from_sb3(archive, gym.make("Acrobot-v1"))


def test_a_folder_or_a_pattern_stands_for_its_archives(archive, tmp_path):
    for name in "ba":
        rewritten(archive, tmp_path / f"{name}.zip")

    assert vt.Sources.from_sb3(tmp_path).names == vt.Sources.from_sb3(f"{tmp_path}/*.zip").names == ["a", "b"]
    with pytest.raises(FileNotFoundError, match=r"c\*"):
        vt.Sources.from_sb3(tmp_path / "c*")
    with pytest.raises(TypeError, match=r"model\.save"):
        vt.Sources.from_sb3(dqn("CartPole-v1"))


def test_reading_imports_no_stable_baselines(archive):
    script = f"import sys, pyro_vt as vt; vt.Sources.from_sb3({str(archive)!r}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)

    assert "stable_baselines3" not in loaded.stdout


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_in_an_archive_runs(archive, tmp_path):
    marker, weights = tmp_path / "ran", io.BytesIO()
    torch.save(Touch(marker), weights)
    data = json.loads(zipfile.ZipFile(archive).read("data"))
    for entry in data.values():
        if isinstance(entry, dict) and ":serialized:" in entry:
            entry[":serialized:"] = base64.b64encode(pickle.dumps(Touch(marker))).decode()

    assert len(vt.Sources.from_sb3(rewritten(archive, tmp_path / "a.zip", data=json.dumps(data)))) == 1
    with pytest.raises(ValueError, match="objects other than tensors"):
        vt.Sources.from_sb3(rewritten(archive, tmp_path / "b.zip", policy=weights.getvalue()))
    assert not marker.exists()


def test_an_archive_that_expands_too_far_is_refused(archive, tmp_path):
    inner = io.BytesIO()
    with zipfile.ZipFile(inner, "w", zipfile.ZIP_DEFLATED) as nested:
        nested.writestr("archive/data/0", bytes(20 * 2**20))

    for changes in ({"data": b" " * 20 * 2**20}, {"policy": inner.getvalue()}):
        with pytest.raises(ValueError, match=r"would expand from .* past the limit"):
            vt.Sources.from_sb3(rewritten(archive, tmp_path / "a.zip", zipfile.ZIP_DEFLATED, **changes))


def test_damaged_archives_are_named_or_read_as_they_were(archive, tmp_path):
    content, rng, path = archive.read_bytes(), np.random.default_rng(0), tmp_path / "broken.zip"
    expected = vt.Sources.from_sb3(archive).weights
    for trial in range(60):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[-rng.integers(1, 500 if trial % 2 else len(content), 3)] = 255
        path.write_bytes(damaged[: None if trial % 10 else rng.integers(len(content))].tobytes())
        try:
            outcome = torch.equal(vt.Sources.from_sb3(path).weights, expected)
        except ValueError as error:
            outcome = "broken.zip" in str(error)
        assert outcome


class OwnPolicy(PPO.policy_aliases["MlpPolicy"]):
    pass


class OwnExtractor(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RecurrentPPO("MlpLstmPolicy", "CartPole-v1"), "recurrent.*from_policies"),
        (lambda: PPO(OwnPolicy, "CartPole-v1"), "your own code.*from_policies"),
        (lambda: PPO("MlpPolicy", Noise(VECTOR, gs.MultiBinary(2))), "action space must be"),
        (lambda: dqn("CartPole-v1", activation_fn=torch.nn.Softplus), "Softplus.*from_modules"),
        (lambda: dqn("CartPole-v1", features_extractor_class=OwnExtractor), "your own code.*from_modules"),
    ],
)
def test_other_models_are_refused_with_a_remedy(build, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        vt.Sources.from_sb3(saved(build(), tmp_path / "a.zip"))


def test_the_remedy_for_own_code_works():
    env = gym.make("CartPole-v1")
    model = dqn(env, features_extractor_class=OwnExtractor)
    observations = [env.reset(seed=seed)[0] for seed in range(3)]

    sources = vt.Sources.from_modules([model.q_net], env)

    torch.testing.assert_close(our_values(sources, observations), their_values(model, observations))


@pytest.mark.parametrize(
    ("space", "policy"),
    [(gs.Box(0, 255, (7, 7, 3), np.uint8), "MlpPolicy"), (gs.Dict(a=VECTOR, eye=IMAGE), "MultiInputPolicy")],
)
def test_a_q_net_gets_images_with_their_channels_where_it_takes_them(space, policy, tmp_path):
    model, observations = dqn(Noise(space), policy), samples(space, 3)

    vt.Sources.from_modules(model.q_net, Noise(space)).save(tmp_path / "set")
    sources = vt.Sources.load(tmp_path / "set", modules=model.q_net)

    torch.testing.assert_close(our_values(sources, observations), their_values(model, observations))


TORQUES = gs.Box(np.float32([-3.0, 0.5]), np.float32([1.0, 2.0]))
THREE = gs.Discrete(3)
ON = {"n_steps": 16}
OFF = {"buffer_size": 50, "learning_starts": 24, "batch_size": 8}
SEARCH = {"n_delta": 1, "zero_policy": False}


def trained(algorithm, env, policy="MlpPolicy", options=None, **settings):
    settings |= {DQN: OFF, QRDQN: OFF, SAC: OFF, TQC: OFF, TD3: OFF, DDPG: OFF, ARS: SEARCH}.get(
        algorithm, ON
    )
    settings |= {"batch_size": 16} if algorithm in (PPO, TRPO) else {}
    options = ({} if policy == "LinearPolicy" else {"net_arch": [8, 6]}) | (options or {})
    model = algorithm(policy, env, seed=0, policy_kwargs=options, **settings).learn(32)
    for name, parameter in model.policy.named_parameters():  # New policies are too near zero to tell apart.
        parameter.data += 0.5 * torch.randn_like(parameter) * ("extractor.cnn" not in name)
    return model


def short(observation_space, action_space=None):
    return gym.wrappers.TimeLimit(Noise(observation_space, action_space), 5)


def samples(space, count=16):
    space.seed(1)
    return [space.sample() for _ in range(count)]


def assert_same_actions(sources, model, observations, shown=None):
    theirs = [model.predict(obs, deterministic=True)[0] for obs in shown or observations]
    np.testing.assert_allclose([sources.actions(obs)[0] for obs in observations], theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "actions", "keywords"),
    [
        (DQN, THREE, {}),
        (QRDQN, THREE, {"options": {"n_quantiles": 5}}),
        (PPO, THREE, {}),
        (PPO, gs.MultiDiscrete([2, 3]), {"options": {"net_arch": {"pi": [4], "vf": []}}}),
        (PPO, TORQUES, {"use_sde": True, "options": {"squash_output": True}}),
        (A2C, TORQUES, {"options": {"activation_fn": torch.nn.ELU}}),
        (TRPO, TORQUES, {}),
        (SAC, TORQUES, {}),
        (SAC, TORQUES, {"use_sde": True, "options": {"clip_mean": 0.5}}),
        (TQC, TORQUES, {"use_sde": True, "options": {"n_quantiles": 4, "n_critics": 3}}),
        (TD3, TORQUES, {}),
        (DDPG, TORQUES, {}),
        (ARS, THREE, {}),
        (ARS, TORQUES, {}),
        (ARS, TORQUES, {"policy": "LinearPolicy"}),
    ],
)
def test_every_algorithm_acts_and_values_as_it_did_and_survives_saving(
    algorithm, actions, keywords, tmp_path
):
    env, observations = short(VECTOR, actions), samples(VECTOR)
    model = trained(algorithm, env, **keywords)

    vt.Sources.from_sb3(saved(model, tmp_path / "a.zip")).save(tmp_path / "set")
    vt.Agent(env, vt.Sources.load(tmp_path / "set"), seed=0).save(tmp_path / "agent")
    sources = vt.Agent.load(tmp_path / "agent", env).sources

    assert_same_actions(sources, model, observations)
    obs, policy = torch.as_tensor(np.array(observations)), model.policy.requires_grad_(False)
    if algorithm is QRDQN:
        np.testing.assert_allclose(
            sources.q_values(obs.numpy())[0], policy.quantile_net(obs).mean(1), atol=1e-5
        )
    elif hasattr(policy, "critic"):
        taken = np.array(samples(actions))
        each = policy.critic(obs, torch.as_tensor(policy.scale_action(taken)))
        expected = each.mean((1, 2)) if algorithm is TQC else torch.cat(each, 1).mean(1)
        np.testing.assert_allclose(sources.q_values(obs.numpy(), taken)[0], expected, atol=1e-5)
    elif algorithm is not DQN:
        with pytest.raises(ValueError, match="'a' is a policy with no Q-values"):
            sources.q_values(obs.numpy())
        if algorithm is not ARS:
            np.testing.assert_allclose(
                sources.state_values(obs.numpy())[0], policy.predict_values(obs)[:, 0], atol=1e-5
            )


def test_a_maskable_policy_is_read(tmp_path):
    model = MaskablePPO("MlpPolicy", short(VECTOR), seed=0)

    assert_same_actions(vt.Sources.from_sb3(saved(model, tmp_path / "a.zip")), model, samples(VECTOR))


@pytest.mark.parametrize(("algorithm", "shared"), [(PPO, True), (PPO, False), (SAC, False)])
def test_actors_and_critics_take_images_beside_normalised_numbers(algorithm, shared, tmp_path):
    eye = IMAGE if algorithm is PPO else gs.Box(0, 255, (1, 36, 36), np.uint8)
    space = gs.Dict(a=VECTOR, eye=eye, z=gs.Box(20, 30, (1,)))
    envs = VecNormalize(make_vec_env(lambda: short(space, TORQUES)), norm_reward=False, norm_obs_keys=["a"])
    options = {"share_features_extractor": shared, "features_extractor_kwargs": {"cnn_output_dim": 4}}
    model = trained(algorithm, envs, "MultiInputPolicy", options)
    observations = samples(space, 3)
    shown = [envs.normalize_obs(obs) for obs in observations]

    read = vt.Sources.from_sb3(saved(model, tmp_path / "a.zip"), short(space, TORQUES), normalisation=envs)
    read.save(tmp_path / "set")
    sources = vt.Sources.load(tmp_path / "set")

    assert_same_actions(sources, model, observations, shown)
    obs, policy = model.policy.obs_to_tensor(shown[0])[0], model.policy.requires_grad_(False)
    value = (
        policy.predict_values(obs) if algorithm is PPO else torch.cat(policy.critic(obs, policy(obs, True)))
    )
    assert sources.state_values(observations[0]).item() == pytest.approx(value.mean().item(), rel=1e-4)


def test_an_archive_from_before_gymnasium_with_shared_layers_and_torchs_first_format(tmp_path):
    model = trained(PPO, short(VECTOR), options={"net_arch": [8, 8]})
    state, content = model.policy.state_dict(), io.BytesIO()
    for kind in ("weight", "bias"):
        state[f"mlp_extractor.value_net.0.{kind}"].copy_(state[f"mlp_extractor.policy_net.0.{kind}"])
    old = {
        key.replace("policy_net.0", "shared_net.0"): x
        for key, x in state.items()
        if "net.0" not in key or "policy" in key
    }
    torch.save(old, content, _use_new_zipfile_serialization=False)
    data = json.loads(zipfile.ZipFile(saved(model, tmp_path / "new.zip")).read("data"))
    box = SimpleNamespace(dtype=VECTOR.dtype, shape=(2,), low=VECTOR.low, high=VECTOR.high)
    data["observation_space"] = {
        ":type:": "<class 'gym.spaces.box.Box'>",
        ":serialized:": base64.b64encode(pickle.dumps(box, 3)).decode(),
    }

    path = rewritten(
        tmp_path / "new.zip", tmp_path / "a.zip", data=json.dumps(data), policy=content.getvalue()
    )
    sources, obs = vt.Sources.from_sb3(path), np.array(samples(VECTOR))

    assert_same_actions(sources, model, list(obs))
    expected = model.policy.predict_values(torch.as_tensor(obs)).detach()[:, 0]
    np.testing.assert_allclose(sources.state_values(obs)[0], expected, atol=1e-5)


@pytest.mark.parametrize("kept", [0.02, 0.1, 0.5, 0.999])
def test_torchs_first_format_is_refused_when_cut_short(tmp_path, kept):
    model, content = DQN("MlpPolicy", "CartPole-v1", buffer_size=10), io.BytesIO()
    torch.save(model.policy.state_dict(), content, _use_new_zipfile_serialization=False)
    cut = content.getvalue()[: int(kept * content.tell())]

    with pytest.raises(ValueError, match=r"policy\.pth is truncated or damaged"):
        vt.Sources.from_sb3(rewritten(saved(model, tmp_path / "new.zip"), tmp_path / "a.zip", policy=cut))


def test_a_numpy_discount_is_read(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=10, gamma=np.float32(0.75))

    assert vt.Sources.from_sb3(saved(model, tmp_path / "a.zip")).gamma == 0.75


@pytest.mark.parametrize(
    ("space", "observations"),
    [
        (gs.Discrete(7, start=1), [1, 3, 6]),
        (gs.MultiDiscrete([3, 4], start=[1, -1]), np.array([[1, 0], [2, 2]])),
    ],
)
def test_categories_that_start_elsewhere_than_zero_keep_their_values(space, observations, tmp_path):
    model = dqn(Noise(space))

    sources = vt.Sources.from_sb3(saved(model, tmp_path / "a.zip"))

    torch.testing.assert_close(our_values(sources, observations), their_values(model, observations))


@pytest.mark.parametrize(
    ("frame", "policy", "axis"),
    [
        (gs.Box(np.float32([0, 10]), np.float32([1, 20])), "MlpPolicy", -1),
        (IMAGE, "CnnPolicy", -1),
        (gs.Box(0, 255, (36, 36, 1), np.uint8), "CnnPolicy", -1),
        (gs.Box(0, 255, (2, 36, 36), np.uint8), "CnnPolicy", 0),
        (gs.Box(0, 255, (5, 4, 3), np.uint8), "MlpPolicy", -1),
    ],
)
def test_stacked_frames_are_taken_as_gymnasium_stacks_them(frame, policy, axis, tmp_path):
    envs = VecFrameStack(make_vec_env(lambda: Noise(frame)), 3)
    model = dqn(envs, policy, **SMALL_CNN if policy == "CnnPolicy" else {}).learn(8)
    env = gym.wrappers.FrameStackObservation(Noise(frame), 3)
    stacks = samples(env.observation_space, 3)

    sources = vt.Sources.from_sb3(saved(model, tmp_path / "a.zip"), env)

    expected = their_values(model, [np.concatenate(list(stack), axis) for stack in stacks])
    torch.testing.assert_close(our_values(sources, stacks), expected)


@pytest.mark.filterwarnings("error:.*these statistics")
def test_statistics_of_one_frame_serve_a_stack(tmp_path):
    frame = gs.Box(np.float32([0, 10]), np.float32([1, 20]))
    envs = VecNormalize(make_vec_env(lambda: Noise(frame)))
    model = trained(PPO, VecFrameStack(envs, 3))
    env = gym.wrappers.FrameStackObservation(Noise(frame), 3)
    stacks, path = samples(env.observation_space), saved(model, tmp_path / "a.zip")

    with pytest.raises(ValueError, match="normalised observations"):
        vt.Sources.from_sb3(path, env)
    envs.save(tmp_path / "vecnormalize.pkl")

    shown = [envs.normalize_obs(stack).ravel() for stack in stacks]
    assert_same_actions(vt.Sources.from_sb3(path, env), model, stacks, shown)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda archive: archive.read_bytes()[:2_000], "it is truncated"),
        (lambda _: b"version https://git-lfs", "not a zip archive"),
        (lambda _: zipped({"agents/a.zip": b""}), r"no member 'data'.*agents/a\.zip"),
        (lambda _: zipped({"data": b"{}", "parameter_list": b"[]"}), "Stable Baselines 2"),
        (lambda _: zipped({"data": b"{"}), "'data' is not JSON"),
        (lambda archive: zipped({"data": zipfile.ZipFile(archive).read("data")}), "no member 'policy.pth'"),
    ],
)
def test_an_unreadable_archive_is_refused_with_its_cause(content, cause, archive, tmp_path):
    (tmp_path / "a.zip").write_bytes(content(archive))

    with pytest.raises(ValueError, match=rf"a\.zip.*{cause}"):
        vt.Sources.from_sb3(tmp_path / "a.zip")


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        for name, member in members.items():
            file.writestr(name, member)
    return content.getvalue()


NORMALISED = {
    "bounded": (gs.Box(10, 20, (2,)), None),
    "float64": (gs.Box(-np.inf, 20, (2,), float), None),
    "keyed": (gs.Dict(cart=gs.Box(3, 5, (2,)), pole=VECTOR), None),
    "some keys": (
        gs.Dict(count=gs.Box(50, 90, (2,), np.int64), heat=gs.Box(5, 9, (1,)), mode=THREE),
        ["count"],
    ),
}


@pytest.mark.filterwarnings("error:.*these statistics")
@pytest.mark.parametrize(("space", "keys"), NORMALISED.values(), ids=NORMALISED)
def test_normalised_training_is_noticed_and_its_statistics_applied(space, keys, tmp_path):
    policy = "MultiInputPolicy" if isinstance(space, gs.Dict) else "MlpPolicy"
    envs = VecNormalize(make_vec_env(lambda: Noise(space)), clip_obs=1.2, norm_obs_keys=keys)
    model, raw = trained(DQN, envs, policy), saved(trained(DQN, Noise(space), policy), tmp_path / "raw.zip")
    path, observations = saved(model, tmp_path / "a.zip"), samples(space)
    expected = envs.unnormalize_reward(their_values(model, map(envs.normalize_obs, observations)).numpy())

    with pytest.raises(ValueError, match=r"normalised observations.*normalisation="):
        vt.Sources.from_sb3(path)
    assert len(vt.Sources.from_sb3(path, normalisation=False)) == 1
    envs.save(file := tmp_path / "a_vecnormalize.pkl")
    for given in ([envs, None], [file, False], None):
        sources = vt.Sources.from_sb3([path, raw], normalisation=given)
        np.testing.assert_allclose(our_values(sources, observations), expected, rtol=1e-4, atol=1e-4)
    with pytest.warns(UserWarning, match=r"raw\.zip seems not to have been trained with"):
        vt.Sources.from_sb3(raw, normalisation=envs)


@pytest.fixture(scope="module")
def normalised(tmp_path_factory):
    """A PPO whose observations have no bounds to betray that they were normalised."""
    envs = VecNormalize(make_vec_env(lambda: Noise(gs.Box(-np.inf, np.inf, (2,)), TORQUES)))
    model = trained(PPO, envs)
    return saved(model, tmp_path_factory.mktemp("normalised") / "a.zip"), model, envs


@pytest.mark.parametrize(
    ("name", "statistics", "other"),
    [
        ("rl_model_500_steps", "rl_model_vecnormalize_500_steps", "rl_model_1000_steps"),
        ("pole", "pole/vecnormalize", "cart"),
        ("pole", "VecNormalize-pole", "cart"),
        ("ppo_pole", "pole_stats", "ppo_cart"),
        ("pole", "vec_normalize", "best_model"),
        ("best_model", "vec_normalize", "final"),
        ("best_model", "CartPole-v1/vecnormalize", "CartPole-v1"),
    ],
)
def test_statistics_beside_an_archive_are_found(name, statistics, other, normalised, tmp_path):
    archive, model, envs = normalised
    path, file = rewritten(archive, tmp_path / f"{name}.zip"), tmp_path / f"{statistics}.pkl"
    rewritten(archive, tmp_path / f"{other}.zip")
    (tmp_path / f"{name}_2_vecnormalize.pkl").touch()
    with pytest.raises(ValueError, match="normalised observations"):
        vt.Sources.from_sb3(path)
    file.parent.mkdir(exist_ok=True)
    envs.save(file)

    sources, obs = vt.Sources.from_sb3(path), np.array(samples(VECTOR))

    assert_same_actions(sources, model, list(obs), list(envs.normalize_obs(obs)))
    values = model.policy.predict_values(torch.as_tensor(envs.normalize_obs(obs))).detach().numpy()[:, 0]
    np.testing.assert_allclose(sources.state_values(obs)[0], envs.unnormalize_reward(values), atol=1e-4)


def test_statistics_that_may_be_anothers_are_never_applied(normalised, tmp_path):
    archive, _, envs = normalised
    plain = trained(PPO, Noise(VECTOR, TORQUES))
    envs.save(tmp_path / "vecnormalize.pkl")
    paths = rewritten(archive, tmp_path / "a.zip"), saved(plain, tmp_path / "b.zip")

    with pytest.raises(ValueError, match="normalisation="):
        vt.Sources.from_sb3(paths[0])
    paths[0].unlink()
    assert_same_actions(vt.Sources.from_sb3(paths[1]), plain, samples(VECTOR))
    (tmp_path / "outer").mkdir()
    shutil.copytree(tmp_path, tmp_path / "outer" / "run", ignore=shutil.ignore_patterns("outer"))
    with pytest.raises(ValueError, match="normalisation="):
        vt.Sources.from_sb3(rewritten(archive, tmp_path / "outer" / "best_model.zip"))


def test_statistics_are_read_as_data(normalised, tmp_path):
    archive, model, envs = normalised
    path, file, marker = (
        rewritten(archive, tmp_path / "a.zip"),
        tmp_path / "vecnormalize.pkl",
        tmp_path / "ran",
    )
    file.write_bytes(pickle.dumps(SimpleNamespace(**envs.__getstate__(), extra=Touch(marker))))
    obs = np.array(samples(VECTOR))

    assert_same_actions(vt.Sources.from_sb3(path), model, list(obs), list(envs.normalize_obs(obs)))
    for content in (pickle.dumps(Touch(marker)), file.read_bytes()[:300], b""):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=r"vecnormalize\.pkl cannot be read"):
            vt.Sources.from_sb3(path)
    assert not marker.exists()
    with pytest.raises(ValueError, match="a mean and a var for every number"):
        vt.Sources.from_sb3(path, normalisation={"mean": [0.0], "var": [1.0]})
