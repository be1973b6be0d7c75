"""What an agent was built from, by which a script that is run again finds its agent in a checkpoint."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_vt.agents.code import without_code
from pyro_vt.agents.methods import Method
from pyro_vt.core.environments import described
from pyro_vt.core.loop import Loop
from pyro_vt.core.seeds import Seed
from pyro_vt.core.storage import State, checksum, load_state, reading

if TYPE_CHECKING:
    from pyro_vt.agents.base import BaseAgent


def identity(agent: "BaseAgent") -> State:
    """Describe what an agent was built from, in arrays and JSON values."""
    return {
        "method": without_code(agent.method),
        "seed": agent.seed,
        "gamma": agent.gamma,
        "spaces": agent.spaces.state_dict(),
        "settings": without_code(agent.settings),
        "sources": None if agent.sources is None else agent.sources.state_dict(),
        "environment": None if agent.env is None else described(agent.env),
    }


def later_loop(agent: "BaseAgent", path: Path, *, any_seed: bool) -> Loop | None:
    """Return the loop in a checkpoint, if that holds this agent at a later step. Refuse another's file."""
    if not path.exists():
        return None
    state, own = load_state(path, agent.kind), identity(agent)
    with reading(path, agent.kind):
        ahead = state["loop"]["history"]["steps"] > agent.history.steps
        if any_seed:
            del own["seed"]
        if not ahead:  # A loaded agent may go on in another environment, but must not adopt another task's.
            del own["environment"]
        differing = [name for name in own if _text(state[name]) != _text(own[name])]
    if differing:
        raise ValueError(
            f"{path} holds another agent (differing in {', '.join(differing)}). "
            "Choose another checkpoint, or delete that one."
        )
    if not ahead:
        return None
    with reading(path, agent.kind):
        setup = replace(agent.learner.setup, seeds=[Seed(state["seed"])])
        learner = Method.named(agent.method).create(setup, agent.learner.settings)
        loop = Loop(learner, agent.history.method, agent.history.window)
        loop.load_state_dict(state["loop"])
    return loop


def _text(value: Any) -> str:
    def plain(leaf: Any) -> Any:
        array = np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
        return checksum("", {"": array}) if array.ndim else array.item()

    return json.dumps(value, default=plain, sort_keys=True)
