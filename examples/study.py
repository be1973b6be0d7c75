"""Test a method of one's own against ours, on the same targets, sources and seeds."""

import numpy as np

import pyro_vt as vt


class BestSoFar:
    """Follows one source for an episode: usually the one that has earned most, and sometimes any."""

    def __init__(self, spaces, sources, seed, epsilon=0.2):
        self.sources, self.epsilon, self.rng = sources, epsilon, np.random.default_rng(seed)
        self.earned, self.tries = np.ones(len(sources)), np.ones(len(sources))
        self.followed = 0

    def act(self, obs):
        return self.sources[[self.followed]].actions(obs)[0]

    def observe(self, obs, action, reward, next_obs, terminated, truncated):
        self.earned[self.followed] += reward
        if terminated or truncated:
            self.tries[self.followed] += 1
            exploring = self.rng.random() < self.epsilon
            self.followed = int(self.rng.integers(len(self.sources))) if exploring else self.best()

    def best(self):
        return int((self.earned / self.tries).argmax())

    def predict(self, obs):  # Only evaluation needs this.
        return self.sources[[self.best()]].actions(obs)[0]


def main(out="results/study", runs=30, steps=3_000, workers=None):
    family = vt.Family(
        "pyro_vt/Rooms-v0",
        tasks={"doors": {"low": [0.5, 0.5], "high": [9.5, 9.5]}},
        sources=vt.Sources.builtin("rooms"),
        sources_per_run=10,
    )
    methods = {
        "mine": BestSoFar,
        "mine, bolder": {"method": BestSoFar, "epsilon": 0.5},
        "3-mgvt": "3-mgvt",
        "bandit": "bandit",
        "scratch": "ddqn",
    }
    vt.run(family, methods, runs=runs, steps=steps, eval_every=steps // 3, out=out, workers=workers)

    results = vt.Results.load(out)
    print(results, results.verdict(), results.gains(over="3-mgvt"), sep="\n\n")
    print(results.evaluations.pivot_table("discounted_return", "step", "method"))
    return results


if __name__ == "__main__":
    main()
