"""The model of returns, and what is tried, trusted and deployed by it."""

import itertools

import gymnasium as gym
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro import poutine

import pyro_vt as vt
from pyro_vt.algorithms.fvt.returns import infer_returns
from pyro_vt.algorithms.fvt.selection import groups
from pyro_vt.algorithms.fvt.trials import Trial


def on_shifts(toys, env, **settings):
    return toys.agent_of(env, *(toys.Shifts(kind).values() for kind in range(3)), **settings)


def rules_on(env, seed=0):
    rules = {str(action): lambda obs, action=action: action for action in range(env.action_space.n)}
    return vt.Agent(env, vt.Sources.from_policies(rules, env), seed=seed, fourier_pairs=2)


def test_the_closed_form_agrees_with_importance_sampling_of_the_model(toys):
    agent = rules_on(toys.Levers([0.0, 30.0, 15.0], ends=True, noise=20.0))
    agent.learn(4)
    model = agent.returns_model
    posterior = infer_returns(model.func, *model.args)

    def sampled(**given):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            traces = [poutine.trace(poutine.condition(model, given)).get_trace().nodes for _ in range(1_500)]
        weights = [x["trials"]["fn"].log_prob(x["trials"]["value"]).exp().item() for x in traces]
        return weights, *(
            np.array([x[name]["value"] for x in traces]) for name in ("_RETURN", "amplitude", "noise")
        )

    weights, _, *scales = sampled()
    np.testing.assert_allclose(np.log(posterior.scales), np.average(np.log(scales), 1, weights), atol=0.2)
    weights, returns, *_ = sampled(
        **dict(zip(("amplitude", "noise"), torch.tensor(posterior.scales), strict=True))
    )
    spread = posterior.covariance.diagonal()[:3] ** 0.5
    np.testing.assert_allclose(
        posterior.mean[:3], np.average(returns[:, :3], 0, weights), atol=0.2 * spread.min()
    )
    np.testing.assert_allclose(
        spread, np.cov(returns[:, :3].T, aweights=weights).diagonal() ** 0.5, rtol=0.15
    )
    best = np.bincount(returns[:, :3].argmax(1), weights, 3) / sum(weights)
    np.testing.assert_allclose([agent.trust()[name] for name in "012"], best, atol=0.1)


def test_the_model_itself_gives_untried_rules_equal_chances(toys):
    model = rules_on(toys.Levers([0.0, 1.0])).returns_model

    with torch.random.fork_rng(), pyro.plate("draws", 2_000):
        torch.manual_seed(0)
        nodes = poutine.trace(model).get_trace().nodes

    accepted = nodes["best"]["value"][nodes["is_best"]["fn"].log_factor == 0]
    assert accepted.double().mean().item() == pytest.approx(0.5, abs=0.05)


def test_an_agent_with_many_rules_goes_on_exactly_after_a_trial(tmp_path):
    env = gym.make("Pendulum-v1").unwrapped
    rules = {str(k): lambda obs, k=k: [(k - 6) * obs[2] / 4] for k in range(12)}
    agent = vt.Agent(env, vt.Sources.from_policies(rules, env), gamma=0.9, seed=0, fourier_pairs=2)
    agent.learn(50)
    agent.save(tmp_path / "agent")
    loaded, obs = vt.Agent.load(tmp_path / "agent", policies=rules), env._get_obs()

    for _ in range(8):
        next_obs, reward, *_ = env.step(action := agent.act(obs))
        for each in (agent, loaded):
            each.observe(obs, action, reward, next_obs)
        obs = next_obs

    np.testing.assert_array_equal(loaded.q_values(obs), agent.q_values(obs))


def test_rules_are_told_apart_by_their_returns_alone(toys):
    env = toys.Levers([0.0, 3.0, 1.0, 2.0], ends=True, noise=0.3)
    agent = rules_on(env)

    agent.learn(40)

    assert (agent.deployed, agent.predict(0)) == ("1", 1)
    assert agent.trust()["1"] > 0.9
    assert env.taken.count(1) > 30
    advantage = agent.to_arviz(draws=200).posterior["advantage"].mean(["chain", "draw"])
    assert advantage.values.argsort().tolist() == np.argsort(env.rewards).tolist()


def test_flat_values_get_no_credit_for_having_less_noise():
    """Two states come at random, and one pays 10. The wrong values have the smaller TD errors."""
    spaces, rng = vt.Spaces(gym.spaces.Discrete(2), gym.spaces.Discrete(2)), np.random.default_rng(0)
    layers = {name: torch.nn.Linear(2, 2, bias=False) for name in ("flat", "right")}
    layers["right"].weight.data = torch.tensor([[45.0, 55.0], [44.9, 54.9]])
    layers["flat"].weight.data = torch.tensor([[47.5, 52.5], [47.4, 52.4]])
    agent = vt.Agent(spaces, vt.Sources.from_modules(layers, spaces, gamma=0.9), seed=0, lookahead=0)
    for state, later in itertools.pairwise(rng.integers(2, size=150).tolist()):
        action = agent.act(state)
        agent.observe(state, action, 10 * state - 0.1 * action, later)
    assert agent.trust()["right"] > 0.9


def test_sources_that_act_alike_form_a_group():
    kinds = np.array([1, -1, 1, -1, -1])

    means, mass = groups(np.outer(kinds, kinds) * 0.99 + 0.01 * np.eye(5), 1_000)

    assert {tuple(np.flatnonzero(means[node])) for node in np.argsort(-mass)[:2]} == {(0, 2), (1, 3, 4)}


@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_it_finds_the_one_right_source_at_any_scale(toys, scale):
    agent = toys.agent_of(toys.corridor(scale=scale), *(toys.corridor_values(x, scale) for x in (0, 0, 1, 0)))

    episodes = agent.learn(300).episodes

    assert agent.trust()["2"] > 0.9
    assert episodes.length.tail(20).mean() < toys.STATES + 0.5


def test_a_source_that_solves_the_target_is_kept(toys):
    agent = toys.agent_of(toys.corridor(), toys.corridor_values(1))

    lengths = agent.learn(300).episodes.length

    assert (lengths == toys.STATES).mean() > 0.95
    assert agent.deployed == "0"


def test_rare_disasters_that_no_action_causes_leave_a_right_source_alone(toys):
    wasted = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        env = gym.wrappers.TransformReward(toys.corridor(), lambda x, rng=rng: x - 20 * (rng.random() < 0.04))
        lengths = toys.agent_of(env, toys.corridor_values(1), seed=seed).learn(300).episodes.length
        wasted.append((lengths - toys.STATES).sum() / 300)

    assert np.mean(wasted) < 0.1


def test_a_new_trap_on_the_sources_way_is_still_learned(toys):
    env = toys.Levers([0.5, -50.0], ends=True)

    toys.agent_of(env, [0.5, 1.0]).learn(60)

    assert np.mean(env.taken[20:]) < 0.1


def test_failing_where_another_policy_got_stuck_does_not_show_a_new_plant(toys):
    agent = toys.agent_of(toys.corridor(), toys.corridor_values(1))
    agent.learn(60)
    selector, context = agent.learner.selectors[0], agent.learner.contexts([0])[0]
    success = Trial._make(x[:1] for x in selector.record.trials)
    failure = success._replace(earned=0 * success.earned)

    def changes(trial):
        return [selector.record.add(selector.deployed, trial, context, selector.deployed) for _ in range(3)]

    assert not any(changes(failure._replace(fresh=np.array([False]))))
    assert changes(failure) == [False, False, True]


def test_when_every_source_misleads_a_snapshot_is_deployed_and_never_collapses(toys):
    agent, returns = toys.agent_of(toys.corridor(), *[toys.corridor_values(0)] * 2, kappa=10.0), []

    for _ in range(30):
        agent.learn(20)
        returns.append(agent.evaluate(toys.corridor(), 1)["return"].item())

    assert returns == sorted(returns)
    assert (returns[0], returns[-1]) == (0, 1)
    assert agent.deployed.startswith("the correction")


def test_the_readmes_agent_keeps_its_policy_and_passes_it_on(tmp_path):
    def make():
        return gym.make("pyro_vt/Rooms-v0", doors=(2.0, 8.0))

    agent, returns = vt.Agent(make(), vt.Sources.builtin("rooms").sample(10, seed=0), seed=0), []
    agent.learn(1_000)
    for _ in range(5):
        agent.learn(100)
        returns.append(agent.evaluate(make(), 10)["return"].mean())
    obs = torch.rand(50, 2, generator=torch.Generator().manual_seed(0)) * 10
    (agent.sources + agent).save(tmp_path / "sources")
    joined = vt.Sources.load(tmp_path / "sources")

    assert (returns >= 0.8 * np.maximum.accumulate(returns)).all()
    assert returns[0] > 0.5
    assert joined.actions(obs.numpy())[-1].tolist() == agent.predict(obs.numpy()).tolist()
    assert agent.export()(obs).argmax(-1).tolist() == agent.predict(obs.numpy()).tolist()
    assert vt.Agent(make(), joined, seed=0).learn(20).steps == 20


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.01, 0), (100, 0), (1, 5), (1, -5)])
def test_the_units_of_the_rewards_are_inferred(toys, scale, offset):
    env = toys.Shifts(1, scale, offset)
    agent = on_shifts(toys, env)

    agent.learn(400)

    assert agent.trust()["1"] > 0.9
    assert np.mean(env.right[-200:]) > 0.9
    truth = scale * env.values().max(1) + offset / (1 - toys.GAMMA)
    np.testing.assert_allclose(agent.q_values(np.arange(4)).mean.max(1), truth, atol=0.6 * scale)


def test_consecutive_calls_need_not_chain(toys):
    plants, agent = [toys.Shifts(2), toys.Shifts(2)], on_shifts(toys, toys.Shifts())
    plants[1].hour = 2

    for plant in plants * 200:
        obs = plant.hour
        next_obs, reward, *_ = plant.step(action := agent.act(obs))
        agent.observe(obs, action, reward, next_obs)

    assert agent.deployed == "2"
    assert np.mean(plants[0].right[-100:]) > 0.9


@pytest.mark.parametrize(("jitter", "delay"), [(1e-3, 0), (0.0, 1)], ids=["read again", "observed late"])
def test_a_sensor_may_be_read_again_and_a_step_observed_late(toys, jitter, delay):
    plant, hours, rng, waiting = toys.Shifts(2), np.eye(4), np.random.default_rng(0), []
    spaces = vt.Spaces(gym.spaces.Box(-1, 2, (4,)), plant.action_space)
    sources = vt.Sources(on_shifts(toys, plant).sources, spaces, toys.GAMMA)
    agent = vt.Agent(spaces, sources, seed=0, fourier_pairs=4, lookahead=0)
    plant.reset(seed=0)

    for _ in range(400):
        obs = hours[plant.hour] + jitter * rng.normal(size=4)
        hour, reward, *_ = plant.step(action := agent.act(obs))
        waiting.append((obs, action, reward, hours[hour]))
        if len(waiting) > delay:
            agent.observe(*waiting.pop(0))

    assert agent.deployed == "2"
    assert np.mean(plant.right[-200:]) > 0.9


def test_a_plant_that_becomes_another_known_kind_is_followed(toys):
    env = toys.Shifts(0)
    agent = on_shifts(toys, env)
    agent.learn(700)
    before, env.kind = agent.deployed, 2

    agent.learn(500)

    assert (before, agent.deployed) == ("0", "2")
    assert agent.trust()["2"] > 0.9


@pytest.mark.parametrize("mask", [[1, 1, 0], None])
def test_huge_negative_values_on_forbidden_actions_change_nothing(toys, mask):
    def taken(forbidden):
        env = toys.Levers([0.0, 1.0, -5.0], mask=mask if forbidden < -9 else [1, 1, 0], ends=True)
        toys.agent_of(env, [1.0, 0.0, forbidden], [0.5, 0.4, forbidden]).learn(60)
        return env.taken

    assert taken(-1e9) == taken(0.0)
    assert taken(0.0)[-10:] == [1] * 10


def test_a_source_is_held_only_to_the_actions_that_are_allowed(toys):
    env = toys.Levers([0.0, 1.0, 5.0], mask=[1, 1, 0], ends=True)

    history = toys.agent_of(env, [0, 1, 5]).learn(20)

    assert history.metrics["corrected"].max() < 0.1


def test_the_average_criterion_prefers_a_small_quick_reward_to_a_large_slow_one(toys):
    env = toys.Levers([2.0, 1.0], durations=[10.0, 1.0])
    agent = toys.agent_of(env, [20, 19], [19.5, 20], criterion="average")

    agent.learn(700)

    assert agent.predict(0) == 1


@pytest.mark.parametrize(("rewards", "values"), [([1.0, 1.0], [0, 0]), ([1.0], [0.5])])
def test_sources_that_prefer_no_action_are_corrected(toys, rewards, values):
    agent = toys.agent_of(toys.Levers(rewards, ends=True), values)

    agent.learn(40)

    assert agent.q_values(0).mean.max() == pytest.approx(1, abs=0.05)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_rewards_too_large_to_square_raise_no_warning_from_numpy(toys):
    agent = toys.agent_of(toys.Levers([1e30, -1e30], ends=True), [1, 0], [0, 1])

    assert agent.learn(20, callback=lambda _: None).steps == 20


@pytest.mark.parametrize(("exploration", "found"), [(1.0, True), (0.0, False)])
def test_draws_find_a_better_action_though_the_source_earns_its_values(toys, exploration, found):
    agent = toys.agent_of(toys.Levers([1.0, 2.0], ends=True), [1.0, 0.0], exploration=exploration)

    agent.learn(800)

    assert agent.predict(0) == found


def test_a_log_that_tries_every_action_says_which_source_to_deploy(toys):
    agent, rng = toys.agent_of(toys.corridor(), *map(toys.corridor_values, (0, 1))), np.random.default_rng(0)

    agent.fit(toys.log_of(toys.corridor(), lambda _: int(rng.random() < 0.7), 700))

    assert agent.trust()["1"] > 0.95
    assert agent.predict(np.arange(toys.STATES)).tolist() == [1] * toys.STATES
    assert agent.learn(toys.STATES).episodes.length.tolist() == [toys.STATES]


@pytest.mark.parametrize("usually", [0.5, 0.85])
def test_a_log_of_a_poorer_controller_that_strays_leaves_a_good_source_deployed(toys, usually):
    env, rng = toys.Levers([0.0, 1.0], ends=True), np.random.default_rng(0)
    agent = toys.agent_of(env, [0.0, 1.0])
    agent.fit(toys.log_of(env, lambda obs: int(rng.random() > usually), 200))
    assert agent.predict(0) == 1


def test_such_a_log_deploys_the_correction_where_no_source_will_do(toys):
    agent, rng = toys.agent_of(toys.corridor(), toys.corridor_values(0)), np.random.default_rng(0)

    agent.fit(toys.log_of(toys.corridor(), lambda _: int(rng.random() < 0.6), 700))

    assert agent.evaluate(toys.corridor(), 1)["return"].item() == 1


def test_a_log_of_the_sources_own_policy_leaves_it_deployed(toys):
    env, sources = gym.make("pyro_vt/MountainCar-v0"), vt.Sources.builtin("mountain-car").sample(3, seed=0)
    agent = vt.Agent(env, sources, seed=0, fourier_pairs=16, hidden_features=32)
    before = agent.evaluate(env, 3)["return"].mean()

    agent.fit(toys.log_of(env, agent.predict, 1_100))

    assert agent.evaluate(env, 3)["return"].mean() >= before


class Shop(gym.Env):
    """Orders crates of five, which arrive after the next day. It sees its stock and the last order."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (2,)), gym.spaces.Discrete(7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.coming, self.day = 25, 15, 0
        return np.float32([self.stock, self.coming]), {}

    def step(self, action):
        sold = min(self.stock, self.np_random.poisson(15))
        profit = 2 * sold - self.coming - 0.2 * (self.stock - sold)
        self.stock, self.coming, self.day = self.stock - sold + self.coming, 5 * int(action), self.day + 1
        return np.float32([self.stock, self.coming]), profit / 15, False, self.day == 40, {}


def ordering_up_to(level):
    """Q-values whose best order brings the stock and what is coming nearest to `level`."""
    layer, orders = torch.nn.Linear(2, 7), 5 * torch.arange(7.0)
    layer.weight.data = -0.002 * orders[:, None].repeat(1, 2)
    layer.bias.data = 15 + 0.002 * orders * (level - orders / 2)
    return layer


def test_an_inventory_rules_log_lifts_poorer_sources_to_what_the_rule_earns():
    def rule(obs):
        return int(np.clip(round((52 - obs.sum()) / 5), 0, 6))

    def days(policy, seeds):
        env, rows = Shop(), []
        for seed in seeds:
            obs, over = env.reset(seed=seed)[0], False
            while not over:
                next_obs, reward, _, over, _ = env.step(action := policy(obs))
                rows.append((obs, action, reward, next_obs, over))
                obs = next_obs
        return pd.DataFrame(rows, columns=["obs", "action", "reward", "next_obs", "truncated"])

    sources = vt.Sources.from_modules([ordering_up_to(x) for x in (20, 30, 36)], Shop(), gamma=0.95)
    agent, unseen = vt.Agent(Shop(), sources, seed=0), range(100, 105)
    wanted, before = (days(policy, unseen).reward.mean() for policy in (rule, agent.predict))

    agent.fit(vt.Transitions.from_frame(days(rule, range(25))))

    assert before < 0.85 * wanted
    assert days(agent.predict, unseen).reward.mean() > 0.97 * wanted
