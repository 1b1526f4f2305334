import pytest

from upweight.distributed.cluster import connect_cluster


@pytest.fixture(scope="session")
def shared_client():
    with connect_cluster(workers=2) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """Two workers on the loopback interface, after any that a test killed have restarted."""
    shared_client.wait_for_workers(2)
    return shared_client
