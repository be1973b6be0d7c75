"""What a long life does to an agent: `python benchmarks/endurance.py steps|restarts`.

``steps`` takes a million steps and watches the memory. ``restarts`` drives one agent in a new process
for every step, and compares it with one that never stopped.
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


def new_agent(env, method):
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
    agent, (env, obs) = vt.Agent.load(folder / "agent"), pickle.loads((folder / "plant").read_bytes())
    obs = one_step(agent, env, obs)
    agent.save(folder / "agent")
    (folder / "plant").write_bytes(pickle.dumps((env, obs)))


def restarts(method, total, warmup=120):
    env = gym.make(**TASK)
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
    print(f"{method}, {total} restarts: checksums {sums}, equal: {sums[0] == sums[1]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "restarts", "wake"])
    parser.add_argument("--method", default="fvt")
    parser.add_argument("--total", type=int, help="By default a million steps, or 10 restarts.")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.what == "steps":
        steps(options.method, options.total or 1_000_000)
    elif options.what == "restarts":
        restarts(options.method, options.total or 10)
    else:
        wake(options.folder)
