"""Rerunning published experiments, and setting the results beside the published ones."""

from pyro_vt.reproduce.figures import reproduce

__all__ = ["reproduce"]
