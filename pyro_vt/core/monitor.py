"""Watching runs as they go: the named numbers that callbacks get, and TensorBoard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyro_vt.core.learner import Steps
from pyro_vt.core.loop import Loop
from pyro_vt.core.settings import import_extra
from pyro_vt.core.storage import PathLike

BOARD_EVERY = 50
"""Steps between the points that TensorBoard gets, apart from episodes and evaluations."""


def reports(loop: Loop, last: Steps) -> list[dict[str, Any]]:
    """Describe the step just taken, for each run.

    The keys are ``step``, ``reward`` and the learner's metrics, and at an episode's end also
    ``length``, ``return`` and ``discounted_return``.
    """
    history = loop.history
    metrics = {name: values.tolist() for name, values in loop.metrics().items()}
    ended = history.just_ended()
    return [
        {"step": history.steps, "reward": reward, **ended.get(run, {})}
        | {name: float(values[index]) for name, values in metrics.items()}
        for index, (run, reward) in enumerate(zip(history.runs, last.reward.tolist(), strict=True))
    ]


def goes_on(answer: Any) -> bool:
    """Read a callback's answer. Only False, Python's or NumPy's, stops a run."""
    return answer is not False and answer is not np.False_


class Board:
    """Writes one run's `reports` to a TensorBoard folder, replacing what that holds after step `start`."""

    def __init__(self, folder: PathLike, start: int = 0) -> None:
        summary_writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._writer = summary_writer(str(folder), purge_step=start + 1)
        self._rewards: list[float] = []

    def __call__(self, report: Mapping[str, Any]) -> None:
        step = report["step"]
        self._rewards.append(report["reward"])
        if step % BOARD_EVERY == 0:
            self._writer.add_scalar("reward_per_step", sum(self._rewards) / len(self._rewards), step)
            self._rewards.clear()
        for name, value in report.items():
            if name in ("length", "return", "discounted_return"):
                self._writer.add_scalar(f"episode/{name}", value, step)
            elif name.startswith("evaluation/") or (
                step % BOARD_EVERY == 0 and name not in ("step", "reward")
            ):
                self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        """Write what is pending."""
        self._writer.close()
