import inspect
import uuid

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import transforms
from pyro.infer.autoguide import AutoNormal, AutoNormalizingFlow
from scipy import stats
from torch import nn

import pyro_vt as vt


def from_zero(model, scale=1.0):
    """A guide that knows nothing of the prior, and keeps its parameters in Pyro's store."""

    def guide(batch):
        loc = pyro.param("loc", torch.zeros(4))
        spread = pyro.param("spread", torch.full((4,), scale), constraint=dist.constraints.positive)
        pyro.sample("weights", dist.Normal(loc, spread).to_event(1))

    return guide


class Unregistered(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(4))

    def forward(self, batch):
        pyro.sample("weights", dist.Normal(0.0, self.log_scale.exp()).to_event(1))


class RandomlyNamed(Unregistered):
    def __init__(self, model):
        super().__init__(model)
        self.name = uuid.uuid4().hex

    def forward(self, batch):
        pyro.module(self.name, self)
        super().forward(batch)


def scaled(sources):
    scale = pyro.sample("scale", dist.LogNormal(-1.0, 0.5))
    return dist.Normal(sources.mean(0), scale.unsqueeze(-1)).to_event(1)


def unbroadcast(sources):
    scale = pyro.sample("scale", dist.LogNormal(-1.0, 0.5))
    return pyro.sample("weights", dist.Normal(sources.mean(0), scale).to_event(1))


def declared(sources):
    return unbroadcast(sources)


declared.broadcasts = False


def non_centred(sources):
    with pyro.plate("sources", len(sources)):
        blend = pyro.sample("blend", dist.Normal(0.2, 0.1))
    return (blend.unsqueeze(-1) * sources).sum(-2, keepdim=blend.dim() > 1)


def learned_width(sources):
    width = pyro.param("width", torch.tensor(0.3), constraint=dist.constraints.positive)
    return dist.Normal(sources.mean(0), width).to_event(1)


def pulled(model):
    """Add a second factor: each weight was measured as one, with variance 0.01."""

    def edited(batch):
        weights = model(batch)
        pyro.factor("pull", -(weights - 1).square().sum(-1) / 0.02)
        return weights

    return edited


def flow(model):
    """Its permutation is random, and is no parameter."""
    steps = lambda size: [transforms.affine_coupling(size, [4]), transforms.permute(size)]  # noqa: E731
    return AutoNormalizingFlow(model, lambda size: transforms.ComposeTransformModule(steps(size)))


def sparse(sources):
    weights = pyro.sample("weights", dist.Normal(sources.mean(0), 0.3).to_event(1))
    pyro.factor("sparsity", -weights.abs().sum(-1))
    return weights


STOCK = ["AutoNormal", "AutoMultivariateNormal", "AutoIAFNormal", "AutoNormalMessenger"]


@pytest.mark.parametrize("guide", [*STOCK, AutoNormal, from_zero, Unregistered])
def test_any_guide_starts_at_the_prior_and_is_trained(problem, guide):
    agent = problem.agent(method="1-mgvt", bandwidth=1e-4, guide=guide)
    start = agent.guide.sample(2000)
    before = [x.detach().clone() for x in agent.guide.parameters()]

    problem.feed(agent, 3)

    np.testing.assert_allclose(start.mean(0), problem.sources.weights.mean(0), atol=0.004)
    np.testing.assert_allclose(start.std(0), 0.01, rtol=0.25)
    assert all(not torch.equal(old, new) for old, new in zip(before, agent.guide.parameters(), strict=True))


def test_a_stock_guide_recovers_the_closed_form_posterior(problem):
    agent = problem.agent(guide="AutoMultivariateNormal", draws=32)
    mean, covariance = problem.exact(agent, *problem.feed(agent, 20))

    problem.converge(agent, 500, lr=0.05)

    draws, deviation = agent.guide.sample(4000).numpy(), np.diag(covariance) ** 0.5
    assert (abs(draws.mean(0) - mean) < 0.2 * deviation).all()
    np.testing.assert_allclose(draws.std(0), deviation, rtol=0.15)


def test_an_external_guide_follows_the_bound_that_ours_do(problem):
    settings = {"method": "1-mgvt", "bandwidth": 0.01, "draws": 500}
    ours, loose, true = (
        problem.agent(**settings, **own)
        for own in ({"guide": "diagonal"}, {"guide": "AutoNormal"}, {"guide": "AutoNormal", "tighten": 1})
    )
    draws = ours.guide.sample(2000)
    exact = (ours.guide.get_posterior().log_prob(draws) - ours.model.prior.log_prob(draws)).mean().item()

    for agent in (ours, loose, true):
        problem.feed(agent, 1)

    assert loose.history.metrics.kl[0] == pytest.approx(ours.history.metrics.kl[0], rel=0.03)
    assert true.history.metrics.kl[0] == pytest.approx(exact, abs=0.5)


def test_the_anchored_density_is_that_of_the_draws(problem):
    agent = problem.agent(prior=scaled)

    drawn = agent.guide.draws(4000, torch.Generator().manual_seed(1), scored=True)

    weights, scale = drawn.weights.numpy(), drawn.sites["scale"].numpy()
    expected = stats.norm(weights.mean(0), weights.std(0)).logpdf(weights).sum(1)
    expected += stats.lognorm(np.log(scale).std(), scale=np.exp(np.log(scale).mean())).logpdf(scale)
    assert abs(drawn.log_prob.numpy() - expected).mean() < 0.08
    assert (np.log(scale).mean(), np.log(scale).std()) == pytest.approx((-1.0, 0.5), abs=0.08)


def test_options_for_the_start_are_respected(problem):
    narrow = problem.agent(guide="AutoNormal", guide_options={"init_scale": 1e-3})
    as_written = problem.agent(guide=from_zero, guide_options={"scale": 2.0}, anchor=False)

    assert narrow.guide.sample(1000).std(0).mean() == pytest.approx(1e-3, rel=0.1)
    np.testing.assert_allclose(narrow.guide.median()["weights"], problem.sources.weights.mean(0), atol=1e-3)
    assert as_written.guide.sample(1000).square().mean() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    "code",
    [
        {"guide": AutoNormal},
        {"guide": RandomlyNamed},
        {"guide": "pyro.infer.autoguide:AutoIAFNormal"},
        {"prior": scaled},
        {"prior": declared},
        {"prior": non_centred},
        {"prior": learned_width},
        {"prior": sparse},
        {"guide": flow},
        {"model": pulled},
    ],
)
def test_agents_keep_to_themselves_and_continue_exactly_when_loaded(problem, tmp_path, code):
    random_state, store = torch.get_rng_state(), set(pyro.get_param_store().keys())
    whole, halved = problem.agent(draws=3, **code), problem.agent(draws=3, **code)
    problem.feed(whole, 3)
    problem.feed(halved, 3)
    halved.q_values([0.0, 1.0], draws=2)
    halved.save(tmp_path / "agent")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert set(pyro.get_param_store().keys()) == store

    loaded = vt.Agent.load(tmp_path / "agent", **code)
    for agent in (whole, loaded):
        problem.feed(agent, 3, seed=1)

    assert torch.equal(whole.guide.sample(2), loaded.guide.sample(2))
    assert whole.history.metrics.equals(loaded.history.metrics)
    with pytest.raises(ValueError, match="Pass it again"):
        vt.Agent.load(tmp_path / "agent")


@pytest.mark.parametrize(
    "prior",
    [
        dist.Normal(torch.ones(4), 0.5),
        lambda: pyro.sample("weights", dist.Normal(torch.ones(4), 0.5).to_event(1)),
        lambda sources: dist.MixtureSameFamily(
            dist.Categorical(torch.ones(2)), dist.Normal(torch.ones(2, 4), 0.5).to_event(1)
        ),
    ],
)
def test_a_gaussian_prior_of_ones_own_keeps_the_closed_form(problem, prior, caplog):
    agent = problem.agent(prior=prior)

    assert agent.guide.kl(agent.model.prior).item() == pytest.approx(0, abs=1e-5)
    assert agent.guide.median()["weights"].tolist() == [1, 1, 1, 1]
    assert not caplog.text


def test_our_mixture_guide_falls_back_to_sampling_and_says_so(problem, caplog):
    agent = problem.agent(method="2-mgvt", prior=dist.StudentT(3, torch.ones(4), 0.1), guide="cholesky")

    problem.feed(agent, 2)

    assert "sampled SVI" in caplog.text
    assert np.isfinite(agent.history.metrics[["elbo", "td", "kl"]]).all(axis=None)


def test_a_prior_alone_chooses_the_weight_space_method_and_a_guide_does_not(problem, caplog):
    assert vt.Agent(problem.sources.spaces, problem.sources, prior="gaussian").method == "1-mgvt"
    assert "1-mgvt" in caplog.text
    assert vt.Agent(problem.sources.spaces, problem.sources, guide="low-rank").method == "fvt"
    assert vt.run("rooms", guide="diagonal", runs=1, steps=2).methods[0] == "fvt"


def test_fvt_refuses_the_papers_priors_with_the_remedy():
    with pytest.raises(ValueError, match="method 1-mgvt"):
        vt.run("rooms", "fvt", prior="gaussian")


@pytest.mark.parametrize("guide", ["cholesky", "AutoMultivariateNormal"])
def test_a_factor_added_by_an_edit_gives_the_posterior_that_it_should(problem, guide):
    agent, plain = problem.agent(model=pulled, guide=guide, draws=32), problem.agent()
    mean, covariance = problem.exact(plain, *problem.feed(agent, 10))
    precision = np.linalg.inv(covariance)

    problem.converge(agent, 300, lr=0.1)

    expected = np.linalg.solve(precision + 100 * np.eye(4), precision @ mean + 100)
    np.testing.assert_allclose(agent.guide.sample(2000).mean(0), expected, atol=0.02)
    assert "pull" in agent.history.metrics


def test_an_edit_that_restates_the_factor_learns_the_same_and_one_that_drops_it_learns_nothing(problem):
    def in_a_plate(model):
        def edited(batch):
            weights = pyro.poutine.block(model, hide=["td"])(batch)
            with pyro.plate("transitions", 50), pyro.poutine.scale(scale=max(batch.total, 1) / 50):
                pyro.sample("td", dist.Normal(0.0, 0.1), obs=model.td_error(weights, batch))
            return weights

        return edited

    edits = [problem.observed(lambda: dist.Normal(0.0, 0.1)), in_a_plate]
    edits += [lambda model: pyro.poutine.block(model, hide=["td"]), None]
    *restated, deaf, plain = agents = [problem.agent(model=edit, lr=0.01) for edit in edits]
    for agent in agents:
        problem.feed(agent, 20)

    for agent in restated:
        torch.testing.assert_close(agent.guide.median(), plain.guide.median())
    assert deaf.guide.kl(plain.model.prior) < 0.01 < plain.guide.kl(plain.model.prior)


def test_an_edit_infers_the_noise_or_learns_it_as_a_parameter(problem):
    positive = dist.constraints.positive
    inferred, learned = (
        problem.agent(model=problem.observed(noise), lr=0.05, draws=4)
        for noise in (
            lambda: dist.Normal(0.0, pyro.sample("noise", dist.LogNormal(0.0, 1.0)).unsqueeze(-1)),
            lambda: dist.Normal(0.0, pyro.param("noise", torch.tensor(1.0), constraint=positive)),
        )
    )
    for agent in (inferred, learned):
        problem.feed(agent, 150)

    assert 0.08 < inferred.guide.median()["noise"] < 0.2
    assert 0.7 < learned.diagnose(khat=False).figures["residual_ratio"] < 1.4
    assert "noise" not in pyro.get_param_store()


def test_a_config_names_an_edit_and_each_run_gets_it(tmp_path, monkeypatch):
    (tmp_path / "own_edits.py").write_text(f"import pyro\n{inspect.getsource(pulled)}")
    monkeypatch.syspath_prepend(tmp_path)

    method = {"method": "1-mgvt", "guide": "diagonal", "model": "own_edits:pulled"}
    metrics = vt.run("rooms", {"edited": method}, runs=2, steps=2, workers=1).metrics

    assert (metrics.groupby("run").pull.max() < 0).tolist() == [True, True]


@pytest.mark.parametrize("guide", ["cholesky", "AutoNormal"])
def test_an_agent_on_the_cpu_leaves_the_gpus_alone(problem, guide, monkeypatch):
    touched = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("get_rng_state", "set_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: touched.append(name))

    problem.feed(problem.agent(guide=guide), 1)

    assert touched == []


def test_an_experiment_compares_guides_and_each_run_stands_alone():
    methods = {name: {"method": "1-mgvt", "guide": name, "draws": 2} for name in ("diagonal", "AutoNormal")}

    together, apart = (vt.run("rooms", methods, runs=2, steps=3, chunk_runs=n).metrics for n in (2, 1))

    assert set(together.method) == set(methods)
    assert together.query("method == 'AutoNormal'").equals(apart.query("method == 'AutoNormal'"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guide": "AutoNormall"}, "Did you mean 'AutoNormal'"),
        ({"guide": "os.getcwd"}, "Unknown guide"),
        ({"guide": 3}, "guide must be"),
        ({"guide": lambda model: lambda batch: None}, "must sample 'weights'"),
        ({"guide": from_zero, "prior": scaled}, "must sample 'scale'"),
        ({"guide": Unregistered(None)}, "pass the class"),
        ({"guide": "AutoNormal", "guide_options": {"rank": 2}}, "rank"),
        ({"guide": "diagonal", "guide_options": {"rank": 2}}, "rank"),
        ({"guide": "AutoNormal", "method": "3-mgvt"}, "1-mgvt"),
        ({"prior": dist.Normal(torch.zeros(3), 1.0).to_event(1)}, r"event shape \(4,\)"),
        ({"prior": lambda sources: sources[0]}, "pyro.sample"),
        ({"prior": unbroadcast}, "broadcasts = False"),
        ({"model": 3}, "takes a Pyro model"),
        ({"model": lambda model: lambda batch: None}, "must return the weights"),
        ({"prior": lambda a, b: None}, "prior_options"),
    ],
)
def test_mistakes_are_named(problem, settings, message):
    with pytest.raises(ValueError, match=message):
        problem.agent(**settings)


def test_trust_follows_the_blend_of_sources(rooms_sources):
    agent = vt.Agent(rooms_sources.spaces, rooms_sources, method="1-mgvt", guide="diagonal", seed=0)
    assert list(agent.trust().values()) == pytest.approx([0.25] * 4, abs=1e-4)

    agent.guide.loc.data[0] = torch.tensor([0.7, 0.0, 0.3, 0.0]) @ rooms_sources.weights
    agent.observe([0, 0], 0, 0.0, [0, 1])

    recorded = agent.history.metrics.filter(like="trust/").iloc[0]
    assert recorded.tolist() == pytest.approx([0.7, 0, 0.3, 0], abs=0.01)
