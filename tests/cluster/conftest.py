import pytest

from tests.cluster.clients import Clients
from tests.cluster.etcd import EtcdProcess
from tests.cluster.in_process import Parts
from tests.cluster.proxy import Network


@pytest.fixture(scope="session")
def shared_etcd(tmp_path_factory):
    with EtcdProcess(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def parts(shared_etcd):
    return Parts(shared_etcd)


@pytest.fixture
def network():
    network = Network()
    yield network
    network.close()


@pytest.fixture
def on():
    clients = Clients()
    with clients.resources:
        yield clients
