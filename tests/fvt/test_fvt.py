import gymnasium as gym
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI

import pyro_vt as vt
from pyro_vt.algorithms.fvt.candidates import agreement, groups
from pyro_vt.algorithms.fvt.evidence import outdone
from pyro_vt.algorithms.fvt.handover import hand_over
from pyro_vt.core.source import Source
from pyro_vt.models import Features, Linear, mellowmax

STATES, GAMMA = 6, 0.9


class Corridor(gym.Env):
    """Action `forward` moves toward a reward at the far end, and the other one moves back."""

    observation_space, action_space = gym.spaces.Discrete(STATES), gym.spaces.Discrete(2)

    def __init__(self, forward=1, scale=1.0):
        self.forward, self.scale = forward, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = max(self.state + (1 if action == self.forward else -1), 0)
        done = self.state == STATES
        return min(self.state, STATES - 1), self.scale * done, done, False, {}


def corridor(**options):
    return gym.wrappers.TimeLimit(Corridor(**options), 20)


def optimal(forward, scale=1.0):
    values = np.zeros((STATES, 2))
    for _ in range(200):
        best = np.append(GAMMA * values.max(1), scale)
        values[:, forward], values[:, 1 - forward] = best[1:], best[np.maximum(np.arange(STATES) - 1, 0)]
    return values


def sources(*forwards, scale=1.0):
    q = Linear(Features(STATES), 2)
    members = [Source(f"way{f}", q, torch.tensor(optimal(f, scale).T.flatten()).float()) for f in forwards]
    return vt.Sources(members, vt.Spaces.of(Corridor()), GAMMA)


@pytest.fixture(scope="module")
def rooms():
    """An agent between two rebuilds, so that its guide is the product of many small steps."""
    env = gym.make("pyro_vt/Rooms-v0", doors=(2.0, 8.0))
    agent = vt.Agent(
        env, vt.Sources.builtin("rooms").sample(3, seed=0), seed=0, hidden_features=8, fourier_pairs=2
    )
    agent.learn(250)
    return agent


def test_the_steps_add_up_to_bayesian_linear_regression(rooms):
    guide, (stretch, targets) = rooms.guide, rooms.learner.window.whole()
    means = guide.means()[0].detach()
    for component in (len(means) // 2, len(means) - 2, len(means) - 1):
        trust, correction = means[component].tensor_split([guide.bases])
        for action in range(4):
            rows = stretch.action[0] == action
            x, y = stretch.features[0, rows].double(), (targets - stretch.bases @ trust)[0, rows].double()
            covariance = torch.linalg.inv(torch.eye(12) + x.T @ x / (rooms.model.lam / 2))
            root = guide.root[0, action].double()
            torch.testing.assert_close(root @ root.T, covariance, atol=1e-4, rtol=0)
            expected = covariance @ x.T @ y / (rooms.model.lam / 2)
            torch.testing.assert_close(correction.view(4, -1)[action].double(), expected, atol=1e-4, rtol=0)
    assert guide.log_det.item() == pytest.approx(2 * guide.root.slogdet().logabsdet.sum().item(), rel=1e-4)
    assert guide.trace.item() == pytest.approx(guide.root.square().sum().item(), rel=1e-3)


def test_repeated_steps_reach_a_point_where_autograd_finds_no_gradient(rooms, tmp_path):
    rooms.save(tmp_path / "agent")
    agent = vt.Agent.load(tmp_path / "agent")
    agent.model.trace_decay = 0.0  # With so few features, multi-step targets circle the point.
    svi, guide = SVI(agent.model, agent.guide, agent.optim, vt.KLBoundELBO()), agent.guide
    whole = agent.learner.window.whole()[0]

    def gradient(weights):
        weights = weights.detach().requires_grad_()
        joint = poutine.trace(poutine.condition(agent.model, {"weights": weights})).get_trace(whole)
        return torch.autograd.grad(joint.log_prob_sum(), weights)[0][guide.bases :]

    with pyro.get_param_store().scope():
        for _ in range(100):
            svi.step(agent.learner.window.due(1_000))
    mean = guide.means(guide.fitted[None])[0, 0]
    uncorrected = mean * (torch.arange(len(mean)) < guide.bases)

    assert gradient(mean).norm() < 0.01 * gradient(uncorrected).norm()


def test_targets_follow_their_recursion(rooms):
    model, stretch = rooms.model, rooms.learner.window.at(np.arange(220, 250))
    weights, gap = rooms.learner.sample_weights(1), model.gap.item()
    batch = rooms.learner.replay.at(np.arange(220, 250)[None])
    q_next = model.q(weights[0], batch.next_obs)[0]
    ends = set(rooms.history.episodes.end_step - 221)

    expected = []
    for i in reversed(range(30)):
        value = mellowmax(q_next[i], kappa=model.kappa / gap)
        if expected and i not in ends:
            taken = q_next[i, batch.action[0, i + 1]]
            value += model.trace_decay * ((taken - q_next[i].max()) / gap).exp() * (expected[0] - taken)
        expected.insert(0, batch.reward[0, i] + 0.99 * batch.continues[0, i] * value)

    torch.testing.assert_close(model.targets(weights, stretch)[0, 0], torch.stack(expected))


def test_the_guides_density_and_kl_agree_with_its_draws(rooms):
    guide, prior = rooms.guide, rooms.model.prior
    draws = rooms.learner.sample_weights(2_000)[:, 0]
    ratios = guide.get_posterior().log_prob(draws) - prior.log_prob(draws)

    assert guide.kl(prior).item() == pytest.approx(
        ratios.mean().item(), abs=4 * ratios.std().item() / 2_000**0.5
    )
    assert (draws.mean(0) - guide.get_posterior().mean).abs().le(0.15 * draws.std(0) + 1e-3).all()


def test_sources_that_act_alike_form_a_group():
    noise = 0.005 * np.random.default_rng(0).standard_normal((STATES, 5, 2))
    values = np.stack([optimal(forward) for forward in (0, 1, 0, 1, 1)], axis=1) + noise

    means, mass = groups(agreement(values, np.ones(STATES)), 1_000)

    assert {tuple(np.flatnonzero(means[node])) for node in np.argsort(-mass)[:2]} == {(0, 2), (1, 3, 4)}


@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_it_finds_the_one_right_source_at_any_scale(scale):
    agent = vt.Agent(corridor(scale=scale), sources(0, 0, 1, 0, scale=scale), seed=0)

    episodes = agent.learn(300).episodes

    assert agent.trust()["way1"] > 0.9
    assert episodes.length.tail(20).mean() < STATES + 0.5


def test_a_source_that_solves_the_target_is_kept():
    lengths = vt.Agent(corridor(), sources(1), seed=0).learn(300).episodes.length

    assert (lengths == STATES).mean() > 0.95


def test_it_lets_go_when_every_source_misleads():
    agent = vt.Agent(corridor(), sources(0, 0), seed=0, kappa=10.0)

    agent.learn(600)

    assert agent.predict(np.arange(STATES)).tolist() == [1] * STATES
    np.testing.assert_allclose(agent.q_values(np.arange(STATES)).mean[:, 1], optimal(1)[:, 1], atol=0.1)


def test_a_log_says_which_source_explains_it_and_credits_no_trial():
    rng, env, rows = np.random.default_rng(0), corridor(), []
    obs, _ = env.reset(seed=0)
    for action in rng.choice(2, 700, p=[0.3, 0.7]):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    log = pd.DataFrame(rows, columns=["s", "a", "r", "s2", "end"])
    agent = vt.Agent(env, sources(0, 1), seed=0, window=256)

    agent.fit(
        vt.Transitions.from_frame(log, obs=["s"], action="a", reward="r", next_obs=["s2"], terminated="end")
    )

    assert agent.trust()["way1"] > 0.95
    assert not agent.learner.chooser.records[0]
    assert agent.learn(STATES).episodes.length.tolist() == [STATES]


def test_the_network_learns_what_no_linear_correction_can(rooms):
    generator, q = torch.Generator().manual_seed(0), rooms.model.q.of_run(0)
    features = torch.nn.functional.normalize(torch.randn(2, 2_048, 12, generator=generator), dim=-1)
    action = torch.randint(4, (2, 1_024), generator=generator)
    stretch = rooms.learner.window.whole()[0]._replace(features=features[:, :1_024], action=action)
    wanted = torch.tensor([[1e3], [1e-3]]) * features[..., 0].abs()

    hand_over(q, stretch, wanted[:, :1_024], [generator, generator])

    unseen_errors = (q.learned(q.network_weights, features) - wanted.unsqueeze(-1))[:, 1_024:]
    assert (unseen_errors.square().mean((1, 2)) < 0.2 * wanted.var(1)).all()


def test_an_untried_candidate_leads_only_while_the_promise_is_broken_and_believed():
    weights = np.array([[1.0] * 4, [0.0] * 4])

    def lead_of_the_untried(surplus, faith):
        return np.diff(outdone(np.full(4, surplus), weights, faith)[0]).item()

    assert lead_of_the_untried(-1.0, faith=1.0) > 5
    assert lead_of_the_untried(-1.0, faith=0.0) <= 0
    assert lead_of_the_untried(0.0, faith=1.0) <= 0


def test_a_steady_failure_is_not_hidden_by_another_candidates_rare_disasters():
    surplus = np.array([-1.0] * 10 + [0.0] * 19 + [-6.0])
    first = np.arange(30) < 10

    evidence, _ = outdone(surplus, np.stack([first, ~first]).astype(float), faith=0.0)

    assert evidence[1] - evidence[0] > 3


def test_a_finished_agent_is_a_source_that_stores_and_exports(rooms, tmp_path):
    obs = torch.rand(5, 2, generator=torch.Generator().manual_seed(0)) * 10
    (rooms.sources + rooms).save(tmp_path / "sources")
    joined = vt.Sources.load(tmp_path / "sources")
    expected = rooms.learner.values(obs[None])[0]

    torch.testing.assert_close(joined[-1].q(joined[-1].weights, obs), expected)
    torch.testing.assert_close(rooms.export()(obs), expected)
    assert vt.Agent(gym.make("pyro_vt/Rooms-v0"), joined, seed=0).learn(20).steps == 20
