"""Signals, forks, imports and the lifetime of a local fleet."""

import os
import select
import signal
import subprocess
import sys
import textwrap
import urllib.request

import embedshard as es
import pytest

START = """
import os, signal, threading
import embedshard as es

def start():
    global fleet, table
    fleet = es.local_fleet(1, "cpu", timeout=3600)
    table = fleet.table("t", rows=4, dim=1, optimizer=es.SGD(), init=es.Constant(2))
"""


def command(code):
    return [sys.executable, "-c", START + textwrap.dedent(code)]


def run(code):
    return subprocess.check_output(command(code), text=True, timeout=120).strip()


def test_closing_stops_the_servers():
    with es.local_fleet(2, "cpu") as fleet:
        table = fleet.table("t", rows=4, dim=1, optimizer=es.SGD())
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(fleet.metrics_urls[1]) as page:
            assert b"embedshard_" in page.read()
        assert "shard 1 of 2" in fleet.logs()[1]
    assert [process.returncode for process in fleet.processes] == [0, 0]
    with pytest.raises(es.Error, match="closed"):
        table.lookup([0])


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(es.Error, match=r"shard 0 did not start.*request_threads is 0"):
        es.local_fleet(2, "cpu", server_flags=["--request_threads=0"])


def test_servers_outlive_their_thread_but_not_their_killed_parent():
    code = """
    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    table.lookup([0])
    print(fleet.processes[0].pid, flush=True)
    input()
    """
    with subprocess.Popen(command(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        server = os.pidfd_open(int(parent.stdout.readline()))
        assert not select.select([server], [], [], 0.5)[0]
        parent.kill()
    assert select.select([server], [], [], 60)[0]
    os.close(server)


def test_an_update_that_times_out_may_have_been_applied():
    with es.local_fleet(1, "cpu", timeout=1, retry_timeout=0) as fleet:
        table = fleet.table("t", rows=4, dim=1, optimizer=es.SGD())
        fleet.processes[0].send_signal(signal.SIGSTOP)
        os.waitpid(fleet.processes[0].pid, os.WUNTRACED)
        try:
            with pytest.raises(es.Error) as caught:
                table.update([0], [[1.0]])
        finally:
            fleet.processes[0].send_signal(signal.SIGCONT)
    assert caught.value.code == "DEADLINE_EXCEEDED"
    assert caught.value.may_have_been_applied


def test_ctrl_c_ends_a_blocked_call_and_spares_the_servers():
    code = """
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start()
    server = fleet.processes[0]
    server.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    try:
        threading.Timer(0.2, os.killpg, (0, signal.SIGINT)).start()
        table.lookup([0])
    except KeyboardInterrupt:
        server.send_signal(signal.SIGCONT)
        print("interrupted", table.lookup([0]))
    """
    assert run(code) == "interrupted [[2.]]"


def test_a_forked_child_is_refused_and_harms_nothing():
    code = """
    start()
    if os.fork() == 0:
        for call in (lambda: table.lookup([0]), lambda: es.connect(fleet.addresses)):
            try:
                call()
            except es.Error as error:
                print("fork" in str(error))
        del fleet, table
    else:
        print(os.wait()[1], table.lookup([0]))
    """
    assert run(code) == "True\nTrue\n0 [[2.]]"


def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit():
    code = """
    start()
    busy = threading.Event()
    def work():
        while True:
            try:
                fleet.lookup([], [])
                table.lookup([0])
            except es.Error:
                pass
            busy.set()
    threading.Thread(target=work, daemon=True).start()
    print(busy.wait())
    """
    assert run(code) == "True"


@pytest.mark.parametrize("order", ["embedshard, grpc, torch", "torch, grpc, embedshard"])
def test_it_works_beside_torch_and_grpcio(order):
    code = """
    start()
    with grpc.insecure_channel(fleet.addresses, [("grpc.enable_http_proxy", 0)]) as channel:
        health = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
    print(health.hex(), table.lookup(torch.tensor([0])))
    """
    script = f"import {order}\n{command(code)[-1]}"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output == "0801 tensor([[2.]])\n"


def test_it_loads_neither_torch_nor_libtorch():
    code = """
    start()
    table.lookup([0])
    print("libtorch" in open("/proc/self/maps").read())
    """
    assert run(code) == "False"
