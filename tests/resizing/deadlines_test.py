"""A proxy before a shard notes how long the client would wait for each call."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import pytest
from cluster import DEVICE

grpc = pytest.importorskip("grpc")


class Notes(grpc.GenericRpcHandler):
    def __init__(self, channel):
        self.channel, self.calls = channel, []

    def service(self, details):
        def forward(requests, context):
            self.calls.append((details.method.rpartition("/")[2], context.time_remaining()))
            try:
                yield from self.channel.stream_stream(details.method)(requests)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


@contextlib.contextmanager
def proxy(target):
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        notes = Notes(channel)
        server = grpc.server(ThreadPoolExecutor(8), [notes])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield address, notes.calls
        finally:
            server.stop(None).wait()


def test_a_shard_that_hangs_in_the_pause_would_not_hold_trainers_for_the_fleets_timeout():
    with es.local_fleet(2, DEVICE) as servers:
        first, second = servers.addresses.split(",")
        with (
            proxy(second) as (address, calls),
            es.connect(f"{first},{address}", timeout=600, share_memory=False) as fleet,
        ):
            fleet.table("t", dim=1, capacity=100, optimizer=es.SGD(), sharding="rows")
            fleet.resize(addresses=first)
    methods = [method for method, _ in calls]
    paused = calls[methods.index("Pause") + 1 : methods.index("EndResize") + 1]
    assert {"ListTables", "PrepareResize"} <= {method for method, _ in paused}
    assert [call for call in paused if call[1] > 10] == []
