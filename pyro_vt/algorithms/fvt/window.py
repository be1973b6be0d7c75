"""The transitions that the values are fitted to, with the Q-function's inputs kept ready."""

import numpy as np
import torch
from torch import Tensor

from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State
from pyro_vt.models import Segment

RECENT = 32
"""The newest transitions, whose targets every update refreshes."""

_SCALARS = ("head", "reward", "duration", "continues", "linked", "next_option")


class Window:
    """A row for each of some of the replay's transitions, in the order that they came.

    Args:
        example: Inputs of one transition: its features and bases, and those of its next state.

    Attributes:
        slots: Each row's place in the replay.
        logged: Whether it came from a log.
    """

    def __init__(self, example: list[Tensor]) -> None:
        self._next_shape = example[-1].shape[2:]
        self._widths = [*(x[0, 0].numel() for x in example), self._next_shape[-1], len(_SCALARS)]
        self._rows = example[0].new_zeros(len(example[0]), 0, sum(self._widths))
        self._goes_on = np.zeros(len(example[0]), bool)
        self.slots: list[int] = []
        self.logged: list[bool] = []
        self._cursor, self._masked = 0, False

    def __len__(self) -> int:
        return len(self.slots)

    def add(
        self, steps: Steps, inputs: list[Tensor], head: Array, option: Array, slots: Array, *, logged: bool
    ) -> None:
        """Store consecutive transitions ``(runs, n)``.

        Args:
            steps: The transitions. Their masks are over the options, or None.
            inputs: As in the example.
            head: As in a `Segment`.
            option: Which of its state's options each action was, or -1 for none.
            slots: Their places in the replay.
            logged: Whether they are a log's.
        """
        start, (runs, count) = len(self), head.shape
        self.reserve(start + count)
        goes_on, known = ~(steps.terminated | steps.truncated), option >= 0
        # The row before the first learns what followed it, along with the rest.
        following = np.zeros((runs, count + 1, 2), np.float32)
        following[:, :-1, 0] = np.hstack([self._goes_on[:, None], goes_on[:, :-1]]) & known
        following[:, :-1, 1] = np.maximum(option, 0)
        rest = np.ones((runs, count, self._widths[-2] + len(_SCALARS)), np.float32)
        rest[..., -len(_SCALARS) : -2] = np.stack([head, steps.reward, steps.duration, ~steps.terminated], -1)
        if steps.next_allowed is not None:
            rest[..., : -len(_SCALARS)], self._masked = steps.next_allowed, True
        added, links = (torch.as_tensor(x, device=self._rows.device) for x in (rest, following))
        self._rows[:, start : start + count] = torch.cat([*(x.flatten(2) for x in inputs), added], -1)
        self._rows[:, max(start - 1, 0) : start + count, -2:] = links[:, int(not start) :]
        self._goes_on = goes_on[:, -1].copy()
        self.slots += slots.tolist()
        self.logged += [logged] * count

    def reserve(self, count: int) -> None:
        """Make room for `count` rows in all."""
        if (held := self._rows.shape[1]) < count:
            self._rows = torch.nn.functional.pad(self._rows, (0, 0, 0, max(count - held, min(held, 2_048))))

    def unlink(self, run: int | slice) -> None:
        """Keep the last transition from being joined to the next."""
        self._goes_on[run] = False

    def forget(self, kept: int) -> Array | None:
        """Drop all but the logs' rows and the latest `kept` others. Return the rows left, if any went."""
        lived = ~np.array(self.logged, bool)
        left = np.flatnonzero(~lived | (lived.cumsum() > lived.sum() - kept))
        if len(left) == len(self):
            return None
        self._rows = self._rows[:, torch.from_numpy(left)]
        self.slots, self.logged = (np.array(x)[left].tolist() for x in (self.slots, self.logged))
        self._cursor = 0
        return left

    def rewrite(self, rows: slice, inputs: list[Tensor]) -> None:
        """Replace the inputs of stored transitions, after the features have changed."""
        self._rows[:, rows, : sum(self._widths[:4])] = torch.cat([x.flatten(2) for x in inputs], -1)

    def due(self, held: Tensor, older: int) -> Segment:
        """Return the newest transitions, after the next `older` ones in a sweep from new to old."""
        if not len(self):
            raise ValueError("The agent has seen no transitions yet. Call learn, observe or fit first.")
        recent = max(len(self) - RECENT, 0)
        stop = self._cursor if 0 < self._cursor <= recent else recent
        self._cursor = max(stop - older, 0)
        return self.at(held, np.concatenate([np.arange(self._cursor, stop), np.arange(recent, len(self))]))

    def at(self, held: Tensor, rows: Array | None = None) -> Segment:
        """Return the transitions in increasing `rows`, or all of them uncopied, with weights to hold."""
        numbers = torch.as_tensor(np.arange(len(self)) if rows is None else rows)
        chosen = (
            self._rows[:, : len(self)]
            if rows is None
            else self._rows.index_select(1, numbers.to(held.device))
        )
        features, bases, next_features, next_bases, allowed, scalars = chosen.split(self._widths, dim=-1)
        head, reward, duration, continues, linked, next_option = scalars.mT.contiguous().unbind(1)
        return Segment(
            features,
            bases,
            next_features,
            next_bases.unflatten(-1, self._next_shape),
            allowed > 0 if self._masked else None,
            head.long(),
            reward,
            duration,
            continues,
            linked * (numbers.roll(-1) == numbers + 1).to(linked),
            next_option.long(),
            numbers,
            len(self),
            held,
        )

    def state_dict(self) -> State:
        """Return the rows and the place in the sweep."""
        places = {"slots": np.array(self.slots, int), "logged": np.array(self.logged, bool)}
        rest = {"goes_on": self._goes_on, "sweep": [self._cursor, self._masked]}
        return {"rows": self._rows[:, : len(self)]} | places | rest

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        self.slots, self.logged = state["slots"].tolist(), state["logged"].tolist()
        self._rows, self._goes_on = self._rows.new_tensor(state["rows"]), state["goes_on"].copy()
        self._cursor, self._masked = state["sweep"]
