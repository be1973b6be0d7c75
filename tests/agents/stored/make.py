"""Write this folder's files. Run it only for a new format version, and keep the old ones beside them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

from agent_toys import CELLS, MAIN, agent_of, ring_sources  # noqa: E402

import pyro_vt as vt  # noqa: E402

ring_sources().save(HERE / "sources.safetensors")

beliefs = {}
for method in [*MAIN, "har"]:
    agent = agent_of(method)
    agent.learn(40)
    agent.save(HERE / f"{method}.safetensors")
    found = agent.tables()["mean"] if method == "har" else agent.q_values(np.arange(CELLS), 4_096).mean
    beliefs[method] = [round(float(x), 4) for x in np.ravel(found)]
(HERE / "beliefs.json").write_text(json.dumps(beliefs) + "\n")

shutil.rmtree(HERE / "results", ignore_errors=True)
vt.run("rooms", ["fvt", "ft"], runs=2, steps=20, seed=0, workers=1, out=HERE / "results")
(HERE / "results" / "curves.png").unlink()
