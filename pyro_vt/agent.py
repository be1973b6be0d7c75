"""The agent that users hold."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from torch import nn

from pyro_vt.algorithms.fvt import FVTLearner
from pyro_vt.algorithms.methods import METHODS, default_method
from pyro_vt.algorithms.q_learner import QLearner, QValues
from pyro_vt.analysis.belief import Belief, PosteriorLearner
from pyro_vt.core import display
from pyro_vt.core.agent import BaseAgent
from pyro_vt.core.learner import DEFAULT_GAMMA
from pyro_vt.core.settings import whole
from pyro_vt.core.source import Source
from pyro_vt.core.spaces import Spaces
from pyro_vt.core.storage import PathLike
from pyro_vt.sources.sets import Sources

if TYPE_CHECKING:
    import pandas as pd

    from pyro_vt.analysis.diagnosis import Diagnosis
    from pyro_vt.analysis.dynamics import Dynamics


class Agent(BaseAgent):
    """Learns one task, starting from the policies and values of related tasks.

    Args:
        env: The target task, or only its `Spaces` when the loop is not ours.
        sources: Solved tasks. Only ``nt`` and ``ddqn`` do without.
        method: A name from the table of methods. By default ``fvt``, or ``1-mgvt`` given a prior.
        seed: Fixes the agent's draws and every reset of `env`. By default a fresh one is drawn.
        gamma: The discount. By default the sources', the largest if they differ, or else 0.99.
        device: Where tensors live.
        **settings: Any setting of the method, such as ``guide`` or ``lam``.
    """

    methods = METHODS
    learner: QLearner

    def __init__(
        self,
        env: gym.Env[Any, Any] | Spaces,
        sources: Sources | None = None,
        *,
        method: str | type | None = None,
        seed: int | None = None,
        gamma: float | None = None,
        device: str = "cpu",
        **settings: Any,
    ) -> None:
        if sources is not None and not isinstance(sources, Sources):
            raise TypeError(
                f"The second argument must be a vt.Sources, got {sources!r:.80}. Read files with "
                "Sources.load or Sources.from_sb3, and select with a list, as in sources[[0]]."
            )
        if gamma is None:
            gamma = DEFAULT_GAMMA if sources is None else sources.default_gamma
        method = default_method(settings) if method is None else method
        super().__init__(env, sources, method=method, seed=seed, gamma=gamma, device=device, **settings)

    def q_values(self, obs: Any, draws: int = 256, *, actions: Any = None) -> QValues:
        """Return the mean, standard deviation and probability of being best of each action's value.

        Args:
            obs: One observation, or several along leading axes.
            draws: Posterior draws to summarise. They are the same on every call.
            actions: One for each observation, or along a further axis several to compare. By default
                every Discrete action, or in other spaces the action that each source would take.
        """
        packed, codec = self.spaces.pack_many(obs), self.spaces.action_codec
        leading = packed.shape[:-1]
        if actions is not None:
            count = np.size(actions) // max(math.prod(leading + codec.shape), 1)
            if not count or np.size(actions) != count * math.prod(leading + codec.shape):
                raise ValueError(
                    f"Observations along {leading} need one action each, or as many each, "
                    f"but the actions have shape {np.shape(actions)}."
                )
            several = count != 1 or np.ndim(actions) > len(leading) + len(codec.space.shape or ())
            compared = (count,) * several
            actions = codec.pack(actions, leading + compared).reshape(1, -1, count, *codec.shape)
        with self._asking():
            summary = self._q_learner.q_values(packed.reshape(1, -1, self.spaces.size), draws, actions)
        shape = leading + (summary.mean.shape[-1:] if actions is None else compared)
        return QValues(*(part.reshape(shape) for part in summary))

    def trust(self) -> dict[str, float]:
        """Give the probability that each source is the best one to follow, highest first.

        For the paper's methods it is each source's share in the blend nearest to the posterior's mean.
        """
        with self._asking():
            shares = self.learner.trust()
        if shares is None:
            raise ValueError(f"The method {self.method!r} keeps no posterior. Use fvt, gvt or C-mgvt.")
        return dict(
            sorted(zip(self.sources.names, shares[0].tolist(), strict=True), key=lambda item: -item[1])
        )

    @property
    def deployed(self) -> str:
        """The name of the policy that `predict`, `evaluate` and `export` follow."""
        with self._asking():
            own = isinstance(self.learner, FVTLearner)
            return self.learner.deployment.name(0) if own else self._q_learner.deployed(0).name  # type: ignore[attr-defined]

    def as_source(self) -> Source:
        """Return a copy of the deployed policy, which `predict` follows.

        A look-ahead is first distilled into a network, which can take a minute or two.
        """
        with self._asking():
            return self._q_learner.deployed(0)

    def export(self, path: PathLike | None = None, *, policy: bool = False) -> nn.Module:
        """Return the deployed policy as a Torch module that runs without this package.

        It takes observations as tensors with any leading axes. It gives action values ``(..., actions)``
        where the deployed policy has them, and otherwise actions. Where the agent has met masks, a module
        that gives actions takes one as a second input, ``allowed``. `torch.export` takes it.

        Args:
            path: An ``.onnx`` file to write the module to, which then gives actions.
            policy: Give actions in any case.
        """
        from pyro_vt.sources.export import export

        with self._asking():
            masked = self._q_learner.replay.masked
            return export(self.as_source(), self.spaces, path, policy=policy, masked=masked)

    def forecast(self, steps: int) -> pd.DataFrame:
        """Give each source's and the deployed policy's expected total reward, without taking a step.

        Args:
            steps: How many are added up from the start of an episode, unless it terminates sooner.

        Returns:
            A row for each source and one for ``"agent"``, with the ``mean``, the ``low`` and ``high`` ends
            of a 90% interval, ``p_better`` than the baseline or else the logged controller, and a ``note``
            where the data never tried what the policy would do. Its ``attrs["verdict"]`` is in plain words.
        """
        from pyro_vt.analysis.forecast import forecast

        with self._asking():
            return forecast(self._fvt("forecast"), whole(steps, "steps"))

    def to_arviz(self, obs: Any = None, *, draws: int | None = None, transitions: int = 200) -> Any:
        """Return draws from the guide and the prior for ArviZ, in an `xarray.DataTree`.

        They are independent, so R-hat and ESS say nothing of them: summarise with ``kind="stats"``.
        ``posterior`` and ``prior`` hold the weights by block, any further sites, and ``q``: of every Discrete
        action, or else of the deployed one. ``constant_data`` holds the observations, the actions deployed
        there, the trust, and the transitions' rewards and actions.

        Args:
            obs: Observations at which to give ``q``. By default eight from the replay.
            draws: By default 1,000, or fewer for a large network.
            transitions: How many of the replay's enter ``td``, on which `plot_ppc_dist` and `loo` run.
        """
        from pyro_vt.analysis.inference_data import to_arviz

        with self._asking():
            return to_arviz(self, Belief(self.posterior), obs, draws, transitions)

    def diagnose(self, *, khat: bool | None = None) -> Diagnosis:
        """Say in plain words what the agent believes, and how far to credit it.

        Args:
            khat: Whether to compute PSIS k-hat. By default only where it is both meaningful and quick.
        """
        from pyro_vt.analysis.diagnosis import diagnose

        with self._asking():
            return diagnose(self._q_learner, {} if self.learner.trust() is None else self.trust(), khat)

    def nuts(
        self,
        obs: Any = None,
        *,
        draws: int = 250,
        warmup: int = 200,
        chains: int = 2,
        progress: bool = False,
        **options: Any,
    ) -> Any:
        """Run Pyro's NUTS on the same model, with the whole replay and psi = 1, as a second opinion.

        The chains start at draws from the guide, and come back named as in `to_arviz`.

        Args:
            obs: As for `to_arviz`.
            draws: Draws that each chain keeps.
            warmup: Steps that it spends adapting first.
            chains: How many; they run in turn.
            progress: Show Pyro's progress bar.
            **options: For `pyro.infer.NUTS`, such as ``full_mass`` or ``max_tree_depth``.
        """
        from pyro_vt.analysis.inference_data import nuts

        with self._asking():
            return nuts(self, Belief(self.posterior), obs, draws, warmup, chains, progress, **options)

    @property
    def posterior(self) -> PosteriorLearner:
        """The learner, if its method is variational."""
        if not isinstance(self.learner, PosteriorLearner):
            raise ValueError(f"The method {self.method!r} keeps no posterior. Use fvt, gvt or C-mgvt.")
        return self.learner

    @property
    def model(self) -> Any:
        """The Pyro model, with any edit, called with a batch from `sample_batch`."""
        return self.posterior.inference.model

    @property
    def returns_model(self) -> Callable[[], Any]:
        """The default method's Pyro model of what each candidate policy earns. It takes no argument."""
        with self._asking():
            return self._fvt("model of returns").returns_model()

    @property
    def dynamics(self) -> Dynamics:
        """The default method's belief about what actions lead to, as it stands."""
        from pyro_vt.analysis.dynamics import Dynamics

        with self._asking():
            return Dynamics(self, self._fvt("model of the dynamics"))

    def _fvt(self, needed: str) -> FVTLearner:
        if not isinstance(self.learner, FVTLearner):
            raise ValueError(f"The method {self.method!r} has no {needed}. Use fvt.")
        return self.learner

    @property
    def guide(self) -> Any:
        """The Pyro guide."""
        return self.posterior.inference.guide

    @property
    def optim(self) -> Any:
        """The Pyro optimiser."""
        return self.posterior.inference.optim

    def sample_batch(self) -> Any:
        """Draw the next update's transitions from the replay. Later updates go on from there."""
        return self.posterior.sample_batch()

    @property
    def _q_learner(self) -> QLearner:
        if not isinstance(self.learner, QLearner):
            own = f" {self.history.method} is your own class; agent.learner.own is its instance."
            raise ValueError("This method holds no Q-function." + own * hasattr(self.learner, "own"))
        return self.learner

    def _facts(self) -> dict[str, object]:
        rows = super()._facts()
        if isinstance(self.learner, FVTLearner):
            rows["Deployed"] = self.deployed
        if isinstance(self.learner, PosteriorLearner):
            name = display.short(getattr(self.guide, "inner", self.guide)).partition("(")[0]
            rows["Posterior"] = f"{name} over {self.learner.inference.sites.size:,} weights"
            rows["Most trusted"] = ", ".join(f"{x} ({share:.0%})" for x, share in [*self.trust().items()][:3])
        return rows

    @classmethod
    def _load_sources(cls, state: Mapping[str, Any], code: dict[str, Any]) -> Sources:
        return Sources.from_state(state, code.pop("modules", ()), code.pop("policies", None))
