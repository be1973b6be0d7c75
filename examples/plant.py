"""Replace a building's thermostat: its log, a forecast, a guarded trial, and an export."""

from pathlib import Path

import numpy as np
import pandas as pd
from heating import Building, thermostat

import pyro_vt as vt

SENSORS = ["inside", "outside", "sin", "cos"]
RULES = {  # The thermostat in use, and two set points that other buildings have.
    "thermostat": thermostat,
    "cooler": lambda obs: thermostat(obs + 3),
    "warmer": lambda obs: thermostat(obs - 2),
}


def old_log(building, rows):
    """Stand in for the thermostat's records. Now and then someone has turned the dial."""
    records, (obs, _), rng = [], building.reset(seed=0), np.random.default_rng(0)
    for time in pd.date_range("2025-01-01", periods=rows, freq="15min"):
        heat = rng.integers(4) if rng.random() < 0.05 else thermostat(obs)
        next_obs, reward, *_ = building.step(heat)
        records.append((time, *obs, heat, reward))
        obs = next_obs
    return pd.DataFrame(records, columns=["time", *SENSORS, "heat", "reward"])


def main(folder=Path("results/plant"), logged_rows=2_880, steps=960, **settings):
    building, path = Building("office"), folder / "agent.safetensors"
    spaces = vt.Spaces.of(building)  # The agent never steps the building itself.
    sources = vt.Sources.from_policies(RULES, spaces)
    agent = vt.Agent(spaces, sources, baseline="thermostat", budget=10.0, gamma=0.95, seed=0, **settings)

    log = old_log(building, logged_rows)
    agent.fit(vt.Transitions.from_frame(log, obs=SENSORS, action="heat"))
    forecast = agent.forecast(96)  # A day.
    print(forecast.round(2), forecast.attrs["verdict"], sep="\n")
    agent.save(path)

    agent = vt.Agent.load(path, policies=RULES)  # The controller's process has restarted.
    obs, _ = building.reset(seed=1)
    for _ in range(steps):
        heat = agent.act(obs, allowed=[obs[0] > 10, True, True, True])  # Never off in a cold building.
        applied = 0 if obs[0] > 28 else heat  # A cut-out may overrule the agent.
        next_obs, reward, *_ = building.step(applied)
        agent.observe(obs, applied, reward, next_obs)
        obs = next_obs
    agent.save(path)
    print(f"Gained {-agent.history.metrics.spent.iloc[-1]:.1f} on the thermostat. Deployed: {agent.deployed}")
    return agent, None if agent.deployed in RULES else agent.export(policy=True)  # A plain Torch module.


if __name__ == "__main__":
    main()
