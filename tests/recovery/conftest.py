import contextlib

import pytest
from shards import Shards


@pytest.fixture
def start(tmp_path):
    """Starts fleets, each by default on a new directory. They end with the test."""
    with contextlib.ExitStack() as stack:
        fleets = []

        def start(count=2, directory=...):
            own = tmp_path / f"fleet{len(fleets)}"
            own.mkdir()
            directory = own / "saved" if directory is ... else directory
            fleets.append(stack.enter_context(contextlib.closing(Shards(count, directory, own))))
            return fleets[-1]

        yield start


@pytest.fixture
def shards(start):
    return start()
