"""MQTT on a broker with no loop or socket, whose clock a test moves."""

from leveret.protocols.mqtt.connection import MqttConnection
from leveret.protocols.mqtt.state.vhosts import MqttState
from leveret.storage.limits import StorageLimits
from tests.protocols.mqtt.clients import Raw
from tests.protocols.mqtt.packets import V5
from tests.support.manual import ManualNode, ManualSocket

ROOMY_STORAGE = StorageLimits(reserve_bytes=16)


def serve(broker, retained_bytes=1 << 26, session_bytes=1 << 26, expiry_seconds_max=0xFFFFFFFF):
    state = MqttState(
        broker,
        retained_bytes=retained_bytes,
        session_bytes=session_bytes,
        expiry_seconds_max=expiry_seconds_max,
    )
    state.start()
    return state


def open_link(state, slow=False, is_loopback=True):
    link = ManualSocket(state.broker, slow, lambda _, link: MqttConnection(state, link))
    link.endpoint.is_loopback = is_loopback
    return link


class Socket:
    """A `ManualSocket` with the socket methods that `Raw` calls."""

    def __init__(self, host, link):
        self._host, self.link = host, link

    def sendall(self, data):
        self.link.connection.feed(data)
        self._host.settle()

    def recv(self, _size):
        if not self.link.output and not self.link.closed:
            self._host.advance(600)  # A refused login is answered late.
        assert self.link.output or self.link.closed, "the broker has nothing to say"
        data, self.link.output = bytes(self.link.output), bytearray()
        return data

    def close(self):
        self.link.connection.lost()
        self._host.settle()


class MqttNode(ManualNode):
    def __init__(self, storage_limits=ROOMY_STORAGE, broker_limits=None, **limits):
        super().__init__(storage_limits, broker_limits)
        self._limits = limits
        self.state = serve(self.broker, **limits)

    @property
    def queues(self):
        return self.broker.vhosts["/"].queues

    def restart(self, downtime_ms=0):
        self.broker.begin_stopping()
        for client in list(self.broker.clients):
            client.shut_down("it stops")
        super().restart(downtime_ms)
        self.state = serve(self.broker, **self._limits)
        self.host.settle()

    def connect(self, client_id="", version=V5, is_loopback=True, **options):
        link = open_link(self.state, is_loopback=is_loopback)
        return Raw(Socket(self.host, link), version).connect(client_id, **options)

    def wait(self, seconds):
        self.host.advance(int(1000 * seconds))
