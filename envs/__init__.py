"""Gymnasium environments and distributions over their tasks.

Importing this package registers the environments. Each one's module loads when it is first made.
"""

from gymnasium import register

from .tasks import TaskDistribution

register("pyro_vt/Rooms-v0", f"{__name__}.rooms:Rooms", max_episode_steps=50)
register("pyro_vt/CartPole-v0", f"{__name__}.cart_pole:CartPole", max_episode_steps=100)
register("pyro_vt/MountainCar-v0", f"{__name__}.mountain_car:MountainCar", max_episode_steps=200)
register("pyro_vt/Maze-v0", f"{__name__}.maze:Maze", max_episode_steps=100)
register("pyro_vt/AGVSmall-v0", f"{__name__}.agv_small:AGVSmall")
register("pyro_vt/AGV-v0", f"{__name__}.agv:AGV")

__all__ = ["TaskDistribution"]
