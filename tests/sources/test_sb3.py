import base64
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as gs
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import pyro_vt as vt

VECTOR = gs.Box(np.float32([-1.5, -np.inf]), np.float32([2.0, np.inf]))
IMAGE = gs.Box(0, 255, (36, 40, 3), np.uint8)
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}


class Noise(gym.Env):
    def __init__(self, observation_space):
        self.observation_space, self.action_space = observation_space, gs.Discrete(3)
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


class OwnExtractor(FlattenExtractor):
    def forward(self, observations):
        return 2 * observations


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PPO("MlpPolicy", "CartPole-v1"), "not a DQN.*Sources.train"),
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


def unbounded_car():
    space = gs.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("MountainCar-v0"), lambda obs: obs, space)


def keyed_pole():
    space = gs.Dict(cart=gs.Box(-5, 5, (2,)), pole=gs.Box(-5, 5, (2,)))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda obs: {"cart": obs[:2], "pole": obs[2:]}, space
    )


def mixed():
    return Noise(
        gs.Dict(count=gs.Box(50, 90, (2,), np.int64), heat=gs.Box(0, 9, (1,), float), mode=gs.Discrete(3))
    )


@pytest.mark.filterwarnings("error:.*these statistics")
@pytest.mark.parametrize("make", ["CartPole-v1", "Acrobot-v1", unbounded_car, keyed_pole, mixed])
def test_normalised_training_is_noticed_and_its_statistics_applied(make, tmp_path):
    policy = "MultiInputPolicy" if make in (keyed_pole, mixed) else "MlpPolicy"
    envs = VecNormalize(
        make_vec_env(make, seed=0), clip_obs=3.0, norm_obs_keys=["count", "heat"] if make is mixed else None
    )
    model, raw = dqn(envs, policy).learn(400), dqn(make_vec_env(make, seed=0), policy).learn(400)
    path = saved(model, tmp_path / "a.zip")
    envs.venv.observation_space.seed(0)
    observations = [envs.venv.observation_space.sample() for _ in range(4)]

    with pytest.raises(ValueError, match=r"normalised observations.*normalisation="):
        vt.Sources.from_sb3(path)
    sources = vt.Sources.from_sb3([path, saved(raw, tmp_path / "raw.zip")], normalisation=[envs, None])

    expected = envs.unnormalize_reward(their_values(model, map(envs.normalize_obs, observations)).numpy())
    np.testing.assert_allclose(our_values(sources, observations), expected, rtol=1e-4, atol=1e-5)
    assert len(vt.Sources.from_sb3(path, normalisation=False)) == 1
    if make != "Acrobot-v1":  # Its sines and cosines are nearly normalised as they are.
        with pytest.warns(UserWarning, match=r"raw\.zip seems not to have been trained with"):
            vt.Sources.from_sb3(tmp_path / "raw.zip", normalisation=envs)


def test_foreign_statistics_are_noticed_where_raw_observations_jump_too(tmp_path):
    path = saved(dqn(Noise(gs.Box(10, 20, (2,)))).learn(4), tmp_path / "a.zip")

    with pytest.warns(UserWarning, match="seems not to have been trained"):
        vt.Sources.from_sb3(path, normalisation={"mean": [15, 15], "var": [8, 8]})


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("rl_model_500_steps", "rl_model_vecnormalize_500_steps"),
        ("pole", "pole/vecnormalize"),
        ("pole", "VecNormalize-pole"),
        ("pole", "vec_normalize"),
    ],
)
def test_statistics_beside_an_archive_are_noticed_and_never_opened(model, name, archive, tmp_path):
    path, statistics = rewritten(archive, tmp_path / f"{model}.zip"), tmp_path / f"{name}.pkl"
    statistics.parent.mkdir(exist_ok=True)
    (tmp_path / f"{model}_2_vecnormalize.pkl").touch()
    assert len(vt.Sources.from_sb3(path)) == 1
    statistics.touch()

    with pytest.raises(ValueError, match="lies beside it"):
        vt.Sources.from_sb3(path)
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        vt.Sources.from_sb3(path, normalisation=statistics)
    with pytest.raises(ValueError, match="a mean and a var for every number"):
        vt.Sources.from_sb3(path, normalisation={"mean": [0.0], "var": [1.0]})
