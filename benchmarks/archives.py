"""Check that the RL Zoo's agents load as they lie, and act as Stable-Baselines3 makes them act.

    python benchmarks/archives.py FOLDER

FOLDER is laid out as the Zoo leaves it: ALGORITHM/TASK_1/TASK.zip. Each agent plays its task, and its actions
on the way are compared with Stable-Baselines3's deterministic ones, before and after saving. An archive that
Stable-Baselines3 can no longer load is judged by its return. Stable-Baselines3 runs an archive's pickles, so
give this only agents that you trust.
"""

import argparse
import pickle
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
from common import for_sb3

import pyro_vt as vt

SUCCESSORS = {"LunarLander-v2": "LunarLander-v3", "HalfCheetah-v3": "HalfCheetah-v5"}
TOLERANCE = 1e-4


def play(sources, env, episodes):
    """Return the mean return of a set's one source, and the observations that it met."""
    seen, total = [], 0.0
    for seed in range(episodes):
        obs, done = env.reset(seed=seed)[0], False
        while not done:
            seen.append(obs)
            obs, reward, terminated, truncated, _ = env.step(sources.actions(obs)[0])
            total, done = total + reward, terminated or truncated
    return total / episodes, np.array(seen)


class _WithoutGym(pickle.Unpickler):
    """Reads the Zoo's statistics, whose spaces and generators come from releases that are long gone."""

    def find_class(self, module, name):
        if module.startswith(("gym", "numpy.random")):
            return type(name, (), {"__init__": lambda *_: None, "__setstate__": lambda *_: None})
        return super().find_class(module, name)


def their_actions(path, env, observations):
    name = path.parents[1].name.upper()
    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    schedules = dict.fromkeys(["learning_rate", "lr_schedule", "clip_range", "exploration_schedule"], 0.0)
    model = algorithm.load(for_sb3(path), device="cpu", custom_objects=spaces | schedules, buffer_size=1)
    if (statistics := path.with_suffix("") / "vecnormalize.pkl").exists():
        with statistics.open("rb") as file:
            observations = _WithoutGym(file).load().normalize_obs(observations)
    return model.predict(observations, deterministic=True)[0]


def check(path, episodes, scratch):
    """Return one row of the table, and whether the agent passed."""
    env = gym.make(SUCCESSORS.get(path.stem, path.stem))
    sources = vt.Sources.from_sb3(path, env)
    start = time.process_time()
    score, observations = play(sources, env, episodes)
    step = (time.process_time() - start) / len(observations)
    ours = sources.actions(observations)[0]
    sources.save(scratch / "sources", overwrite=True)
    vt.Agent(env, sources, seed=0).save(scratch / "agent", overwrite=True)
    again = vt.Sources.load(scratch / "sources"), vt.Agent.load(scratch / "agent", env).sources
    survives = all(np.array_equal(x.actions(observations)[0], ours) for x in again)
    try:
        gap = abs(their_actions(path, env, observations) - ours).max()
        verdict, agrees = f"{gap:.0e}" if gap else "0", gap <= TOLERANCE
    except (TypeError, ValueError, RuntimeError, AttributeError, KeyError) as error:
        verdict, agrees = f"cannot load it ({type(error).__name__})", score > _random_return(env, episodes)
    cells = [
        path.parents[1].name,
        path.stem,
        f"{score:.0f}",
        len(observations),
        verdict,
        survives,
        f"{step * 1e6:.0f}",
    ]
    return f"| {' | '.join(map(str, cells))} |", survives and agrees


def _random_return(env, episodes):
    env.action_space.seed(0)
    return play(
        vt.Sources.from_policies({"random": lambda _: env.action_space.sample()}, env), env, episodes
    )[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Algorithm | Task | Return | Observations | Largest gap to SB3 | Survives saving | µs a step |")
    print("|---" * 7 + "|")
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(arguments.folder.glob("*/*/*.zip")):
            row, fine = check(path, arguments.episodes, Path(scratch))
            print(row, flush=True)
            passed.append(fine)
    print(f"\n{sum(passed)} of {len(passed)} pass.")
    sys.exit(not (passed and all(passed)))


if __name__ == "__main__":
    main()
