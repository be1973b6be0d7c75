"""What the sources say in a state: how each would act, and what it thinks the actions are worth."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_vt.core.actions import ActionCodec
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.memory import Memories
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Array
from pyro_vt.models import Ensemble

ABSURD = 1e4
"""A value this many times further below the best than the best is from zero marks a forbidden action."""
MOST_OPTIONS = 8
"""Without Q-values, the maximum over actions is taken among those of the most trusted sources, so many."""
NEAR = 0.1
"""Box actions count as the same within this share of half their range."""


class Advice(NamedTuple):
    """The sources' answers. Every array starts with ``(runs, n)``.

    Attributes:
        outputs: Of each source's policy, ``(..., sources, width)``.
        actions: The allowed action that each likes best, packed.
        values: Of the state to each source, in its own units; zero to one that has none.
        allowed: What is allowed there, or None.
        inputs: The encoded observations.
        learned: The Q-values and the hidden features of the sources that have Q-values, or None.
        worths: Otherwise, among few sources, each one's value of each one's action, along the last axis.
    """

    outputs: Array
    actions: Array
    values: Array
    allowed: Array | None
    inputs: Tensor
    learned: tuple[Tensor, Tensor] | None
    worths: Array | None


def is_greedy(source: Source) -> bool:
    """Say whether a source acts on its Q-values, which can then be blended and corrected."""
    return source.q is not None and source.policy is None


def has_values(source: Source) -> bool:
    """Say whether a source can value a state."""
    return any(part is not None for part in (source.q, source.critic, source.value))


def alike(codec: ActionCodec, first: Array, second: Array, used: Array | None = None) -> Array:
    """Say which packed actions are the same, to within what an actuator or a log would round.

    That is a share of a Box's range, or of the part of it that some actions ``(n, size)`` have `used`.
    """
    if not codec.shape:
        return first == second
    reach = 1.0 if used is None else np.maximum(np.ptp(codec.encode(used), axis=0) / 2, NEAR**2)
    return (abs(codec.encode(first) - codec.encode(second)) / reach).max(-1) <= NEAR


class Advisers:
    """The sources of runs that advance together, which are of the same kinds in the same order.

    Attributes:
        greedy: Whether each source `is_greedy`.
        valued: Whether it `has_values`.
        critics: The positions of the other sources that can value an action.
        promising: Whether some have Q-values at the agent's discount, which then say what return to expect.
        ensemble: The architectures of the greedy ones, or None.
        weights: Theirs, end to end, by run.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup, self.spaces, self.codec = setup, setup.spaces, setup.spaces.action_codec
        self.memories = Memories(setup.sources, setup.spaces)
        first = setup.sources[0]
        self.greedy, self.valued = (np.array(list(map(test, first))) for test in (is_greedy, has_values))
        gammas = [first.gamma if x.gamma is None else x.gamma for x in first if is_greedy(x)]
        self.promising = None in gammas or setup.gamma in gammas
        self._others = np.flatnonzero(~self.greedy).tolist()
        self.critics = [position for position in self._others if first[position].critic or first[position].q]
        self.ensemble, self.weights = None, torch.zeros(0, device=setup.device)
        if self.greedy.any():
            self.ensemble = Ensemble(tuple(x.q for x in first if is_greedy(x)), "mean")
            each = [torch.cat([x.weights for x in own if is_greedy(x)]) for own in setup.sources]
            self.weights = torch.stack(each).to(setup.device)

    def ask(
        self,
        obs: Array,
        allowed: Array | None,
        hidden: Callable[[Tensor], tuple[Tensor, Tensor]] | None,
        known: Mapping[int, Array] | None = None,
    ) -> Advice:
        """Ask every source about packed `obs` ``(runs, n, size)``, changing nothing.

        Args:
            obs: The states.
            allowed: What is allowed in each, or None.
            hidden: Evaluates the `ensemble`.
            known: Outputs by position that are not to be asked for.
        """
        inputs = torch.as_tensor(self.spaces.encode(obs), device=self.setup.device)
        learned = None if hidden is None else hidden(inputs)
        limits = None if allowed is None else np.expand_dims(allowed, 2)
        if learned is not None and not self._others:
            outputs = learned[0].cpu().numpy()
        else:
            outputs = np.zeros((*obs.shape[:2], len(self.greedy), self.codec.width))
            if learned is not None:
                outputs[:, :, self.greedy] = learned[0].cpu().numpy()
            for position in self._others:
                outputs[:, :, position] = (
                    known[position] if known and position in known else self.outputs(position, obs)
                )
        actions, values = self.codec.choose(outputs, limits), np.zeros(outputs.shape[:3])
        if learned is not None:
            values = (outputs if limits is None else np.where(limits, outputs, -np.inf)).max(-1) * self.greedy
        elif len(self.greedy) <= MOST_OPTIONS:
            worths = np.stack([self.worth(position, obs, actions) for position in self._others], 2)
            return Advice(outputs, actions, worths.diagonal(0, 2, 3), allowed, inputs, None, worths)
        for position in self._others:
            values[..., position] = self.worth(position, obs, actions[:, :, position, None])[..., 0]
        return Advice(outputs, actions, values, allowed, inputs, learned, None)

    def outputs(self, position: int, obs: Array) -> Array:
        """Give one source's outputs for `obs` ``(runs, n, size)``."""
        if (0, position) in self.memories.of:
            return np.stack([self.memories.outputs(run, position, own) for run, own in enumerate(obs)])
        return self._by_run(position, lambda source, rows: source.actor.outputs(rows, self.spaces), obs)

    def rehearse(self, steps: Steps, memories: Memories) -> tuple[dict[int, Array], dict[int, Array]]:
        """Lead private controllers through transitions ``(runs, n)``. Give their outputs before and after."""
        shape = (2, *steps.reward.shape, self.codec.width)
        known = {position: np.zeros(shape) for _, position in memories.of}
        for (run, position), memory in memories.of.items():
            for row, over in enumerate(steps.terminated[run] | steps.truncated[run]):
                known[position][:, run, row] = (
                    memory.passed(steps.obs[run, row]),
                    memory.see(steps.next_obs[run, row]),
                )
                if over:
                    memory.reset()
        return {key: x[0] for key, x in known.items()}, {key: x[1] for key, x in known.items()}

    def worth(self, position: int, obs: Array, actions: Array) -> Array:
        """Give one source's values ``(runs, n, m)`` of `m` packed actions in each state."""
        count = actions.shape[2]
        if not self.valued[position]:
            return np.zeros(actions.shape[:3])
        if position not in self.critics:
            values = self._by_run(position, lambda source, rows: source.state_values(rows, self.spaces), obs)
            return values[..., None].repeat(count, -1)
        pairs = obs.repeat(count, 1), actions.reshape(len(obs), -1, *self.codec.shape)
        values = self._by_run(position, lambda source, x, a: source.q_values(x, self.spaces, a), *pairs)
        return values.reshape(actions.shape[:3])

    def _by_run(self, position: int, ask: Callable[..., Array], *arrays: Array) -> Array:
        """Ask each run's source about that run's rows, in one call if they all have the same source."""
        sources = [own[position] for own in self.setup.sources]
        if any(source is not sources[0] for source in sources):
            return np.stack([ask(*each) for each in zip(sources, *arrays, strict=True)])
        answers = ask(sources[0], *(x.reshape(-1, *x.shape[2:]) for x in arrays))
        return answers.reshape(*arrays[0].shape[:2], *answers.shape[1:])

    def taken(self, obs: Array, action: Array, advice: Advice) -> Array:
        """Give each source's value ``(runs, n, sources)`` of the action taken."""
        if advice.worths is not None:
            same = (advice.actions == action[:, :, None]).reshape(*advice.values.shape, -1).all(-1)
            if same.any(-1).all():
                return np.take_along_axis(advice.worths, same.argmax(-1)[..., None, None], -1)[..., 0]
        values = advice.values.copy()
        if advice.learned is not None:
            own = np.take_along_axis(advice.outputs, action[..., None, None], -1)[..., 0]
            values = np.where(self.greedy, own, values)
        for position in self.critics:
            if not np.array_equal(advice.actions[:, :, position], action):
                values[..., position] = self.worth(position, obs, action[:, :, None])[..., 0]
        return values

    def possible(self, advice: Advice) -> Array:
        """Flag the Discrete actions that neither a mask nor a source's own values forbid, by source."""
        best = advice.outputs.max(-1, keepdims=True)
        possible = best - advice.outputs <= ABSURD * (abs(best) + abs(best).mean((1, 2), keepdims=True) + 1)
        return possible if advice.allowed is None else possible & advice.allowed[:, :, None]

    def agreement(self, advice: Advice, weights: Array) -> Array:
        """Compare the sources' preferences, as cosines averaged over states with `weights` ``(runs, n)``.

        Returns:
            Shape ``(runs, sources + 1, sources + 1)``. The last row is for no source, and agrees with none.
        """
        weights = np.sqrt(weights / weights.sum(1, keepdims=True))[..., None, None]
        preferences = self.codec.encode(advice.actions).astype(float)
        if advice.learned is None:
            preferences -= (preferences * weights**2).sum(1, keepdims=True).mean(2, keepdims=True)
        else:
            possible = self.possible(advice)
            preferences = np.where(self.greedy[:, None], advice.outputs, preferences) * possible
            # Below float32's resolution, a preference is rounding error.
            rounding = 1e-5 * abs(preferences).max(-1, keepdims=True) + 1e-30
            preferences -= possible * (preferences.sum(-1) / possible.sum(-1))[..., None]
            preferences /= np.linalg.norm(preferences, axis=-1, keepdims=True) + rounding
        flat = (preferences * weights).transpose(0, 2, 1, 3).reshape(len(weights), len(self.greedy), -1)
        if advice.learned is None:
            flat /= np.linalg.norm(flat, axis=-1, keepdims=True) + 1e-12
        cosines = np.pad(np.nan_to_num(flat @ flat.transpose(0, 2, 1)), [(0, 0), (0, 1), (0, 1)])
        return np.where(np.eye(len(self.greedy) + 1), 1, cosines)
