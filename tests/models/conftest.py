import pytest
import torch

from pyro_vt.models import Batch


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def transitions():
    """Make random transitions of 2 inputs and 3 actions, which stand for 70."""

    def make(*shape, masks=False):
        obs, next_obs = torch.randn(2, *shape, 2, dtype=torch.float64)
        reward, duration = torch.rand(2, *shape, dtype=torch.float64) + 0.5
        allowed = (torch.rand(*shape, 3) < 0.5) | torch.tensor([False, True, False]) if masks else None
        continues = (torch.rand(shape) < 0.8).double()
        return Batch(obs, torch.randint(3, shape), reward, next_obs, continues, 70, duration, allowed)

    return make
