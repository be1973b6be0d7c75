import dataclasses
import importlib
import os
from contextlib import contextmanager
from functools import partial
from multiprocessing import forkserver

import gymnasium as gym
import pytest
from pandas.testing import assert_frame_equal
from study_toys import Corridor, Dice, die_once, interrupt_the_parent

import pyro_vt as vt
from pyro_vt.core.storage import load_state
from pyro_vt.experiments.workers import in_parallel

OPTIONS = {"methods": "ft", "runs": 6, "chunk_runs": 2, "explore_steps": 10}


def assert_only_the_killed_chunk_ran_twice(family, folder, **where):
    results = vt.run(family, callback=partial(die_once, folder), **OPTIONS, **where)

    alone = vt.run(family, **OPTIONS)
    assert_frame_equal(results.episodes, alone.episodes, check_exact=True)
    assert_frame_equal(results.metrics, alone.metrics, check_exact=True)
    starts = [(folder / f"starts-{run}").read_text().split() for run in range(6)]
    assert str(os.getpid()) not in {pid for pids in starts for pid in pids}
    assert [len(pids) for pids in starts] == [1, 1, 2, 2, 1, 1]


def test_local_workers_equal_one_and_survive_a_kill(family, tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "OnlyHere-v0", gym.envs.registration.EnvSpec("OnlyHere-v0", Corridor))
    family = dataclasses.replace(family, env="OnlyHere-v0")

    assert_only_the_killed_chunk_ran_twice(family, tmp_path, workers=2)


def test_ctrl_c_lets_local_workers_save_every_step(family, tmp_path):
    callback = partial(interrupt_the_parent, tmp_path)

    with pytest.raises(KeyboardInterrupt):
        vt.run(family, Dice, runs=2, chunk_runs=1, steps=10**6, workers=2, callback=callback, out=tmp_path)

    for run in range(2):
        state = load_state(tmp_path / "chunks" / f"0-{run}.checkpoint", "chunk checkpoint")
        assert state["loop"]["history"]["steps"] == int((tmp_path / f"step-{run}").read_text())


@contextmanager
def dask_cluster(**options):
    import dask
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    scheduler = {"dashboard_address": "127.0.0.1:0"}  # It serves health checks even with no dashboard.
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        LocalCluster(threads_per_worker=1, scheduler_kwargs=scheduler, **loopback, **options) as cluster,
    ):
        yield cluster.scheduler_address


def test_a_dask_cluster_equals_one_worker_and_survives_a_kill(family, tmp_path):
    forkserver.set_forkserver_preload(["distributed", "pyro_vt.experiments.job"])  # Torch loads only once.
    forkserver.ensure_running()
    with dask_cluster(n_workers=2) as address:
        assert_only_the_killed_chunk_ran_twice(family, tmp_path, scheduler=address)


def test_a_dask_worker_that_lacks_a_module_is_an_error_and_serves_on():
    class NeedsAModule:
        def __reduce__(self):
            return importlib.import_module, ("installed_only_here",)

    with dask_cluster(n_workers=1, processes=False) as address:
        with pytest.raises(ImportError, match=r"Dask worker cannot load.*installed_only_here"):
            list(in_parallel(print, [(NeedsAModule(),)], None, address))

        assert list(in_parallel(divmod, [(7, 2)], None, address)) == [(3, 1)]


def test_jobs_run_on_one_thread_and_the_callers_count_returns():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert list(in_parallel(torch.get_num_threads, [(), ()], 1)) == [1, 1]
        assert torch.get_num_threads() == 2
        with pytest.raises(ZeroDivisionError):
            list(in_parallel(divmod, [(1, 0)], None))
    finally:
        torch.set_num_threads(before)
