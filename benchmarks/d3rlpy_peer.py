"""d3rlpy's fitted Q evaluation and CQL on one log. ``forecasts.py`` runs it in d3rlpy's own environment.

    python benchmarks/d3rlpy_peer.py FOLDER

It reads ``log.npz`` there, and writes ``values.npy`` and an ONNX policy for each weight of the penalty.
"""

import os
import sys
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

FQE_STEPS, CQL_STEPS, PENALTIES = 3_000, 4_000, (0.2, 2.0)

os.chdir(sys.argv[1])
torch.set_num_threads(1)
d3rlpy.seed(0)
log = dict(np.load("log.npz"))
obs, continuous = log["obs"], log["action"].dtype.kind == "f"
dataset = d3rlpy.dataset.MDPDataset(
    obs, log["action"], log["reward"], log["terminated"], log["truncated"], action_size=int(log["width"])
)
network, shared = (
    d3rlpy.models.VectorEncoderFactory([64, 64]),
    {"gamma": float(log["gamma"]), "batch_size": 128},
)
discrete = {"encoder_factory": network, "learning_rate": 1e-3, "target_update_interval": 25, **shared}
rows = {x.tobytes(): row for row, x in enumerate(obs)}


def trained(algorithm, steps):
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(dataset, n_steps=steps, n_steps_per_epoch=steps, **quiet)
    return algorithm


def value(actions):
    """Evaluate the policy that takes these actions in the log's states, from where its episodes begin."""

    def act(batch):  # A terminal step's successor is a placeholder, whose value is not used.
        return torch.from_numpy(actions[[rows.get(x.tobytes(), 0) for x in batch.numpy()]])

    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    kind = d3rlpy.ope.FQE if continuous else d3rlpy.ope.DiscreteFQE
    evaluation = trained(kind(policy, d3rlpy.ope.FQEConfig(**discrete)), FQE_STEPS)
    return evaluation.predict_value(obs[log["starts"]], actions[log["starts"]]).mean()


np.save("values.npy", [value(actions) for actions in log["advice"]])
for penalty in PENALTIES:
    if continuous:
        rates = {
            "actor_learning_rate": 1e-3,
            "critic_learning_rate": 1e-3,
            "alpha_learning_rate": 0.0,
            "tau": 0.03,
        }
        networks = {
            "actor_encoder_factory": network,
            "critic_encoder_factory": network,
            "n_action_samples": 4,
        }
        config = d3rlpy.algos.CQLConfig(conservative_weight=penalty, **rates, **networks, **shared)
    else:
        config = d3rlpy.algos.DiscreteCQLConfig(alpha=penalty, **discrete)
    trained(config.create(), CQL_STEPS).save_policy(f"{penalty}.onnx")
