"""Updates that reach shard 0 of two, and not shard 1."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import numpy as np
import pytest
from shards import IDS, ROWS, count, counter, until
from valve import Valve


def prepare(fleet, kind, before, timeout):
    """Returns a function that adds 1 to every value."""
    table, ones = counter(fleet), np.ones((ROWS, 4), np.float32)
    saved = fleet.lookup([es.Feature(table, IDS)], [ones.copy()], save=True)
    if kind in ("plain", "write"):
        count(counter(fleet, "warm"))  # A connection's first one heals.
        fleet.drop("warm")
    else:
        writer = es.Writer(fleet, [table], job="j", timeout=timeout, synchronous=kind != "async")

    def clipped():
        writer.stage(saved, [-4 * ones])
        writer.commit(gradient_scale={"t": 0.25})

    return {
        "job": lambda: writer.step(saved, [-ones]),
        "async": lambda: writer.step(saved, [-ones]),
        "clipped": clipped,
        "plain": lambda: table.update(IDS, -ones),
        "write": lambda: table.write(IDS, weights=before + 1),
    }[kind]


@contextlib.contextmanager
def held_update(shards, kind, timeout=60):
    """Yields the valve that holds shard 1's part, and the future of the call that sent it.

    The client has shards apply updates at once, as release 0.1.0's does.
    """
    valve = Valve(shards.listen[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBEDSHARD_HOLD_UPDATES", "0")
        fleet = shards.connect([shards.listen[0], valve.address], retry_timeout=0)
    direct = counter(shards.connect())
    before = direct.lookup(IDS)
    send = prepare(fleet, kind, before, timeout)
    valve.shut()
    with ThreadPoolExecutor() as pool, contextlib.closing(valve):
        call = pool.submit(send)
        until(lambda: call.done() or (direct.lookup(IDS) != before).any())
        assert not call.done(), call.exception()
        yield valve, call


def leave_half_a_step(shards, kind):
    with held_update(shards, kind, timeout=1):
        pass


@contextlib.contextmanager
def unfinished_update(shards, kind, *, committed, timeout=60):
    """Shard 1 holds the update, and shard 0 has either committed it or not heard of it.

    Yields the valve that holds the rest back, and the future of the call. The client then dies.
    """
    valves = [Valve(address) for address in shards.listen]
    fleet = shards.connect([valve.address for valve in valves], retry_timeout=0)
    direct = counter(shards.connect())
    before = direct.lookup(IDS)
    send = prepare(fleet, kind, before, timeout)

    def parts():
        return shards.metric('requests_total{code="OK",method="SendPart"}', 1)

    earlier = parts()
    valves[0].shut()
    with ThreadPoolExecutor() as pool, contextlib.closing(valves[0]), contextlib.closing(valves[1]):
        call = pool.submit(send)
        until(lambda: call.done() or parts() > earlier)
        if committed:
            valves[1].shut()
            valves[0].open()
            until(lambda: call.done() or (direct.lookup(IDS) != before).any())
        assert not call.done(), call.exception()
        yield valves[committed], call
        valves[1].shut()
        valves[1].close()
