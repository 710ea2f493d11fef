"""The options of `connect`, and a client that knows only the .proto files."""

import importlib
import shutil
import subprocess
from pathlib import Path

import embedshard as es
import grpc
import numpy as np
import pytest

PROTO = Path(__file__).parents[2] / "proto"
IDS = np.arange(4096)
BYTES = len(IDS) * 64 * 4


@pytest.fixture
def table(fleet):
    return fleet.table("t", rows=len(IDS), dim=64, optimizer=es.SGD(1), sharding="rows")


def test_statistics_show_which_way_the_rows_came(table):
    results = []
    for share_memory in (True, False):
        with es.connect(table.fleet.addresses, share_memory=share_memory, connections=2) as fleet:
            results.append(fleet.table("t").lookup(IDS))
            assert (fleet.statistics().shared_bytes >= BYTES) == share_memory
            assert (fleet.statistics().received_bytes >= BYTES) != share_memory
    assert np.array_equal(*results)


def test_a_16_bit_wire_rounds_and_halves_the_rows(table):
    with es.connect(table.fleet.addresses, share_memory=False, wire_dtype="float16") as fleet:
        assert np.array_equal(fleet.table("t").lookup(IDS), table.lookup(IDS).astype(np.float16))
        assert fleet.statistics().received_bytes == BYTES // 2


def test_repeated_ids_go_by_rows_unless_told_not_to(table):
    received, output = {}, np.empty((len(IDS), 64), np.float32)
    for by_rows in (None, False):
        with es.connect(table.fleet.addresses, share_memory=False) as fleet:
            fleet.lookup([es.Feature(fleet.table("t"), IDS % 4, by_rows=by_rows)], [output])
            received[by_rows] = fleet.statistics().received_bytes
        assert np.array_equal(output, table.lookup(IDS % 4))
    assert received == {None: 4 * 64 * 4, False: BYTES}


def test_credentials_open_a_locked_shard(tmp_path):
    cert, key, writer, reader = (tmp_path / name for name in ("cert", "key", "writer", "reader"))
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=shard"
    names = ["-addext", "subjectAltName=DNS:shard", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    writer.write_text("w" * 32)
    reader.write_text("r" * 32)
    flags = [f"--tls_cert_file={cert}", f"--tls_key_file={key}", f"--tls_client_ca_file={cert}"]
    flags += [f"--token_file={writer}", f"--read_only_token_file={reader}"]

    def holding(token):
        files = {"tls_ca_file": cert, "tls_cert_file": cert, "tls_key_file": key}
        return es.Credentials(**files, tls_server_name="shard", token_file=token)

    with es.local_fleet(1, "cpu", server_flags=flags, credentials=holding(writer)) as fleet:
        fleet.table("t", rows=1, dim=1, optimizer=es.SGD(), init=es.Constant(2))
        table = es.connect(fleet.addresses, credentials=holding(reader)).table("t")
        assert table.lookup([0]).tolist() == [[2]]
        with pytest.raises(es.Error) as denied:
            table.update([0], [[1.0]])
        with pytest.raises(es.Error) as unknown:
            es.connect(fleet.addresses, credentials=holding(None))
    assert (denied.value.code, unknown.value.code) == ("PERMISSION_DENIED", "UNAUTHENTICATED")


def test_the_environment_gives_credentials_only_where_there_are_none(monkeypatch):
    monkeypatch.setenv("EMBEDSHARD_TLS_CA_FILE", "/no/such.crt")
    with es.local_fleet(1, "cpu") as fleet:
        assert es.connect(fleet.addresses, credentials=es.Credentials()).tables() == {}
        with pytest.raises(es.Error, match=r"/no/such\.crt"):
            es.connect(fleet.addresses)


def test_a_stock_stub_looks_up_and_updates(tmp_path, monkeypatch):
    plugin = f"--plugin=protoc-gen-grpc={shutil.which('grpc_python_plugin')}"
    outputs = [f"--python_out={tmp_path}", f"--grpc_out={tmp_path}"]
    sources = PROTO.glob("embedshard/v1/*.proto")
    subprocess.run(["protoc", f"-I{PROTO}", plugin, *outputs, *sources], check=True)
    monkeypatch.setattr(es, "__path__", [*es.__path__, str(tmp_path / "embedshard")])
    messages = importlib.import_module("embedshard.v1.shard_pb2")
    stubs = importlib.import_module("embedshard.v1.shard_pb2_grpc")

    features = [{"ids": {"dtype": "INT64", "data": IDS.tobytes()}}]
    ones = {"dtype": "FLOAT32", "data": np.ones((len(IDS), 64), np.float32).tobytes()}
    options = [("grpc.enable_http_proxy", 0)]
    with es.local_fleet(1, "cpu") as fleet, grpc.insecure_channel(fleet.addresses, options) as link:
        table = fleet.table("t", rows=len(IDS), dim=64, optimizer=es.SGD(1))
        before, shard = table.lookup(IDS), stubs.ShardStub(link)
        reply = shard.Lookup(messages.LookupRequest(tables=[{"name": "t"}], features=features))
        assert reply.outputs[0].data == before.tobytes()
        steps = [{"table": {"name": "t"}}]
        shard.Update(messages.UpdateRequest(tables=steps, features=features, gradients=[ones]))
        assert np.array_equal(table.lookup(IDS), before - 1)
