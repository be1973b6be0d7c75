"""One run of any learner, with no ``runs`` axis in sight."""

import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from pyro_vt.agents.code import with_code, without_code
from pyro_vt.agents.methods import Method
from pyro_vt.core.history import History
from pyro_vt.core.learner import BatchLearner, Setup, Steps
from pyro_vt.core.loop import LONGEST_EVALUATION, Loop, evaluate
from pyro_vt.core.monitor import Board, goes_on, reports
from pyro_vt.core.seeds import Seed
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import PathLike, State, load_state, save_state
from pyro_vt.core.world import checked_step, stack_steps

if TYPE_CHECKING:
    import pandas as pd

    from pyro_vt.logs.transitions import Transitions

Callback = Callable[[dict[str, float]], bool | None]


class BaseAgent:
    """Acting, learning, evaluating and storage, for every kind of agent.

    Subclasses keep this constructor's keywords, which `load` uses.

    Args:
        env: The target task, or only its `Spaces` when the loop is not ours.
        sources: Solved tasks to transfer from.
        method: A name from the table of methods, or a `Learner` class or its ``module:name``.
        seed: Fixes the agent's draws and every reset of `env`. By default a fresh one is drawn.
        gamma: The discount.
        device: Where tensors live.
        **settings: Any setting of the method.
    """

    kind: ClassVar[str] = "agent"

    def __init__(
        self,
        env: gym.Env[Any, Any] | Spaces,
        sources: Any = None,
        *,
        method: str | type,
        seed: int | None = None,
        gamma: float = 0.99,
        device: str = "cpu",
        **settings: Any,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must lie between 0 and 1, got {gamma}.")
        self.spaces = Spaces.of(env)
        self.env = None if isinstance(env, Spaces) else env
        self.sources = sources
        self.method = method
        self.seed = int(np.random.default_rng().integers(2**32)) if seed is None else operator.index(seed)
        self.gamma = gamma
        envs = [] if self.env is None else [self.env]
        setup = Setup(self.spaces, [Seed(self.seed)], [sources], gamma, envs, device)
        self.learner: BatchLearner = Method.named(method).build(setup, settings)
        self._loop = Loop(self.learner, getattr(method, "__name__", str(method)))
        self._learning = False

    @property
    def history(self) -> History:
        """Everything that the agent has lived through. It grows as the agent goes on."""
        return self._loop.history

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting of the method, defaults included."""
        return dict(self.learner.settings)

    def act(self, obs: Any, allowed: ArrayLike | None = None) -> int:
        """Choose an action, exploring as the method does. `allowed` has a 0 or 1 for each action."""
        packed = self.spaces.pack(obs)
        mask = None if allowed is None else self.spaces.mask(allowed)[None]
        self._arrive(packed)
        return int(self.learner.act(packed[None], mask)[0]) + self.spaces.first_action

    def observe(
        self,
        obs: Any,
        action: int,
        reward: float,
        next_obs: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        duration: float = 1.0,
        next_allowed: ArrayLike | None = None,
    ) -> None:
        """Learn from one transition. A faulty one is refused and changes nothing.

        Args:
            obs: Where the step began. If the last step ended elsewhere, a new episode starts here.
            action: The action really applied, which need not be the one that `act` chose.
            reward: What it paid.
            next_obs: Where the step ended.
            terminated: The task is over, so nothing more can be earned.
            truncated: The episode was cut short, although the task could have gone on.
            duration: How long the action took, for the average-reward methods.
            next_allowed: The mask of actions allowed in `next_obs`.
        """
        try:
            packed, index = self.spaces.pack(obs), self.spaces.action_index(action)
            outcome = checked_step(
                self.spaces, reward, next_obs, terminated, truncated, duration, next_allowed
            )
        except ValueError as error:
            raise ValueError(f"At step {self.history.steps + 1}: {error}") from None
        self._arrive(packed)
        self._loop.observe(stack_steps(self.spaces, packed[None], np.array([index]), [outcome]))
        self._loop.world.follow(0, outcome)

    def _arrive(self, packed: Array) -> None:
        """Start a new episode if `packed` is not where the last transition ended."""
        expected = self._loop.world.obs[0]
        if expected is None or not np.array_equal(np.float32(expected), np.float32(packed)):
            self._loop.interrupt(0)

    def fit(self, log: "Transitions") -> None:
        """Learn from what another controller did. A faulty log is refused and changes nothing.

        Logged transitions are not the agent's own steps, so `history` does not count them.
        """
        if not hasattr(log, "steps"):
            raise TypeError(f"fit takes vt.Transitions.from_frame(...), got a {type(log).__name__}.")
        self.learner.fit(log.steps(self.spaces))

    def learn(
        self, steps: int, *, callback: Callback | None = None, tensorboard: PathLike | None = None
    ) -> History:
        """Take `steps` steps in the environment. A second call continues from the first.

        Args:
            steps: How many.
            callback: Called after each step with ``step``, ``reward`` and the learner's metrics, and
                at an episode's end also ``length``, ``return`` and ``discounted_return``.
                Returning False stops learning.
            tensorboard: A folder to log the same numbers to. It needs the ``tensorboard`` extra.
        """
        if self.env is None:
            raise ValueError("This agent has no environment. Drive it with act and observe, or give it one.")
        if operator.index(steps) < 0:
            raise ValueError(f"steps must not be negative, got {steps}.")
        with ExitStack() as stack:
            watchers = [] if callback is None else [callback]
            if tensorboard is not None:
                watchers.insert(0, stack.enter_context(closing(Board(tensorboard, self.history.steps))))

            def watch(last: Steps) -> bool:
                (report,) = reports(self._loop, last)
                return all(goes_on(watcher(report)) for watcher in watchers)

            self._learning = True
            stack.callback(setattr, self, "_learning", False)
            self._loop.run(steps, watch if watchers else None)
        return self.history

    def predict(self, obs: Any, allowed: ArrayLike | None = None) -> Any:
        """Return the greedy action, or an array of them for observations with leading axes."""
        packed = self.spaces.pack_many(obs)
        leading = packed.shape[:-1]
        mask = None
        if allowed is not None:
            mask = np.broadcast_to(self.spaces.mask(allowed), (*leading, self.spaces.actions))
            mask = mask.reshape(1, -1, self.spaces.actions).copy()
        actions = self.learner.greedy(packed.reshape(1, -1, self.spaces.size), mask).reshape(leading)
        return (actions if leading else int(actions)) + self.spaces.first_action

    def evaluate(
        self, env: gym.Env[Any, Any], episodes: int = 10, *, max_steps: int = LONGEST_EVALUATION
    ) -> "pd.DataFrame":
        """Run the greedy policy on another environment, one row per episode. The agent is unchanged."""
        self.spaces.require_match(Spaces.of(env), "the evaluation environment")
        return evaluate(self.learner, [env], episodes, label=self.history.method, max_steps=max_steps)

    def save(self, path: PathLike) -> None:
        """Write the whole agent to one file, atomically."""
        if self._learning:
            self._loop.world.pause()
        state = {
            "method": without_code(self.method),
            "seed": self.seed,
            "gamma": self.gamma,
            "spaces": self.spaces.state_dict(),
            "settings": without_code(self.settings),
            "sources": None if self.sources is None else self._sources_state(),
            "loop": self._loop.state_dict(),
        }
        save_state(path, self.kind, state)

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: gym.Env[Any, Any] | Spaces | None = None,
        *,
        device: str = "cpu",
        **code: Any,
    ) -> Self:
        """Read an agent that continues exactly where the saved one stood.

        Args:
            path: A file from `save`.
            env: The environment to go on in; not needed for `act` and `observe`. An episode in
                progress continues if `env` still stands where it did. Otherwise `env` is reset.
            device: Where tensors live.
            **code: Any code of yours that the agent was built from, under the same keywords.
        """
        state = load_state(path, cls.kind)
        spaces = Spaces.from_state(state["spaces"])
        if env is not None:
            spaces.require_match(Spaces.of(env), "the environment")
        sources = None if state["sources"] is None else cls._load_sources(state["sources"], code)
        identity = {name: state[name] for name in ("seed", "gamma")}
        settings = with_code({"method": state["method"], **state["settings"]}, code)
        agent = cls(spaces if env is None else env, sources=sources, device=device, **identity, **settings)
        agent._loop.load_state_dict(state["loop"])
        return agent

    def _sources_state(self) -> State:
        return self.sources.state_dict()

    @classmethod
    def _load_sources(cls, state: Mapping[str, Any], code: dict[str, Any]) -> Any:
        """Rebuild the sources, taking out of `code` whatever they need."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from pyro_vt.inspection.displays import agent_html

        return agent_html(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(method={self.method!r}, seed={self.seed}, steps={self.history.steps})"
