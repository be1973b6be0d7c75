"""Estimates of the gain, the long-run reward per unit of time."""

import statistics
from dataclasses import dataclass, field

BLOCK = 100
"""Steps between revisions of the floor."""

FORGETTING = 0.002
"""How far the best gain seen falls towards the present one at each revision."""


@dataclass(slots=True)
class Rate:
    """Reward per unit of time, with old steps fading.

    Attributes:
        keep: The weight that a step keeps for each later step.
    """

    keep: float
    reward: float = 0.0
    time: float = 0.0
    value: float = 0.0

    def add(self, reward: float, time: float, steps: int = 1) -> None:
        """Count what some steps paid, and how long they took."""
        keep = self.keep**steps
        self.reward = keep * self.reward + reward
        self.time = keep * self.time + time
        self.value = self.reward / self.time


@dataclass(slots=True)
class Floor:
    """The least gain that an update may use, worked out from the rewards seen.

    If the gain sinks to the rate of aimless wandering, time costs nothing, every route ties, and the greedy
    policy can circle for ever. So the floor lies halfway from that rate, taken as the median reward's, to the
    best gain seen lately. That gain was really earned, which keeps the floor below the optimum. It starts at
    zero, as the tables do. Where nothing beats the median reward there is no such trap, and no floor.

    Attributes:
        value: The floor, or None while there is none.
        best: The best gain seen lately.
    """

    value: float | None = 0.0
    best: float = 0.0
    rewards: list[float] = field(default_factory=list)

    def add(self, reward: float, gain: float, mean_duration: float) -> None:
        """Note one step's reward, and the present estimates."""
        self.rewards.append(reward)
        if len(self.rewards) == BLOCK:
            wandering = statistics.median(self.rewards) / mean_duration
            self.rewards.clear()
            self.best = max(gain, self.best + FORGETTING * (gain - self.best))
            self.value = (wandering + self.best) / 2 if self.best > wandering else None
