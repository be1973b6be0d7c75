"""Take over a building's heating, given agents for six others and the old thermostat's log."""

from pathlib import Path

import pandas as pd
from heating import KINDS, Building, thermostat

import pyro_vt as vt

SENSORS = ["inside", "outside", "sin", "cos"]


def old_log(building, rows):
    """Stand in for the records of the old controller."""
    records, (obs, _) = [], building.reset(seed=0)
    for time in pd.date_range("2025-01-01", periods=rows, freq="15min"):
        heat = thermostat(obs)
        next_obs, reward, *_ = building.step(heat)
        records.append((time, *obs, heat, reward))
        obs = next_obs
    return pd.DataFrame(records, columns=["time", *SENSORS, "heat", "reward"])


def main(folder=Path("results/plant"), training_steps=15_000, logged_rows=8_640, days=10):
    solved = [Building(kind) for kind in KINDS]
    options = {"hidden": (32, 32), "lr": 2e-3, "target_period": 100, "evaluations": 1, "eval_episodes": 1}
    sources = vt.Sources.train(solved, training_steps, gamma=0.95, names=list(KINDS), **options)

    building = Building("office", warmer=1.0, draught=1.2)  # The seventh. The agent never steps it.
    log = old_log(building, logged_rows)
    agent = vt.Agent(vt.Spaces(building.observation_space, building.action_space), sources, seed=0)
    agent.fit(vt.Transitions.from_frame(log, obs=SENSORS, action="heat", reward="reward", time="time"))
    agent.save(folder / "agent.safetensors")
    print("Trust after the log:", {name: round(share, 2) for name, share in agent.trust().items()})

    rewards, (obs, _) = [], building.reset(seed=1)
    for _ in range(days):
        agent = vt.Agent.load(folder / "agent.safetensors")  # The controller's process has restarted.
        for _ in range(96):
            heat = agent.act(obs, allowed=[obs[0] > 10, True, True, True])  # Never off in a cold building.
            applied = 0 if obs[0] > 28 else heat  # A cut-out may overrule the agent.
            next_obs, reward, *_ = building.step(applied)
            agent.observe(obs, applied, reward, next_obs)
            rewards.append(reward)
            obs = next_obs
        agent.save(folder / "agent.safetensors")
    print(f"Reward per step: {pd.Series(rewards).mean():.3f}, and {log.reward.mean():.3f} by thermostat")

    (sources + agent).save(folder / "seven.safetensors")  # The eighth building starts from all seven.
    return agent, agent.export()  # The export is a plain Torch module.


if __name__ == "__main__":
    main()
