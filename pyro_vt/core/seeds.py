"""Explicit randomness: everything in a run follows from ``(seed, run)``."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyro_vt.core.spaces import Array


class Seed(NamedTuple):
    """One run's source of independent random streams, each named for its purpose."""

    seed: int
    run: int = 0

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a new generator at the start of the stream for `purpose`."""
        return np.random.default_rng(self._sequence(purpose, 0))

    def integer(self, purpose: str, index: int = 0) -> int:
        """Return a 32-bit seed for another library, or for the `index`-th episode."""
        return int(self._sequence(purpose, index).generate_state(1)[0])

    def _sequence(self, purpose: str, index: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.run, zlib.crc32(purpose.encode()), index))


class Streams:
    """One generator per run, so that no run's draws depend on which others advance beside it."""

    def __init__(self, seeds: Sequence[Seed], purpose: str) -> None:
        self.generators = [seed.rng(purpose) for seed in seeds]

    def uniform(self, count: int) -> Array:
        """Draw from [0, 1), shape ``(runs, count)``."""
        draws = np.empty((len(self.generators), count))
        for generator, row in zip(self.generators, draws, strict=True):
            generator.random(out=row)
        return draws

    def state_dict(self) -> dict[str, Any]:
        """Return the generators' positions."""
        return {"positions": [generator.bit_generator.state for generator in self.generators]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Move the generators to saved positions."""
        for generator, position in zip(self.generators, state["positions"], strict=True):
            generator.bit_generator.state = position
