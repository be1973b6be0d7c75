import numpy as np
from gymnasium import spaces as gs
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_vt as vt
from pyro_vt.core.learner import Setup, Steps
from pyro_vt.core.replay import Replay
from pyro_vt.core.seeds import Seed

SETUP = Setup(vt.Spaces(gs.Box(0, 999, (1,)), gs.Discrete(3)), [Seed(0)], [None], 0.9)


def numbered(n, masked):
    """Transitions whose every field follows from their numbers."""
    mask = np.arange(3) != n[:, None] % 3 if masked else None
    return Steps(n[:, None], n % 3, -n, n[:, None] + 1, n % 2 == 0, n % 5 == 0, n + 0.5, mask)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(1, 12), st.lists(st.tuples(st.integers(1, 15), st.booleans()), min_size=1, max_size=8))
def test_it_holds_the_latest_steps_and_every_logged_row_whole_through_steps_logs_and_reloads(
    capacity, arrivals
):
    replay, masks, lived, logged = Replay(SETUP, capacity), [], [], []
    for count, masked in arrivals:
        (replay.add if count == 1 else replay.extend)(numbered(len(masks) + np.arange(count), masked))
        (lived if count == 1 else logged).extend(range(len(masks), len(masks) + count))
        masks += [masked] * count
        state, replay = replay.state_dict(), Replay(SETUP, capacity)
        replay.load_state_dict(state)

    latest = sorted(lived[-capacity:] + logged)
    assert replay.steps(replay.lived_slots).obs.ravel().tolist() == lived[-capacity:]
    assert replay.steps(replay.logged_slots).obs.ravel().tolist() == logged
    assert sorted(replay.everything().obs.flatten().tolist()) == latest
    batch = replay.sample(3_000).map(lambda x: x[0].numpy())
    n = batch.obs[:, 0].astype(int)
    expected = numbered(n, masked=True)
    assert (set(n), batch.total) == (set(latest), len(masks))
    for field in ("action", "reward", "next_obs", "duration"):
        np.testing.assert_array_equal(getattr(batch, field), getattr(expected, field))
    np.testing.assert_array_equal(batch.continues, ~expected.terminated)
    allowed = expected.next_allowed | ~np.array(masks)[n, None]
    np.testing.assert_array_equal(batch.next_allowed, allowed if any(masks) else None)
