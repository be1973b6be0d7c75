"""An episode of the greedy policy, as an animation."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from pyro_vt.core.spaces import Array

if TYPE_CHECKING:
    from pyro_vt.core.agent import BaseAgent


class Rollout(FuncAnimation):
    """A Matplotlib animation, which a notebook shows as a small GIF. ``save("episode.gif")`` writes one.

    Attributes:
        frames: The pictures, each of shape ``(height, width, 3)``.
        ax: The axes that they are drawn on.
    """

    def __init__(self, frames: Sequence[Array], fps: float, ax: Axes | None) -> None:
        self.frames, self.fps = frames, fps
        height, width = frames[0].shape[:2]
        self.ax = ax or Figure(figsize=(width / 100, height / 100), dpi=100).add_axes((0, 0, 1, 1))
        self.ax.set_axis_off()
        image = self.ax.imshow(frames[0])
        super().__init__(self.ax.figure.figure, image.set_data, frames, interval=1000 / fps)
        self._draw_was_started = True  # Showing it as a GIF is no reason to warn that it never ran.

    def _repr_html_(self) -> str:
        # With one palette for all, a GIF stores only what changes between frames.
        some = np.concatenate(self.frames[:: len(self.frames) // 4 + 1])
        palette = Image.fromarray(some).quantize(128, Image.Quantize.FASTOCTREE)
        first, *rest = (
            Image.fromarray(x).quantize(palette=palette, dither=Image.Dither.NONE) for x in self.frames
        )
        with io.BytesIO() as file:
            first.save(
                file,
                "GIF",
                save_all=True,
                append_images=rest,
                duration=1000 / self.fps,
                loop=0,
                optimize=False,
            )
            data = base64.b64encode(file.getvalue()).decode()
        return f'<img alt="An episode of the greedy policy" src="data:image/gif;base64,{data}">'

    def __repr__(self) -> str:
        return f"Rollout({len(self.frames) - 1} steps)"


def rollout(
    agent: "BaseAgent", env: gym.Env[Any, Any] | None = None, *, max_steps: int = 200, ax: Axes | None = None
) -> Rollout:
    """Film one greedy episode. The agent and its own environment are left as they were.

    Args:
        agent: Any agent.
        env: An environment made with ``render_mode="rgb_array"``. By default the agent's is made anew.
        max_steps: Where to cut the episode off.
        ax: Where to draw. With Pyplot's axes, ``pyplot.show()`` plays the film.
    """
    if (either := env or agent.env) is not None and "rgb_array" not in either.metadata.get(
        "render_modes", ()
    ):
        raise ValueError(f'{either} draws no frames: "rgb_array" is not among its render_modes.')
    if env is None and agent.env is not None and agent.env.spec is not None:
        with gym.make(agent.env.spec, render_mode="rgb_array") as twin:
            return rollout(agent, twin, max_steps=max_steps, ax=ax)
    if env is None or env.render_mode != "rgb_array":
        raise ValueError('Pass an environment made with render_mode="rgb_array".')
    filmed: gym.Env[Any, Any] = gym.wrappers.RenderCollection(env)
    agent.evaluate(filmed, 1, max_steps=max_steps)
    return Rollout(filmed.render(), env.metadata.get("render_fps", 10), ax)  # type: ignore[arg-type]
