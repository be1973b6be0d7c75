import signal

import gymnasium as gym
import matplotlib
import numpy as np
import pyro
import pytest
import torch
from matplotlib import pyplot

import pyro_vt as vt
from pyro_vt.core.source import Source
from pyro_vt.models import Features, Linear

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore Ctrl-C.
matplotlib.use("Agg")

SPACES = vt.Spaces(gym.spaces.Box(-3, 3, (2,)), gym.spaces.Discrete(2))
TRUTH = np.array([[0.5, -0.2], [0.1, 0.4]])


class Problem:
    """A linear Q-function of four weights, and transitions whose rewards are linear with noise 0.1."""

    def __init__(self):
        weights = torch.tensor(TRUTH).float().flatten() + 0.3 * torch.randn(
            5, 4, generator=torch.Generator().manual_seed(0)
        )
        q = Linear(Features(2), 2)
        self.sources = vt.Sources([Source(f"s{i}", q, w) for i, w in enumerate(weights)], SPACES, 0.5)

    def agent(self, **settings):
        defaults = {"method": "gvt", "seed": 0, "lam": 0.02, "jitter": 0.01, "kappa": 2.0, "psi": 1.0}
        return vt.Agent(SPACES, self.sources, **defaults | settings)

    def feed(self, agent, count, seed=0, terminated=True):
        """Return the design matrix and rewards, which fix the posterior if every transition terminates."""
        rng = np.random.default_rng(seed)
        design, rewards = np.zeros((count, 2, 2)), np.zeros(count)
        for row in range(count):
            obs, action = rng.normal(size=2) @ [[0.8, 0.5], [0, 0.4]], int(rng.integers(2))
            design[row, action], rewards[row] = obs, TRUTH[action] @ obs + 0.1 * rng.normal()
            agent.observe(obs, action, rewards[row], rng.uniform(-1, 1, 2), terminated=terminated)
        return design.reshape(count, 4), rewards

    def exact(self, agent, design, rewards):
        """Bayesian linear regression: the mean and covariance under the agent's Gaussian prior."""
        prior, noise = agent.model.prior, agent.settings["lam"] / 2
        precision = np.linalg.inv(prior.covariance_matrix.double().numpy())
        covariance = np.linalg.inv(precision + design.T @ design / noise)
        return covariance @ (precision @ prior.mean.numpy() + design.T @ rewards / noise), covariance

    def placed(self, factor=1.0, count=30, **settings):
        """An agent whose guide is the exact posterior, with its deviations times `factor`."""
        agent = self.agent(**settings)
        mean, covariance = self.exact(agent, *self.feed(agent, count))
        guide = agent.guide
        root = torch.tensor(np.linalg.cholesky(covariance) * factor).float() / guide.unit.view(-1, 1)
        guide.loc.data[0], guide.diagonal.data[0] = torch.tensor(mean), root.diagonal()
        guide.lower.assign(0, root)
        return agent, mean, covariance

    def converge(self, agent, steps, lr=0.03):
        """Run ordinary Pyro on the whole replay, with a step size that decays a hundredfold."""
        batch = agent.learner.batch_at(agent.learner.replay.spread())
        optim = pyro.optim.ClippedAdam({"lr": lr, "lrd": 0.01 ** (1 / steps), "clip_norm": 1e9})
        svi = pyro.infer.SVI(agent.model, agent.guide, optim, agent.learner.inference.elbo)
        with pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.random.fork_rng():
            torch.manual_seed(0)
            for _ in range(steps):
                svi.step(batch)

    @staticmethod
    def observed(noise):
        """Make an edit that replaces the TD factor by observing the errors under `noise()`."""

        def edit(model):
            def edited(batch):
                weights = pyro.poutine.block(model, hide=["td"])(batch)
                errors, likelihood = model.td_error(weights, batch), noise()
                with pyro.poutine.scale(scale=max(batch.total, 1) / errors.shape[-1]):
                    pyro.sample("td", likelihood.expand(errors.shape).to_event(1), obs=errors)
                return weights

            return edited

        return edit


@pytest.fixture(scope="session")
def problem():
    return Problem()


@pytest.fixture(scope="session")
def rooms_sources():
    return vt.Sources.builtin("rooms").sample(4, seed=0)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")
