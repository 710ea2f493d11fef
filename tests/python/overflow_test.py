"""Gradients that are finite, and whose sum is not."""

import math
import urllib.request

import embedshard as es
import numpy as np

IDS = [0, 0, 1]
GRADIENT = np.float32([[3e38], [3e38], [1]])


def new_table(fleet):
    return fleet.table("t", rows=2, dim=1, optimizer=es.SGD(1), init=es.Constant(0))


def test_a_row_that_would_overflow_is_left_and_counted_and_logged_once():
    with es.local_fleet(1, "cpu") as fleet:
        table = new_table(fleet)
        for _ in range(3):
            table.update(IDS, GRADIENT)
        assert table.lookup([0, 1]).tolist() == [[0], [-3]]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(fleet.metrics_urls[0]) as page:
            assert 'embedshard_non_finite_rows_total{table="t"} 3\n' in page.read().decode()
        [warning] = [line for line in fleet.logs()[0].splitlines() if "not be finite" in line]
        assert "table 't': step 1 left 1 rows as they were" in warning


def test_a_staged_update_reports_the_overflow_in_its_norm_and_no_scale_lets_it_in(fleet):
    table = new_table(fleet)
    feature = es.Feature(table, IDS, by_rows=False)
    with es.Writer(fleet, [table]) as writer:
        for scale in (0, 0.5):
            saved = fleet.lookup([feature], [np.empty_like(GRADIENT)], save=True)
            assert writer.stage(saved, [GRADIENT]).squared_norms == {"t": math.inf}
            writer.commit(gradient_scale={"t": scale})
    assert table.lookup([0, 1]).tolist() == [[0], [-0.5]]
