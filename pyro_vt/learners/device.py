"""Torch's devices: whether one can be used, and random streams on it."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pyro_vt.core.seeds import Seed


def require_device(device: str) -> None:
    """Refuse a device that Torch does not know, or that this machine or build of Torch lacks."""
    try:
        torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f'Unknown device {device!r}. Use "cpu", or "cuda" for a GPU.') from None
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"The device {device!r} cannot be used: {str(error).strip():.200}. "
            'Use device="cpu", or install a build of Torch that suits this machine\'s GPU.'
        ) from None


class TorchStreams:
    """One Torch generator per run."""

    def __init__(self, seeds: Sequence[Seed], purpose: str, device: str = "cpu") -> None:
        self.generators = [torch.Generator(device).manual_seed(seed.integer(purpose)) for seed in seeds]

    def state_dict(self) -> dict[str, Any]:
        """Return the generators' positions."""
        return {"positions": np.stack([generator.get_state().numpy() for generator in self.generators])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Move the generators to saved positions."""
        for generator, position in zip(self.generators, state["positions"], strict=True):
            if len(position) == len(generator.get_state()):
                generator.set_state(torch.tensor(position))
            else:  # Another kind of device has another generator, so the position can only seed it.
                generator.manual_seed(zlib.crc32(position.tobytes()))
