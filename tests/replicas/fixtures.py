import contextlib

import pytest
from cluster import Cluster
from jobs import Jobs


@pytest.fixture
def stack():
    with contextlib.ExitStack() as own:
        yield own


@pytest.fixture
def make(tmp_path, stack):
    """Makes a cluster, which ends with the test, and does not start it."""
    return lambda *shape, **options: stack.enter_context(
        contextlib.closing(Cluster(tmp_path, *shape, **options))
    )


@pytest.fixture
def start(make):
    """Returns a cluster whose copies are in step, and a connection to it."""

    def start(*shape, **options):
        cluster = make(*shape, **options)
        cluster.start()
        fleet = cluster.connect()
        fleet.wait_until_replicated()
        return cluster, fleet

    return start


@pytest.fixture
def train(stack):
    def train(connect):
        jobs = Jobs(connect)
        stack.callback(jobs.abandon)
        jobs.advance()
        return jobs

    return train
