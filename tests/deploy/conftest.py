import pytest
from cluster import control_plane


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def network(tmp_path):
    from sandbox import Network  # It needs the built package, which some tests do without.

    with Network(tmp_path) as network:
        yield network
