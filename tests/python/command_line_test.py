"""Flags and addresses, written as people write them."""

import os
import subprocess

import embedshard as es
import pytest
from embedshard import _programs

SERVER = ["embedshard-server", "--listen=127.0.0.1:0", "--metrics_listen=", "--device=cpu"]
SIZES = ["message_bytes", "update_bytes", "ticket_bytes", "bytes_in_flight", "shared_bytes"]


def complaint(program, *words):
    command = [_programs.find(program), *words]
    ended = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert ended.returncode == 1
    return ended.stderr


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("3000000000", 3 * 10**9),
        ("0xB0000000", 11 << 28),
        ("3e9", 3 * 10**9),
        ("8GiB", 8 << 30),
        ("8Gi", 8 << 30),
        ("2.5 gib", 5 << 29),
        ("8GB", 8 * 10**9),
        ("3000M", 3 * 10**9),
        ("1TiB", 1 << 40),
        ("512KiB", 512 << 10),
        ("7B", 7),
    ],
)
def test_a_size_may_have_a_unit(text, size):
    message = f"--max_message_bytes is {size} bytes, want 1MiB to 2000MiB"
    assert message in complaint(*SERVER, f"--max_message_bytes={text}")


def test_every_size_takes_a_unit():
    with es.local_fleet(1, "cpu", server_flags=[f"--max_{name}=2MiB" for name in SIZES]) as fleet:
        table = fleet.table("t", rows=1, dim=1024, optimizer=es.SGD())
        with pytest.raises(es.Error, match=str(2 << 20)):
            table.lookup([0] * 600, offsets=range(601))


@pytest.mark.parametrize(
    ("flag", "wanted"),
    [
        *((f"--max_ticket_bytes={text}", "512MiB") for text in ["", "GiB", "8XB", "1.5", "1,5G"]),
        *((f"--max_ticket_bytes={text}", "512MiB") for text in ["nan", "inf", "99999999PiB"]),
        ("--max_ticket_bytes=-1G", "want 0 to"),
        ("--transfer_timeout=30", "--transfer_timeout is '30', want a time with a unit"),
        ("--transfer_timeout=2h", "--transfer_timeout is 2h, want 100ms to 1h"),
        ("--max_tables=4k", "--max_tables is '4k', want a whole number"),
        ("--shard_index=", "--shard_index is '', want a whole number"),
        ("--insecure=maybe", "want true or false"),
    ],
)
def test_the_server_shows_the_form_of_a_flag(flag, wanted):
    assert wanted in complaint(*SERVER, flag)


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (["status", "--timeout=5"], "--timeout is '5', want a time with a unit, such as 500ms, 5s"),
        (["status", "-timeout", "5"], "--timeout is '5', want a time"),
        (["status", "--timeout=-1s"], "--timeout is -1s, want at least 1ms"),
        (["save", "--every=10"], "--every is '10', want a time"),
        (["save", "--every=1ms"], "--every is 1ms, want at least 1s"),
        (["save", "--keep=all"], "--keep is 'all', want a whole number"),
        (["import", "t", "file", "--lr=0,1"], "--lr is '0,1', want a number such as 0.01"),
    ],
)
def test_the_cli_shows_the_form_of_a_flag(fleet, words, wanted):
    assert wanted in complaint("embedshard", *words, f"--addresses={fleet.addresses}")


@pytest.mark.parametrize("flag", ["listen", "metrics_listen", "health_listen"])
@pytest.mark.parametrize(
    "address", ["127.0.0.1:102137", "grpc://127.0.0.1:0", ":0", "127.0.0.1:", "[::1]", "a b:0"]
)
def test_the_server_refuses_a_malformed_address(flag, address):
    assert f"--{flag} is '{address}', want host:port" in complaint(*SERVER, f"--{flag}={address}")


def test_the_server_takes_the_forms_of_its_libraries():
    flags = [
        "--listen=[127.0.0.1]:0",
        "--metrics_listen=127.0.0.1:0,127.0.0.2:0",
        "--health_listen=dns:///127.0.0.1:0",
        f"--parent_pid={os.getpid()}",
    ]
    command = [_programs.find(SERVER[0]), *SERVER[1:], *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        ready = server.stdout.readline()
        server.terminate()
    assert ready.startswith("ready listen=127.0.0.1:")


@pytest.mark.parametrize(
    "form", ["{} {}", "{}\n{}\n", "{},{},", "grpc://{},http://{}/", "dns:///{} ipv4:{}"]
)
def test_a_list_connects_as_it_was_meant(fleet, monkeypatch, form):
    addresses = form.format(*fleet.addresses.split(","))
    assert es.connect(addresses).shard_count == 2
    assert es.connect(addresses.split(",")).shard_count == 2
    monkeypatch.setenv("EMBEDSHARD_ADDRESSES", addresses)
    assert es.connect().shard_count == 2


def test_a_port_does_not_wrap_around(fleet):
    first, second = fleet.addresses.split(",")
    with pytest.raises(ValueError, match="65535"):
        es.connect([first, f"127.0.0.1:{int(second.split(':')[1]) + 65536}"])
