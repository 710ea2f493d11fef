"""A trainer's own view of its fleet, for Prometheus. It needs the package `prometheus-client`."""

import weakref
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from embedshard._errors import InvalidArgumentError
from embedshard._fleet import Fleet

__all__ = ["TrainerCollector"]

_BY_SHARD = {
    "calls": "Lookups and updates that were sent to a shard.",
    "wait_seconds": "Time until the shard had answered them.",
    "stall_seconds": "By how much it was later than the quickest shard, when by over a second.",
}


class TrainerCollector(Collector):
    """Reports a connection's step time and its wait for each shard, until it is closed.

    Register it with `prometheus_client.REGISTRY`. A scrape calls no shard.
    """

    def __init__(self, fleet: Fleet) -> None:
        if not isinstance(fleet, Fleet):
            raise InvalidArgumentError(f"got a {type(fleet).__name__}, want a Fleet")
        self._fleet = weakref.ref(fleet)  # The registry must not keep a local fleet running.

    def collect(self) -> Iterator[Metric]:
        """Is called by the registry."""
        fleet = self._fleet()
        if fleet is None or (client := fleet._open_client) is None:
            return
        steps, seconds, shards = client.times()
        yield SummaryMetricFamily(
            "embedshard_trainer_step_seconds", "Time from one update to the next.", steps, seconds
        )
        families = [
            CounterMetricFamily(
                f"embedshard_trainer_{name}", meaning, labels=["shard_index", "address"]
            )
            for name, meaning in _BY_SHARD.items()
        ]
        for index, (address, *values) in enumerate(shards):
            for family, value in zip(families, values, strict=True):
                family.add_metric([str(index), address], value)
        yield from families
