"""The settings of ``fvt``. None has units: scales come from the sources' values and the data."""

from pydantic import Field

from pyro_vt.algorithms.q_learner import QSettings
from pyro_vt.models import Criterion


class FVTSettings(QSettings):
    """Settings of ``fvt``. An *action gap* is how far the sources' best action stands above their mean one.

    Attributes:
        lam: Lambda in the Gibbs posterior, in squared action gaps. Smaller trusts the data more.
        kappa: Sharpness of the mellowmax, per action gap.
        trace_decay: The share of each later step's TD error that a target takes in; 0 for one-step targets.
        criterion: ``"discounted"``, or ``"average"`` for reward per unit of time.
        exploration: Scales the draws of the correction that the agent acts on, while it is seldom tried.
        hidden_features: The most features taken from the sources' last hidden layers.
        fourier_pairs: Random Fourier features of the observation, in pairs.
        window: The latest transitions that the correction is fitted to.
        refresh: Older targets that are brought up to date for each step taken.
        longest_period: The most steps between updates. There is one every step at first.
        as_they_are: Offer the sources uncorrected too, so that the correction must earn its place.
        groups: Offer single sources and groups that act alike, and not only the mean of all.
        td_evidence: Weight of the sources' TD errors in deciding whom to trust.
        returns_evidence: Weight of the returns in that.
        handover: Steps after which a network takes over the bulk of the correction; 0 for never.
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
    as_they_are: bool = True
    groups: bool = True
    td_evidence: float = Field(6.0, ge=0)
    returns_evidence: float = Field(1.0, ge=0)
    handover: int = Field(2_048, ge=0)
