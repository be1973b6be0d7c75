"""The environments that meta-training steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from pyro_vt.algorithms.maml.episodes import Episodes
from pyro_vt.core.spaces import Array, Spaces


class Playground:
    """For each of several tasks, one environment for each episode of a batch.

    Args:
        spec: The target's registration, whose keywords a task overrides. It needs a time limit.
        spaces: The target's spaces.
        episodes: Episodes in a batch.
        rng: Seeds the environments and draws the actions.
    """

    def __init__(self, spec: EnvSpec, spaces: Spaces, episodes: int, rng: np.random.Generator) -> None:
        self.spec, self.spaces, self.episodes, self.rng = spec, spaces, episodes, rng
        self.tasks: Sequence[Mapping[str, Any]] = ()
        self.envs: list[gym.Env[Any, Any]] = []

    def choose(self, tasks: Sequence[Mapping[str, Any]]) -> None:
        """Set the tasks that `play` plays."""
        if tasks == self.tasks:
            return
        self.close()
        self.tasks = tasks
        for task in tasks:
            own = [gym.make(self.spec, disable_env_checker=True, **task) for _ in range(self.episodes)]
            self.spaces.require_match(Spaces.of(own[0]), f"the task {task}")
            self.envs += own
        for env in self.envs:
            env.reset(seed=int(self.rng.integers(2**32)))

    def play(self, sample: Callable[[Array, Array], Array]) -> Episodes:
        """Play an episode in each environment. `sample` maps observations and uniforms to actions."""
        spaces, envs, shape = self.spaces, self.envs, (len(self.tasks), self.episodes)
        horizon = self.spec.max_episode_steps
        assert horizon is not None
        played = Episodes.empty((*shape, horizon), spaces.inputs)
        obs, action, reward, alive = (x.reshape(len(envs), *x.shape[2:]) for x in played)
        live, seen = np.arange(len(envs)), [env.reset()[0] for env in envs]
        for time in range(horizon):
            obs[live, time], alive[live, time] = spaces.encode(spaces.pack_many(seen)), True
            chosen = sample(played.obs[:, :, time], self.rng.random(shape)).ravel()[live]
            moves = zip(live.tolist(), spaces.action_codec.unpack(chosen).tolist(), strict=True)
            outcomes = [envs[index].step(move) for index, move in moves]
            action[live, time], reward[live, time] = chosen, [outcome[1] for outcome in outcomes]
            going = [not (outcome[2] or outcome[3]) for outcome in outcomes]
            live, seen = live[going], [outcome[0] for outcome, on in zip(outcomes, going, strict=True) if on]
            if not seen:
                break
        if not np.isfinite(played.reward).all():
            raise ValueError("A reward in meta-training is NaN or infinite.")
        return played

    def close(self) -> None:
        """Close the environments."""
        while self.envs:
            self.envs.pop().close()
