"""Every test has a fleet and a working folder of its own, and no library may reach a network."""

import os

import embedshard as es
import pytest

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with es.local_fleet(2, "cpu", tmp_path / "rows", cpu_threads=1) as started:
        yield started
