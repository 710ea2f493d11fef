"""A shard in the trainer's own process is the same server."""

import os
import subprocess
import sys
import threading

import embedshard as es
import numpy as np
import pytest
from scrape import lookups

TABLE = {"rows": 4, "dim": 2, "optimizer": es.SGD(lr=1), "init": es.Constant(0)}
ONES = np.ones((1, 2), np.float32)


def start(*args, **options):
    return es.local_fleet(1, "cpu", *args, in_process=True, cpu_threads=2, **options)


def python(code, *args):
    command = [sys.executable, "-c", f"import sys, embedshard as es\n{code}", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)


def test_it_has_no_process_but_has_its_metrics_and_a_port_for_others():
    with start() as fleet:
        table = fleet.table("t", **TABLE)
        table.update([1], ONES)
        assert fleet.processes == []
        assert table.lookup([1]).tolist() == [[-1, -1]]
        assert (lookups(fleet), fleet.statistics().sent_bytes) == (1, 0)
        python("es.connect(sys.argv[1]).table('t').update([1], [[2.0, 2.0]])", fleet.addresses)
        assert table.lookup([1]).tolist() == [[-3, -3]]


def test_its_checkpoints_and_its_last_state_open_in_a_fleet_of_processes(tmp_path):
    with start(tmp_path) as fleet:
        table = fleet.table("t", **TABLE)
        table.update([1], ONES)
        fleet.save("first")
        table.update([1], ONES)
    with es.local_fleet(1, "cpu", tmp_path) as fleet:
        assert fleet.table("t").lookup([1]).tolist() == [[-2, -2]]
    with start(tmp_path) as fleet:
        fleet.restore("first")
        assert fleet.table("t").lookup([1]).tolist() == [[-1, -1]]


def test_a_program_that_never_closes_it_ends_quietly_and_keeps_its_tables(tmp_path):
    ended = python(
        "fleet = es.local_fleet(1, 'cpu', sys.argv[1], in_process=True)\n"
        "fleet.table('t', rows=4, dim=1, optimizer=es.SGD()).write([1], weights=[[5.0]])",
        tmp_path,
    )
    assert ended.stdout + ended.stderr == ""
    with start(tmp_path) as fleet:
        assert fleet.table("t").lookup([1]).tolist() == [[5]]


def test_two_in_one_process_keep_their_own_tables_and_flags():
    with start(server_flags=["--max_message_bytes=1MiB"]) as small, start() as large:
        tables = [fleet.table("t", **TABLE) for fleet in (small, large)]
        tables[0].update([1], ONES)
        many = np.ones(200_000, np.int64)
        assert not tables[1].lookup(many).any()
        with pytest.raises(es.Error, match="max_message_bytes"):
            tables[0].lookup(many)


def test_threads_that_update_at_once_lose_nothing():
    with start() as fleet:
        table = fleet.table("t", **TABLE)

        def work():
            for _ in range(200):
                table.update([1], ONES)
                table.lookup([1])

        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert table.lookup([1]).tolist() == [[-800, -800]]


def test_another_connection_fails_once_it_has_stopped():
    with start() as fleet:
        other = es.connect(fleet.addresses, retry_timeout=0)
        table = other.table("t", **TABLE)
    with pytest.raises(es.Error) as caught:
        table.lookup([1])
    assert caught.value.code == "UNAVAILABLE"


def test_tokens_hold_within_the_process_too(tmp_path):
    for name in ("all", "read"):
        (tmp_path / name).write_text(name * 10)
    flags = [f"--token_file={tmp_path}/all", f"--read_only_token_file={tmp_path}/read"]
    with start(server_flags=flags, credentials=es.Credentials(token_file=tmp_path / "all")) as own:
        own.table("t", **TABLE)
        reader = es.connect(own.addresses, credentials=es.Credentials(token_file=tmp_path / "read"))
        assert not reader.table("t").lookup([1]).any()
        with pytest.raises(es.Error) as caught:
            reader.table("t").update([1], ONES)
        assert caught.value.code == "PERMISSION_DENIED"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_use_it_and_does_not_stop_it():
    with start() as fleet:
        table = fleet.table("t", **TABLE)
        if (child := os.fork()) == 0:
            try:
                table.update([1], ONES)
            except es.Error as error:
                fleet.close()
                os._exit(0 if "fork" in str(error) else 2)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert not table.lookup([1]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 2}, "needs shards=1"),
        ({"server_flags": ["--no_such=1"]}, "--no_such"),
        ({"server_flags": ["--max_message_bytes=lots"]}, "lots"),
        ({"device": "cuda:99"}, "GPU|CUDA"),
    ],
)
def test_bad_options_raise_and_leave_the_process_alive(options, message):
    with pytest.raises(es.Error, match=message):
        es.local_fleet(**{"shards": 1, "device": "cpu", "in_process": True, **options})
