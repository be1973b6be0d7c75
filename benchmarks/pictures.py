"""Redraw the pictures in docs/images."""

from pathlib import Path

import gymnasium as gym
from matplotlib.figure import Figure

import pyro_vt as vt
from pyro_vt import plots

FOLDER = Path(__file__).parents[1] / "docs" / "images"


def main() -> None:
    """Train the default method on one Rooms task, and draw what it believes."""
    env = gym.make("pyro_vt/Rooms-v0", doors=(2.0, 8.0))
    agent = vt.Agent(env, vt.Sources.builtin("rooms").sample(10, seed=0), seed=0)
    agent.learn(2_000)
    FOLDER.mkdir(exist_ok=True)
    pictures = {
        "beliefs": ((13, 3.9), [plots.value_map, plots.uncertainty_map, plots.policy_map]),
        "trust": ((13, 3.6), [plots.learning_curve, plots.trust]),
    }
    for name, (size, panels) in pictures.items():
        figure = Figure(figsize=size, layout="constrained")
        for plot, ax in zip(panels, figure.subplots(1, len(panels)), strict=True):
            plot(agent, ax=ax)
        figure.savefig(FOLDER / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main()
