"""The release's clients and servers work with today's. `make compatibility` runs this.

Every run is compared with one in which all was the release's, and nothing was disturbed.
"""

import json
import re
import shutil

import embedshard as es
import numpy as np
import pytest
from builds import Build
from jobs import Fleet, Job
from tools import ROOT, wait_for

OLD, NEW = "release", "today"
# The versions of the two ranks, and of the two shards.
MIXES = [
    ((OLD, OLD), (NEW, NEW)),
    ((NEW, NEW), (OLD, OLD)),
    ((OLD, OLD), (OLD, NEW)),
    ((NEW, NEW), (OLD, NEW)),
    ((OLD, NEW), (NEW, OLD)),
    ((NEW, OLD), (NEW, OLD)),
]
each_mix = pytest.mark.parametrize(("ranks", "shards"), MIXES, ids="+".join)
# For Adagrad and Adam, whose last bits may change with the kernels. Rounding to float32 adds under
# 1e-7 a step to weights below 1, while a lost or repeated step moves them by more than 1e-3.
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(scope="session")
def builds(today):
    release = Build(ROOT / "build-release/build")
    assert release.folder.is_dir(), "run make compatibility, which builds the release"
    return lambda *names: [{OLD: release, NEW: today}[name] for name in names]


@pytest.fixture(scope="session")
def wanted(builds, tmp_path_factory):
    """The tables after 6, 12 and 18 steps."""
    folder, dumps = tmp_path_factory.mktemp("reference"), {}
    with Fleet(builds(OLD, OLD), folder) as fleet, Job(builds(OLD, OLD), fleet, folder) as job:
        job.open()
        for end in (6, 12, 18):
            job.train(end - 6, end)
            dumps[end] = job.dump()
    return dumps


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, values in want.items():
        if name.startswith("exact") or values.dtype.kind == "i":
            assert got[name].tobytes() == values.tobytes(), name
        else:
            np.testing.assert_allclose(got[name], values, err_msg=name, **TOLERANCE)


def cli(build, fleet, *words):
    ended = build.run("embedshard", *words, f"--addresses={fleet.addresses}")
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_comparison_sees_every_table_change(wanted):
    for name in wanted[12]:
        if name.endswith((".weights", ".step")):
            with pytest.raises(AssertionError):
                assert_same({name: wanted[12][name]}, {name: wanted[18][name]})
    assert len(wanted[18]["exact-evicting.ids"]) <= 800 < len(wanted[18]["adam.ids"])


@each_mix
def test_a_job_trains_saves_and_resumes(builds, wanted, tmp_path, ranks, shards):
    with Fleet(builds(*shards), tmp_path) as fleet, Job(builds(*ranks), fleet, tmp_path) as job:
        first, second = job.ranks
        job.open()
        job.train(0, 6)
        assert first("save", "step-6", False) == 0
        job.train(6, 12)
        assert second("save", "step-12", True) == 1
        job.train(12, 18)
        assert_same(job.dump(), wanted[18])

        assert first("checkpoints") == ["step-6", "step-12"]
        assert first("restore", None) == "step-12"
        assert_same(job.dump(), wanted[12])
        assert second("restore", "step-6") == "step-6"
        job.open()
        job.train(6, 18)
        assert_same(job.dump(), wanted[18])


@pytest.mark.parametrize(
    ("version", "shards"),
    [(OLD, (NEW, NEW)), (NEW, (OLD, OLD))]
    + [(version, shards) for version in (OLD, NEW) for shards in [(OLD, NEW), (NEW, OLD)]],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_the_cli_looks_after_a_fleet(builds, wanted, tmp_path, version, shards):
    build, other = builds(version, OLD if version == NEW else NEW)
    with Fleet(builds(*shards), tmp_path) as fleet, Job([build, build], fleet, tmp_path) as job:
        job.open()
        job.train(0, 6)
        report = json.loads(cli(build, fleet, "status", "--json"))
        assert report["healthy"] and [each["state"] for each in report["shards"]] == ["SERVING"] * 2
        assert re.search(r"exact-rows +600 +64 .* 6 ", cli(build, fleet, "tables"))
        health = build.run("embedshard", "health", f"--addresses={fleet.shards[1].address}")
        assert health.returncode == 0

        cli(build, fleet, "save", "a-1")
        job.train(6, 12)
        cli(build, fleet, "save", "a-2", "--incremental")
        cli(build, fleet, "save", "a-3", "--incremental", "--keep=2")
        assert re.findall(r"a-\d", cli(build, fleet, "checkpoints")) == ["a-2", "a-3"]
        cli(build, fleet, "delete", "a-3")
        cli(build, fleet, "reset")
        cli(build, fleet, "restore")
        job.open()
        assert_same(job.dump(), wanted[12])

        cli(other, fleet, "export", "exact-keyed", tmp_path / "file")
        cli(build, fleet, "import", "copy", tmp_path / "file", "--optimizer=sgd")
        tables = job.dump()
        for field in ("ids", "weights"):
            assert tables[f"copy.{field}"].tobytes() == wanted[12][f"exact-keyed.{field}"].tobytes()
        cli(build, fleet, "bench", "--tables=2", "--rows=100", "--batch=8", "--steps=2")
        cli(build, fleet, "status")


# Only the first direction is promised. The second lasts until there is a new checkpoint format.
@pytest.mark.parametrize(("saver", "loader"), [(OLD, NEW), (NEW, OLD)])
@pytest.mark.parametrize("count", [2, 3])
def test_a_checkpoint_opens_in_the_other_version(builds, wanted, tmp_path, saver, loader, count):
    before, after = builds(saver, saver), builds(*[loader] * count)
    with Fleet(before, tmp_path) as fleet, Job(before, fleet, tmp_path) as job:
        job.open()
        for end in (6, 12):
            job.train(end - 6, end)
            job.ranks[0]("save", f"step-{end}", True)
    with Fleet(after, tmp_path) as fleet, Job(after[:2], fleet, tmp_path) as job:
        job.ranks[0]("restore", "step-6")
        assert_same(job.dump(), wanted[6])
        if count == 2:  # Otherwise a shard's share of the evicting table is another.
            job.ranks[0]("restore", "step-12")
            job.open()
            job.train(12, 18)
            job.ranks[0]("save", "step-18", True)
            job.ranks[0]("restore", None)
            assert_same(job.dump(), wanted[18])


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["first-first", "last-first"])
def test_a_job_goes_on_through_a_rolling_upgrade(builds, wanted, tmp_path, version, order):
    ranks = builds(version, version)
    with Fleet(builds(OLD, OLD), tmp_path) as fleet, Job(ranks, fleet, tmp_path) as job:
        ahead, behind = job.ranks
        job.open()
        job.train(0, 6)
        ahead("save", "before", False)
        for index, first in zip(order, (6, 12), strict=True):
            # The shard stops in the middle of a step, while it holds one rank's part.
            ahead.begin("train", first, first + 6)
            shard = fleet.shards[index]
            wait_for("a part", lambda shard=shard: "embedshard_waiting_parts 1" in shard.scrape())
            fleet.replace(index, *builds(NEW))
            behind("train", first, first + 6)
            ahead.result()
            assert_same(job.dump(), wanted[first + 6])
            for build in builds(OLD, NEW):
                cli(build, fleet, "status")
        ahead("save", "after", True)
        for name, steps in [("before", 6), ("after", 18)]:
            ahead("restore", name)
            assert_same(job.dump(), wanted[steps])


@pytest.mark.parametrize("shards", [(OLD, NEW), (NEW, OLD)], ids="+".join)
def test_what_the_release_would_ignore_is_refused(builds, tmp_path, shards):
    with Fleet(builds(*shards), tmp_path) as servers, es.connect(servers.addresses) as fleet:
        for rule, step in ((es.Adam(weight_decay=0.1), 0), (es.Adam(), 5)):
            with pytest.raises(es.Error, match=rf"shard {shards.index(OLD)}.*upgrade it"):
                fleet._create(es.TableDefinition("t", 10, 2, rule), step)
            assert not fleet.tables()


NEWER = {
    "namespace": lambda fleet: es.connect(fleet.addresses, namespace="other").table(
        "t", rows=10, dim=2, optimizer=es.SGD(1)
    ),
    "alter": lambda fleet: fleet.table("t").alter(rows=20),
    "resize": lambda fleet: fleet.resize(shards=1),
    "ftrl": lambda fleet: fleet.table("u", rows=10, dim=2, optimizer=es.Ftrl(0.1)),
    "zeros": lambda fleet: fleet.table(
        "u", capacity=10, dim=2, optimizer=es.SGD(1), unknown_as_zeros=True, sharding="rows"
    ),
}


@pytest.mark.parametrize("shards", [(OLD, NEW), (NEW, OLD)], ids="+".join)
@pytest.mark.parametrize("feature", NEWER)
def test_a_newer_feature_asks_for_an_upgrade_and_changes_nothing(builds, tmp_path, shards, feature):
    with Fleet(builds(*shards), tmp_path) as servers, es.connect(servers.addresses) as fleet:
        table = fleet.table("t", rows=10, dim=2, optimizer=es.SGD(1), sharding="rows")
        before = table.lookup(np.arange(10))
        with pytest.raises(es.Error, match="upgrade it"):
            NEWER[feature](fleet)
        assert list(fleet.tables()) == ["t"]
        table.update(np.arange(10), np.ones((10, 2)))
        assert (table.lookup(np.arange(10)) == before - 1).all()


def test_an_upgrade_can_be_taken_back(builds, wanted, tmp_path):
    old = builds(OLD, OLD)
    with Fleet(old, tmp_path) as fleet, Job(old, fleet, tmp_path) as job:
        job.open()
        job.train(0, 6)
        job.ranks[0]("save", "before-upgrade", False)
        for index in (0, 1):
            fleet.replace(index, *builds(NEW))
        with es.connect(fleet.addresses, namespace="other") as other:
            other.table("t", rows=10, dim=2, optimizer=es.Ftrl(0.1))
            other.save("newer")
        assert [shard.stop() for shard in fleet.shards] == [0, 0]
    shutil.rmtree(tmp_path / "shards")
    with Fleet(old, tmp_path) as fleet, Job(old, fleet, tmp_path) as job:
        job.ranks[0]("restore", "before-upgrade")
        job.open()
        job.train(6, 12)
        assert_same(job.dump(), wanted[12])


def test_the_release_is_told_to_upgrade_for_a_layout_that_it_cannot_follow(builds, tmp_path):
    [release] = builds(OLD)

    def export(name):
        words = "export", name, tmp_path / f"{name}.safetensors", f"--addresses={fleet.addresses}"
        return release.run("embedshard", *words)

    with es.local_fleet(2, "cpu") as fleet:
        rule = {"dim": 64, "optimizer": es.SGD(1)}
        fleet.table("planned", rows=300_000, **rule)
        fleet.table("small", rows=9, **rule)
        fleet.table("spread", rows=9, sharding="rows", **rule)
        assert "upgrade the client" in export("planned").stderr
        assert export("small").returncode == export("spread").returncode == 0

        fleet.resize(shards=1)
        assert "upgrade the client" in export("spread").stderr
        assert export("small").returncode == export("planned").returncode == 0
