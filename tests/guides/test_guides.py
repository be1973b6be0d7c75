import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import SVI, Trace_ELBO, autoguide
from torch.distributions import kl_divergence

from pyro_vt import KLBoundELBO
from pyro_vt.algorithms.optim import AdamSGD
from pyro_vt.guides import GUIDES, CholeskyGuide, mixture_kl_bound
from pyro_vt.models import MLP, Batch, Features, GibbsModel, Linear, gaussian_prior, mixture_prior

seeded = settings(derandomize=True, max_examples=15, deadline=None, database=None)
F64 = {"dtype": torch.float64}


@pytest.fixture(autouse=True)
def own_state():
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def dense(gaussian):
    if isinstance(gaussian, dist.Independent):
        return dist.MultivariateNormal(gaussian.mean, torch.diag_embed(gaussian.variance))
    return dist.MultivariateNormal(gaussian.mean, gaussian.covariance_matrix)


def prior_of(kind, sources):
    if kind == "mixture":
        return mixture_prior(sources, bandwidth=0.3)
    if kind == "diagonal":
        return dist.Normal(sources[..., 0, :], sources[..., 1, :].abs() + 0.3).to_event(1)
    gaussian = gaussian_prior(sources, jitter=0.2)
    return dense(gaussian) if kind == "dense" else gaussian


def shaken(family, prior, **options):
    guide = GUIDES[family](lambda _: pyro.sample("weights", prior), None, **options)
    for parameter in guide.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    for index, matrix in enumerate(guide.lower.dense().detach() if family == "cholesky" else ()):
        guide.lower.assign(index, matrix)
    return guide


def transitions(*shape, inputs, ends=False):
    obs, next_obs = torch.randn(2, *shape, inputs, **F64)
    continues = torch.full(shape, 0.0 if ends else 1.0, **F64)
    return Batch(obs, torch.randint(2, shape), torch.randn(shape, **F64), next_obs, continues, shape[-1])


@seeded
@given(st.integers(0, 10**6), st.sampled_from(list(GUIDES)), st.sampled_from(["low", "dense", "diagonal"]))
def test_the_bound_is_exact_for_one_gaussian_against_one(seed, family, kind):
    torch.manual_seed(seed)
    prior = prior_of(kind, torch.randn(2, 3, 6, **F64))
    guide = shaken(family, prior)

    expected = kl_divergence(dense(guide.get_posterior()), dense(prior))

    torch.testing.assert_close(guide.kl(prior, tighten=3), expected)
    with guide.backward_only():
        torch.testing.assert_close(guide.kl(prior, tighten=3), expected)


@seeded
@given(
    st.integers(0, 10**6),
    st.sampled_from(list(GUIDES)),
    st.integers(1, 3),
    st.sampled_from(["mixture", "low"]),
)
def test_the_bound_is_never_below_a_monte_carlo_kl_and_tightens(seed, family, components, kind):
    torch.manual_seed(seed)
    prior = prior_of(kind, torch.randn(4, 3, **F64))
    guide = shaken(family, prior, components=components, start="components")
    draws = guide.sample(20_000)
    ratios = guide.get_posterior().log_prob(draws) - prior.log_prob(draws)

    loose, tighter, tight = (guide.kl(prior, tighten=rounds) for rounds in (0, 1, 20))

    assert loose + 1e-9 >= tighter >= tight - 1e-9
    assert tight >= ratios.mean() - 4 * ratios.std() / 20_000**0.5


@pytest.mark.parametrize("family", GUIDES)
def test_the_loose_bound_averages_exact_divergences_from_unequal_parts(family):
    parts = dist.Normal(torch.randn(3, 5, **F64), torch.rand(3, 5, **F64) + 0.3).to_event(1)
    shares = torch.tensor([0.2, 0.3, 0.5], **F64)
    prior = dist.MixtureSameFamily(dist.Categorical(shares), parts)
    guide = shaken(family, prior)

    expected = shares @ kl_divergence(dense(guide.get_posterior()), dense(parts))

    torch.testing.assert_close(guide.kl(prior), expected)


def test_one_component_gives_the_softmin_even_when_exponentials_underflow():
    pairwise, log_b = torch.tensor([[5e4, 5e4 + 1, 9e5]], **F64), torch.tensor([0.2, 0.3, 0.5], **F64).log()

    bound = mixture_kl_bound(pairwise, torch.zeros(1, **F64), log_b, tighten=1)

    torch.testing.assert_close(bound, -(log_b - pairwise[0]).logsumexp(0))


def linear_problem():
    """Transitions that all terminate make the Gibbs posterior a Bayesian linear regression."""
    prior, batch = prior_of("low", torch.randn(3, 4, **F64)), transitions(12, inputs=2, ends=True)
    design = (torch.eye(2, **F64)[batch.action].unsqueeze(-1) * batch.obs.unsqueeze(-2)).flatten(1)
    precision = prior.precision_matrix + design.T @ design  # Lambda is 2, so the noise has variance 1.
    mean = torch.linalg.solve(precision, prior.precision_matrix @ prior.mean + design.T @ batch.reward)
    model = GibbsModel(Linear(Features(2), 2), prior, 0.9, lam=2.0)
    return model, batch, dist.MultivariateNormal(mean, precision_matrix=precision)


@pytest.mark.parametrize("route", ["ours", "stock optimiser", "stock loss", "both", "module", "stock guide"])
def test_svi_recovers_a_closed_form_posterior(route):
    model, batch, exact = linear_problem()
    guide, elbo = CholeskyGuide(model, batch), KLBoundELBO(64)
    optim = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.985})
    if route in ("ours", "stock loss"):
        optim = AdamSGD(guide, lr=0.01, factor_lr=0.005, min_scale=1e-4)
    if route in ("stock loss", "both", "stock guide"):
        elbo = Trace_ELBO(64, max_plate_nesting=0, vectorize_particles=True)
    if route == "stock guide":
        guide = autoguide.AutoMultivariateNormal(model)
    step = SVI(model, guide, optim, elbo).step
    if route == "module":
        module = elbo(model, guide)
        adam = torch.optim.Adam(module.parameters(), 0.01)
        step = lambda batch: (adam.zero_grad(), module(batch).backward(), adam.step())  # noqa: E731

    for _ in range(300):
        step(batch)

    assert kl_divergence(guide.get_posterior(), exact) < 0.03


@pytest.mark.parametrize("kind", ["mixture", "low"])
@pytest.mark.parametrize(("components", "tighten"), [(1, 0), (2, 3)])
def test_the_tuned_update_equals_plain_autograd_on_the_same_draws(kind, components, tighten):
    q, scale = MLP(Features(3), (33,), 2), 0.01  # 200 weights make two panels.
    prior = prior_of(kind, 0.3 * torch.randn(2, 3, q.size, **F64))
    model, batch = GibbsModel(q, prior, 0.9, lam=4.0, kappa=3.0), transitions(2, 8, inputs=3)
    guide = CholeskyGuide(model, batch, components=components)
    optim = AdamSGD(guide, lr=1e-3, factor_lr=0.02, min_scale=1e-4)
    optim.loss_scale = scale
    svi = SVI(model, guide, optim, KLBoundELBO(5, tighten=tighten))

    def parameters():
        posterior = guide.get_posterior()
        gaussians = getattr(posterior, "component_distribution", posterior)
        return [
            x.detach().reshape(2, components, *x.shape[-n:])
            for n, x in ((1, gaussians.loc), (2, gaussians.scale_tril))
        ]

    loc, root = (x.clone().requires_grad_() for x in parameters())
    optimisers = torch.optim.Adam([loc], 1e-3), torch.optim.SGD([root], 0.02)
    parts = dense(prior.component_distribution) if kind == "mixture" else dense(prior)
    parts = dist.MultivariateNormal(
        parts.loc.view(2, 1, -1, q.size), parts.covariance_matrix.view(2, 1, -1, q.size, q.size)
    )
    for step in range(3):
        torch.manual_seed(step)
        loss = svi.step(batch)

        torch.manual_seed(step)
        weights = loc.unsqueeze(2) + torch.randn(2, components, 5, q.size, **F64) @ root.tril().mT
        errors = model.td_error(weights.flatten(1, 2).transpose(0, 1), batch)
        pairwise = kl_divergence(
            dist.MultivariateNormal(loc.unsqueeze(2), scale_tril=root.tril().unsqueeze(2)), parts
        )
        log_a, log_b = (torch.zeros(n, **F64).log_softmax(0) for n in pairwise.shape[1:])
        plain = (
            8 / 4.0 * errors.square().mean((0, 2)) + mixture_kl_bound(pairwise, log_a, log_b, tighten=tighten)
        ).sum()
        (plain * scale).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        assert loss == pytest.approx(plain.item())

    torch.testing.assert_close(parameters(), [loc.detach(), root.detach().tril()])


@pytest.mark.parametrize("family", GUIDES)
def test_both_ways_to_a_gradient_agree_and_accumulate(family):
    model, batch, _ = linear_problem()
    guide, elbo = shaken(family, model.prior, components=2), KLBoundELBO(3)
    torch.manual_seed(1)
    expected = torch.autograd.grad(elbo.differentiable_loss(model, guide, batch), list(guide.parameters()))

    for _ in range(2):
        torch.manual_seed(1)
        elbo.loss_and_grads(model, guide, batch)

    torch.testing.assert_close([parameter.grad / 2 for parameter in guide.parameters()], list(expected))


def test_reading_the_factors_gradient_does_not_change_the_step():
    model, batch, _ = linear_problem()
    model.prior = prior_of("diagonal", torch.randn(2, 4, **F64))  # Each row has its own step size.
    plain = shaken("cholesky", model.prior, components=2)
    watched, start = copy.deepcopy(plain), plain.lower.detach().clone()

    for guide in (plain, watched):
        optim = AdamSGD(guide, lr=0.01, factor_lr=0.005, min_scale=1e-4)
        torch.manual_seed(1)
        KLBoundELBO(3).loss_and_grads(model, guide, batch)
        assert guide is plain or guide.lower.grad.any()
        optim(guide.parameters())

    assert not torch.equal(plain.lower, start)
    torch.testing.assert_close(watched.lower.data, plain.lower.data)


@pytest.mark.parametrize("stock", ["AutoNormal", "AutoLowRankMultivariateNormal", "AutoDelta"])
def test_stock_autoguides_learn_under_the_mixture_prior(stock):
    model, batch, _ = linear_problem()
    model.prior = prior_of("mixture", torch.randn(3, 4, **F64))
    guide = getattr(autoguide, stock)(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())

    losses = torch.tensor([svi.step(batch) for _ in range(80)])

    assert losses[-20:].mean() < losses[:3].mean()


@pytest.mark.parametrize("family", GUIDES)
@pytest.mark.parametrize("components", [1, 3])
def test_quantiles_match_the_draws(family, components):
    guide = shaken(
        family, prior_of("mixture", torch.randn(2, 3, 4, **F64)), components=components, start="components"
    )
    levels = torch.tensor([0.1, 0.5, 0.8], **F64)

    for draws in (guide.sample(20_000), guide.get_posterior().rsample((20_000,))):
        below = (draws.unsqueeze(1) < guide.quantiles(levels)["weights"]).double().mean(0)
        assert (below - levels.view(3, 1, 1)).abs().max() < 0.02
    torch.testing.assert_close(guide.median()["weights"], guide.quantiles(levels)["weights"][1])


def test_guides_are_set_up_by_their_first_call_and_share_nothing():
    model, batch, _ = linear_problem()
    first = CholeskyGuide(model)
    assert first(batch)["weights"].shape == (4,)
    twin = copy.deepcopy(first)

    SVI(model, twin, pyro.optim.Adam({"lr": 0.1}), KLBoundELBO()).step(batch)

    assert first.kl(model.prior).item() == pytest.approx(0, abs=1e-9)
    assert twin.kl(model.prior) > 0.01


@pytest.mark.parametrize("family", ["cholesky", "low-rank"])
def test_a_step_size_that_diverges_is_cut_until_it_does_not(family):
    model, batch, _ = linear_problem()
    model.lam = 1e-3
    guide = GUIDES[family](model, batch)
    optim = AdamSGD(guide, lr=0.01, factor_lr=0.01, min_scale=1e-4)
    svi = SVI(model, guide, optim, KLBoundELBO())

    for _ in range(150):
        svi.step(batch)

    assert (guide.get_posterior().variance < model.prior.variance).all()


def test_a_factor_that_cannot_fit_is_refused_with_the_alternative():
    prior = dist.Normal(torch.zeros(300_000), 1.0).to_event(1)

    with pytest.raises(ValueError, match=r"GiB.*low-rank"):
        CholeskyGuide(lambda _: pyro.sample("weights", prior), None)
