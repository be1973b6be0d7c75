"""The settings of ``fvt``. None has units: scales come from the sources' values and the data."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from pyro_vt.algorithms.inference import InferenceSettings
from pyro_vt.algorithms.q_learner import QSettings
from pyro_vt.core.settings import import_object
from pyro_vt.models import Criterion


class FVTSettings(QSettings, InferenceSettings):
    """Settings of ``fvt``. An *action gap* is how far the sources' best action stands above their mean one.

    Attributes:
        lam: Lambda in the Gibbs posterior, in prior variances of the correction. Smaller trusts data more.
        kappa: Sharpness of the mellowmax, per action gap.
        trace_decay: The share of each later step's TD error that a target takes in; 0 for one-step targets.
        criterion: ``"discounted"``, or ``"average"`` for reward per unit of time.
        exploration: Scales the draws of the correction that the agent acts on, while it is seldom tried.
        hidden_features: The most features taken from the sources' last hidden layers.
        fourier_pairs: Random Fourier features of the observation, in pairs.
        window: The latest of the agent's own transitions that the values are fitted to. Logs count whole.
        refresh: Older targets that are brought up to date for each step taken.
        longest_period: The most steps between updates. There is one every step at first.
        handover: Steps after which the bulk of the correction is distilled into a network; 0 for never.
        td_evidence: Weight of the sources' TD errors in deciding which is best.
        hope: Optimism about correcting sources that fall far short of their own values, in return scales.
        head_start: Log odds for the sources as they are against their correction, while they suffice.
        drift: The share of the variance among policies' returns that changes with the plant.
        memory: Steps over which that share changes.
        patience: Steps with no reward and no new high in its own value, after which a policy has stalled.
        greed: The power of a candidate's chance of being unbeaten, in a draw; 1 is Thompson sampling.
        credibility: The probability of being better at which a policy replaces the deployed one.
        lookahead: The most steps to look ahead, as far as the model's accuracy allows; 0 for no model.
        reward: Your own ``reward(obs, action, next_obs)``, for the model to use in place of a learned one.
        baseline: The name of the source in use today. The agent starts on it, and falls back on it.
        budget: The total reward by which it may expect to fall behind that. By default, a little.
    """

    lam: float = Field(0.35, ge=1e-3)
    kappa: float = Field(3.0, gt=0)
    trace_decay: float = Field(0.8, ge=0, le=1)
    criterion: Criterion = "discounted"
    exploration: float = Field(1.0, ge=0)
    hidden_features: int = Field(128, ge=1, le=4_096)
    fourier_pairs: int = Field(64, ge=0, le=2_048)
    window: int = Field(8_192, ge=256, le=1_000_000)
    refresh: int = Field(96, ge=1)
    longest_period: int = Field(4, ge=1, le=32)
    handover: int = Field(2_048, ge=0)
    td_evidence: float = Field(6.0, ge=0)
    hope: float = Field(1.3, ge=0)
    head_start: float = 4.0
    drift: float = Field(0.05, ge=0, le=1)
    memory: float = Field(1_000.0, gt=0)
    patience: int = Field(8, ge=1)
    greed: float = Field(6.0, gt=0)
    credibility: float = Field(0.9, gt=0.5, lt=1)
    lookahead: int = Field(25, ge=0, le=500)
    reward: Any = None
    baseline: str | None = None
    budget: float | None = Field(None, ge=0)

    @property
    def known_reward(self) -> Any:
        """The function that `reward` is or names."""
        return import_object(self.reward) if isinstance(self.reward, str) else self.reward

    @model_validator(mode="after")
    def _has_baseline(self) -> Self:
        if self.budget is not None and self.baseline is None:
            raise ValueError("A budget needs baseline=, the name of the source that it is measured against.")
        return self

    @field_validator("reward")
    @classmethod
    def _is_code(cls, reward: Any) -> Any:
        if not callable(import_object(reward) if isinstance(reward, str) else reward) and reward is not None:
            raise ValueError("it must be a function of (obs, action, next_obs), or its module:name")
        return reward
