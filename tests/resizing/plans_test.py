"""What a resize plans, shows and refuses."""

import embedshard as es
import numpy as np
import pytest
from cluster import DEVICE
from jobs import IDS, counter, counts


def make_tables(fleet, count, rows=4000):
    return [fleet.table(f"t{i}", rows=rows, dim=16, optimizer=es.SGD(0.1)) for i in range(count)]


def totals(tables, shards, field):
    own = [partition for table in tables.values() for partition in table.partitions]
    return [sum(getattr(p, field) for p in own if p.shard == shard) for shard in range(shards)]


def test_a_large_table_stays_whole_unless_it_asks_for_rows(start):
    _, fleet = start(3, 1)
    for sharding in ("auto", "rows"):
        fleet.table(sharding, rows=300_000, dim=64, optimizer=es.SGD(0.1), sharding=sharding)
    layout = fleet.layout()
    size = 300_000 * 256 if DEVICE == "cpu" else 37 * (2 << 20)  # A GPU has pages of 2 MiB.
    assert [(p.rows, p.bytes) for p in layout["auto"].partitions] == [(300_000, size)]
    assert "fits one shard" in layout["auto"].reason
    assert [p.shard for p in layout["rows"].partitions] == [0, 1, 2]


def test_a_table_that_fits_nowhere_is_refused_with_the_sizes(start):
    _, fleet = start(2, 1)
    with pytest.raises(es.Error, match=r"needs \d+ bytes, and the 2 shards have \d+") as error:
        fleet.table("vast", rows=1 << 31, dim=1024, optimizer=es.SGD(0.1))
    assert (error.value.code, fleet.tables()) == ("RESOURCE_EXHAUSTED", {})


def test_a_dry_run_gives_the_plan_and_changes_nothing():
    with es.local_fleet(2, DEVICE) as fleet:
        make_tables(fleet, 9)
        before = fleet.layout()
        planned = fleet.resize(shards=3, dry_run=True)
        assert (fleet.layout(), fleet.shard_count, len(fleet.processes)) == (before, 2, 2)
        reports = []
        done = fleet.resize(shards=3, progress=lambda *report: reports.append(report))
        assert fleet.layout() == done.tables == planned.tables
        assert totals(done.tables, 3, "rows") == [12_000] * 3
        assert reports[-1][0] == reports[-1][1] >= done.moved_bytes >= 3 * 4000 * 64
        assert fleet.resize().moved_bytes == 0


def test_a_rebalance_parts_the_busy_tables(start):
    _, fleet = start(3, 1)
    tables = make_tables(fleet, 18)
    layout = fleet.layout()
    busy = [table for table in tables if layout[table.name].partitions[0].shard == 0][:3]
    for table in busy * 20:
        table.lookup(np.arange(4000))
    assert totals(fleet.layout(), 3, "traffic")[1:] == [0, 0]
    layout = fleet.resize().tables
    assert {layout[table.name].partitions[0].shard for table in busy} == {0, 1, 2}


def test_addresses_that_make_no_fleet_are_refused(start, stack):
    cluster, fleet = start(2, 1)
    table = counter(fleet, "alone")
    first, second, third = cluster.grow(3).split(",")
    stranger = stack.enter_context(es.local_fleet(3, "cpu"))
    others = stranger.addresses.split(",")

    def refused(message, **options):
        with pytest.raises(es.Error, match=message):
            fleet.resize(**options)

    refused("do not share one --checkpoint_dir", addresses=[first, second, others[2]])
    counter(stranger, "theirs")
    refused("is a shard of another fleet", addresses=[first, second, others[2]])
    refused("is not the fleet's shard 1", addresses=[first, others[1]])
    refused("the last ones are those that leave", addresses=[first, third])
    refused("name shard 1 twice", addresses=[first, second, second])
    refused("got 2 addresses for 3 shards", shards=3)
    refused("shards is 0", shards=0)
    refused("empty list", addresses=[])
    assert (fleet.shard_count, counts(table), counts(counter(stranger, "theirs"))) == (2, {0}, {0})


def test_the_commands_show_the_layout_and_resize(start):
    cluster, fleet = start(2, 1)
    counter(fleet, "alone").lookup(IDS)
    assert "alone  0,1" in cluster.cli("layout").stdout
    assert "would move" in cluster.cli("resize", "--shards=1", "--dry_run").stdout
    assert cluster.cli("status").returncode == 0
    assert "alone  0,0" in cluster.cli("resize", "--shards=1").stdout
    assert "it has left" in cluster.cli("status").stderr
    assert "for a fleet of 3" in cluster.cli("resize", f"--to={cluster.grow(3)}").stdout
    assert cluster.cli("status").returncode == 0
