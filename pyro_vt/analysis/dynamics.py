"""The belief about dynamics, for a user to look into: its Pyro model, its predictions, and ArviZ."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from pyro_vt.algorithms.fvt import FVTLearner
from pyro_vt.algorithms.fvt.dynamics import BATCH, MOST_INPUTS, DynamicsBelief, ages, can_model, experience
from pyro_vt.algorithms.fvt.lookahead import FIRST_FIT
from pyro_vt.algorithms.fvt.stages import complete
from pyro_vt.analysis.inference_data import container, dataset
from pyro_vt.core.agent import BaseAgent
from pyro_vt.core.learner import Steps
from pyro_vt.core.settings import whole
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import copied
from pyro_vt.models import Outcomes


def up_to_date(learner: FVTLearner) -> tuple[DynamicsBelief, Steps]:
    """Copy a one-run learner's belief about dynamics, fit it to all its transitions, and return both."""
    setup, replay = learner.setup, learner.replay
    if not can_model(setup.spaces):
        raise ValueError(
            f"Only observations and actions of up to {MOST_INPUTS} numbers get a model of their dynamics, "
            f"and no images. These are {setup.spaces}."
        )
    if replay.total < FIRST_FIT:
        raise ValueError(
            "There is too little to model the dynamics from. Call fit with a log, learn or observe."
        )
    belief, ahead = DynamicsBelief(setup.spaces, setup.seeds[0], learner.settings.known_reward), learner.ahead
    steps = ahead[0].experience(replay) if ahead else experience(replay, 0, learner.settings.window)
    if ahead:
        belief.load_state_dict(copied(ahead[0].dynamics.state_dict()))
    if not (belief.fitted and ahead[0].fitted_at == replay.lived):
        complete(belief.fitting(steps))
    return belief, steps


class Dynamics:
    """What `Agent.dynamics` gives.

    Attributes:
        model: The Pyro model, called with `batch`.
        outputs: The names of the observation's entries, and last ``"reward"``.
    """

    def __init__(self, agent: BaseAgent, learner: FVTLearner) -> None:
        self._agent, (self._belief, self._steps) = agent, up_to_date(learner)
        self.model, self.outputs = self._belief.model, [*agent.spaces.labels, "reward"]

    def _spread(self, count: int) -> Steps:
        return self._steps.take(np.unique(np.linspace(0, len(self._steps.reward) - 1, count).astype(int)))

    def batch(self) -> Outcomes:
        """Return evenly spaced transitions, as the model takes them."""
        return self._belief.batch(self._spread(BATCH))

    def _imagined(self, starts: Array, actions: Array, *, noisy: bool) -> Array:
        """Take packed actions ``(steps, n, ...)``, and give the outputs ``(draws, steps, n, outputs)``."""
        simulator = self._belief.simulator.take(slice(1, None))
        noise = noisy * simulator.noise(np.random.default_rng(0), len(actions), len(starts))
        rollout = simulator.roll_out(
            lambda _, step: np.stack([actions[step]] * simulator.draws), starts, noise
        )
        return np.concatenate([rollout.obs[1:], rollout.reward[..., None]], -1).swapaxes(0, 1)

    def predictions(self, steps: int = 50) -> pd.DataFrame:
        """Replay the latest unbroken stretch of real actions from its first state.

        Returns:
            A row for each ``step`` and ``output``, with what was ``real``, the model's ``mean``, and the
            ``low`` and ``high`` ends of its 90% interval.
        """
        age, steps = ages(self._steps), whole(steps, "steps")
        steps = min(steps, int(age.max()) + 1)
        stop = np.flatnonzero(age >= steps - 1)[-1] + 1
        real = self._steps.take(slice(stop - steps, stop))
        draws = self._imagined(real.obs[[0] * 8], real.action[:, None].repeat(8, 1), noisy=True)
        low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 2))
        columns = {"real": _outputs(real), "mean": draws.mean((0, 2)), "low": low, "high": high}
        index = pd.MultiIndex.from_product([range(1, steps + 1), self.outputs], names=["step", "output"])
        return pd.DataFrame({name: x.ravel() for name, x in columns.items()}, index).reset_index()

    def to_arviz(self, transitions: int = 200) -> Any:
        """Return draws of what some real transitions lead to, in an `xarray.DataTree`.

        The variable ``outcome`` is the next observation and the reward, on which `plot_ppc_dist` runs.
        The scales are at their posterior mode, in ``constant_data``.
        """
        real, axes = self._spread(whole(transitions, "transitions")), ("transition", "output")
        mean, drawn = (self._imagined(real.obs, real.action[None], noisy=x)[:, 0] for x in (False, True))
        labels, scales = {"output": self.outputs}, self._belief.scales()
        constants: dict[str, Any] = {
            name: (("output", "input"), scales[name].numpy()) for name in ("length", "slope")
        }
        constants |= {
            "amplitude": (("output",), scales["amplitude"][:, 0].numpy()),
            "noise": (("output",), self._belief.noise),
        }
        groups = {
            "posterior": dataset({"expected": (axes, torch.tensor(mean)[None])}, labels),
            "posterior_predictive": dataset({"outcome": (axes, torch.tensor(drawn)[None])}, labels),
            "observed_data": xr.Dataset(
                {"outcome": (axes, _outputs(real))}, labels | {"transition": np.arange(len(real.obs))}
            ),
            "constant_data": xr.Dataset(constants, labels),
        }
        return container(self._agent, groups, "draws of the dynamics, in opposed pairs")


def _outputs(steps: Steps) -> Array:
    return np.column_stack([steps.next_obs, steps.reward])
