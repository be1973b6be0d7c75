import numpy as np
import pytest
import torch

import pyro_vt as vt

# The least acceptable score, and how far a fresh estimate of a set's mean may lie from the recorded one.
SETS = {
    "rooms": (0.4, 0.03),
    "rooms-shifted": (0.4, 0.03),
    "cartpole": (60, 1),
    "mountain-car": (-62, 3),
    "maze": (0.72, 0.03),
}


@pytest.mark.parametrize("name", SETS)
def test_shipped_sources_earn_their_recorded_scores(name):
    family, (least, tolerance) = vt.Family.builtin(name), SETS[name]
    sources, returns = family.pool, []
    envs = [family.make(source.task) for source in sources]
    for episode in range(6):
        obs = np.array([env.reset(seed=100 * index + episode)[0] for index, env in enumerate(envs)])
        live, weights, time = set(range(len(envs))), sources.weights, 0
        returns.append(np.zeros(len(envs)))
        while live:
            actions = (
                sources.architecture(weights, torch.from_numpy(obs)[:, None]).argmax(-1).ravel().tolist()
            )
            for index in list(live):
                obs[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
                returns[-1][index] += 0.99**time * reward
                if terminated or truncated:
                    live.remove(index)
            time += 1
    recorded = [source.score for source in sources]
    assert min(recorded) >= least
    assert np.mean(returns) == pytest.approx(np.mean(recorded), abs=tolerance)


def test_updates_can_be_spaced_out():
    agent = vt.Agent(vt.Family.builtin("cartpole").make({}), method="ddqn", seed=0, train_every=4, updates=2)
    agent.learn(41)
    assert agent.learner.adam.steps == 20
