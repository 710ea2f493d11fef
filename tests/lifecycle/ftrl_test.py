"""FTRL-Proximal through a fleet, beside Algorithm 1 of McMahan et al. (2013) in float64."""

import embedshard as es
import numpy as np
import pytest
from cluster import DEVICE


@pytest.mark.parametrize("dim", [1, 17, 128])
def test_many_steps_follow_the_paper(dim):
    alpha, beta, l1, l2 = 0.1, 0.5, 0.8, 0.3
    chance = np.random.default_rng(dim)
    with es.local_fleet(2, DEVICE, cpu_threads=1) as fleet:
        rule = es.Ftrl(lr=alpha, l1=l1, l2=l2, beta=beta)
        table = fleet.table("t", rows=200, dim=dim, optimizer=rule, init=es.Constant(0))
        w, z, n = np.zeros((3, 200, dim))
        for _ in range(50):
            ids = chance.integers(0, 200, 30)
            gradients = chance.normal(size=(30, dim)).astype("f")
            table.update(ids, gradients)
            g = np.zeros_like(w)
            np.add.at(g, ids, gradients)
            z += g - (np.sqrt(n + g * g) - np.sqrt(n)) / alpha * w
            n += g * g
            w = -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / alpha + l2) * (np.abs(z) > l1)
        got = table.read(np.arange(200))
        table.update([3], np.ones((1, dim)), lr=0)
        assert np.array_equal(table.lookup([3])[0], got["weights"][3])
    assert 0.05 < (got["weights"] == 0).mean() < 0.6
    for name, wanted in {"weights": w, "linear": z, "accumulator": n}.items():
        # A few dozen roundings in float32, of values near 1.
        np.testing.assert_allclose(got[name], wanted, rtol=1e-5, atol=1e-5)
