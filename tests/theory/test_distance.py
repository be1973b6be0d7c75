import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis

from pyro_vt.theory import gaussian_distance, softmin_distance

both = pytest.mark.parametrize("distance", [gaussian_distance, softmin_distance])


@pytest.mark.parametrize("count", [1, 3, 20])
def test_gaussian_distance_is_mahalanobis(count):
    rng = np.random.default_rng(0)
    target, sources = rng.normal(size=6), rng.normal(size=(count, 6))
    precision = np.linalg.inv(np.cov(sources.T, bias=True) + 0.01 * np.eye(6))
    expected = mahalanobis(target, sources.mean(0), precision)
    assert gaussian_distance(target, sources, jitter=0.01) == pytest.approx(expected)
    assert gaussian_distance(target, sources, jitter=0.01, squared=True) == pytest.approx(expected**2)


@pytest.mark.parametrize(("squared", "near", "far"), [(False, 1, 5), (True, 1, 25)])
def test_softmin_distance_by_hand(squared, near, far):
    a, b = math.exp(-near / 4), math.exp(-far / 4)
    actual = softmin_distance([0, 0], [[1, 0], [3, 4]], bandwidth=2, squared=squared)
    assert actual == pytest.approx((a * near + b * far) / (a + b) / 2)


def test_one_near_source_is_enough_for_the_mixture_alone():
    sources = np.array([[0.001, 0.0]] + [[30.0, 0.0]] * 9)
    assert softmin_distance([0, 0], sources) == pytest.approx(0.001 / 1e-5)
    assert gaussian_distance([0, 0], sources) == pytest.approx(3, rel=1e-3)


@both
def test_leading_axes_broadcast_and_tensors_are_taken(distance):
    rng = np.random.default_rng(0)
    targets, sources = rng.normal(size=(5, 1, 4)), rng.normal(size=(2, 3, 4))
    expected = [[distance(target[0], group) for group in sources] for target in targets]
    np.testing.assert_allclose(distance(torch.tensor(targets, requires_grad=True), sources), expected)


@both
@pytest.mark.parametrize(
    ("target", "sources", "message"),
    [
        ([0, 0], [0, 0], "must have shape"),
        ([0], [[0, 0]], "must have shape"),
        ([0, 0], np.empty((0, 2)), "at least one source"),
        ([math.nan], [[0]], "finite weights"),
    ],
)
def test_refuses_weights_that_do_not_fit(distance, target, sources, message):
    with pytest.raises(ValueError, match=message):
        distance(target, sources)


def test_refuses_a_variance_of_zero():
    with pytest.raises(ValueError, match="bandwidth must be positive"):
        softmin_distance([0], [[1]], bandwidth=0)
