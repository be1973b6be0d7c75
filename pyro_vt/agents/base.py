"""One run of any learner, with no ``runs`` axis in sight."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, ClassVar, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from pyro_vt.agents.checkpoint import Checkpoint
from pyro_vt.agents.code import with_code
from pyro_vt.agents.identity import identity, later_loop
from pyro_vt.agents.methods import Method
from pyro_vt.core.history import History
from pyro_vt.core.learner import BatchLearner, Setup, Steps
from pyro_vt.core.loop import LONGEST_EVALUATION, Loop, evaluate
from pyro_vt.core.monitor import Board, goes_on, reports
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import whole
from pyro_vt.core.signals import Held
from pyro_vt.core.spaces import Array, Spaces
from pyro_vt.core.storage import PathLike, load_state, reading, save_state
from pyro_vt.core.world import checked_step, require_choice, stack_steps

if TYPE_CHECKING:
    import pandas as pd

    from pyro_vt.logs.transitions import Transitions

Callback = Callable[[dict[str, float]], bool | None]

logger = logging.getLogger(__name__)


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
        self.sources = sources
        self.method = method
        self.seed = int(np.random.default_rng().integers(2**32)) if seed is None else whole(seed, "seed", 0)
        self.gamma = gamma
        self._seed_given = seed is not None
        self._envs = [] if isinstance(env, Spaces) else [env]
        setup = Setup(self.spaces, [Seed(self.seed)], [sources], gamma, self._envs, device)
        self.learner: BatchLearner = Method.named(method).build(setup, settings)
        self._loop = Loop(self.learner, getattr(method, "__name__", str(method)))
        self._learning = False
        self._paid = 0  # Steps that a checkpoint brought along, and that no call has asked for yet.

    @property
    def env(self) -> gym.Env[Any, Any] | None:
        """The environment that `learn` steps. Another with the same spaces can be assigned."""
        return self._envs[0] if self._envs else None

    @env.setter
    def env(self, env: gym.Env[Any, Any] | Spaces | None) -> None:
        self._require_idle("Changing the environment")
        if env is not None:
            self.spaces.require_match(Spaces.of(env), "the environment")
        self._envs[:] = [] if env is None or isinstance(env, Spaces) else [env]

    def _require_idle(self, what: str) -> None:
        if self._learning:
            raise ValueError(f"{what} from a callback would disturb the episode that learn is in.")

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
        self._require_idle("Calling act")
        with Held(), self.learner.threads():
            self._arrive(packed)
            action = int(self.learner.act(packed[None], mask)[0])
        require_choice(action)
        return action + self.spaces.first_action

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
        self._require_idle("Calling observe")
        with Held():
            self._arrive(packed)
            self._loop.world.forget()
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
            raise TypeError(
                f"fit takes what vt.Transitions.from_frame or from_file returns, got a {type(log).__name__}."
            )
        self._require_idle("Calling fit")
        steps = log.steps(self.spaces)
        with Held(), self.learner.threads():
            self.learner.fit(steps)

    def learn(
        self,
        steps: int,
        *,
        callback: Callback | None = None,
        tensorboard: PathLike | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: int | None = None,
    ) -> History:
        """Take `steps` steps in the environment. A second call continues from the first.

        Ctrl-C lets the step in progress finish and be learned from. A second Ctrl-C does not wait.

        Args:
            steps: How many.
            callback: Called after each step with ``step``, ``reward`` and the learner's metrics, and
                at an episode's end also ``length``, ``return`` and ``discounted_return``.
                Returning False stops learning.
            tensorboard: A folder to log the same numbers to. It needs the ``tensorboard`` extra.
            checkpoint: A file to `save` to at the start, on the way, and however the call ends. If it holds
                this agent at a later step, the agent goes on from there, and those steps count toward
                `steps`. So a script that was stopped continues when it is run again.
            checkpoint_every: Steps between checkpoints. By default they are 30 seconds apart.
        """
        self._require_idle("Calling learn")
        if self.env is None:
            raise ValueError(
                "This agent has no environment. Drive it with act and observe, or set agent.env."
            )
        steps = whole(steps, "steps", 0)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be one function of a dictionary, got {callback!r:.80}.")
        if checkpoint is None and checkpoint_every is not None:
            raise ValueError("checkpoint_every needs a file: pass checkpoint=path too.")
        file = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_every)
        if file is not None:
            any_seed = not self._seed_given and not self.history.steps
            if (later := later_loop(self, file.path, any_seed=any_seed)) is not None:
                self._paid += later.history.steps - self.history.steps
                self.seed, self.learner, self._loop = later.learner.setup.seeds[0].seed, later.learner, later
                logger.warning("Continuing from step %d, which %s holds.", self.history.steps, file.path)
            steps, self._paid = max(steps - self._paid, 0), max(self._paid - steps, 0)
            self.save(file.path)  # A path that cannot be written is found before any step is paid for.
        with Held(termination=file is not None) as signals, ExitStack() as stack:
            watchers = [] if callback is None else [callback]
            if tensorboard is not None:
                watchers.insert(0, stack.enter_context(closing(Board(tensorboard, self.history.steps))))

            def watch(last: Steps) -> bool:
                if file is not None and file.due(self.history.steps):
                    self.save(file.path)
                report = reports(self._loop, last)[0] if watchers else {}
                going = all(goes_on(watcher(report)) for watcher in watchers)
                signals.deliver()
                return going

            self._learning = True
            try:
                self._loop.run(steps, watch)
            finally:
                self._learning = False
                if file is not None and not self._loop.torn:
                    self.save(file.path)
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
        require_choice(actions)
        return (actions if leading else int(actions)) + self.spaces.first_action

    def evaluate(
        self, env: gym.Env[Any, Any], episodes: int = 10, *, max_steps: int = LONGEST_EVALUATION
    ) -> "pd.DataFrame":
        """Run the greedy policy on another environment, one row per episode. The agent is unchanged."""
        self.spaces.require_match(Spaces.of(env), "the evaluation environment")
        episodes, max_steps = whole(episodes, "episodes"), whole(max_steps, "max_steps")
        if self.env is not None and env.unwrapped is self.env.unwrapped:
            self._require_idle("Evaluating on the agent's own environment")
            self._loop.world.forget()
        return evaluate(self.learner, [env], episodes, label=self.history.method, max_steps=max_steps)

    def save(self, path: PathLike) -> None:
        """Write the whole agent to one file, atomically."""
        if self._learning:
            self._loop.world.pause()
        with Held():
            save_state(path, self.kind, identity(self) | {"loop": self._loop.state_dict()})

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
        with reading(path, cls.kind):
            sources = None if state["sources"] is None else cls._load_sources(state["sources"], code)
            settings = with_code({"method": state["method"], **state["settings"]}, code)
            # Features are scaled by the saved bounds, whatever those of `env` are.
            spaces = Spaces.from_state(state["spaces"])
            agent = cls(spaces, sources, seed=state["seed"], gamma=state["gamma"], device=device, **settings)
            agent._loop.load_state_dict(state["loop"])
        agent.env = env
        return agent

    @classmethod
    def _load_sources(cls, state: Mapping[str, Any], code: dict[str, Any]) -> Any:
        """Rebuild the sources, taking out of `code` whatever they need."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from pyro_vt.inspection.displays import agent_html

        return agent_html(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(method={self.method!r}, seed={self.seed}, steps={self.history.steps})"
