import math

import mpmath
import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from scipy import stats

from pyro_vt.models import (
    MLP,
    Batch,
    Features,
    GibbsModel,
    Linear,
    RadialGrid,
    double_td_error,
    gaussian_prior,
    mellow_td_error,
    mellowmax,
    mixture_prior,
)

NETWORK = MLP(Features(2), (5, 4), 3, "tanh")


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def as_module(weights):
    sizes = [(2, 5), (5, 4), (4, 3)]
    first, second, last = (torch.nn.Linear(*size, dtype=torch.float64) for size in sizes)
    module = torch.nn.Sequential(first, torch.nn.Tanh(), second, torch.nn.Tanh(), last)
    torch.nn.utils.vector_to_parameters(weights, module.parameters())
    return module


@pytest.mark.parametrize("kappa", [0.01, 1.0, 1e4])
def test_mellowmax_matches_its_definition(kappa):
    q = [-3.0, 899.5, 900.0]
    with mpmath.workdps(50):
        expected = float(mpmath.log(sum(mpmath.exp(kappa * value) for value in q) / len(q)) / kappa)

    assert mellowmax(torch.tensor(q, dtype=torch.float64), kappa=kappa).item() == pytest.approx(expected)


def test_mellowmax_ignores_forbidden_actions():
    q = normal(6, 4).requires_grad_()
    value = mellowmax(q, kappa=3.0, allowed=torch.tensor([True, False, True, False]))

    torch.testing.assert_close(value, mellowmax(q[:, ::2], kappa=3.0))
    assert not torch.autograd.grad(value.sum(), q)[0][:, 1::2].any()


def test_every_draw_and_run_of_an_mlp_equals_a_torch_network():
    weights, obs = normal(3, 2, NETWORK.size), normal(2, 7, 2)

    values, hidden = NETWORK.forward(weights, obs)

    for draw, run in np.ndindex(3, 2):
        module = as_module(weights[draw, run])
        torch.testing.assert_close(values[draw, run], module(obs[run]))
        torch.testing.assert_close(hidden[draw, run], module[:-1](obs[run]))


def test_radial_features_are_normalised_gaussians():
    obs = torch.tensor([[0.3, 9.1], [5.0, 5.5]], dtype=torch.float64)
    centres = np.array(list(np.ndindex(11, 11)))
    density = np.array([stats.multivariate_normal(point, 1 / 9).pdf(centres) for point in obs.numpy()])

    features = RadialGrid(2, (0.0, 0.0), (10.0, 10.0), 11)(obs)

    np.testing.assert_allclose(features, density / density.sum(1, keepdims=True), atol=1e-8)


@pytest.mark.parametrize("psi", [0.0, 0.5, 1.0])
def test_psi_scales_the_gradient_through_the_target_and_not_its_value(psi, transitions):
    weights, batch = normal(NETWORK.size).requires_grad_(), transitions(9)

    def by_hand(now, later):
        v_next = (as_module(later)(batch.next_obs).mul(2).exp().mean(-1)).log() / 2
        return (
            batch.reward + 0.9 * batch.continues * v_next - as_module(now)(batch.obs)[range(9), batch.action]
        )

    error = mellow_td_error(NETWORK, weights, batch, gamma=0.9, kappa=2.0, psi=psi)
    (gradient,) = torch.autograd.grad(error.sum(), weights)

    w, step = weights.detach(), 1e-6 * normal(NETWORK.size)
    slope = (by_hand(w + step, w + psi * step) - by_hand(w - step, w - psi * step)).sum() / 2
    torch.testing.assert_close(error, by_hand(w, w))
    assert gradient @ step == pytest.approx(slope.item(), rel=1e-6)


def test_double_dqn_chooses_with_one_network_and_evaluates_with_the_other(transitions):
    weights, frozen, batch = normal(NETWORK.size), normal(NETWORK.size), transitions(9)
    chosen = as_module(weights)(batch.next_obs).argmax(-1)
    target = batch.reward + 0.9 * batch.continues * as_module(frozen)(batch.next_obs)[range(9), chosen]

    error = double_td_error(NETWORK, weights, frozen, batch, gamma=0.9)

    torch.testing.assert_close(error, target - as_module(weights)(batch.obs)[range(9), batch.action])


def test_the_priors_have_the_densities_that_the_paper_gives():
    sources, point = normal(4, 6), normal(6)
    fitted = stats.multivariate_normal(sources.mean(0), np.cov(sources.T, ddof=0) + 0.1 * np.eye(6))
    kernels = [stats.multivariate_normal(source, 0.5).pdf(point) for source in sources]

    assert gaussian_prior(sources, jitter=0.1).log_prob(point).item() == pytest.approx(fitted.logpdf(point))
    assert mixture_prior(sources, bandwidth=0.5).log_prob(point).item() == pytest.approx(
        math.log(np.mean(kernels))
    )


def factor(model, weights, batch):
    trace = poutine.trace(poutine.condition(model, {"weights": weights})).get_trace(batch)
    return trace.nodes["td"]["fn"].log_factor


def test_the_factor_is_scaled_once_for_each_run_and_particle(transitions):
    model = GibbsModel(NETWORK, mixture_prior(normal(2, 4, NETWORK.size), bandwidth=1.0), 0.9, 0.5, kappa=2.0)
    weights, batch = normal(3, 2, NETWORK.size), transitions(2, 9)
    errors = mellow_td_error(NETWORK, weights, batch, gamma=0.9, kappa=2.0, psi=1.0)

    with pyro.plate("particles", 3, dim=-2):
        torch.testing.assert_close(factor(model, weights, batch), -70 / 0.5 * errors.square().mean(-1))


def test_splitting_the_batch_among_draws_keeps_the_expectation(transitions):
    prior = mixture_prior(normal(2, 4, NETWORK.size), bandwidth=1.0)
    whole, split = (GibbsModel(NETWORK, prior, 0.9, 0.5, split_batch=flag) for flag in (False, True))
    weights, batch = normal(3, 2, NETWORK.size), transitions(2, 12)

    dealt = torch.stack([factor(split, weights.roll(k, 0), batch).roll(-k, 0) for k in range(3)])

    torch.testing.assert_close(dealt.mean(0), factor(whole, weights, batch))


def test_the_average_reward_error_vanishes_at_the_differential_values():
    # A cycle of two states that pays 5 in 1 unit of time, then 1 in 2: the gain is 2.
    states = torch.eye(2)
    batch = Batch(
        states,
        torch.zeros(2).long(),
        torch.tensor([5.0, 1.0]),
        states.flip(0),
        torch.ones(2),
        2,
        torch.tensor([1.0, 2.0]),
    )
    model = GibbsModel(Linear(Features(2), 1), None, 0.9, 1.0, criterion="average")

    assert model.td_error(torch.tensor([13.0, 10.0]), batch).abs().max() < 1e-6
    assert model.td_error(torch.tensor([10.0, 10.0]), batch).abs().min() > 1
