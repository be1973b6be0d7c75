"""Learning curves."""

from typing import Any

from matplotlib.axes import Axes


def learning_curve(subject: Any, *, last: int = 20, ax: Axes | None = None) -> Axes:
    """Draw the learning curves of results, or the episodes of an agent or its history.

    One run gets a dot for each episode, and the mean of the `last` ones with its 95% t interval.
    """
    if hasattr(subject, "curves"):
        return subject.plot(ax)
    return getattr(subject, "history", subject).plot(ax, last=last)
