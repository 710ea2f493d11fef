"""Fleets that tests share, and the rule that a test with "cuda" in its name needs a GPU."""

import contextlib
import functools

import embedshard as es
import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    on_gpu = [item for item in items if "cuda" in item.name]
    for item in on_gpu:
        item.add_marker(pytest.mark.gpu)
    if on_gpu:
        import torch

        if not torch.cuda.is_available():
            for item in on_gpu:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def path_of_gpu_arrays(request, monkeypatch):
    """Tests' batches are small, so they go through the host unless named "cuda-direct"."""
    if "cuda-direct" in request.node.name:
        monkeypatch.setattr(es._arrays, "MIRRORED_BYTES", 0)


def emptied(fleet):
    yield fleet
    for name in fleet.tables():
        fleet.drop(name)


@pytest.fixture(scope="session")
def shared_cpu_fleet():
    with es.local_fleet(2, "cpu", cpu_threads=2) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def shared_gpu_fleet():
    with es.local_fleet(2, "cuda:0", cpu_threads=2) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_cpu_fleet):
    """Two CPU shards with no tables."""
    yield from emptied(shared_cpu_fleet)


@pytest.fixture
def cuda_fleet(shared_gpu_fleet):
    """Two GPU shards with no tables."""
    yield from emptied(shared_gpu_fleet)


@pytest.fixture(scope="session")
def lone_shards():
    """Returns a function that starts a fleet of one shard, once for each device and way."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(device, way):
            options = {"in_process": way == "in-process", "share_memory": way != "tcp"}
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("EMBEDSHARD_SHARE_GPU_MEMORY", "0" if way == "other-gpu" else "1")
                place = "cuda:0" if device == "cuda" else "cpu"
                return stack.enter_context(es.local_fleet(1, place, cpu_threads=2, **options))

        yield start


@pytest.fixture
def way_fleet(request, lone_shards, device, way):
    """A fleet with no tables, for a test that has the parameters of `twins.on_every_way`."""
    if way == "two-shards":
        yield request.getfixturevalue("cuda_fleet" if device == "cuda" else "fleet")
    else:
        yield from emptied(lone_shards(device, way))


@pytest.fixture(scope="session")
def shared_saving_fleet(tmp_path_factory):
    with es.local_fleet(2, "cpu", tmp_path_factory.mktemp("saved"), cpu_threads=2) as fleet:
        yield fleet


@pytest.fixture
def saving_fleet(shared_saving_fleet):
    """Two CPU shards with no tables, and an empty directory for checkpoints."""
    yield shared_saving_fleet
    shared_saving_fleet.reset()
    for checkpoint in shared_saving_fleet.checkpoints():
        shared_saving_fleet.delete_checkpoint(checkpoint.name)
