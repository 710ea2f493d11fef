"""Each incident has a real fleet, and one Prometheus watches them all with the shipped alerts.

They go on side by side, as an alert takes over two minutes to fire.
"""

import contextlib
import itertools
import resource
import shutil
import signal
import threading
import time
import urllib.parse

import embedshard as es
import numpy as np
import pytest
from prometheus import exporting, scraping
from tools import wait_for

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

DIM = 8
IDS = np.arange(64)
BETWEEN_STEPS = 0.1  # Seconds.
# A CPU shard's memory is the host's, which other programs may fill.
OF_THE_HOST = {"EmbedshardMemoryLow"}


class Scene:
    """A fleet of two shards, and the threads that use it until the tests are over."""

    def __init__(self, stack, folder):
        self.folder = folder
        (folder / "token").write_text("the-token-of-the-fleet")
        (folder / "reader").write_text("the-token-of-its-readers")
        self.fleet = stack.enter_context(
            es.local_fleet(
                2,
                "cpu",
                checkpoint_dir=folder / "checkpoints",
                cpu_threads=1,
                share_memory=False,
                server_flags=[
                    f"--token_file={folder}/token",
                    f"--read_only_token_file={folder}/reader",
                ],
                credentials=es.Credentials(token_file=folder / "token"),
            )
        )
        self.urls = (self.fleet.metrics_urls, [stack.enter_context(exporting(self.fleet))])
        self.shards = [urllib.parse.urlsplit(url).netloc for url in self.fleet.metrics_urls]
        self.table = self.fleet.table("t", rows=4096, dim=DIM, optimizer=es.SGD(1), sharding="rows")
        self._stack = stack

    def repeat(self, action, pause=BETWEEN_STEPS):
        over = threading.Event()

        def run():
            while not over.wait(pause):
                with contextlib.suppress(es.Error):
                    action()

        thread = threading.Thread(target=run)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(over.set)

    def step(self, writer, table=None, ids=IDS):
        rows = np.empty((len(ids), DIM), np.float32)
        saved = self.fleet.lookup([es.Feature(table or self.table, ids)], [rows], save=True)
        writer.step(saved, [np.ones_like(rows)])

    def train(self):
        writer = es.Writer(self.fleet, [self.table])
        self.repeat(lambda: self.step(writer))

    def ranks(self, timeout):
        options = {"id": es.new_writer_id(), "world_size": 2, "job": "clicks", "timeout": timeout}
        return [es.Writer(self.fleet, [self.table], rank=rank, **options) for rank in range(2)]

    def lines(self, text):
        return [line for log in self.fleet.logs() for line in log.splitlines() if text in line]


def healthy(scene):
    def read():
        credentials = es.Credentials(token_file=scene.folder / "reader")
        with es.connect(scene.fleet.addresses, credentials=credentials) as fleet:
            fleet.status()
            fleet.table("t").export(scene.folder / "t.safetensors")

    scene.repeat(read, pause=7)
    for writer in scene.ranks(timeout=5):
        scene.repeat(lambda writer=writer: scene.step(writer))
    scene.repeat(lambda: scene.fleet.save("latest"), pause=10)


def full_table(scene):
    users = scene.fleet.table("users", capacity=32, dim=DIM, optimizer=es.SGD(1), sharding="table")
    writer = es.Writer(scene.fleet, [users])
    scene.repeat(lambda: scene.step(writer, users))


def slow_rank(scene):
    first, second = scene.ranks(timeout=100)
    scene.repeat(lambda: (second, scene.step(first)), pause=1)


def lost_rank(scene):
    first, second = scene.ranks(timeout=15)
    scene.repeat(lambda: (second, scene.step(first)), pause=1)


def displaced_writer(scene):
    scene.train()
    scene.train()


def stopping_shard(scene):
    def stop():
        scene.fleet.primary(1).send_signal(signal.SIGSTOP)
        time.sleep(3)
        scene.fleet.primary(1).send_signal(signal.SIGCONT)

    scene.train()
    scene.repeat(stop, pause=0.5)


def failing_saves(scene):
    # Its log is a file too, and has to fit.
    resource.prlimit(scene.fleet.primary(1).pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    scene.train()
    scene.repeat(lambda: scene.fleet.save("latest"), pause=10)


def wrong_token(scene):
    (scene.folder / "wrong").write_text("the-token-of-another-fleet")
    credentials = es.Credentials(token_file=scene.folder / "wrong")
    scene.train()
    scene.repeat(lambda: es.connect(scene.fleet.addresses, credentials=credentials), pause=1)


INCIDENTS = [
    healthy,
    full_table,
    slow_rank,
    lost_rank,
    displaced_writer,
    stopping_shard,
    failing_saves,
    wrong_token,
]


class Watch:
    def __init__(self, prometheus, scenes):
        self.prometheus = prometheus
        self.scenes = scenes
        self._start = time.monotonic()

    def alerts(self, job, *expected):
        """Waits for these alerts, checks that there is no other, and returns their summaries."""
        wait_for(
            expected, lambda: self.prometheus.firing(job).keys() >= set(expected), patience=300
        )
        firing = self.prometheus.firing(job)
        assert firing.keys() - OF_THE_HOST == set(expected)
        return list(itertools.chain(*(firing[name] for name in expected)))

    def top_row(self, job):
        return self.prometheus.shown("Training", job).keys()

    def most_lines(self):
        """For one shard and one kind of failure."""
        return 1 + (time.monotonic() - self._start) // 60


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        jobs = [incident.__name__ for incident in INCIDENTS]
        scenes = {job: Scene(stack, tmp_path_factory.mktemp(job)) for job in jobs}
        urls = {job: scene.urls for job, scene in scenes.items()}
        # A scrape may take as long as the interval, which outlasts a stop.
        prometheus = stack.enter_context(scraping(tmp_path_factory.mktemp("series"), urls, 5))
        prometheus.await_scrapes()
        watch = Watch(prometheus, scenes)
        for incident in INCIDENTS:
            incident(scenes[incident.__name__])
        yield watch


def test_a_rank_that_keeps_the_others_waiting_is_named(watch):
    # First, as its writer times out in the end.
    [summary] = watch.alerts("slow_rank", "EmbedshardRankStalled")
    assert "job 'clicks' have waited too long for rank 1" in summary
    assert watch.top_row("slow_rank") == {"Rank 1 of job 'clicks' has stalled"}
    waits = watch.prometheus.shown("Ranks that others wait for", "slow_rank")
    assert waits["1 clicks"] > 60
    assert waits["0 clicks"] == 0


def test_a_rank_that_has_timed_out_is_named(watch):
    stalled, ended = watch.alerts("lost_rank", "EmbedshardRankStalled", "EmbedshardWriterEnded")
    assert "for rank 1" in stalled
    assert "DEADLINE_EXCEEDED" in ended
    assert "Rank 1 of job 'clicks' has stalled" in watch.top_row("lost_rank")
    assert watch.scenes["lost_rank"].lines("ms for rank 1")


def test_a_displaced_writer_is_counted_and_logged(watch):
    [summary] = watch.alerts("displaced_writer", "EmbedshardWriterEnded")
    assert "FAILED_PRECONDITION" in summary
    assert watch.scenes["displaced_writer"].lines("a newer one of the same job")


def test_a_wrong_token_is_logged_with_its_address_beside_a_healthy_trainer(watch):
    watch.alerts("wrong_token", "EmbedshardTokensRefused")
    assert watch.top_row("wrong_token") == {"Training is well"}
    failures = watch.prometheus.shown("Failures", "wrong_token")
    assert failures.keys() == {"UNAUTHENTICATED GetShardInfo"}
    lines = watch.scenes["wrong_token"].lines("UNAUTHENTICATED")
    assert 1 <= len(lines) <= 2 * watch.most_lines()
    assert all("from 127.0.0.1:" in line and "another-fleet" not in line for line in lines)


def test_saves_that_fail_name_their_shard(watch):
    scene = watch.scenes["failing_saves"]
    [summary] = watch.alerts("failing_saves", "EmbedshardSavesFail")
    assert scene.shards[1] in summary
    assert watch.top_row("failing_saves") == {f"Saves fail on {scene.shards[1]}"}
    assert scene.lines("File too large")
    [free] = watch.prometheus.shown("Room on the checkpoint volume", "failing_saves").values()
    [size] = watch.prometheus.shown("Room on the checkpoint volume", "failing_saves", 1).values()
    assert 0 < free < size == shutil.disk_usage(scene.folder).total


def test_a_full_table_is_counted_by_its_code_and_logged_once_a_minute(watch):
    scene = watch.scenes["full_table"]
    [summary] = watch.alerts("full_table", "EmbedshardStepsRefused")
    [full] = [shard for shard in scene.shards if shard in summary]
    assert watch.top_row("full_table") == {f"{full} refuses steps: RESOURCE_EXHAUSTED"}
    assert watch.prometheus.shown("Failures", "full_table")["RESOURCE_EXHAUSTED SendPart"] > 0
    lines = scene.lines("RESOURCE_EXHAUSTED")
    assert 2 <= len(lines) <= watch.most_lines()
    assert all("table 'users'" in line and "from 127.0.0.1:" in line for line in lines)
    assert "more" in lines[1].partition("table 'users'")[0]


def test_a_shard_that_is_stopped_now_and_then_is_named_by_its_trainer(watch):
    [summary] = watch.alerts("stopping_shard", "EmbedshardShardStalls")
    address = watch.scenes["stopping_shard"].fleet.addresses.split(",")[1]
    assert f"Shard 1 at {address}" in summary
    assert watch.top_row("stopping_shard") == {"Shard 1 keeps trainers waiting"}
    waits = watch.prometheus.shown("Wait for each shard", "stopping_shard")
    assert waits["1"] > waits["0"]


def test_a_healthy_fleet_has_raised_nothing_all_this_while(watch):
    watch.alerts("stopping_shard", "EmbedshardShardStalls")  # Which is among the last to fire.
    ever = (
        'group by (alertname) (count_over_time(ALERTS{job=~"healthy.*", alertstate="firing"}[1h]))'
    )
    assert watch.prometheus.query(ever).keys() <= OF_THE_HOST
    assert watch.top_row("healthy") == {"Training is well"}
    assert (watch.scenes["healthy"].folder / "t.safetensors").exists()
    assert watch.scenes["healthy"].lines("saved checkpoint")
    assert not watch.scenes["healthy"].lines("[warning]")
