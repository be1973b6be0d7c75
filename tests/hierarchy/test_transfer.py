import numpy as np
import pytest
from hierarchy_toys import trained

import pyro_vt as vt
from pyro_vt.envs.agv_small import AGVSmall
from pyro_vt.hierarchy.exact import FiniteTask
from pyro_vt.hierarchy.prior import pooled
from pyro_vt.hierarchy.values import TableName, Tables

LEFT, RIGHT = TableName("C", "Go", "Left"), TableName("C", "Go", "Right")


def source(rows):
    tables = Tables(0.5)
    for key, row in enumerate(rows):
        for name, value in zip((LEFT, RIGHT), row, strict=True):
            tables.add(name, (key,), value, count=1_000)
    return tables.state_dict()


@pytest.fixture(scope="module")
def experts():
    rewards = [(20, 1), (1, 20), (25, 4), (3, 26)]
    return [trained(AGVSmall(own), 6_000, seed=seed) for seed, own in enumerate(rewards)]


def test_the_prior_recovers_each_entrys_own_spread_whatever_the_level():
    rng = np.random.default_rng(0)
    means, spreads = np.array([[1.0, 4.0], [2.0, -3.0]]), np.array([[0.0], [2.0]])
    values = means + 50 * rng.normal(size=(600, 2, 1)) + spreads * rng.normal(size=(600, 2, 2))

    prior = pooled([source(rows) for rows in values])

    at = np.array([[prior.find(name, (key,)) for name in (LEFT, RIGHT)] for key in range(2)])
    np.testing.assert_allclose(np.array(prior.values)[at], values.mean(0))
    halved = np.diff(values).var(0, ddof=1) / 2  # A difference within a row is free of the level.
    np.testing.assert_allclose(np.array(prior.variances)[at], halved.repeat(2, 1), atol=0.01)


def test_one_source_or_identical_ones_are_copied(experts, tmp_path):
    experts[0].save(tmp_path / "expert")
    own = experts[0].tables().query("updates > 0").set_index(["part", "caller", "child", "key"])

    for sources in (experts[0], [experts[0], tmp_path / "expert"]):
        copy = vt.HierarchicalAgent(AGVSmall(), sources).tables().set_index(own.index.names)
        assert copy["mean"].to_dict() == pytest.approx(own["mean"].to_dict())
        assert copy["std"].max() < 1e-9


def test_transfer_finds_the_new_optimum_sooner_than_scratch(experts):
    env = AGVSmall((4, 24))

    warm, cold = (trained(AGVSmall((4, 24)), 3_000, sources) for sources in (experts, None))

    assert FiniteTask.under(warm, env).gain() == pytest.approx(FiniteTask.of(env).gain())
    assert warm.history.episodes["return"].sum() > cold.history.episodes["return"].sum() + 1_000


def test_choices_are_drawn_where_the_sources_disagree(experts):
    def first_actions(obs, **keywords):
        agents = [
            vt.HierarchicalAgent(AGVSmall(), prior, seed=seed, epsilon=0, **keywords) for seed in range(20)
        ]
        return {agent.act(np.array(obs)) for agent in agents}

    prior = vt.HierarchicalAgent(AGVSmall(), experts).sources

    assert len(first_actions([2, 0, 0])) > 1  # Between the machines.
    assert len(first_actions([2, 0, 0], draw_scale=0)) == 1


def test_unfit_sources_are_refused(experts):
    with pytest.raises(ValueError, match="method: har against rar"):
        vt.HierarchicalAgent(AGVSmall(), experts, method="rar")
    with pytest.raises(ValueError, match="Source 1 has taken no steps"):
        vt.HierarchicalAgent(AGVSmall(), [experts[0], vt.HierarchicalAgent(AGVSmall())])
    with pytest.raises(ValueError, match="must be a HierarchicalAgent"):
        vt.HierarchicalAgent(AGVSmall(), [object()])
    with pytest.raises(ValueError, match="no sources"):
        vt.HierarchicalAgent(AGVSmall(), [])
