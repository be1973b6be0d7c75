import dataclasses

import pytest
import torch
from pyro import poutine

from pyro_vt.models import (
    MLP,
    Features,
    GibbsModel,
    Linear,
    RadialGrid,
    Standardised,
    backprop,
    double_td_error,
    double_td_gradient,
    first_order,
    mixture_prior,
)

F64 = {"dtype": torch.float64}
ARCHITECTURES = {
    "linear": Linear(RadialGrid(2, (-2.0, -2.0), (2.0, 2.0), 3), 3),
    "shallow": MLP(Standardised(2, (0.1, 0.2), (2.0, 0.5)), (5,), 3),
    "deep": MLP(Features(2), (5, 4), 3),
    "no bias": MLP(Features(2), (5,), 3, bias=False),
}
each_architecture = pytest.mark.parametrize("q", ARCHITECTURES.values(), ids=ARCHITECTURES)


@pytest.fixture(params=["small", "large"])
def sizes(request, monkeypatch):
    """Makes these small problems take the routes of large ones too."""
    if request.param == "large":
        monkeypatch.setattr(backprop, "CACHED_NUMBERS", 1)
        monkeypatch.setattr(backprop, "MANY_ACTIVATIONS", 1)


def factor_and_gradient(model, weights, batch):
    trace = poutine.trace(model.score).get_trace(weights, batch)
    factor = trace.nodes["td"]["fn"].log_factor
    slope = torch.linspace(1, 2, factor.numel(), **F64).view_as(factor)
    return factor, torch.autograd.grad(factor, weights, slope)[0]


@each_architecture
@pytest.mark.usefixtures("sizes")
@pytest.mark.parametrize("runs", [(), (3,)])
@pytest.mark.parametrize(
    "options", [{}, {"psi": 0.0}, {"psi": 1.0, "criterion": "average"}, {"split_batch": True, "kappa": 100.0}]
)
def test_the_mellow_gradient_equals_autograd(q, runs, options, transitions):
    weights = torch.randn(4, *runs, q.size, **F64, requires_grad=True)
    batch = transitions(*runs, 9, masks="psi" not in options)
    model = GibbsModel(q, None, 0.9, **{"lam": 2.0, "kappa": 3.0} | options)

    with first_order():
        closed = factor_and_gradient(model, weights, batch)

    assert "SumOfSquares" in closed[0].grad_fn.name()
    torch.testing.assert_close(closed, factor_and_gradient(model, weights, batch))


@each_architecture
@pytest.mark.usefixtures("sizes")
@pytest.mark.parametrize("criterion", ["discounted", "average"])
def test_the_double_gradient_equals_autograd(q, criterion, transitions):
    weights, frozen = torch.randn(2, 3, q.size, **F64)
    batch = transitions(3, 9, masks=criterion == "average")

    layers = [q.layers(x.unsqueeze(1)) for x in (weights, frozen)]
    closed = double_td_gradient(q, *layers, batch, gamma=0.9, criterion=criterion)

    error = double_td_error(q, weights.requires_grad_(), frozen, batch, gamma=0.9, criterion=criterion)
    torch.testing.assert_close(closed, (error, *torch.autograd.grad(error.square().sum() / 2, weights)))


def test_a_changed_model_keeps_its_own_gradient(transitions):
    class Clipped(GibbsModel):
        def td_error(self, weights, batch):
            return super().td_error(weights, batch).clamp(-1, 1)

    q, batch = ARCHITECTURES["deep"], transitions(9)
    weights = torch.randn(4, q.size, **F64, requires_grad=True)
    plain = GibbsModel(q, mixture_prior(weights.detach(), bandwidth=1.0), 0.9, lam=2.0)
    tanh = dataclasses.replace(plain, q=dataclasses.replace(q, activation="tanh"))

    for model in (Clipped(**vars(plain)), tanh):
        with first_order():
            actual = factor_and_gradient(model, weights, batch)
        torch.testing.assert_close(actual, factor_and_gradient(model, weights, batch))
