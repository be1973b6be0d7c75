import pickle
import shutil

import numpy as np
import pytest
from study_toys import Tank, assert_same, drain, fill

import pyro_vt as vt

pytestmark = pytest.mark.usefixtures("quick_plots")


def test_sources_come_from_our_files_and_from_archives_by_pattern(tmp_path):
    from stable_baselines3 import DQN

    env = vt.Family("CartPole-v1").make({})
    models = [DQN("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [4]}, seed=i) for i in (0, 1)]
    for name, model in zip("ab", models, strict=True):
        model.save(tmp_path / f"{name}.zip")
    vt.Sources.from_sb3(tmp_path / "a.zip", names=["ours"]).save(tmp_path / "set.safetensors")
    config = tmp_path / "study.toml"
    config.write_text('[family]\nenv = "CartPole-v1"\nsources = ["*.zip", "set.safetensors"]')

    results = vt.run(config, "ft-greedy", runs=1, steps=3)

    assert results.runs[0]["sources"] == ["a", "b", "ours"]
    assert vt.Family("CartPole-v1", sources=tmp_path).pool.names == ["a", "b"]


def test_a_configuration_mixes_archives_onnx_files_and_functions(tmp_path):
    from stable_baselines3 import PPO

    PPO("MlpPolicy", Tank(), policy_kwargs={"net_arch": [4]}, gamma=0.8, seed=0).save(tmp_path / "ppo.zip")
    vt.Agent(Tank(), vt.Sources.from_sb3(tmp_path / "ppo.zip")).export(tmp_path / "copy.onnx")
    (tmp_path / "study.toml").write_text(
        'measure = "reward_per_step"\n[family]\nenv = "study_toys:Tank"\ngamma = 0.8\n'
        'sources = ["study_toys:drain", "*.onnx", "ppo.zip", "rule=study_toys:fill"]'
    )

    results = vt.run(tmp_path / "study.toml", runs=2, steps=80, out=tmp_path / "out")

    assert results.runs[0]["sources"] == ["drain", "copy", "ppo", "rule"]
    assert set(results.most_trusted().query("method == 'bandit'").source) == {"rule"}
    family = vt.Family(Tank, sources=tmp_path)  # Workers get it with its sources loaded.
    assert pickle.loads(pickle.dumps((family.pool, family)))[1].sources_digest == family.sources_digest
    assert_same(vt.run(tmp_path / "out" / "config.toml", out=tmp_path / "again"), results)


def test_functions_in_a_set_are_named_by_the_written_configuration(tmp_path):
    def study(policy, out):
        sources = vt.Sources.from_policies({"in": policy, "out": drain}, Tank())
        family = vt.Family(Tank, sources=sources, gamma=0.8)
        return vt.run(family, "bandit", runs=2, steps=25, out=tmp_path / out)

    first = study(fill, "first")
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert_same(vt.run(tmp_path / "moved" / "config.toml", out=tmp_path / "moved"), first)
    assert_same(vt.run(tmp_path / "moved" / "config.toml"), first)
    with pytest.raises(ValueError, match="other sources"):
        study(drain, "moved")

    study(lambda obs: np.zeros(2), "anonymous")
    with pytest.raises(ValueError, match=r"<lambda>.*Run that script again"):
        vt.run(tmp_path / "anonymous" / "config.toml")


@pytest.mark.parametrize(("text", "name"), [("CartPole", "cartpole"), ("MountainCar", "mountain-car")])
def test_a_built_in_set_is_found_however_it_is_spelt(tmp_path, text, name):
    (tmp_path / "study.toml").write_text(f'[family]\nextends = "{name}"\nsources = "{text}"')

    results = vt.run(tmp_path / "study.toml", "mean", runs=1, steps=1, finish_episodes=False)

    assert results.config["family"]["sources"] == name
    assert vt.Family("any", sources=text).pool.names == vt.Sources.builtin(name).names


def test_a_file_wins_over_a_built_in_set_that_is_spelt_otherwise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vt.Sources.builtin("cartpole")[[3]].save("CartPole")

    assert len(vt.Family("any", sources="CartPole").pool) == 1
