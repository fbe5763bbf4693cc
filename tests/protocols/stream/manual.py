"""A stream client of a `ManualNode`, whose clock and turns the test drives."""

from functools import partial
from types import SimpleNamespace

from leveret.protocols.stream.addresses import Addresses
from leveret.protocols.stream.connection import StreamConnection
from tests.protocols.stream.client import StreamClient
from tests.support.manual import ManualSocket


def open_socket(broker, slow=False):
    addresses = Addresses(SimpleNamespace(broker=broker, peers=None))
    connect = partial(StreamConnection, addresses)
    return ManualSocket(broker, slow, connect)


class ManualClient(StreamClient):
    """Lets the node do all that it can before each read. The input ends where its output does."""

    def __init__(self, node):
        self._host = node.host
        self.link = open_socket(node.broker)
        self._begin()

    def close(self):
        self.link.connection.lost()
        self._host.settle()

    def send(self, data):
        self.link.connection.feed(data)

    def read(self, size):
        self._host.settle()
        data = bytes(self.link.output[:size])
        del self.link.output[:size]
        return data
