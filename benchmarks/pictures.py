"""Redraw the pictures in docs/images."""

from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
from matplotlib.figure import Figure

import pyro_vt as vt
from pyro_vt import plots

FOLDER = Path(__file__).parents[1] / "docs" / "images"


def draw(
    name: str, agent: vt.Agent, steps: int, panels: list[Callable[..., object]], widths: list[float]
) -> None:
    """Train an agent, and save its plots side by side."""
    agent.learn(steps)
    figure = Figure(figsize=(13, 3.9), layout="constrained")
    for plot, ax in zip(panels, figure.subplots(1, len(panels), width_ratios=widths), strict=True):
        plot(agent, ax=ax)
    figure.savefig(FOLDER / f"{name}.png", dpi=110)


def main() -> None:
    """Draw what the default method believes in Rooms, and whom it trusts in a maze."""
    rooms = gym.make("pyro_vt/Rooms-v0", doors=(2.0, 8.0))
    agent = vt.Agent(rooms, vt.Sources.builtin("rooms").sample(10, seed=0), seed=0)
    draw("beliefs", agent, 2_000, [plots.value_map, plots.uncertainty_map, plots.policy_map], [1, 1, 1])
    one_for_each_goal = vt.Sources.builtin("maze")[[1, 6, 11, 16]]
    agent = vt.Agent(gym.make("pyro_vt/Maze-v0", maze=3), one_for_each_goal, seed=0)
    draw("trust", agent, 1_000, [plots.value_map, plots.trust], [1, 2])


if __name__ == "__main__":
    main()
