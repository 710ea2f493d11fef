"""What the dashboard's queries make of a fleet with replicas, by promtool on invented samples."""

import json

import pytest
from tools import PANELS, expand, run, tool

# Each process's shard, role and backups in step. Shard 1 has no spare.
COPIES = {
    "a": (0, "primary", 1),
    "b": (0, "backup", 0),
    "c": (1, "filling", 0),
    "d": (1, "primary", 0),
}
EACH_SECOND = "0+60x20"


def samples():
    for instance, (shard, role, backups) in COPIES.items():
        for name, labels, values in [
            ("shard_info", f'shard_index="{shard}"', "1x20"),
            ("replica_backups", "", f"{backups}x20"),
            ("replica_term", "", f"{7 + shard}x20"),
            *(
                ("replica_role", f'role="{each}"', f"{int(each == role)}x20")
                for each in ("primary", "backup", "filling", "waiting")
            ),
            ("table_memory_bytes", 'table="t"', "100x20"),
            ("ids_total", 'table="t", method="Lookup"', EACH_SECOND),
            ("rows_admitted_total", 'table="t"', EACH_SECOND),
            ("rows_evicted_total", 'table="t", reason="expired"', EACH_SECOND),
            ("received_bytes_total", 'method="Lookup"', EACH_SECOND),
            ("received_bytes_total", 'method="Append"', EACH_SECOND),
            ("requests_total", 'method="Lookup", code="UNAVAILABLE"', EACH_SECOND),
            ("requests_total", 'method="Gossip", code="UNAVAILABLE"', EACH_SECOND),
        ]:
            series = f'embedshard_{name}{{job="embedshard", instance="{instance}", {labels}}}'
            yield {"series": series, "values": values}
        yield {"series": f'up{{job="embedshard", instance="{instance}"}}', "values": "1x20"}


def on(instance, labels):
    return f'instance="{instance}", job="embedshard", {labels}'


EXPECTED = {
    "Shards up": {"": 2},
    "Ids a second": {"": 2},
    "Ids and rows": {'method="Lookup"': 2},
    "Failures": {'code="UNAVAILABLE", method="Lookup"': 2},
    "Traffic": {"": 2},
    "Device memory by use": {'table="t"': 200},
    "Admissions": {'table="t"': 2},
    "Evictions": {'reason="expired", table="t"': 2},
    "Shards with no spare": {"": 1},
    "Copies by role": {
        'role="primary"': 2,
        'role="backup"': 1,
        'role="filling"': 1,
        'role="waiting"': 0,
    },
    "Backups in step": {on("a", 'shard_index="0"'): 1, on("d", 'shard_index="1"'): 0},
    "Term and role": {
        on(name, f'role="{role}"'): 7 + shard for name, (shard, role, _) in COPIES.items()
    },
}


@pytest.mark.parametrize("title", EXPECTED)
def test_a_panel_counts_each_shard_once(title, tmp_path):
    [panel] = [panel for panel in PANELS if panel["title"] == title]
    expected = [{"labels": f"{{{key}}}", "value": value} for key, value in EXPECTED[title].items()]
    check = {"expr": expand(panel["targets"][0]), "eval_time": "15m", "exp_samples": expected}
    case = {"interval": "1m", "input_series": list(samples()), "promql_expr_test": [check]}
    (tmp_path / "case.yml").write_text(json.dumps({"tests": [case]}))
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", tmp_path / "case.yml")
