"""An MQTT 5 connection on an in-memory socket."""

import asyncio

from tests.cluster.simulation.clients.connection import BrokerSocket, ClosedError
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import CONNACK, DISCONNECT, V5


class MqttConnection:
    """The client's end. It raises ClosedError once the packets before the close have been read."""

    def __init__(self, world, node, name):
        self.name = name
        self.closed_at = None
        self._world = world
        self._input = bytearray()
        self._packets = asyncio.Queue()
        self.socket = BrokerSocket(world, self)
        world.trace(name, f"connects to {node}")
        node.accept_client(self.socket, "mqtt")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.hang_up()

    async def connect(self, **options):
        """Connect with the client's name as its id, and return whether a session is present."""
        self.send(packets.connect(V5, self.name, **options))
        connack = await self.expect(CONNACK)
        if connack.reason:
            raise ClosedError(connack.reason, "the connection was refused")
        return connack.session_present

    def send(self, data):
        self.socket.send(data)

    async def read(self, seconds=None):
        """Return the next packet, or None if none comes in time."""
        try:
            async with asyncio.timeout(seconds):
                packet = await self._packets.get()
        except TimeoutError:
            return None
        if packet is None or packet.kind == DISCONNECT:
            raise ClosedError(0, "the connection was closed")
        return packet

    async def expect(self, kind):
        """Return the next packet of that kind, and drop those before it."""
        while (packet := await self.read()).kind != kind:
            pass
        return packet

    # For the socket

    def feed(self, data):
        self._input += data
        while (packet := packets.take(V5, self._input)) is not None:
            self._world.trace(self.name, f"gets {packet}")
            self._packets.put_nowait(packet)

    def end(self, _code, _text):
        self._world.trace(self.name, "is closed")
        self.closed_at = self._world.clock.now
        self._packets.put_nowait(None)
