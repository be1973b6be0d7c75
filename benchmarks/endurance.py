"""What a long life does to an agent: `python benchmarks/endurance.py steps|restarts|images`.

``steps`` takes a million steps and watches the memory. ``restarts`` drives one agent in a new process
for every step, and compares it with one that never stopped; ``--continuous`` does so on Pendulum. ``images``
learns from stacks of frames with a checkpoint, then loads it and goes on.
"""

import argparse
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from safetensors import safe_open

import pyro_vt as vt

FAMILY, TASK = "rooms", {"id": "pyro_vt/Rooms-v0", "doors": (2.0, 8.0)}


def brake(obs):
    return [-obs[2]]


def swing(obs):
    return [2 * np.sign(obs[2]) if obs[0] < 0.8 else -10 * obs[1] - 2 * obs[2]]


def new_agent(env, method):
    if not vt.Spaces.of(env).discrete:
        return vt.Agent(env, vt.Sources.from_policies([brake, swing], env), method=method, seed=0)
    return vt.Agent(env, vt.Sources.builtin(FAMILY).sample(10, seed=0), method=method, seed=0)


def all_finite(state):
    """Infinities mark "none yet" in the running extremes, so only the learned tensors are judged."""
    if isinstance(state, dict):
        return all(map(all_finite, state.values()))
    return bool(state.isfinite().all()) if hasattr(state, "isfinite") else True


def steps(method, total, parts=50):
    agent = new_agent(gym.make(**TASK), method)
    probes = np.random.default_rng(0).uniform(0, 10, (64, 2))
    print("steps  resident_MB  peak_MB  cpu_s  mean_return  finite")
    for _ in range(parts):
        before = len(agent.history.episodes)
        returns = agent.learn(total // parts).episodes["return"][before:]
        finite = np.isfinite(agent.q_values(probes)).all() and all_finite(agent.learner.state_dict())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        memory = f"{psutil.Process().memory_info().rss / 2**20:.1f}  {peak:.1f}"
        print(
            agent.history.steps,
            memory,
            f"{time.process_time():.0f}  {returns.mean():.3f}",
            finite,
            flush=True,
        )


def one_step(agent, env, obs):
    action = agent.act(obs)
    next_obs, reward, terminated, truncated, _ = env.step(action)
    agent.observe(obs, action, reward, next_obs, terminated, truncated)
    return env.reset()[0] if terminated or truncated else next_obs


def wake(folder):
    """Take one step as a controller that has just started. The pickle stands in for the plant."""
    env, obs = pickle.loads((folder / "plant").read_bytes())
    agent = vt.Agent.load(
        folder / "agent", **{} if vt.Spaces.of(env).discrete else {"policies": [brake, swing]}
    )
    obs = one_step(agent, env, obs)
    agent.save(folder / "agent")
    (folder / "plant").write_bytes(pickle.dumps((env, obs)))


def restarts(method, total, continuous, warmup=120):
    env = gym.make("Pendulum-v1") if continuous else gym.make(**TASK)
    steady, (obs, _) = new_agent(vt.Spaces.of(env), method), env.reset(seed=0)
    for _ in range(warmup):
        obs = one_step(steady, env, obs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        steady.save(folder / "agent")
        (folder / "plant").write_bytes(pickle.dumps((env, obs)))
        for _ in range(total):
            subprocess.run([sys.executable, __file__, "wake", "--folder", name], check=True)
            obs = one_step(steady, env, obs)
        steady.save(folder / "steady")
        sums = [safe_open(folder / x, "numpy").metadata()["crc32"] for x in ("agent", "steady")]
    print(f"{steady.method}, {total} restarts: checksums {sums}, equal: {sums[0] == sums[1]}")


class Camera(gym.Env):
    """Frames of noise, which nothing could compress."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frames = np.frombuffer(self.np_random.bytes(4 * 84 * 84), np.uint8).reshape(4, 84, 84)
        return frames, float(action), False, False, {}


def images(method, total):
    def report(stage):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        size = path.stat().st_size / 1e9
        print(f"{stage}: peak {peak:.2f} GB, file {size:.2f} GB, {time.process_time():.0f} s")

    env = gym.wrappers.TimeLimit(Camera(), 1_000)
    policies = {"dark": lambda obs: int(obs[0, 0, 0] < 128), "bright": lambda obs: int(obs[0, 0, 0] > 16)}
    agent = vt.Agent(env, vt.Sources.from_policies(policies, env), method=method, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "agent")
        agent.learn(total, checkpoint=path)
        report(f"{total:,} steps, saved")
        del agent
        agent = vt.Agent.load(path, env, policies=policies)
        report("loaded")
        agent.learn(1_000, checkpoint=path)
        report("1,000 more, saved again")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "restarts", "images", "wake"])
    parser.add_argument("--method")
    parser.add_argument("--continuous", action="store_true")
    parser.add_argument("--total", type=int, help="By default a million steps, 10 restarts or 50,000 frames.")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.what == "steps":
        steps(options.method, options.total or 1_000_000)
    elif options.what == "restarts":
        restarts(options.method, options.total or 10, options.continuous)
    elif options.what == "images":
        images(options.method, options.total or 50_000)
    else:
        wake(options.folder)
