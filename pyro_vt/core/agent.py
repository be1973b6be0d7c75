"""What every kind of agent does: one run of a learner, with no ``runs`` axis in sight."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import gymnasium as gym
import numpy as np

from pyro_vt.core import display
from pyro_vt.core.environments import as_steps, checked_outcome
from pyro_vt.core.history import History
from pyro_vt.core.identity import (
    Experience,
    checksums,
    constant_part,
    task_difference,
    task_of,
    with_code,
    without_code,
)
from pyro_vt.core.interrupts import Held, Turns
from pyro_vt.core.learner import DEFAULT_GAMMA, BatchLearner, Follower, Setup, Steps
from pyro_vt.core.loop import LONGEST_EVALUATION, Loop, evaluate
from pyro_vt.core.method import Method, Table
from pyro_vt.core.monitor import Board, goes_on, reports
from pyro_vt.core.seeds import Seed
from pyro_vt.core.settings import whole
from pyro_vt.core.spaces import Array, Spaces, layout
from pyro_vt.core.storage import (
    Checkpoint,
    PathLike,
    State,
    WouldLoseError,
    copied,
    digest,
    kind_of,
    load_state,
    reading,
    save_state,
)

if TYPE_CHECKING:
    import pandas as pd

Callback = Callable[[dict[str, float]], bool | None]

logger = logging.getLogger(__name__)


class Log(Protocol):
    """What `fit` takes, such as `vt.Transitions`."""

    def steps(self, spaces: Spaces) -> Steps:
        """Check the rows against the spaces, and return them."""
        ...


class BaseAgent:
    """Acting, learning, evaluating and storage, for every kind of agent.

    Subclasses keep this constructor's keywords, which `load` uses. Calls from several threads take turns.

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
    methods: ClassVar[Table]

    def __init__(
        self,
        env: gym.Env[Any, Any] | Spaces,
        sources: Any = None,
        *,
        method: str | type,
        seed: int | None = None,
        gamma: float = DEFAULT_GAMMA,
        device: str = "cpu",
        **settings: Any,
    ) -> None:
        self.spaces = Spaces.of(env)
        self.sources = sources
        self.method = method
        self.seed = int(np.random.default_rng().integers(2**32)) if seed is None else whole(seed, "seed", 0)
        self.gamma = gamma
        self._seed_given = seed is not None
        self._envs = [] if isinstance(env, Spaces) else [env]
        self._task = None if isinstance(env, Spaces) else task_of(env)
        setup = Setup(self.spaces, [Seed(self.seed)], [sources], gamma, self._envs, device)
        self.learner: BatchLearner = Method.named(method, self.methods).build(setup, settings)
        self._loop = Loop(self.learner, getattr(method, "__name__", str(method)))
        self._loop.experience = self._experience = Experience(self.spaces)
        self._turns, self._learning = Turns(), False
        self._origin: Path | None = None  # The file that it was loaded from.
        self._paid = np.zeros(
            0, np.uint32
        )  # Checksums of a checkpoint's steps that no call has asked for yet.
        self._fitted: list[Log] = []  # Logs that a checkpoint with later steps may turn out to lack.

    @property
    def env(self) -> gym.Env[Any, Any] | None:
        """The environment that `learn` steps. Another with the same spaces can be assigned."""
        return self._envs[0] if self._envs else None

    @env.setter
    def env(self, env: gym.Env[Any, Any] | Spaces | None) -> None:
        with self._changing("Changing the environment"):
            if env is not None:
                self.spaces.require_match(Spaces.of(env), "the environment")
            self._envs[:] = [] if env is None or isinstance(env, Spaces) else [env]
            self._task = task_of(self._envs[0]) if self._envs else self._task
            self._loop.environments.restore_statistics()

    def _or_bounds(self, allowed: Any) -> Any:
        """Keep to the bounds of an environment that was assigned, where nothing else is said."""
        if allowed is not None or self.env is None:
            return allowed
        return self.spaces.action_codec.bounds_of(self.env.action_space)

    @contextmanager
    def _changing(self, what: str) -> Iterator[None]:
        """Wait for the agent's turn, and keep Ctrl-C waiting until the change is whole."""
        with self._turns, Held():
            self._require_idle(what)
            yield

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Wait for the agent's turn, to call its learner without changing it."""
        with self._turns, self.learner.context():
            yield

    def _require_idle(self, what: str) -> None:
        if self._learning:
            raise ValueError(
                f"{what} from a callback or another thread would disturb the episode that learn is in."
            )

    @property
    def history(self) -> History:
        """Everything that the agent has lived through. It grows as the agent goes on."""
        return self._loop.history

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting of the method, defaults included."""
        return dict(self.learner.settings)

    def act(self, obs: Any, allowed: Any = None) -> Any:
        """Choose an action, exploring as the method does.

        Args:
            obs: One observation.
            allowed: A 0 or 1 for each Discrete action, or for each choice of each MultiDiscrete entry.
                For a Box, a pair ``(low, high)`` that narrows it for this step.
        """
        codec = self.spaces.action_codec
        packed, limits = self.spaces.pack(obs), codec.limit(self._or_bounds(allowed))
        with self._changing("Calling act"), self.learner.context():
            self._arrive(packed)
            environments = self._loop.environments
            if limits is not None or environments.allowed[0] is not None:
                environments.forget()  # So that `learn` never takes these limits for the environment's.
            environments.allowed[0] = limits
            return codec.unpack(self.learner.act(packed[None], None if limits is None else limits[None])[0])

    def observe(
        self,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        duration: float = 1.0,
        next_allowed: Any = None,
    ) -> None:
        """Learn from one transition. A faulty one is refused and changes nothing.

        Args:
            obs: Where the step began. If the last step ended elsewhere, nothing joins the two, but
                controllers and the trial carry on: only `terminated` or `truncated` ends those.
            action: The action really applied, which need not be the one that `act` chose.
            reward: What it paid.
            next_obs: Where the step ended.
            terminated: The task is over, so nothing more can be earned.
            truncated: The episode was cut short, although the task could have gone on.
            duration: How long the action took, for the average-reward methods.
            next_allowed: The actions allowed in `next_obs`, as `act` takes them.
        """
        try:
            packed, taken = self.spaces.pack(obs), self.spaces.action_codec.pack(action)
            outcome = checked_outcome(
                self.spaces, reward, next_obs, terminated, truncated, duration, next_allowed
            )
        except ValueError as error:
            raise ValueError(f"At step {self.history.steps + 1}: {error}") from None
        with self._changing("Calling observe"):
            environments = self._loop.environments
            allowed = None if (limits := environments.allowed[0]) is None else limits[None]
            steps = as_steps(self.spaces, packed[None], allowed, taken[None], [outcome])
            held, self._paid = self._paid[:1], self._paid[1:]
            if len(held) and held == checksums(steps):
                return
            self._arrive(packed)
            environments.forget()
            self._loop.observe(steps)
            environments.follow(0, outcome)

    def _arrive(self, packed: Array) -> None:
        """Start a new episode if `packed` is not where the last transition ended."""
        expected = self._loop.environments.obs[0]
        if expected is None or not np.array_equal(np.float32(expected), np.float32(packed)):
            self._loop.interrupt(0)

    def fit(self, log: Log) -> None:
        """Learn from what another controller did. A faulty log is refused and changes nothing.

        Rows that the agent already holds are passed over, so a log that has grown can be given again.
        Logged transitions are not the agent's own steps, so `history` does not count them.
        """
        if not hasattr(log, "steps"):
            raise TypeError(
                f"fit takes what vt.Transitions.from_frame or from_file returns, got a {type(log).__name__}."
            )
        steps = log.steps(self.spaces)
        with self._changing("Calling fit"):
            self._fit(steps)
            self._fitted += [log] * (self.env is not None)

    def _fit(self, log: Steps) -> None:
        sums = checksums(log)
        unseen = self._experience.unseen(sums)
        if not unseen.all():
            logger.warning("Passing over %d rows of the log, which the agent already holds.", (~unseen).sum())
            log = log._replace(truncated=log.truncated | ~np.roll(unseen, -1)).take(unseen)
        if unseen.any():
            with self.learner.context():
                self.learner.fit(log)
            self._experience.add_log(sums)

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
                this agent with more experience, the agent goes on from there, and its steps count toward
                `steps`. So a script that was stopped continues when it is run again.
            checkpoint_every: Steps between checkpoints. By default they are 30 seconds apart.
        """
        steps = whole(steps, "steps", 0)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be one function of a dictionary, got {callback!r:.80}.")
        if checkpoint is None and checkpoint_every is not None:
            raise ValueError("checkpoint_every needs a file: pass checkpoint=path too.")
        file = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_every)
        with self._turns, Held(termination=file is not None) as signals, ExitStack() as stack:
            self._require_idle("Calling learn")
            if self.env is None:
                raise ValueError(
                    "This agent has no environment. Drive it with act and observe, or set agent.env."
                )
            if file is not None:
                self._catch_up_with(file.path)
                self.save(file.path)  # A path that cannot be written is found before any step is paid for.
            self._fitted = []
            steps, self._paid = max(steps - len(self._paid), 0), self._paid[steps:]
            watchers = [] if callback is None else [callback]
            if tensorboard is not None:
                watchers.insert(0, stack.enter_context(closing(Board(tensorboard, self.history.steps))))

            def watch(last: Steps) -> bool:
                if file is not None and file.due(self.history.steps):
                    self._keep_up(file.path)
                report = reports(self._loop, last)[0] if watchers else {}
                going = all(goes_on(watcher(report)) for watcher in watchers)
                self._turns.give_way()
                signals.deliver()
                return going

            self._learning = True
            try:
                self._loop.run(steps, watch)
            finally:
                self._learning = False
                if file is not None and not self._loop.torn:
                    self._keep_up(file.path)
        return self.history

    def _catch_up_with(self, path: Path) -> None:
        """Become the agent in a checkpoint, if that is this one with more experience. Refuse another's."""
        if not path.exists() or (path.is_file() and not path.stat().st_size):
            return
        own, theirs = self._description(), self._experience_in(path)
        state = load_state(path, self.kind, list(own))
        with reading(path, self.kind):
            ahead = not self._experience.holds(theirs)
            defaults = type(self.learner.settings).model_construct()  # For settings newer than the file.
            state["settings"] = without_code(dict(defaults)) | state["settings"]
            free = (
                {"environment", "seed"}
                if not self._seed_given and not self.history.steps
                else {"environment"}
            )
            differing = [
                name for name in own if name not in free and digest(state[name]) != digest(own[name])
            ]
            # An agent may take its experience to another environment, but must not adopt another task's.
            differing += filter(None, [task_difference(state["environment"], self._task)] * ahead)
        if differing:
            raise ValueError(
                f"{path} holds another agent (differing in {', '.join(differing)}). Choose another "
                "checkpoint, or to go on from that one all the same, open it with load."
            )
        if not ahead:
            return
        state, logs = load_state(path, self.kind), [log.steps(self.spaces) for log in self._fitted]
        theirs, refitted = (Experience.from_state(state["experience"], self.spaces) for _ in range(2))
        refitted.logs += map(checksums, logs)
        if not refitted.holds(self._experience):
            raise ValueError(
                f"{path} and this agent each hold experience that the other lacks. Choose another."
            )
        with reading(path, self.kind):
            setup = replace(self.learner.setup, seeds=[Seed(state["seed"])])
            learner = Method.named(self.method, self.methods).create(setup, self.learner.settings)
            loop = Loop(learner, self.history.method, self.history.window)
            loop.load_state_dict(state["loop"])
        self._paid = np.append(self._paid, theirs.lived[self.history.steps :])
        self.seed, self.learner, self._loop = state["seed"], learner, loop
        self._loop.experience = self._experience = theirs
        logger.warning("Continuing from step %d, which %s holds.", self.history.steps, path)
        loop.environments.restore_statistics()
        for log in logs:
            if theirs.unseen(checksums(log)).any():
                self._fit(log)

    def _keep_up(self, path: Path) -> None:
        """Save to a checkpoint, unless another writer has put all this experience and more there."""
        try:
            self.save(path)
        except WouldLoseError:
            if kind_of(path) != self.kind or not self._experience_in(path).holds(self._experience):
                raise

    def predict(self, obs: Any, allowed: Any = None) -> Any:
        """Return the deployed policy's action, or an array of them for observations with leading axes."""
        packed, codec = self.spaces.pack_many(obs), self.spaces.action_codec
        leading, limits = packed.shape[:-1], None
        if (allowed := self._or_bounds(allowed)) is not None:
            limits = np.broadcast_to(codec.limits(allowed), leading + codec.unlimited.shape)
            limits = limits.reshape(1, -1, *codec.unlimited.shape).copy()
        with self._turns, self.learner.context():
            actions = self.learner.greedy(packed.reshape(1, -1, self.spaces.size), limits)
        return codec.unpack(actions.reshape(leading + codec.shape))

    def policy(self) -> Controller:
        """Return the deployed policy with a memory of its own, for a loop of yours. It learns nothing."""
        with self._asking():
            return Controller(self.learner.policy(), self.spaces, self._asking)

    def evaluate(
        self, env: gym.Env[Any, Any], episodes: int = 10, *, max_steps: int = LONGEST_EVALUATION
    ) -> pd.DataFrame:
        """Run the deployed policy on another environment, one row per episode. The agent is unchanged."""
        self.spaces.require_match(Spaces.of(env), "the evaluation environment")
        episodes, max_steps = whole(episodes, "episodes"), whole(max_steps, "max_steps")
        with self._turns:
            environments = self._loop.environments
            if self._learning:
                environments.pause()
            if self.env is not None and env.unwrapped is self.env.unwrapped:
                self._require_idle("Evaluating on the agent's own environment")
                environments.forget()
            options = {"label": self.history.method, "statistics": environments.statistics}
            return evaluate(self.learner, [env], episodes, max_steps=max_steps, **options)  # type: ignore[arg-type]

    def _description(self) -> State:
        """Describe what the agent was built from, in arrays and JSON values."""
        if self._task is not None and self.env is not None:
            self._task = constant_part(self._task, self.env)
        return {
            "method": without_code(self.method),
            "seed": self.seed,
            "gamma": self.gamma,
            "spaces": self.spaces.state_dict(),
            "settings": without_code(self.settings),
            "sources": None if self.sources is None else self.sources.state_dict(),
            "environment": self._task,
        }

    def _state(self) -> State:
        if self._learning:
            self._loop.environments.pause()
        with self.learner.context():
            loop = self._loop.state_dict()
        return self._description() | {"experience": self._experience.state_dict(), "loop": loop}

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the whole agent to one file, atomically.

        Args:
            path: The file.
            overwrite: Replace it even if it holds experience that this agent lacks, or anything else than
                an agent for this task.
        """
        with self._turns, Held():
            save_state(path, self.kind, self._state(), None if overwrite else lambda: self._loss_of(path))

    def _experience_in(self, path: PathLike) -> Experience:
        state = load_state(path, self.kind, ["experience"])
        with reading(path, self.kind):
            return Experience.from_state(state["experience"], self.spaces)

    def _loss_of(self, path: PathLike) -> str | None:
        """Say what would be lost by replacing the agent in a file, if anything."""
        theirs, state = self._experience_in(path), load_state(path, self.kind, ["spaces", "environment"])
        if not self._experience.holds(theirs):
            return (
                f"holds experience that this agent lacks ({len(theirs.lived):,} steps and "
                f"{sum(map(len, theirs.logs)):,} logged rows; load continues from them)"
            )
        inherited = len(theirs.lived) or theirs.logs or Path(path).resolve() == self._origin
        other_task = not inherited and task_difference(state["environment"], self._task)
        if other_task or layout(state["spaces"]) != layout(self.spaces.state_dict()):
            return "holds an agent for another task"
        return None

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
                Actions keep within its bounds.
            device: Where tensors live. On another kind of device the agent makes other draws.
            **code: Any code of yours that the agent was built from, under the same keywords, and its
                sources' as ``policies=`` and ``modules=``.
        """
        state = load_state(path, cls.kind)
        with reading(path, cls.kind):
            sources = None if state["sources"] is None else cls._load_sources(state["sources"], code)
            settings = with_code({"method": state["method"], **state["settings"]}, code)
            agent = cls._restored(state, sources, settings | {"device": device})
        agent.env, agent._origin = env, Path(path).resolve()
        return agent

    @classmethod
    def _restored(cls, state: State, sources: Any, keywords: Mapping[str, Any]) -> Self:
        # Features are scaled by the saved bounds, whatever those of a new environment are.
        spaces = Spaces.from_state(state["spaces"])
        agent = cls(spaces, sources, seed=state["seed"], gamma=state["gamma"], **keywords)
        agent._loop.load_state_dict(state["loop"])
        agent._loop.experience = agent._experience = Experience.from_state(state["experience"], spaces)
        agent._task = state["environment"]
        return agent

    @classmethod
    def _load_sources(cls, state: Mapping[str, Any], code: dict[str, Any]) -> Any:
        """Rebuild the sources, taking out of `code` whatever they need."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy the agent as `save` would store it, with its code and environment beside that."""
        with self._turns:
            keywords = {**self.settings, "method": self.method, "device": self.learner.setup.device}
            state = copied(self._state() | {"sources": None})
            rest = {
                name: copy.copy(vars(self)[name])
                for name in ("_envs", "_paid", "_fitted", "_origin", "_seed_given")
            }
        return self._restored, (state, self.sources, keywords), rest

    def __setstate__(self, state: State) -> None:
        self._envs[:] = state.pop("_envs")  # The learner shares this list.
        vars(self).update(state)

    def _facts(self) -> dict[str, object]:
        """List what a notebook shows of the agent."""
        return {"Task": getattr(getattr(self.env, "spec", None), "id", self.spaces)} | self.history.progress()

    def _repr_html_(self) -> str:
        settings = {"seed": self.seed, "gamma": self.gamma} | self.settings
        folded = display.facts({name: display.short(value) for name, value in settings.items()})
        return display.card(
            f"{type(self).__name__}: {self.history.method}",
            display.facts(self._facts()),
            f"<details><summary>Settings</summary>{folded}</details>",
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(method={self.method!r}, seed={self.seed}, steps={self.history.steps})"


class Controller:
    """A deployed policy. Call it with each observation in turn, and apply what it returns."""

    def __init__(self, follower: Follower, spaces: Spaces, context: Callable[[], Any]) -> None:
        self._follower, self._spaces, self._context, self._starting = follower, spaces, context, True

    def __call__(self, obs: Any, allowed: Any = None) -> Any:
        """Return the next action. `allowed` is as for `act`."""
        packed, limits = self._spaces.pack(obs), self._spaces.action_codec.limit(allowed)
        with self._context():
            actions = self._follower(
                packed[None], None if limits is None else limits[None], np.array([self._starting])
            )
        self._starting = False
        return self._spaces.action_codec.unpack(actions[0])

    def reset(self) -> None:
        """Forget what came before, at the start of a new episode."""
        self._starting = True
