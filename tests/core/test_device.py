"""The code that a GPU would run, on a stand-in for one."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import pyro_vt as vt
from pyro_vt.core.runtime import TorchStreams

aten = torch.ops.aten
COPIES = (aten._to_copy.default, aten.copy_.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
SIZED_BY_VALUES = (aten.nonzero.default, aten.masked_select.default, aten.equal.default)


class Accelerator(TorchDispatchMode):
    """Gives Torch's "meta" device real numbers, kept out of sight, and a GPU's rules.

    Attributes:
        waits: The operations for which the host would have had to wait for the device.
    """

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        target = kwargs.get("device")
        if not any(x.is_meta for x in tensors) and str(target) != "meta":
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        strays = [x.shape for x in tensors if not x.is_meta and x.dim()]
        assert not strays or func in COPIES or (func in INDEXING and args[0].is_meta), f"{func}: {strays}"

        real = {id(x): self._numbers(x) for x in tensors}
        given, options = tree_map(lambda x: real.get(id(x), x), (args, kwargs))
        result = func(*given, **options | ({"device": torch.device("cpu")} if target else {}))
        leaves = str(target) == "cpu" or (func is aten.copy_.default and not args[0].is_meta)
        masks = func in INDEXING and any(x.dtype == torch.bool and x.is_meta for x in tensors[1:])
        if leaves or masks or func in SIZED_BY_VALUES or isinstance(result, int | float):
            self.waits.append(func)
        if func._schema.is_mutable:
            return tree_map(lambda y: next(x for x in tensors if real[id(x)] is y), result)
        return result if leaves else tree_map(self._hide, result)

    @staticmethod
    def _numbers(x):
        if not x.is_meta:
            return x
        return torch.empty(0, dtype=x.dtype).set_(
            x.untyped_storage().numbers, x.storage_offset(), x.shape, x.stride()
        )

    @staticmethod
    def _hide(x):
        if not isinstance(x, torch.Tensor):
            return x
        storage = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="meta")
        storage.untyped_storage().numbers = x.untyped_storage()
        return storage.as_strided(x.shape, x.stride(), x.storage_offset())


class Uploads(TorchFunctionMode):
    """Has constructors copy their data to the "meta" device, where they would otherwise drop it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and args[0].is_meta:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": "meta"} | kwargs
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": None}).to("meta")
        if func is torch.Tensor.__setitem__ and args[0].is_meta and isinstance(args[2], int | float):
            args = (*args[:2], torch.full((), args[2], dtype=args[0].dtype, device="meta"))
        return func(*args, **kwargs)


@pytest.fixture
def accelerator(monkeypatch):
    on_host = TorchStreams.__init__  # There is no generator for "meta".
    monkeypatch.setattr(
        TorchStreams, "__init__", lambda self, seeds, purpose, _="": on_host(self, seeds, purpose)
    )
    return Accelerator()


def agent_on(device, method, **settings):
    sources = vt.Sources.builtin("cartpole").sample(3, seed=0)
    return vt.Agent(
        gym.make("pyro_vt/CartPole-v0"), sources, method=method, seed=0, device=device, **settings
    )


def test_the_stand_in_notices_stray_tensors_and_waits(accelerator):
    with accelerator, Uploads():
        x = torch.tensor([1.0, 2.0], device="meta")
        assert (x * x).sum().item() == 5
        with pytest.raises(AssertionError, match="add"):
            x + torch.ones(2)

    assert len(accelerator.waits) == 1


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
@pytest.mark.parametrize(
    ("method", "settings", "waits"),
    [
        ("fvt", {}, 1),
        ("gvt", {}, 1),
        ("2-mgvt", {"tighten": 2}, 1),
        ("1-mgvt", {"guide": "low-rank", "split_batch": True}, 1),
        ("nt", {}, 0),
        ("ddqn", {}, 0),
        ("gpi", {}, 0),
        ("bandit", {"window": 2}, 0),
    ],
)
def test_another_device_learns_the_same_and_an_update_fetches_only_its_loss(
    accelerator, tmp_path, method, settings, waits
):
    obs = np.linspace(-0.1, 0.1, 8).reshape(2, 4)
    expected = agent_on("cpu", method, **settings)
    expected.learn(5)

    with accelerator, Uploads():
        agent = agent_on("meta", method, **settings)
        agent.learn(5)
        agent.save(tmp_path / "agent")
        agent = vt.Agent.load(tmp_path / "agent", device="meta")
        values = agent.q_values(obs, draws=4)
        batch = [agent.sample_batch()] if waits else []
        accelerator.waits.clear()
        agent.learner.update(*batch)

    np.testing.assert_allclose(values.mean, expected.q_values(obs, draws=4).mean, rtol=1e-3)
    assert accelerator.waits == [aten._local_scalar_dense.default] * waits


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_a_correction_learned_on_a_device_is_exported_and_is_a_source_on_the_cpu(accelerator):
    rng, spaces = np.random.default_rng(0), vt.Spaces(gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2))
    obs, actions = np.float32(rng.uniform(-1, 1, (300, 4))), rng.integers(2, size=300)
    log = pd.DataFrame({"obs": list(obs), "action": actions, "reward": actions, "terminated": True})
    wrong = torch.nn.Linear(4, 2)
    wrong.weight.data, wrong.bias.data = torch.zeros(2, 4), torch.tensor([1.0, 0.0])
    sources = vt.Sources.from_modules([wrong], spaces, gamma=0.9)

    with accelerator, Uploads():
        agent = vt.Agent(spaces, sources, seed=0, device="meta")
        agent.fit(vt.Transitions.from_frame(log))
        joined = agent.sources + agent
    module = agent.export()

    assert agent.deployed.startswith("the correction")
    assert (joined.actions(obs)[-1] == 1).all()
    np.testing.assert_allclose(module(torch.tensor(obs)).detach(), joined.q_values(obs)[-1], atol=1e-3)
    assert vt.Agent(spaces, joined[[1]], seed=0).predict(obs[0]) == 1


@pytest.mark.parametrize(("hidden", "expected"), [((8,), 1), ((250, 250), 2)])
def test_only_large_networks_use_more_threads_and_the_setting_is_kept(monkeypatch, hidden, expected):
    agent, seen = vt.Agent(gym.make("pyro_vt/CartPole-v0"), method="ddqn", hidden=hidden), []
    monkeypatch.setattr(agent.learner, "update", lambda: seen.append(torch.get_num_threads()))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        agent.learn(1, callback=lambda _: seen.append(torch.get_num_threads()))
    finally:
        torch.set_num_threads(before)

    assert seen == [expected, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="This machine has CUDA.")
def test_missing_cuda_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"'cuda' cannot be used.*device=\"cpu\""):
        agent_on("cuda", "ddqn")
