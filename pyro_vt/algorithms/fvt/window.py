"""The latest transitions, with their network inputs and their targets kept ready."""

import numpy as np
import torch
from torch import Tensor

from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import CorrectedQ, Stretch

RECENT = 32
"""The newest transitions, whose targets every update refreshes."""

_SCALARS = ("action", "reward", "duration", "continues", "linked", "next_action", "target")


class Window:
    """A ring of `capacity` transitions per run, addressed by their positions since the start.

    Attributes:
        total: Transitions ever added.
        absorbed: How many of them the guide has taken in.
        current: The latest `Stretch` handed out, with its positions, until anything changes.
    """

    def __init__(self, q: CorrectedQ, capacity: int) -> None:
        self.q, self.capacity = q, capacity
        self.total = self.absorbed = self._cursor = 0
        self.masked = False
        self.in_replay = np.zeros(capacity, int)
        self.current: tuple[Stretch, Tensor] | None = None
        self._widths = [q.width, q.bases, q.width, q.bases * q.actions, q.actions, len(_SCALARS)]
        self._rows = q.centre.new_zeros(len(q.centre), 1, sum(self._widths))
        self._goes_on = q.centre.new_zeros(len(q.centre))

    @property
    def positions(self) -> Array:
        """The positions of all stored transitions, oldest first."""
        return np.arange(max(self.total - self.capacity, 0), self.total)

    @property
    def timed(self) -> Array:
        """Whether each run holds a transition that took other than one unit of time."""
        return (self._column("duration")[:, : self.total] != 1).any(-1).cpu().numpy()

    def _slots(self, positions: Array) -> Tensor:
        return torch.as_tensor(positions % self.capacity, device=self._rows.device)

    def _column(self, name: str) -> Tensor:
        return self._rows[..., _SCALARS.index(name) - len(_SCALARS)]

    def _inputs(self, stretch: Stretch) -> list[Tensor]:
        return [stretch.features, stretch.bases, stretch.next_features, stretch.next_bases.flatten(2)]

    def add(self, stretch: Stretch, goes_on: Tensor, in_replay: Array) -> None:
        """Store consecutive transitions. `goes_on` is 0 where one ends its episode, ``(runs, n)``."""
        count, held = goes_on.shape[1], self._rows.shape[1]
        if held < min(self.total + count, self.capacity):
            grown = min(max(self.total + count, 2 * held), self.capacity)
            self._rows = torch.nn.functional.pad(self._rows, (0, 0, 0, grown - held))
        action = stretch.action.to(goes_on.dtype)
        if self.total:
            self._column("linked")[:, (self.total - 1) % self.capacity] = self._goes_on
            self._column("next_action")[:, (self.total - 1) % self.capacity] = action[:, 0]
        self._goes_on, linked = goes_on[:, -1].clone(), goes_on.clone()
        linked[:, -1] = 0
        self.masked |= stretch.next_allowed is not None
        allowed = (
            torch.ones_like(stretch.next_bases[:, :, 0])
            if stretch.next_allowed is None
            else stretch.next_allowed
        )
        state_value = stretch.bases[..., -2]  # A first guess at the target.
        scalars = [
            action,
            stretch.reward,
            stretch.duration,
            stretch.continues,
            linked,
            action.roll(-1, 1),
            state_value,
        ]
        rows = torch.cat([*self._inputs(stretch), allowed, torch.stack(scalars, dim=-1)], dim=-1)
        self._rows.index_copy_(1, self._slots(np.arange(self.total, self.total + count)), rows)
        self.in_replay[np.arange(self.total, self.total + count) % self.capacity] = in_replay
        self.total += count
        self.current = None

    def skip(self, count: int) -> None:
        """Count transitions that later ones would push out at once."""
        self.total += count
        self._rows = torch.nn.functional.pad(self._rows, (0, 0, 0, self.capacity - self._rows.shape[1]))

    def unlink(self, run: int | slice) -> None:
        """Keep the last transition from being joined to the next."""
        self._goes_on[run] = 0

    def rewrite(self, positions: Array, stretch: Stretch) -> None:
        """Replace the inputs of stored transitions, after the features have changed."""
        inputs = torch.cat(self._inputs(stretch), dim=-1)
        self._rows[:, self._slots(positions), : inputs.shape[-1]] = inputs
        self.current = None

    def due(self, older: int) -> Stretch:
        """Return the newest transitions, after the next `older` ones in a sweep from new to old."""
        if not self.total:
            raise ValueError("The agent has seen no transitions yet. Call learn, observe or fit first.")
        oldest = max(self.total - self.capacity, 0)
        recent = max(min(self.total - RECENT, self.absorbed), oldest)
        stop = self._cursor if oldest < self._cursor <= recent else recent
        self._cursor = max(stop - older, oldest)
        positions = np.concatenate([np.arange(self._cursor, stop), np.arange(recent, self.total)])
        self.current = self.at(positions), self._slots(positions)
        return self.current[0]

    def at(self, positions: Array) -> Stretch:
        """Return the transitions at increasing `positions`."""
        return self._unpack(self._rows.index_select(1, self._slots(positions)), positions)

    def _unpack(self, rows: Tensor, positions: Array) -> Stretch:
        features, bases, next_features, next_bases, allowed, scalars = rows.split(self._widths, dim=-1)
        action, reward, duration, continues, linked, next_action, _ = scalars.mT.contiguous().unbind(1)
        adjacent = np.append(positions[1:] == positions[:-1] + 1, False)
        # The last transition's successor may not be stored yet. It is unlinked, so any slot will do.
        next_target = self.targets(self._slots(np.minimum(positions + 1, self.total - 1)))
        return Stretch(
            features,
            bases,
            next_features,
            next_bases.unflatten(-1, (self.q.bases, self.q.actions)),
            allowed > 0 if self.masked else None,
            action.long(),
            reward,
            duration,
            continues,
            linked,
            next_action.long(),
            next_target,
            torch.as_tensor(adjacent, dtype=rows.dtype, device=rows.device),
            min(self.total, self.capacity),
        )

    def targets(self, slots: Tensor) -> Tensor:
        """Return the targets that the guide's fit stands on, ``(runs, n)``."""
        return self._column("target").index_select(1, slots)

    def set_targets(self, slots: Tensor, targets: Tensor) -> None:
        """Record that the guide has taken in these targets, and so every transition."""
        self._column("target").index_copy_(1, slots, targets)
        self.absorbed, self.current = self.total, None

    def whole(self) -> tuple[Stretch, Tensor]:
        """Return every stored transition, uncopied and so in the ring's order, and its target."""
        positions = np.roll(self.positions, max(self.total - self.capacity, 0))
        return self._unpack(self._rows[:, : len(positions)], positions), self.targets(self._slots(positions))

    def state_dict(self) -> State:
        """Return the rows and the place in the sweep."""
        counts = [self.total, self.absorbed, self._cursor, self.masked]
        return {"counts": counts, "rows": self._rows[:, : max(self.total, 1)], "goes_on": self._goes_on} | {
            "in_replay": self.in_replay[: self.total]
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.total, self.absorbed, self._cursor, self.masked = state["counts"]
        self.in_replay[: self.total] = state["in_replay"]
        self._rows, self._goes_on = (
            self._rows.new_tensor(state["rows"]),
            self._rows.new_tensor(state["goes_on"]),
        )
