import runpy
from pathlib import Path

import pyro_vt as vt

TAXI = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "taxi.py"))["graph"]


def trained(env, steps, sources=None, seed=0, **keywords):
    agent = vt.HierarchicalAgent(env, sources, seed=seed, **keywords)
    agent.learn(steps)
    return agent
