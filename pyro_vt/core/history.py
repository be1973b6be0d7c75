"""The record of what happened: episodes, and a thinned trace of the learner's metrics."""

import operator
from array import array
from typing import TYPE_CHECKING

import numpy as np

from pyro_vt.core import display
from pyro_vt.core.learner import Steps
from pyro_vt.core.spaces import Array
from pyro_vt.core.storage import State

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

EPISODE_COLUMNS = ("run", "end_step", "length", "return", "discounted_return")
MOST_METRIC_ROWS = 512


class History:
    """Episodes and metrics of runs that advance together.

    Args:
        method: The label in the ``method`` column.
        runs: The runs' numbers.
        gamma: The discount of ``discounted_return``.
        window: For tasks that never end: close a row after this many steps, as if an episode had.

    Attributes:
        steps: Steps that each run has taken.
    """

    def __init__(self, method: str, runs: list[int], gamma: float, window: int | None = None) -> None:
        self.method = method
        self.runs = runs
        self.gamma = gamma
        self.window = window
        self.steps = 0
        self.open = [[0, 0.0, 0.0] for _ in runs]  # Length, return and discounted return so far.
        self._rows = array("d")
        self._metric_every = 1
        self._metric_rows: dict[int, dict[str, list[float]]] = {}

    def record(self, steps: Steps) -> None:
        """Count one transition of each run."""
        self.steps += 1
        ends = zip(steps.reward.tolist(), steps.terminated.tolist(), steps.truncated.tolist(), strict=True)
        for run, (reward, terminated, truncated) in enumerate(ends):
            episode = self.open[run]
            episode[1] += reward
            episode[2] += reward * self.gamma ** episode[0]
            episode[0] += 1
            if terminated or truncated or episode[0] == self.window:
                self.close(run)

    def close(self, run: int) -> None:
        """End a run's episode in progress, if it has one."""
        if self.open[run][0]:
            self._rows.extend((self.runs[run], self.steps, *self.open[run]))
            self.open[run] = [0, 0.0, 0.0]

    @property
    def wants_metrics(self) -> bool:
        """Whether this step is one whose metrics are kept."""
        return self.steps % self._metric_every == 0

    def record_metrics(self, metrics: dict[str, Array]) -> None:
        """Keep this step's metrics. A full trace drops every other row, so memory stays flat."""
        self._metric_rows[self.steps] = {name: values.tolist() for name, values in metrics.items()}
        if len(self._metric_rows) > MOST_METRIC_ROWS:
            self._metric_every *= 2
            self._metric_rows = {
                s: row for s, row in self._metric_rows.items() if s % self._metric_every == 0
            }

    def just_ended(self) -> dict[int, dict[str, float]]:
        """Return, by run, the ``length``, ``return`` and ``discounted_return`` of what has just ended."""
        width, ended = len(EPISODE_COLUMNS), {}
        for stop in range(len(self._rows), 0, -width):
            run, end_step, *outcome = self._rows[stop - width : stop]
            if end_step != self.steps:
                break
            ended[int(run)] = dict(zip(EPISODE_COLUMNS[2:], outcome, strict=True))
        return ended

    @property
    def episodes(self) -> pd.DataFrame:
        """One row per finished episode: ``method, run, end_step, length, return, discounted_return``."""
        import pandas as pd

        frame = pd.DataFrame(np.array(self._rows).reshape(-1, len(EPISODE_COLUMNS)), columns=EPISODE_COLUMNS)
        frame = frame.astype(dict.fromkeys(EPISODE_COLUMNS[:3], int))
        frame.insert(0, "method", self.method)
        return frame.sort_values(["run", "end_step"], ignore_index=True)

    @property
    def metrics(self) -> pd.DataFrame:
        """The learner's diagnostics at evenly spaced steps: ``method, run, step``, then one column each."""
        import pandas as pd

        rows = [
            {"method": self.method, "run": run, "step": step} | {name: x[index] for name, x in row.items()}
            for index, run in enumerate(self.runs)
            for step, row in self._metric_rows.items()
        ]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["method", "run", "step"])

    def plot(self, ax: Axes | None = None, *, last: int = 20) -> Axes:
        """Draw each episode's discounted return, and the mean of the `last` ones with its 95% interval."""
        from scipy.special import stdtrit

        if (episodes := self.episodes).empty:
            raise ValueError("No episode has ended yet, so there is no curve to draw.")
        window = episodes.discounted_return.rolling(last, min_periods=1)
        margin = window.std() / window.count() ** 0.5 * stdtrit(window.count() - 1, 0.975)
        curve = episodes.assign(step=episodes.end_step, mean=window.mean(), margin=margin[window.count() > 4])
        ax = display.learning_curves(curve, "Discounted return", ax=ax)
        (dots,) = ax.plot(curve.step, curve.discounted_return, ".", color="0.6", markersize=4, zorder=1)
        display.legend_beside(ax, {f"mean of last {last}": ax.lines[-2], "episode": dots})
        return ax

    def progress(self) -> dict[str, object]:
        """Say how much has happened, and how the returns have changed, as rows of a table."""
        returns = self.episodes.discounted_return
        rows: dict[str, object] = {"Steps": f"{self.steps:,}", "Episodes": f"{len(returns):,}"}
        if n := min(max(len(returns) // 2, 1), len(returns), 10):
            first, last = returns.head(n).mean(), returns.tail(n).mean()
            rows["Discounted return"] = f"{first:.3g} over the first {n}, {last:.3g} over the latest {n}"
        return rows

    def state_dict(self) -> State:
        """Return the whole record."""
        return {
            "steps": self.steps,
            "open": self.open,
            "episodes": np.array(self._rows),
            "metric_every": self._metric_every,
            "metrics": list(self._metric_rows.items()),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state_dict`."""
        if operator.index(state["steps"]) < 0 or np.shape(state["open"]) != (len(self.runs), 3):
            raise ValueError("its history is inconsistent")
        self.steps, self.open = state["steps"], state["open"]
        self._rows = array("d", state["episodes"].reshape(-1, len(EPISODE_COLUMNS)).tobytes())
        self._metric_every, self._metric_rows = state["metric_every"], dict(state["metrics"])

    def _repr_html_(self) -> str:
        names = dict.fromkeys(name.partition("/")[0] for name in self.metrics.columns[3:])
        rows = self.progress() | ({"Metrics": ", ".join(names)} if names else {})
        return display.card(f"History of {self.method}", display.facts(rows))

    def __repr__(self) -> str:
        episodes = len(self._rows) // len(EPISODE_COLUMNS)
        return f"History({self.method!r}, steps={self.steps}, episodes={episodes})"
