import pytest
from hierarchy_toys import trained

from pyro_vt.envs.agv import AGV


def throughput(method, steps, **task):
    env = AGV(**task)
    history = trained(env, steps, method=method).history
    return env.delivered / env.clock, history.episodes["return"].sum(), env.delivered


def test_the_fixed_rules_keep_up_with_arrivals_and_break_no_law():
    rate, reward, delivered = throughput("fcfs", 8_000)

    assert rate == pytest.approx(1 / 80, rel=0.05)
    assert (reward + 8_000) % 21 == 0
    assert 0 <= (reward + 8_000) / 21 - 4 * delivered < 12


def test_saving_trips_pays_when_the_vehicle_is_the_bottleneck():
    plain, nearby = (throughput(rule, 4_000, continuous_time=True)[0] for rule in ("fcfs", "fcfs-nearby"))

    assert 1.3 * plain < nearby < 1 / 250  # The shortest loop has 21 moves and 4 handlings of 10 s.
