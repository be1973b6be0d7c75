"""A task graph of one's own: Gymnasium's Taxi, split up as by Dietterich (2000)."""

import gymnasium as gym

import pyro_vt as vt
from pyro_vt.hierarchy import Action, Subtask, TaskGraph

taxi = gym.make("Taxi-v4").unwrapped
ON_BOARD = 4
MOVES = ["South", "North", "East", "West"]
DRIVES = ["ToR", "ToG", "ToY", "ToB"]


def drive(stand):
    return Subtask(
        DRIVES[stand],
        MOVES,
        variables=["row", "column"],
        starts=lambda s: stand == (s.destination if s.passenger == ON_BOARD else s.passenger),
        until=lambda s: (s.row, s.column) == taxi.locs[stand],
    )


graph = TaskGraph(
    Subtask("Root", ["Get", "Put"]),
    Subtask(
        "Get",
        ["Pickup", *DRIVES],
        variables=["row", "column", "passenger"],
        until=lambda s: s.passenger == ON_BOARD,
    ),
    Subtask(
        "Put",
        ["Dropoff", *DRIVES],
        variables=["row", "column", "destination"],
        until=lambda s: s.passenger != ON_BOARD,
    ),
    *map(drive, range(4)),
    *(Action(name, action, variables=[]) for action, name in enumerate(MOVES)),
    Action("Pickup", 4),
    Action("Dropoff", 5),
    variables=["row", "column", "passenger", "destination"],
    decode=taxi.decode,
)

if __name__ == "__main__":
    agent = vt.HierarchicalAgent(gym.make("Taxi-v4"), method="maxq", graph=graph, seed=0)
    agent.learn(30_000)
    print(agent.evaluate(gym.make("Taxi-v4"), episodes=100)["return"].mean())
