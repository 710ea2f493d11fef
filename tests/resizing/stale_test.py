"""Calls that the client would not make, or not so late, sent with a stock stub."""

import shutil
import subprocess
from pathlib import Path

import embedshard as es
import numpy as np
import pytest
from cluster import DEVICE, until

grpc = pytest.importorskip("grpc")
descriptors = pytest.importorskip("google.protobuf.descriptor_pb2")
factory = pytest.importorskip("google.protobuf.message_factory")
PROTO = Path(__file__).parents[2] / "proto"
IDS = np.arange(1000)


@pytest.fixture
def call(tmp_path):
    sources = list(PROTO.glob("embedshard/v1/*.proto"))
    if not sources or not shutil.which("protoc"):
        pytest.skip("it needs protoc and the .proto files")
    subprocess.run(["protoc", f"-I{PROTO}", f"-o{tmp_path / 'set'}", *sources], check=True)
    files = descriptors.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    types = factory.GetMessages(files)

    def call(address, method, request, reply, /, **fields):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as link:
            message = types[f"embedshard.v1.{request}"](**fields).SerializeToString()
            answer = link.unary_unary(f"/embedshard.v1.{method}")(message)
        return types[f"embedshard.v1.{reply}"].FromString(answer)

    return call


def test_a_late_plan_does_not_empty_a_shard_that_has_joined_since(call):
    with es.local_fleet(2, DEVICE) as fleet:
        tables = [fleet.table(f"t{i}", rows=1000, dim=4, optimizer=es.SGD()) for i in range(9)]
        fleet.resize(shards=3)
        before = [table.lookup(IDS) for table in tables]
        first, _, last = fleet.addresses.split(",")
        info = call(first, "Shard/GetShardInfo", "GetShardInfoRequest", "ShardInfo", want_all=True)
        info.membership.resize += 1
        plan = {"next": info.membership, "shard_count": 2, "fleet": info.fleet, "space": "*"}
        with pytest.raises(grpc.RpcError, match="out of date"):
            until(
                lambda: (
                    call(
                        last,
                        "Resizes/BeginResize",
                        "ResizePlan",
                        "Progress",
                        chunk_bytes=1 << 20,
                        **plan,
                    ).done
                )
            )
        assert np.array_equal([table.lookup(IDS) for table in tables], before)


def test_keyed_rows_do_not_move_to_a_shard_at_another_step(call):
    """Their ages count from their shard's step."""
    with es.local_fleet(2, DEVICE) as fleet:
        options = {"capacity": 9000, "time_to_live": 5, "sharding": "rows"}
        table = fleet.table("t", dim=1, optimizer=es.SGD(), **options)
        nothing = {
            "tables": [{"table": {"name": "t"}}],
            "features": [{"ids": {"dtype": "INT64"}, "partition": 1}],
            "gradients": [{"dtype": "FLOAT32"}],
        }
        second = fleet.addresses.split(",")[1]
        for _ in range(6):
            call(second, "Shard/Update", "UpdateRequest", "UpdateResponse", **nothing)
        table.update(IDS, np.ones((len(IDS), 1)))
        assert fleet.status()["t"].steps == [1, 7]
        with pytest.raises(es.Error, match=r"'t'.*steps 1 and 7.*alter.*--step=7"):
            fleet.resize(shards=1)
        table.alter(step=7)
        fleet.resize(shards=1)
        table.update([0], np.ones((1, 1)))
        assert np.array_equal(table.ids(), IDS)
