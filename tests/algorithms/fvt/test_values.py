"""The model of values: that inference reads it, and that what it reports is right."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide

import pyro_vt as vt
from pyro_vt.models import mellowmax


@pytest.fixture(scope="module")
def rooms():
    """An agent between two rebuilds, so that its guide is the product of many small steps."""
    env = gym.make("pyro_vt/Rooms-v0", doors=(2.0, 8.0))
    sources = vt.Sources.builtin("rooms").sample(3, seed=0)
    agent = vt.Agent(env, sources, seed=0, hidden_features=8, fourier_pairs=2)
    agent.learn(250)
    return agent


def student_t(model):
    def edited(batch):
        weights = poutine.block(model, hide=["td"])(batch)
        errors = model.td_error(weights, batch) / model.noise[0]
        with poutine.scale(scale=batch.total / errors.shape[-1]):
            pyro.sample("td", dist.StudentT(3.0).expand(errors.shape).to_event(1), obs=errors)
        return weights

    return edited


def with_a_factor(model):
    def edited(batch):
        weights = model(batch)
        pyro.factor("stay", -1e5 * weights[..., model.q.bases :].square().sum(-1))
        return weights

    return edited


def with_a_bonus(model):
    return lambda batch: model(batch._replace(reward=batch.reward + 1))


def narrow_prior(sources):
    return dist.Normal(sources.mean(0), 1e-4).to_event(1)


def learned_value(toys, steps=300, **settings):
    """One action that ends the episode pays 2, and the source says 1."""
    agent = toys.agent_of(toys.Levers([2.0], ends=True), [1.0], method="fvt", **settings)
    agent.learn(steps)
    return agent


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 2),
        ({"guide": "diagonal"}, 2),
        ({"guide": "AutoNormal"}, 2),
        ({"model": student_t}, 2),
        ({"model": with_a_bonus}, 3),
        ({"model": lambda model: replace(model, lam=1e6)}, 1),
        ({"model": lambda model: poutine.block(model, hide=["td"])}, 1),
        ({"model": with_a_factor}, 1),
        ({"prior": narrow_prior}, 1),
    ],
)
def test_what_is_learned_follows_the_model_its_prior_and_its_guide(toys, settings, expected):
    assert learned_value(toys, **settings).q_values(0).mean[0] == pytest.approx(expected, abs=0.3)


def test_an_edit_that_changes_nothing_keeps_the_closed_form(toys):
    plain, edited = learned_value(toys, 20), learned_value(toys, 20, model=lambda model: lambda x: model(x))

    np.testing.assert_array_equal(edited.q_values(0), plain.q_values(0))


def test_a_student_t_likelihood_ignores_an_outlier_that_drags_the_gaussian(toys):
    def learned(**settings):
        agent = toys.agent_of(toys.Levers([0.0, 0.0]), [1.0, 0.0], **settings)
        for step in range(300):
            agent.observe(0, 0, 300.0 if step == 270 else 1.0, 0, terminated=True)
        return agent.q_values(0).mean[0]

    assert learned() == pytest.approx(2, abs=0.1)
    assert learned(model=student_t) == pytest.approx(1, abs=0.2)


def test_a_factor_that_appears_only_later_is_not_passed_over(toys):
    def late(model):
        return lambda batch: (with_a_factor(model) if batch.total > 3 else model)(batch)

    with pytest.raises(ValueError, match='guide="diagonal"'):
        learned_value(toys, 10, model=late)


def test_a_prior_is_given_the_sources_as_points_among_the_weights(toys):
    given, values = [], [[1.0, 0.0], [0.0, 3.0]]
    agent = toys.agent_of(
        toys.Levers([0.0, 0.0]), *values, method="fvt", prior=lambda x: given.append(x) or narrow_prior(x)
    )

    at_the_points = agent.learner.q_draws(given[0][:, None], np.zeros((1, 1, 1)))

    np.testing.assert_allclose(at_the_points[:, 0, 0], values)


@pytest.mark.parametrize(
    "code", [{"model": student_t}, {"prior": narrow_prior}, {"guide": autoguide.AutoDelta}]
)
def test_code_is_given_again_to_load_and_the_agent_goes_on_exactly(toys, code, tmp_path):
    agent = learned_value(toys, 12, **code)
    agent.save(tmp_path / "agent")

    loaded = vt.Agent.load(tmp_path / "agent", toys.Levers([2.0], ends=True), **code)

    for each in (agent, loaded):
        each.learn(10)
    np.testing.assert_array_equal(loaded.q_values(0), agent.q_values(0))


def test_the_closed_form_agrees_with_plain_svi_on_the_same_model(toys):
    agent = toys.agent_of(toys.Levers([1.0, 3.0]), [1.5, 2.0], fourier_pairs=1)
    rng = np.random.default_rng(0)
    for action in rng.integers(2, size=20):
        agent.observe(0, action, rng.normal(1 + 2 * action, 0.3), 0, terminated=True)
    batch, states = agent.sample_batch(), np.zeros((1, 1, 1))
    start = autoguide.init_to_value(values={"weights": agent.model.prior.component_distribution.mean[0]})
    guide = autoguide.AutoMultivariateNormal(agent.model, init_loc_fn=start, init_scale=0.002)
    elbo = Trace_ELBO(num_particles=16, vectorize_particles=True, max_plate_nesting=0)

    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        svi = SVI(
            agent.model, guide, pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.995, "clip_norm": 1e9}), elbo
        )
        for _ in range(700):
            svi.step(batch)
        draws = guide.get_posterior().sample((4_000, 1)).detach()

    plain, fast = agent.learner.q_draws(draws, states)[:, 0, 0], agent.q_values(0, 4_000)
    np.testing.assert_allclose(plain.mean(0), fast.mean, atol=0.05)
    np.testing.assert_allclose(plain.std(0), fast.std, rtol=0.3)


def test_repeated_steps_reach_a_point_where_autograd_finds_no_gradient(rooms, tmp_path):
    rooms.save(tmp_path / "agent")
    agent = vt.Agent.load(tmp_path / "agent")
    agent.model.trace_decay = 0.0  # With so few features, multi-step targets circle the point.
    svi, bases = SVI(agent.model, agent.guide, agent.optim, vt.KLBoundELBO()), agent.model.q.bases

    with pyro.get_param_store().scope():
        for _ in range(200):
            svi.step(batch := agent.learner.belief.batch())

    def gradient(weights):
        weights = weights.clone().requires_grad_()
        joint = poutine.trace(poutine.condition(agent.model, {"weights": weights})).get_trace(batch)
        return torch.autograd.grad(joint.log_prob_sum(), weights)[0][bases:]

    mean = batch.held[0]
    assert gradient(mean).norm() < 0.01 * gradient(mean * (torch.arange(len(mean)) < bases)).norm()


def test_the_steps_add_up_to_the_covariance_of_a_linear_regression(rooms):
    batch, draws = rooms.learner.belief.batch(), rooms.learner.sample_weights(20_000)[:, 0]
    means = rooms.guide.means()[0].detach()
    own = means[torch.cdist(draws[:, :5], means[:, :5]).argmin(1)]

    for action, deviations in enumerate((draws - own)[:, 5:].double().chunk(4, dim=1)):
        x = batch.features[0, batch.head[0] == action].double() / rooms.model.noise.item()
        covariance = torch.linalg.inv(torch.eye(12) / 0.1**2 + x.T @ x)
        torch.testing.assert_close(deviations.T.cov(), covariance, atol=5e-4, rtol=0)


def test_targets_follow_their_recursion(rooms):
    model, slots = rooms.model, np.arange(220, 250)
    batch, segment = rooms.learner.replay.at(slots), rooms.learner.batch_at(slots)
    q_next, gap = model.q(segment.held, batch.next_obs)[0], model.gap.item()
    ends = set(rooms.history.episodes.end_step - 221)

    expected = []
    for i in reversed(range(30)):
        value = mellowmax(q_next[i], kappa=model.kappa / gap)
        if expected and i not in ends:
            taken = q_next[i, batch.action[0, i + 1]]
            value += model.trace_decay * ((taken - q_next[i].max()) / gap).exp() * (expected[0] - taken)
        expected.insert(0, batch.reward[0, i] + 0.99 * batch.continues[0, i] * value)

    torch.testing.assert_close(model.regression(segment).targets[0], torch.stack(expected), atol=1e-4, rtol=0)


def test_the_guides_density_and_kl_agree_with_its_draws(rooms):
    guide, prior = rooms.guide, rooms.model.prior
    draws = rooms.learner.sample_weights(2_000)[:, 0]
    ratios = (guide.get_posterior().log_prob(draws) - prior.log_prob(draws)).detach()

    assert guide.kl(prior).item() == pytest.approx(
        ratios.mean().item(), abs=4 * ratios.std().item() / 2_000**0.5
    )
    assert (draws.mean(0) - guide.get_posterior().mean).abs().le(0.15 * draws.std(0) + 1e-3).all()


def test_predictive_gives_the_values_of_the_actions_taken(toys):
    agent = learned_value(toys, 40)

    with pyro.get_param_store().scope():
        drawn = Predictive(agent.model, guide=agent.guide, num_samples=50)(agent.sample_batch())

    assert drawn["q"].mean().item() == pytest.approx(2, abs=0.05)


def test_a_state_that_pays_one_for_ever_is_worth_five_narrowly(toys):
    env = toys.Levers([1.0] * 3)
    sources = toys.tables(env, *np.random.default_rng(0).normal(size=(3, 3)))
    agent = vt.Agent(env, sources, gamma=0.8, seed=0, fourier_pairs=4)

    agent.learn(600)

    values, usual = agent.q_values(0), np.bincount(env.taken).argmax()
    assert values.mean[usual] == pytest.approx(5, abs=0.1)
    # A mean reward over 1 - gamma, known at best from all the steps, and at worst from this action's.
    errors = agent.model.noise.item() / np.sqrt([600, env.taken.count(usual)]) / (1 - 0.8)
    assert errors[0] < values.std[usual] < errors[1]
    assert (abs(values.mean - 5) < 2 * values.std + 0.1).all()


def test_the_values_reported_are_the_optimal_ones_however_soft_the_maximum(toys):
    agent = toys.agent_of(toys.corridor(), toys.corridor_values(0), kappa=0.5)
    rng = np.random.default_rng(0)

    agent.fit(toys.log_of(toys.corridor(), lambda _: int(rng.random() < 0.7), 700))

    values = agent.q_values(np.arange(toys.STATES))
    np.testing.assert_allclose(values.mean, toys.corridor_values(1), atol=0.03)
    assert (values.p_best[:, 1] > 0.8).all()


def test_intervals_hold_the_values_of_tasks_drawn_as_the_sources_were(toys):
    held = []
    for seed in range(8):
        target, *solved = np.random.default_rng(seed).normal(size=(9, 6))
        agent = toys.agent_of(toys.Levers(target, ends=True, noise=0.2), *solved, seed=seed)
        before = agent.q_values(0)
        agent.learn(40)
        after, usual = agent.q_values(0), np.bincount(agent.env.taken).argmax()
        held.append([abs(x.mean - target) <= 1.645 * x.std for x in (before, after)])
        assert after.std[usual] < before.std[usual] / 3

    assert (np.mean(held, axis=(0, 2)) > 0.75).all()


def test_a_long_log_counts_whole_and_pushes_no_experience_out(toys):
    agent = toys.agent_of(toys.Levers([0.0, 3.0], ends=True), [0.0, 1.0], window=256, replay_size=256)
    agent.learn(20)
    env = toys.Levers([2.0, 0.0], ends=True)

    def falls_to_nothing(_):
        env.rewards[0] = 2.0 * (len(env.taken) < 600)
        return 0

    agent.fit(toys.log_of(env, falls_to_nothing, 1_200))

    np.testing.assert_allclose(agent.q_values(0).mean, [1, 3], atol=0.1)


class Aim(gym.Env):
    """One step, which pays more the nearer the action is to the observation."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        return self.goal, -float(abs(action - self.goal)[0] ** 2), True, False, {}


def test_continuous_actions_are_valued_where_asked_from_sources_that_have_no_values():
    env, rng = Aim(), np.random.default_rng(0)
    agent = vt.Agent(env, vt.Sources.from_policies({"idle": lambda obs: [0.0]}, env), seed=0)
    for obs, action in rng.uniform(-1, 1, (200, 2, 1)).astype(np.float32):
        agent.observe(obs, action, -float((action - obs)[0] ** 2), obs, terminated=True)

    values = agent.q_values([0.5], actions=[[-0.5], [0.0], [0.5]])

    np.testing.assert_allclose(values.mean, [-1, -0.25, 0], atol=0.15)
    assert values.p_best.argmax() == 2
    assert agent.q_values([[0.5], [0.0]], actions=[[-0.5], [0.0]]).mean == pytest.approx([-1, 0], abs=0.15)


def test_the_network_learns_what_no_linear_correction_can():
    env = gym.make("pyro_vt/Rooms-v0")
    sources = vt.Sources.builtin("rooms").sample(2, seed=0)
    belief = vt.Agent(env, sources, seed=0, hidden_features=8, fourier_pairs=2).learner.belief
    generator, q = torch.Generator().manual_seed(0), belief.q
    features = torch.nn.functional.normalize(torch.randn(1, 2_048, 12, generator=generator), dim=-1)
    head = torch.randint(4, (1, 1_024), generator=generator)
    batch = belief.inference.example._replace(features=features[:, :1_024] * q.length, head=head)
    wanted = 1e3 * features[..., 0].abs()

    def distilled():
        lessons = belief.basis.lessons(1_024, [generator])
        yield (yield from belief.basis.distilling(batch, wanted[:, :1_024], lessons))

    *_, weights = distilled()

    unseen_errors = (q.learned(weights, features) - wanted.unsqueeze(-1))[:, 1_024:]
    assert unseen_errors.square().mean() < 0.2 * wanted.var()
