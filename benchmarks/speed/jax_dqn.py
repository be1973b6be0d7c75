"""Time Rejax's vmapped Double DQN on CartPole, with the network and batch of the ``ddqn`` section.

JAX is no dependency of the project, so this runs in an environment of its own:

    python -m venv .venv-rejax && .venv-rejax/bin/pip install rejax==0.1.3 gymnax==0.0.9
    taskset -c 0 .venv-rejax/bin/python benchmarks/speed/jax_dqn.py

Its environment is gymnax's, compiled together with the learner.
"""

import resource
import time

import jax
from rejax import DQN

STEPS = 2_000

if __name__ == "__main__":
    algorithm = DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},  # Its network is always two layers of 64.
        batch_size=64,
        fill_buffer=0,
        buffer_size=STEPS,
        target_update_freq=500,
        total_timesteps=STEPS,
        eval_freq=STEPS,
    ).replace(eval_callback=lambda *_: ())
    for runs in (1, 20):
        keys = jax.random.split(jax.random.PRNGKey(0), runs)
        train, argument = (jax.vmap(algorithm.train), keys) if runs > 1 else (algorithm.train, keys[0])
        start = time.process_time()
        compiled = jax.jit(train).lower(argument).compile()
        ready = time.process_time()
        jax.block_until_ready(compiled(argument))
        each = (time.process_time() - ready) / STEPS / runs * 1e3
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"{runs} runs: {ready - start:.1f} s to compile, {each:.3f} ms per step and run, {peak:.0f} MB")
