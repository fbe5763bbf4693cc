"""MQTT's retained messages, changed and removed through any node, under clocks that differ.

In the end all nodes agree on each topic, and no change has been undone by one that had ended before
it began.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.mqtt import MqttConnection
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, Disruption, require
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import PUBACK, SUBACK, UNSUBACK, V5

_TOPIC = "retained"
_CLOCK_ERROR_SECONDS = 0.1  # The delay of a link, by which the nodes' logical clocks may differ.
_SETTLE_SECONDS = 5


@dataclass
class _Change:
    payload: bytes
    qos: int
    began_at: float
    ended_at: float = NEVER
    is_answered: bool = False


async def retain(world, node, payload, qos=1):
    """Change the retained message, and return once the node has handled that."""
    with MqttConnection(world, node, "") as client:
        await client.connect()
        client.send(packets.publish(V5, _TOPIC, payload, qos, retain=True))
        client.send(packets.unsubscribe(V5, _TOPIC))  # A ping may overtake a publish that waits.
        await client.expect(PUBACK if qos else UNSUBACK)


async def retained_at(world, node):
    with MqttConnection(world, node, "") as client:
        await client.connect()
        client.send(packets.subscribe(V5, {_TOPIC: 0}))
        await client.expect(SUBACK)
        packet = await client.read(0.05)
        return b"" if packet is None else packet.payload


class RetainedMessages(Feature):
    chance = 0.02

    def __init__(self, world, random):
        super().__init__(world, random)
        world.serves_mqtt = True
        for node in world.nodes.values():
            node.clock_ahead = random.choice([0, 7, -40])
        self._changes = [_Change(b"", 1, 0, 0, True)]

    def suits(self, queue):
        return False

    async def run(self):
        world, tasks = self.world, []
        while world.is_busy:
            tasks.append(world.spawn(self._change()))
            await world.pause(self.random, 0.4)
        await asyncio.gather(*tasks)
        give_up_at, values = NEVER, []
        while not values or len(set(values)) > 1:
            if self.history.recovered_at < world.clock.now:
                give_up_at = min(give_up_at, world.clock.now + _SETTLE_SECONDS)
                require(world.clock.now < give_up_at, "the nodes retain {}", values)
                with suppress(ClosedError):
                    values = [await retained_at(world, node) for node in world.nodes.values()]
            await asyncio.sleep(0.1)
        possible = [change.payload for change in self._changes if not self._is_replaced(change)]
        require(values[0] in possible, "{} is retained, and not one of {}", values[0], possible)

    async def _change(self):
        world, random = self.world, self.random
        payload = b"" if random.random() < 0.3 else b"%d" % len(self._changes)
        change = _Change(payload, random.choice([0, 1]), world.clock.now)
        self._changes.append(change)
        with suppress(ClosedError):
            await retain(world, random.choice([*world.nodes.values()]), payload, change.qos)
            change.is_answered = True
            world.reached["retained changes"] += 1
        change.ended_at = world.clock.now

    def _is_replaced(self, change):
        """Return whether a change has been followed by one that cannot have been lost."""
        kinds = {period.kind for period in self.history.disruptions}
        return any(
            later.is_answered
            and (later.qos or Disruption.NODE_DOWN not in kinds)
            and later.began_at > change.ended_at + _CLOCK_ERROR_SECONDS
            for later in self._changes
        )
