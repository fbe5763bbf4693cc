"""Persistent MQTT sessions, whose clients reconnect to any node whenever they are closed.

A session stays present, with its subscriptions. It gets every acknowledged message, in order, and
at QoS 2 only once, unless a fault has interrupted that message's publish. A session whose client is
gone has its will published, expires, and leaves no queue.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.mqtt import MqttConnection
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, SUBACK, V5, Will

_PERSISTENT = {"clean": False, "SessionExpiryInterval": 3600}
_WILL = Will("data/will", b"gone")
_RECONNECT_SECONDS = 0.15
_PATIENCE_SECONDS = 20


@dataclass
class _Message:
    topic: str
    payload: bytes
    sent_at: float
    acked_at: float = NEVER
    attempts: int = 0


class MqttSessions(Feature):
    chance = 0.03

    def __init__(self, world, random):
        super().__init__(world, random)
        world.serves_mqtt = True
        self._qos = random.choice([1, 2, 2])
        self._sent = []
        self._received = []  # Each payload that the subscriber's application has been given.
        self._unreleased = set()  # The subscriber's QoS 2 packet ids.
        self._is_done = False

    def suits(self, queue):
        return False

    async def set_up(self):
        with self._dial("subscriber") as client:
            await client.connect(**_PERSISTENT)
            for number, text in enumerate(["data/#", "$share/group/shared", "lossy"], 1):
                options = {text: 0 if text == "lossy" else self._qos}
                client.send(packets.subscribe(V5, options, SubscriptionIdentifier=number))
                await client.expect(SUBACK)
        with self._dial("publisher") as client:
            await client.connect(**_PERSISTENT)
        self._doomed = self._dial("doomed")
        await self._doomed.connect(will=_WILL, SessionExpiryInterval=1)

    async def run(self):
        subscriber = self.world.spawn(self._subscribe())
        await asyncio.gather(self._publish(), self._start_anew())
        self._doomed.socket.hang_up()
        give_up_at = self.world.clock.now + _PATIENCE_SECONDS
        while problem := await self._find_problem():
            require(self.world.clock.now < give_up_at, "{}", problem)
            await asyncio.sleep(0.1)
        self._is_done = True
        await subscriber
        self._check_order_and_duplicates()

    def _dial(self, name):
        return MqttConnection(self.world, self.random.choice([*self.world.nodes.values()]), name)

    async def _resume(self, client):
        require(await client.connect(**_PERSISTENT), "the MQTT {} has no session", client.name)
        self.world.reached["resumed MQTT sessions"] += 1

    async def _subscribe(self):
        while not self._is_done:
            with suppress(ClosedError), self._dial("subscriber") as client:
                await self._resume(client)
                while not self._is_done and self.random.random() < 0.97:
                    if packet := await client.read(0.2):
                        answer = self._receive(packet)
                        await self.world.pause(self.random, 0.05)
                        if answer:
                            client.send(answer)
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _receive(self, packet):
        """Handle a packet as a client must, and return the answer."""
        if packet.kind == PUBREL:
            self._unreleased.discard(packet.packet_id)
            return packets.ack(PUBCOMP, packet.packet_id)
        assert packet.kind == PUBLISH
        number = ["data", "shared", "lossy"].index(packet.topic.partition("/")[0]) + 1
        identifiers = packet.properties.get("SubscriptionIdentifier")
        require(identifiers == [number], "{} has lost its subscription's options", packet)
        if packet.qos < 2 or packet.packet_id not in self._unreleased:
            self._received.append(packet.payload)
        if packet.qos == 2:
            self._unreleased.add(packet.packet_id)
        kind = PUBACK if packet.qos == 1 else PUBREC
        return packets.ack(kind, packet.packet_id) if packet.qos else b""

    async def _publish(self):
        """Publish one message after the other, each under the same packet id."""
        world, message = self.world, None
        while world.is_busy or message:
            with suppress(ClosedError), self._dial("publisher") as client:
                await self._resume(client)
                while world.is_busy or message:
                    if message is None:
                        topic = self.random.choice(["data/x", "data/x", "shared"])
                        message = _Message(topic, b"%d" % len(self._sent), world.clock.now)
                        self._sent.append(message)
                    await self._complete(client, message)
                    message = None
                    await world.pause(self.random, 0.15)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _complete(self, client, message):
        if message.acked_at == NEVER:
            is_again, message.attempts = message.attempts > 0, message.attempts + 1
            client.send(
                packets.publish(V5, message.topic, message.payload, self._qos, dup=is_again)
            )
            if (await client.expect(PUBACK if self._qos == 1 else PUBREC)).reason >= 0x80:
                return
            message.acked_at = self.world.clock.now
        if self._qos == 2:
            client.send(packets.ack(PUBREL, 1))
            await client.expect(PUBCOMP)

    async def _start_anew(self):
        """Begin a short session again and again, which must never find an earlier one present."""
        for _ in range(4):
            await self.world.pause(self.random, 1)
            with suppress(ClosedError), self._dial("restless") as client:
                is_present = await client.connect(SessionExpiryInterval=1)
                require(not is_present, "a clean start has found a session")
                client.send(packets.subscribe(V5, {"other/a": 0, "other/b": 1}))
                await client.expect(SUBACK)

    async def _find_problem(self):
        if b"lossy" not in self._received:
            with suppress(ClosedError), self._dial("") as client:
                await client.connect()
                client.send(packets.publish(V5, "lossy", b"lossy", 1))
                await client.expect(PUBACK)
        owed = [message.payload for message in self._sent if message.acked_at < NEVER]
        for payload in [*owed, _WILL.payload, b"lossy"]:
            if payload not in self._received:
                return f"the MQTT session never got {payload}"
        names = self.world.metadata.queue_names()
        return next((f"{name} was not deleted" for name in names if "doomed" in name), None)

    def _check_order_and_duplicates(self):
        own = [each for each in self._sent if each.topic != "shared" and each.acked_at < NEVER]
        for first, second in pairwise(own):
            places = [self._received.index(message.payload) for message in (first, second)]
            require(places == sorted(places), "MQTT's {} has overtaken {}", second, first)
        counts, periods = Counter(self._received), self.history.faults + self.history.disruptions
        for message in own if self._qos == 2 else []:
            is_hit = any(period.overlaps(message.sent_at, message.acked_at) for period in periods)
            require(counts[message.payload] == 1 or is_hit, "QoS 2 has repeated {}", message)
