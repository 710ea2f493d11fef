"""Updates that reach shard 0 of two, and not shard 1."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import embedshard as es
import numpy as np
from shards import IDS, ROWS, counter, until
from valve import Valve


@contextlib.contextmanager
def held_update(shards, kind, timeout=60):
    """Yields the valve that holds shard 1's part, and the future of the call that sent it."""
    valve = Valve(shards.listen[1])
    fleet = shards.connect([shards.listen[0], valve.address], retry_timeout=0)
    table, ones = counter(fleet), np.ones((ROWS, 4), np.float32)
    direct = counter(shards.connect())
    before = direct.lookup(IDS)
    saved = fleet.lookup([es.Feature(table, IDS)], [ones.copy()], save=True)
    writer = es.Writer(fleet, [table], job="j", timeout=timeout) if kind == "job" else None
    send = {
        "job": lambda: writer.step(saved, [-ones]),
        "plain": lambda: table.update(IDS, -ones),
        "write": lambda: table.write(IDS, weights=before + 1),
    }[kind]
    valve.shut()
    with ThreadPoolExecutor() as pool, contextlib.closing(valve):
        call = pool.submit(send)
        until(lambda: call.done() or (direct.lookup(IDS) != before).any())
        assert not call.done(), call.exception()
        yield valve, call


def leave_half_a_step(shards, kind):
    with held_update(shards, kind, timeout=1):
        pass
