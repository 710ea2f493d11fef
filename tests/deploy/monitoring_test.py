"""A real Prometheus scrapes a fleet while it trains, and is asked all that the dashboard asks."""

import contextlib
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import numpy as np
import pytest
from prometheus import exporting, scraping
from tools import ALERTS, PANELS, ROOT, expand, parse_yaml

SHARDS, RANKS, STEPS, BATCH, DIM, CAPACITY = 2, 2, 20, 32, 8, 256
LATENESS = 0.05  # Seconds by which rank 1 is slower in each step.
# Only a GPU shard has a host tier.
GPU_ONLY = {"embedshard_cache_lookups_total", "embedshard_table_host_memory_bytes"}


def train(fleet, items, users, writer, rank):
    """Both ranks send the same items in every step, and users that are new each time."""
    outputs = [np.empty((BATCH, DIM), np.float32) for _ in range(2)]
    for step in range(STEPS):
        new_users = np.arange(BATCH) + (step * RANKS + rank) * BATCH
        features = [es.Feature(items, np.arange(BATCH)), es.Feature(users, new_users)]
        saved = fleet.lookup(features, outputs, save=True)
        time.sleep(rank * LATENESS)
        writer.step(saved, [np.ones_like(output) for output in outputs])
    return new_users


def work(fleet, prometheus):
    rule = es.RowwiseAdagrad(lr=0.1)
    items = fleet.table("items", rows=1000, dim=DIM, optimizer=rule, sharding="rows")
    users = fleet.table(
        "users",
        capacity=CAPACITY,
        dim=DIM,
        optimizer=rule,
        when_full="evict_least_recent",
        sharding="rows",
    )
    prometheus.await_scrapes()
    options = {"id": es.new_writer_id(), "world_size": RANKS, "job": "clicks"}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(RANKS) as pool:
        writers = [
            stack.enter_context(es.Writer(fleet, [items, users], rank=rank, **options))
            for rank in range(RANKS)
        ]
        latest = list(pool.map(lambda r: train(fleet, items, users, writers[r], r), range(RANKS)))
        users.lookup(latest[0])
        fleet.save("trained")
        for _ in range(2):  # A rate needs two samples of a series, and a failure starts its own.
            with pytest.raises(es.Error):
                fleet.restore("never-saved")
            prometheus.await_scrapes()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    with (
        es.local_fleet(SHARDS, "cpu", checkpoint_dir=folder / "checkpoints") as fleet,
        exporting(fleet) as trainer,
        scraping(folder, {"embedshard": (fleet.metrics_urls, [trainer])}) as prometheus,
    ):
        work(fleet, prometheus)
        assert prometheus.shown("Training") == {"Training is well": 0}
        yield prometheus


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    """The same, for one shard that has a backup."""
    folder = tmp_path_factory.mktemp("replicated")
    with (
        es.local_fleet(
            shards=1, replicas=2, device="cpu", checkpoint_dir=folder / "checkpoints"
        ) as fleet,
        exporting(fleet) as trainer,
        scraping(folder, {"embedshard": (fleet.metrics_urls, [trainer])}) as prometheus,
    ):
        fleet.wait_until_replicated(timeout=60)
        work(fleet, prometheus)
        assert prometheus.shown("Training") == {"Training is well": 0}
        yield prometheus


def is_about_replicas(panel):
    return re.match(r"[a-z_ ()]*embedshard_replica_", panel["targets"][0]["expr"])


@pytest.mark.parametrize(
    ("fleet", "panel"),
    [
        pytest.param(fleet, panel, id=f"{fleet}-{panel['title']}")
        for fleet in ("prometheus", "replicated")
        for panel in PANELS
        if fleet == "replicated" or not is_about_replicas(panel)
    ],
)
def test_each_query_gives_numbers_with_the_labels_of_its_legend(request, fleet, panel):
    prometheus = request.getfixturevalue(fleet)
    for target in panel["targets"]:
        result = prometheus.get("query", query=expand(target))["result"]
        assert any(math.isfinite(float(each["value"][1])) for each in result), target["expr"]
        legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        legend.discard("training_namespace")  # The default namespace has no such label.
        assert all(legend <= each["metric"].keys() for each in result), target["expr"]


def test_steps_and_ids_are_those_that_were_sent(prometheus):
    steps = prometheus.query("sum by (instance, table) (embedshard_table_step)")
    assert list(steps.values()) == [STEPS] * (SHARDS * 2)
    sent = STEPS * RANKS * BATCH
    assert prometheus.query("sum by (method, table) (embedshard_ids_total)") == {
        "Lookup items": sent,
        "Update items": sent,
        "Lookup users": sent + BATCH,
        "Update users": sent,
    }
    assert prometheus.query("sum by (table) (embedshard_rows_updated_total)") == {
        "items": STEPS * BATCH,
        "users": sent,
    }


def test_admissions_evictions_and_hits_are_those_of_the_ids_sent(prometheus):
    def total(name):
        return prometheus.query(f"sum(embedshard_{name})")[""]

    sent = STEPS * RANKS * BATCH
    assert total("rows_admitted_total") == sent
    assert total("rows_evicted_total") == sent - total("table_rows")
    assert 0 < total("table_rows") <= total("table_capacity_rows")
    assert total('key_lookups_total{result="miss"}') == sent
    assert total('key_lookups_total{result="hit"}') == BATCH
    # rate() extrapolates each series by up to a scrape interval, so the panel is only close.
    share = pytest.approx(BATCH / (sent + BATCH), rel=0.5)
    assert prometheus.shown("Hit rate") == {"has a row users": share}


def test_the_dashboard_names_the_slow_rank(prometheus):
    lateness = prometheus.shown("Lateness by trainer")
    assert lateness["1 clicks"] > lateness["0 clicks"]


def test_the_checkpoints_age_counts_from_the_save(prometheus):
    [age] = prometheus.shown("Checkpoint age").values()
    [watched] = prometheus.query("time() - min(min_over_time(timestamp(up)[1h:1s]))").values()
    assert 0 <= age <= watched + 2  # Each is rounded by up to a second.


def test_a_replicated_shard_shows_its_spare_and_counts_once(replicated):
    roles = {"primary": 1, "backup": 1, "filling": 0, "waiting": 0}
    assert replicated.shown("Copies by role") == roles
    assert replicated.shown("Shards with no spare") == {"": 0}
    assert replicated.shown("Shards up") == {"": 1}
    both = replicated.query("sum by (table) (embedshard_table_memory_bytes)")
    # Only the primary has a bit for each row that has changed since its save.
    memory = replicated.shown("Device memory by use")["items"]
    assert 0 < memory == pytest.approx(both["items"] / 2, rel=0.01)


@pytest.mark.parametrize("fleet", ["prometheus", "replicated"])
def test_every_rule_evaluates_and_a_healthy_fleet_raises_none(request, fleet):
    prometheus = request.getfixturevalue(fleet)
    [group] = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    # A CPU shard's memory is the host's, which other programs may fill.
    raised = {rule["name"] for rule in group["rules"] if prometheus.query(rule["query"])}
    assert raised <= {"EmbedshardMemoryLow"}


def test_a_healthy_fleet_shows_its_size_its_servers_and_no_series_of_zeros(prometheus):
    assert prometheus.shown("Shards up") == prometheus.shown("Shards up", target=1) == {"": SHARDS}
    servers = prometheus.shown("Shards")
    assert list(servers.values()) == [0] * SHARDS
    assert sorted(row.split()[2:] for row in servers) == [
        [str(shard), "serving", es.__version__] for shard in range(SHARDS)
    ]
    assert prometheus.shown("Failures").keys() == {"NOT_FOUND Verify"}


def test_a_trainer_counts_its_steps_and_its_calls(prometheus):
    assert prometheus.query("sum(embedshard_trainer_step_seconds_count)") == {"": STEPS * RANKS - 1}
    # A lookup, an update and its commit in each step, and one more lookup.
    calls = prometheus.query("sum by (shard_index) (embedshard_trainer_calls_total)")
    assert calls == dict.fromkeys("01", 3 * STEPS * RANKS + 1)


def test_the_dashboard_and_the_alerts_use_only_metrics_that_exist(replicated):
    rules = parse_yaml(ALERTS.read_text())[0]["groups"][0]["rules"]
    queries = [each["expr"] for each in rules + [t for panel in PANELS for t in panel["targets"]]]
    used = set(re.findall(r"(embedshard_\w+){", " ".join(queries)))
    assert used - replicated.names() <= GPU_ONLY


def test_the_docs_list_the_metrics_that_exist(prometheus, replicated):
    table = (ROOT / "docs/monitoring.md").read_text().partition("## Metrics")[2].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    listed = {f"embedshard_{name}" for name in re.findall(r"`(\w+)`", " ".join(cells))}
    alone, copies = (
        {re.sub("_(bucket|count|sum)$", "", name) for name in each.names()}
        for each in (prometheus, replicated)
    )
    assert listed == alone | copies | GPU_ONLY
    assert copies - alone == {name for name in listed if name.startswith("embedshard_replica_")}
