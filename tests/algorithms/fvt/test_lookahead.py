import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyro_vt as vt
from pyro_vt.algorithms.fvt.lookahead import LookAhead

WANTED = 0.7


class Tank(gym.Env):
    """Keeps half its level at each step, and gains what is pumped. The reward is minus the miss, squared."""

    observation_space = gym.spaces.Box(0, 2, (1,))

    def __init__(self, actions=None, *, pump=0.5, noise=0.0, length=20, mask=None):
        self.action_space = actions or gym.spaces.Box(0, 1, (1,))
        self.pump, self.noise, self.length, self.taken = pump, noise, length, []
        self.info = {} if mask is None else {"action_mask": np.array(mask)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.age = self.np_random.uniform(0.2, 0.8), 0
        return np.float32([self.level]), self.info

    def step(self, action):
        self.taken.append(action)
        share = np.mean(action) / (1 if isinstance(self.action_space, gym.spaces.Box) else 4)
        self.level = float(
            np.clip(self.level / 2 + self.pump * share + self.noise * self.np_random.normal(), 0, 2)
        )
        self.age += 1
        return (
            np.float32([self.level]),
            -((self.level - WANTED) ** 2),
            False,
            self.age == self.length,
            self.info,
        )


def steady(share):
    """A rule that holds the level at about `share`, and leans against any miss."""
    return lambda obs: np.clip([share + (share - obs[0]) / 2], 0, 1)


def steady_return(share, steps=20):
    """Its expected return. The miss from `share` falls to a quarter at each step."""
    left = 0.25 ** np.arange(1, steps + 1)
    return -np.sum((share + left * (0.5 - share) - WANTED) ** 2 + left**2 * 0.03)


def agent_for(env, rules=None, **settings):
    sources = vt.Sources.from_policies(rules or {"low": steady(0.4)}, env)
    return vt.Agent(env, sources, **{"seed": 0, "gamma": 0.9, "lookahead": 6, "fourier_pairs": 4} | settings)


def log_of(rule, rows=400, stray=0.0, env=None, shuffled=False, **options):
    env, rng, found = env or Tank(**options), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for _ in range(rows):
        action = rng.random(1) if rng.random() < stray else rule(obs)
        later, reward, _, truncated, _ = env.step(action)
        found.append((obs[0], action[0], reward, later[0], truncated))
        obs = env.reset()[0] if truncated else later
    frame = pd.DataFrame(found, columns=["s", "action", "reward", "s2", "truncated"])
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    return vt.Transitions.from_frame(frame, obs=["s"], next_obs=["s2"])


def earned(policy, episodes=5):
    env, total = Tank(), 0.0
    for seed in range(episodes):
        obs, truncated = env.reset(seed=seed)[0], False
        while not truncated:
            obs, reward, _, truncated, _ = env.step(policy(obs))
            total += reward
    return total / episodes


@pytest.fixture(scope="module")
def learned():
    agent = agent_for(Tank())
    agent.learn(200)
    return agent


@pytest.fixture(scope="module")
def fitted():
    rules = {"lowest": steady(0.25), "low": steady(0.4), "good": steady(0.55)}
    agent = agent_for(Tank(noise=0.01), rules)
    agent.fit(log_of(steady(0.45), stray=0.2, noise=0.01))
    return agent, agent.forecast(20)


def test_looking_ahead_beats_the_only_source_and_is_deployed(learned):
    assert learned.history.episodes["return"].tail(4).mean() > steady_return(0.4) / 10
    assert learned.deployed == "a look-ahead around low"
    assert earned(learned.predict) > steady_return(0.4) / 10
    assert earned(agent_for(Tank(), lookahead=0).predict) == pytest.approx(steady_return(0.4), rel=0.05)


def test_a_snapshot_that_fails_its_own_trial_is_never_deployed(monkeypatch):
    def spoilt(ahead, base):
        planned = snapshot(ahead, base)
        return replace(planned, plans=planned.plans.take([0])._replace(bias=np.array([[-2.0]])))

    snapshot, agent = LookAhead.snapshot, agent_for(env := Tank())
    monkeypatch.setattr(LookAhead, "snapshot", spoilt)
    for _ in range(7):
        agent.learn(20)
        assert agent.deployed == "low"

    assert (np.reshape(env.taken, (7, 20)).max(1) < 0.1).any()  # It did stop the pump for an episode.


def test_predict_depends_on_the_observation_alone(learned):
    obs = np.float32(np.linspace(0.1, 1, 11)[:, None])
    together = learned.predict(obs)
    np.testing.assert_allclose(together, [learned.predict(x) for x in obs[::-1]][::-1], atol=1e-5)
    assert (learned.predict(obs, allowed=(0.2, 0.3)) <= 0.3).all()


def test_the_export_earns_as_much_as_the_look_ahead(learned):
    module = learned.export()
    assert earned(lambda obs: module(torch.tensor(obs)).numpy()) > steady_return(0.4) / 10


def test_a_saved_look_ahead_goes_on_exactly(tmp_path):
    whole, stopped = agent_for(Tank()), agent_for(Tank())
    whole.learn(110)
    stopped.learn(73)
    stopped.save(tmp_path / "a.safetensors")
    resumed = vt.Agent.load(tmp_path / "a.safetensors", stopped.env, policies={"low": steady(0.4)})
    resumed.learn(37)
    np.testing.assert_array_equal(resumed.env.taken, whole.env.taken)
    assert resumed.deployed == whole.deployed
    np.testing.assert_array_equal(resumed.predict([0.3]), whole.predict([0.3]))


@pytest.mark.parametrize(
    ("space", "rule", "mask"),
    [
        (gym.spaces.Discrete(5), lambda obs: int(obs[0] < 0.2) + 1, [1, 1, 1, 1, 0]),
        (gym.spaces.MultiDiscrete([5, 5]), lambda obs: [1, int(obs[0] < 0.3) + 1], [1] * 9 + [0]),
    ],
)
def test_plans_for_categorical_actions_gain_within_their_masks(space, rule, mask):
    agent = agent_for(env := Tank(space, mask=mask), {"rule": rule})
    agent.learn(160)
    assert max(np.ravel(action)[-1] for action in env.taken) == 3
    assert agent.history.episodes["return"].tail(2).mean() > -0.5  # The rule's is below -2.


def test_a_known_reward_is_used_where_no_transition_has_been():
    agent = agent_for(env := Tank(), reward=lambda obs, action, next_obs: -((next_obs[0] - WANTED) ** 2))
    agent.learn(99)
    assert env.level == pytest.approx(WANTED, abs=0.03)

    simulator = agent.learner.ahead[0].dynamics.simulator
    rollout = simulator.roll_out(lambda *_: np.ones((simulator.draws, 1, 1)), np.array([[1.9]]), np.zeros(1))
    np.testing.assert_allclose(rollout.reward, -((rollout.obs[1:, ..., 0] - WANTED) ** 2), atol=1e-6)
    with pytest.raises(ValueError, match="one number"):
        agent_for(Tank(), reward=lambda *_: "much").learn(10)


def test_a_controller_with_a_memory_sees_only_real_observations():
    class Counting:
        def reset(self):
            self.seen = 0

        def __call__(self, obs):
            self.seen += 1
            return steady(0.4)(obs)

    agent = agent_for(Tank(length=1_000), {"counting": (controller := Counting())})
    agent.learn(90)
    assert controller.seen == 90
    assert agent.env.level > 0.6


def test_the_model_predicts_the_plant_and_doubts_what_it_has_not_seen():
    agent = agent_for(Tank())
    agent.fit(log_of(steady(0.4), rows=200, stray=0.3))
    table = agent.dynamics.predictions(15)
    np.testing.assert_allclose(table["mean"], table.real, atol=5e-3)
    assert agent.diagnose().figures["dynamics_horizon"] == 6

    simulator = agent.learner.ahead[0].dynamics.simulator
    half = np.full((simulator.draws, 2, 1), 0.5)
    rollout = simulator.roll_out(lambda *_: half, np.array([[0.4], [1.2]]), np.zeros(1))
    near, far = rollout.obs[1, :, :, 0].T
    assert near.mean() == pytest.approx(0.45, abs=2e-3)
    assert far.std() > 5 * near.std()


def test_the_scales_are_a_mode_of_the_pyro_model(fitted):
    dynamics, belief = fitted[0].dynamics, fitted[0].learner.ahead[0].dynamics

    def density(noise_factor):
        scales = belief.scales()
        given = pyro.condition(dynamics.model.outcomes, scales | {"noise": scales["noise"] * noise_factor})
        return pyro.poutine.trace(given).get_trace(dynamics.batch()).log_prob_sum()

    assert density(1) > max(density(0.4), density(2.5))
    assert belief.noise[0] == pytest.approx(0.01, rel=0.3)
    assert "terminated" in pyro.poutine.trace(dynamics.model).get_trace(dynamics.batch()).observation_nodes


def test_the_model_opens_in_arviz_and_is_drawn(fitted):
    agent, table = fitted
    data = agent.dynamics.to_arviz()
    drawn, real = (
        x["outcome"].sel(output="[0]") for x in (data["posterior_predictive"], data["observed_data"])
    )
    assert (
        0.75
        < float((abs(drawn.mean(("chain", "draw")) - real) < 1.645 * drawn.std(("chain", "draw"))).mean())
        < 0.98
    )
    assert len(vt.plots.dynamics(agent, "reward", steps=10).lines[-1].get_ydata()) == 10
    assert [x.get_text() for x in vt.plots.forecast(table).get_yticklabels()] == list(table.index)


def test_a_model_of_noise_is_not_planned_in():
    agent = agent_for(Tank(noise=5.0))
    agent.learn(250)
    assert "does not plan" in agent.diagnose().findings["dynamics"].text
    assert agent.deployed == "low"


def test_a_changed_plant_gets_a_new_model():
    agent = agent_for(env := Tank())
    agent.learn(400)
    env.pump = 0.9
    agent.learn(200)
    assert agent.history.episodes["return"].tail(2).mean() > -0.1


def test_forecasts_hold_the_closed_form_and_fit_deploys_a_better_policy(fitted):
    agent, table = fitted
    truth = pd.Series({"lowest": steady_return(0.25), "low": steady_return(0.4), "good": steady_return(0.55)})
    sources = table.drop("agent")
    assert ((sources.low < truth) & (truth < sources.high)).all()
    assert list(sources.note != "") == [True, False, False]  # The log never saw the tank so low.
    assert (sources.high - sources.low < truth.abs() / 4)[1:].all()
    assert table.p_better["lowest"] < 0.05 < 0.95 < table.p_better["agent"]
    assert "very likely better than the logged controller" in table.attrs["verdict"]
    assert earned(agent.predict) > steady_return(0.45) / 4


def test_a_log_without_other_actions_leaves_its_controller_deployed_and_says_why():
    agent = agent_for(Tank(), {"high": steady(1.0), "idle": steady(0.0), "near": steady(0.59)})
    agent.fit(log_of(steady(0.65), rows=200))
    table = agent.forecast(20)
    assert earned(agent.predict) > steady_return(0.65) - 0.05
    assert "never" in table.note["high"]
    assert "never" in table.note["near"]
    width = table.high - table.low
    assert width["high"] > 3 * width["agent"]


def test_a_forecast_needs_data_and_the_default_method():
    with pytest.raises(ValueError, match="Call fit"):
        agent_for(Tank()).forecast(10)
    with pytest.raises(ValueError, match="Use fvt"):
        vt.Agent(Tank(), vt.Sources.from_policies([steady(0.4)], Tank()), method="bandit").forecast(10)


@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_misleading_sources_cost_no_more_than_the_budget(budget):
    rules = {"idle": steady(0.0), "trickle": steady(0.1), "today": steady(0.6), "flood": steady(1.0)}
    agent = agent_for(Tank(), rules, baseline="today", budget=budget, lookahead=0)
    assert agent.deployed == "today"
    shortfall = (steady_return(0.6) - agent.learn(400).episodes["return"]).cumsum()
    assert shortfall.max() < budget + 0.6  # One step of the worst source costs about 0.4.
    assert agent.history.metrics.spent.iloc[-1] == pytest.approx(shortfall.iloc[-1], abs=0.15)


def test_gains_add_to_the_budget():
    agent = agent_for(Tank(), baseline="low", budget=0.5)
    history = agent.learn(160)
    gained = (history.episodes["return"] - steady_return(0.4)).sum()
    assert gained > 5
    assert history.metrics.spent.iloc[-1] == pytest.approx(-gained, rel=0.15)
    assert vt.plots.spent(agent).lines[-1].get_ydata()[-1] > 3


def episodes_of(lengths, last_reward):
    """Walks along a line that terminate after so many steps, each of which costs 0.1 to 0.2."""
    rng, frames = np.random.default_rng(0), []
    for length in lengths:
        place, ends = np.linspace(0, 1, length + 1), np.arange(length) == length - 1
        reward = ends * last_reward - rng.uniform(0.1, 0.2, length)
        frames.append(pd.DataFrame({"obs": place[:-1], "next_obs": place[1:], "action": 0.5}))
        frames[-1] = frames[-1].assign(reward=reward, terminated=ends)
    return vt.Transitions.from_frame(pd.concat(frames))


@pytest.mark.parametrize(
    ("lengths", "last_reward", "limit"),
    [
        ([20] * 5, 0, 20),
        ([20, 20, 20, 7, 12], 0, 20),
        ([20, 20, 19, 19, 18], 0, None),
        ([20] * 5, 100, None),
    ],
)
def test_equally_long_walks_to_a_goal_are_no_time_limit(lengths, last_reward, limit):
    agent = agent_for(Tank(), {"walk": lambda obs: [0.5]})
    agent.fit(episodes_of(lengths, last_reward))
    assert agent.learner.ahead[0].dynamics.limit == limit
    assert agent.forecast(40).loc["walk", "mean"] == pytest.approx(last_reward - 3, abs=1.5)


def test_a_log_of_the_baseline_prices_stretches_of_another_length():
    agent = agent_for(env := Tank(length=10_000), baseline="low", budget=0.5)
    agent.fit(log_of(steady(0.4), rows=200, length=37))
    rewards = []
    agent.learn(150, callback=lambda report: rewards.append(report["reward"]))
    assert env.level > 0.6
    assert agent.history.metrics.spent.iloc[-1] == pytest.approx(-0.09 * 150 - sum(rewards), rel=0.15)


def test_a_baseline_must_be_a_source_and_a_budget_needs_one():
    with pytest.raises(ValueError, match="Did you mean 'low'"):
        agent_for(Tank(), baseline="loww")
    with pytest.raises(ValueError, match="needs baseline"):
        agent_for(Tank(), budget=math.pi)


class Cellar(gym.Env):
    """Cools by a degree unless it is heated, at a small cost. Frost is paid for dearly, and only then."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.degrees, self.steps = 20, 0
        return np.float32([20]), {}

    def step(self, action):
        self.degrees, self.steps = min(self.degrees + 2 * action - 1, 20), self.steps + 1
        reward = self.steps % 2 - 0.05 * action - 3 * (self.degrees <= 0)
        return np.float32([self.degrees]), reward, False, False, {}


def test_a_loss_that_shows_late_is_approached_by_small_steps():
    rules = {"off": lambda obs: 0, "on": lambda obs: 1}
    agent, rewards = agent_for(Cellar(), rules, baseline="on", budget=3.0, lookahead=0), []
    agent.learn(200, callback=lambda report: rewards.append(report["reward"]))
    shortfall = np.cumsum(np.arange(1, 201) % 2 - 0.05 - rewards)
    assert shortfall.min() < -0.1  # It did try going without.
    assert shortfall.max() < 1e-6


def test_a_model_that_foresees_returns_no_better_than_the_values_has_little_weight():
    def standing(noise):
        rng, layer = np.random.default_rng(0), torch.nn.Linear(1, 5)
        layer.weight.data[:], layer.bias.data[:] = 0.1, torch.tensor([-1, -0.9, -1, -1, -1])
        env = gym.wrappers.TransformReward(Tank(gym.spaces.Discrete(5)), lambda x: x + noise * rng.normal())
        agent = vt.Agent(env, vt.Sources.from_modules([layer], env, gamma=0.9), seed=0, lookahead=6)
        agent.learn(200)
        return agent.learner.ahead[0].standing

    values = np.sum(0.81 ** np.arange(6))  # The variance of six discounted draws; the model's error adds six.
    assert standing(3.0) == pytest.approx(values / (values + 4 * 6), rel=0.5)
    assert standing(0.0) > 0.9


RULES = {"idle": steady(0.0), "trickle": steady(0.1), "today": steady(0.6), "flood": steady(1.0)}


def test_a_small_part_of_a_wide_range_of_actions_is_told_apart():
    agent = agent_for(Tank(gym.spaces.Box(0, 20, (1,))), RULES, baseline="today", budget=1.0, lookahead=0)
    assert (steady_return(0.6) - agent.learn(200).episodes["return"]).sum() < 1.6

    agent = agent_for(Tank(gym.spaces.Box(0, 20, (1,))), RULES, lookahead=0)
    agent.fit(log_of(steady(0.6), rows=100))
    assert agent.deployed == "today"


def test_the_pieces_of_a_long_first_episode_are_not_taken_for_whole_ones():
    class Long(Tank):
        def step(self, action):
            obs, reward, _, over, info = super().step(action)
            return obs, reward - 1, over, False, info

    agent = agent_for(Long(length=80), RULES, baseline="today", budget=2.0, lookahead=0)
    history = agent.learn(400)
    shortfall = (steady_return(0.6, 80) - 80 - history.episodes["return"]).sum()
    assert shortfall < 2.6
    assert history.metrics.spent.iloc[-1] == pytest.approx(shortfall, abs=0.3)


def test_a_logs_stray_actions_are_not_charged_to_the_baseline():
    agent = agent_for(
        Tank(), {"today": steady(0.7), "low": steady(0.62)}, baseline="today", budget=0.1, lookahead=0
    )
    agent.fit(log_of(steady(0.7), rows=200, stray=0.2))
    history = agent.learn(200)
    shortfall = (steady_return(0.7) - history.episodes["return"]).sum()
    assert history.metrics.spent.iloc[-1] == pytest.approx(shortfall, abs=0.1)  # The strays cost 0.8.


def test_code_that_knows_only_whole_states_is_asked_about_those():
    pump = {level: steady(0.4)([level / 50]) for level in range(101)}
    pay = {level: -((level / 50 - WANTED) ** 2) for level in range(101)}

    def actions(key):
        env = gym.wrappers.TransformObservation(
            Tank(), lambda x: np.rint(50 * x), gym.spaces.Box(0, 100, (1,))
        )
        agent = agent_for(env, {"table": lambda obs: pump[key(obs[0])]}, reward=lambda *x: pay[key(x[2][0])])
        assert agent.learn(80).episodes["return"].max() > steady_return(0.4) / 2
        return env.unwrapped.taken

    np.testing.assert_array_equal(actions(float), actions(round))


def test_code_that_knows_only_real_states_is_asked_about_the_nearest():
    env, seen = Tank(), {0.0}  # An agent first asks about one example from the space.

    def recorded(obs):
        seen.add(float(obs[0]))
        return obs

    def rule(obs):
        return steady(0.4)(obs) if float(obs[0]) in seen else 1 / 0

    agent = agent_for(gym.wrappers.TransformObservation(env, recorded, env.observation_space), {"rule": rule})
    assert agent.learn(60).steps == 60
    assert agent.forecast(20)["mean"]["rule"] == pytest.approx(steady_return(0.4), rel=0.2)


def test_a_reward_that_is_not_finite_in_imagination_leaves_the_budget_standing():
    def reward(obs, action, next_obs):
        return np.nan if next_obs[0] < 0.4 else -((next_obs[0] - WANTED) ** 2)

    agent = agent_for(Tank(noise=0.02), {"today": steady(0.45)}, baseline="today", budget=0.5, reward=reward)
    assert np.isfinite(agent.learn(100).metrics[["spent", "left"]]).all(axis=None)


def test_a_later_log_of_a_poorer_controller_does_not_replace_the_better_one():
    agent = agent_for(Tank(), lookahead=0)
    agent.fit(log_of(steady(0.7), rows=200))
    agent.fit(log_of(steady(0.3), rows=40))
    assert earned(agent.predict) > steady_return(0.7) - 0.02


def test_one_more_step_of_the_controller_shows_no_more_of_other_actions():
    agent = agent_for(Tank(), {"today": steady(0.65), "near": steady(0.59)}, baseline="today")
    agent.fit(log_of(steady(0.65), rows=100))
    agent.learn(1)
    assert "never tried" in agent.forecast(20).note["near"]


class Slow(Tank):
    """Moves a tenth of the way to what is pumped, from nearly empty. `pay` gives the reward."""

    def __init__(self, pay):
        super().__init__(length=40)
        self.pay = pay

    def reset(self, **options):
        self.level = super().reset(**options)[0][0] / 8
        return np.float32([self.level]), {}

    def step(self, action):
        self.level, self.age = 0.9 * self.level + 0.1 * float(action[0]), self.age + 1
        return np.float32([self.level]), self.pay(self.level, action[0]), False, self.age == self.length, {}


def test_a_gain_that_is_made_once_is_forecast_once():
    env, rules = Slow(lambda level, _: -((level - 0.5) ** 2)), {"today": lambda obs: [0.5]}
    agent = agent_for(env, rules, baseline="today")
    agent.fit(log_of(rules["today"], stray=0.4, env=env))
    table = agent.forecast(1_000)
    assert "look-ahead" in agent.deployed
    assert table["mean"]["agent"] - table["mean"]["today"] < 0.44**2 * 0.81 / 0.19  # All that today's loses.


def test_shuffled_rows_do_not_make_fit_short_sighted():
    env, rules = (
        Slow(lambda level, pump: level - 0.4 * pump),
        {"today": lambda obs: [0.6], "lazy": lambda obs: [0.2]},
    )
    agent = agent_for(env, rules, baseline="today", gamma=0.97, lookahead=25)
    agent.fit(log_of(rules["today"], stray=0.4, env=env, shuffled=True))
    assert agent.predict([0.3])[0] >= 0.6


def test_sources_that_earn_all_there_is_are_not_planned_around():
    agent = vt.Agent(
        gym.make("pyro_vt/CartPole-v0"), vt.Sources.builtin("cartpole").sample(5, seed=0), seed=0
    )
    history = agent.learn(300)
    assert (history.episodes["return"][1:] == 100).all()
    assert "look-ahead" not in agent.deployed
    assert not history.metrics.query("step > 100").lookahead.any()


def test_a_copy_that_earns_less_than_its_original_is_called_worse():
    env, rng, rows = Tank(noise=0.02), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for _ in range(300):  # The controller also reads a demand, which the log does not hold.
        demand = 0.3 * (rng.random() < 0.25)
        later, reward, _, truncated, _ = env.step(action := steady(0.7)(obs) - demand)
        rows.append((obs[0], action[0], reward + 2 * demand, later[0], truncated))
        obs = env.reset()[0] if truncated else later
    frame = pd.DataFrame(rows, columns=["s", "action", "reward", "s2", "truncated"])
    agent = agent_for(env, {"idle": steady(0.0)}, lookahead=0)
    agent.fit(vt.Transitions.from_frame(frame, obs=["s"], next_obs=["s2"]))
    assert agent.deployed == "a copy of the logged controller"
    assert "very likely worse" in agent.forecast(20).attrs["verdict"]
