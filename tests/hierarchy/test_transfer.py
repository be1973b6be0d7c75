from pathlib import Path

import arviz as az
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

    prior, _ = pooled([source(rows) for rows in values])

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


@pytest.mark.parametrize(("rewards", "alike"), [((4, 24), {1, 3}), ((22, 2), {0, 2})])
def test_trust_moves_to_the_sources_that_favour_the_same_part(experts, rewards, alike, tmp_path):
    agent = vt.HierarchicalAgent(AGVSmall(rewards), experts, seed=0)
    assert list(agent.trust().values()) == pytest.approx([0.25] * 4)

    agent.learn(3_000)
    agent.save(tmp_path / "agent")

    trust = agent.trust()
    assert set(list(trust)[:2]) == {f"source-{index}" for index in alike}
    assert sum(list(trust.values())[:2]) > 0.65
    assert vt.HierarchicalAgent.load(tmp_path / "agent").trust() == trust
    assert agent.diagnose().flagged == []


def test_the_diagnosis_flags_a_task_that_the_sources_do_not_span(experts):
    assert trained(AGVSmall((300, 2)), 3_000, experts).diagnose().flagged == ["prior"]
    assert "no spread" in str(trained(AGVSmall(), 10, experts[:1]).diagnose())
    with pytest.raises(ValueError, match="no sources"):
        experts[0].diagnose()


def test_arviz_gets_draws_of_the_chosen_entries_before_and_after(experts):
    agent = vt.HierarchicalAgent(AGVSmall((4, 24)), experts, seed=0)
    before = agent.tables().query("part == 'E' and child == 'North'")
    agent.learn(300)
    after = before[["part", "caller", "child", "key"]].merge(agent.tables()).set_index(before.index)

    data = agent.to_arviz(before, draws=4_000)

    assert (after["std"] < before["std"]).any()
    for group, table in {"prior": before, "posterior": after}.items():
        values = data[group]["value"].to_numpy()[0]
        assert (abs(values.mean(0) - table["mean"]) <= 0.1 * table["std"] + 1e-9).all()
        np.testing.assert_allclose(values.std(0), table["std"], rtol=0.1, atol=1e-9)
    assert len(az.summary(agent.to_arviz(draws=50), kind="stats")) == 100
    with pytest.raises(ValueError, match="rows of agent"):
        agent.to_arviz(before.head(0))


def test_a_released_prior_is_examined_as_far_as_it_was_kept():
    agent = vt.HierarchicalAgent.load(Path(__file__).parents[1] / "stored/1/agents/har-transfer.safetensors")

    assert list(agent.diagnose().findings) == ["movement", "prior"]
    assert agent.to_arviz(agent.tables(), draws=2).prior["value"].notnull().all()
    with pytest.raises(ValueError, match="built from the sources"):
        agent.trust()


def test_unfit_sources_are_refused(experts):
    with pytest.raises(ValueError, match="method: har against rar"):
        vt.HierarchicalAgent(AGVSmall(), experts, method="rar")
    with pytest.raises(ValueError, match="Source 1 has taken no steps"):
        vt.HierarchicalAgent(AGVSmall(), [experts[0], vt.HierarchicalAgent(AGVSmall())])
    with pytest.raises(ValueError, match="must be a HierarchicalAgent"):
        vt.HierarchicalAgent(AGVSmall(), [object()])
    with pytest.raises(ValueError, match="no sources"):
        vt.HierarchicalAgent(AGVSmall(), [])
