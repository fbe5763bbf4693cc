"""MQTT's sessions and retained messages, in schedules that random seeds would seldom reach."""

import asyncio
import copy
from functools import partial

import pytest
from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError
from tests.cluster.simulation.clients.mqtt import MqttConnection
from tests.cluster.simulation.features.retained_messages import retain, retained_at
from tests.cluster.simulation.run import Focus, simulate
from tests.cluster.simulation.test_found_failures import Script, play
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import (
    PINGREQ,
    PUBACK,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    SUBACK,
    V5,
    Will,
)

pytestmark = pytest.mark.leveret_only

HOME = "mqtt-subscription-deviceqos1"


class MqttScript(Script):
    """Runs `act` before the random clients start. Node a's clock is an hour fast."""

    def __init__(self, world, random):
        super().__init__(world, random)
        world.serves_mqtt = True
        self.a, self.b, self.c = world.nodes.values()
        self.a.clock_ahead = 3600

    async def set_up(self):
        await self.act()

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.02)

    async def start(self, *nodes):
        for node in nodes:
            node.start()
        await self.until(lambda: all(node.is_serving for node in nodes))

    async def connect(self, node, name="", expiry=0, **options):
        client = MqttConnection(self.world, node, name)
        options = {"clean": not expiry, "SessionExpiryInterval": expiry} | options
        client.is_present = await client.connect(**options)
        return client

    async def subscribe(self, client, text, qos=1):
        client.send(packets.subscribe(V5, {text: qos}))
        assert (await client.expect(SUBACK)).payload == bytes([qos])
        return client

    async def publish(self, node, topic, payload, qos=1, **properties):
        with await self.connect(node) as client:
            client.send(packets.publish(V5, topic, payload, qos, **properties))
            assert (await client.expect(PUBACK if qos == 1 else PUBREC)).reason == 0

    async def payloads(self, client, seconds=1):
        found = []
        while packet := await client.read(seconds):
            found.append(packet.payload)
        return found

    def queue_names(self):
        return [name for name in self.world.metadata.queue_names() if name.startswith("mqtt-")]

    def are_all_replicated(self):
        groups = self.world.metadata.groups()
        return all(len(groups.get(name, {}).get("in_sync", ())) == 3 for name in self.queue_names())


@pytest.mark.parametrize("fault", ["crash", "freeze", "partition", "lost_disk", "hand_over"])
def test_seeds_keep_the_promises_of_mqtt(fault):
    focus = Focus(("mqtt_sessions", "retained_messages"), (fault, fault))
    assert simulate(1, focus).failure == ""


def test_a_session_is_replicated_with_its_packet_ids_once_no_node_is_outdated():
    class Upgrade(MqttScript):
        async def act(self):
            clocks = self.a._process.scheduler.peer_clocks
            real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
            device = await self.connect(self.a, "device", 60, will=Will("will"))
            for text, qos in {"own": 2, "lossy": 0, "$share/g/shared": 1}.items():
                await self.subscribe(device, text, qos)
            device.send(packets.publish(V5, "own", b"once", 2, 7, MessageExpiryInterval=1))
            sent = await device.expect(PUBLISH)
            await asyncio.sleep(2)
            assert self.world.metadata.groups().keys().isdisjoint(self.queue_names())

            clocks.may_be_outdated = real
            await self.until(self.are_all_replicated)
            watcher = await self.subscribe(await self.connect(self.b), "will")
            self.a.kill()

            assert (await watcher.expect(PUBLISH)).payload == b"gone"
            device = await self.connect(self.c, "device", 60)
            again = await device.expect(PUBLISH)
            assert (device.is_present, again.packet_id, again.dup) == (True, sent.packet_id, True)
            device.send(packets.publish(V5, "own", b"once", 2, 7, dup=True))
            device.send(packets.ack(PUBREL, 7))
            assert [(await device.read()).kind for _ in range(2)] == [PUBREC, PUBCOMP]
            for topic in ("lossy", "shared"):
                await self.publish(self.b, topic, topic.encode())
            assert await self.payloads(device) == [b"lossy", b"shared"]
            await self.start(self.a)

    play(Upgrade)


def test_a_new_leader_keeps_the_deadlines_of_a_session_and_its_will():
    class Deadlines(MqttScript):
        async def act(self):
            clock, will = self.world.clock, Will("will", properties={"WillDelayInterval": 6})
            watcher = await self.subscribe(await self.connect(self.b), "will")
            with await self.connect(self.a, "device", 12, will=will) as device:
                await self.subscribe(device, "lossy", 0)
                await self.subscribe(device, "$share/g/shared")
            left_at = clock.now
            await asyncio.sleep(3)
            self.a.kill()
            await self.start(self.a)

            await watcher.expect(PUBLISH)
            assert 6 <= clock.now - left_at < 7
            await self.until(lambda: HOME not in self.queue_names())
            assert 12 <= clock.now - left_at < 13
            await self.until(lambda: not self.queue_names())
            assert await self.payloads(watcher) == []

    play(Deadlines)


def test_a_thawed_leader_neither_ends_the_session_nor_publishes_a_will():
    class Thaw(MqttScript):
        async def act(self):
            watcher = await self.subscribe(await self.connect(self.b), "will")
            old = await self.connect(self.a, "device", 60, will=Will("will"))
            await self.subscribe(old, "lossy", 0)
            await self.publish(self.a, "lossy", b"first")
            self.a.freeze()
            assert (await watcher.expect(PUBLISH)).payload == b"gone"
            new = await self.connect(self.c, "device", 60)
            # A DISCONNECT that asks for the will, and for an expiry interval of 0.
            old.send(packets.packet(packets.DISCONNECT, bytes([4, 5, 0x11, 0, 0, 0, 0])))
            await asyncio.sleep(0.01)

            self.a.thaw()

            assert await self.payloads(watcher, 3) == []
            await self.publish(self.b, "lossy", b"second")
            assert (new.is_present, (await self.payloads(new))[-1]) == (True, b"second")

    play(Thaw)


def test_a_drain_closes_the_connection_and_a_deletion_of_the_queue_ends_the_session():
    class DrainAndDelete(MqttScript):
        async def act(self):
            device = await self.subscribe(await self.connect(self.a, "device", 60), "lossy", 0)
            await self.a.drain()
            device.send(packets.packet(PINGREQ))
            with pytest.raises(ClosedError):
                await device.read()
            watcher = await self.subscribe(await self.connect(self.b), "will")
            assert (await self.connect(self.a, "device", 60, will=Will("will"))).is_present

            await self.world.declare(spec.Queue.Delete(0, HOME))

            assert await self.payloads(watcher) == [b"gone"]
            assert self.queue_names() == []
            assert not (await self.connect(self.b, "device", 60)).is_present

    play(DrainAndDelete)


def test_only_the_loss_of_its_leader_publishes_the_will_of_a_connected_client():
    class Maintenance(MqttScript):
        async def act(self):
            watcher = await self.subscribe(await self.connect(self.b), "will")
            for number in range(3):
                await self.connect(self.a, f"online{number}", 600, will=Will("will"))
            for number in range(6):
                with await self.connect(self.a, f"offline{number}", 600):
                    pass
            await self.until(self.are_all_replicated)

            process = self.b._process
            queues = list(process.broker.vhosts["/"].queues.values())
            await process.run(partial(process.cluster.maintenance.rebalance, queues))
            groups = self.world.metadata.groups()
            moved = [name for name in self.queue_names() if groups[name]["leader"] != "a"]
            assert moved
            assert all("offline" in name for name in moved)
            await self.c.stop()
            await self.start(self.c)
            assert await self.payloads(watcher, 3) == []

            await self.a.stop()
            await self.start(self.a)
            assert await self.payloads(watcher, 3) == [b"gone"] * 3

    play(Maintenance)


def test_a_session_that_begins_without_etcd_gains_its_replicas_later():
    class WithoutEtcd(MqttScript):
        async def act(self):
            waiting = self.a._process.broker.registry.placement.unreplicated_sessions
            self.world.metadata.stop()
            device = await self.connect(self.a, "device", 600)
            for _ in range(30):
                assert waiting() == [("/", "device")]
                await asyncio.sleep(0.5)
            self.world.metadata.start()

            await self.until(lambda: not waiting() and self.are_all_replicated())
            await self.subscribe(device, "own")
            self.a.kill()
            assert (await self.connect(self.b, "device", 600)).is_present
            await self.start(self.a)

    play(WithoutEtcd)


ELSEWHERE = {"ha-mode": "nodes", "ha-params": ["b", "c"]}


def test_a_new_session_follows_a_policy_that_puts_it_on_other_nodes():
    class Placed(MqttScript):
        async def act(self):
            await self.a.set_policy("^mqtt-", ELSEWHERE)
            watcher = await self.subscribe(await self.connect(self.b), "will")

            device = await self.connect(self.a, "device", 600, will=Will("will"))

            await self.subscribe(device, "own")
            await self.publish(self.c, "own", b"1")
            assert (device.is_present, await self.payloads(device)) == (False, [b"1"])
            assert await self.payloads(watcher) == []
            await self.a.set_policy("^nothing", ELSEWHERE)

    play(Placed)


def test_an_upgrade_under_such_a_policy_keeps_a_session_that_has_no_queue_for_qos_1():
    class PlacedLater(MqttScript):
        async def act(self):
            clocks = self.a._process.scheduler.peer_clocks
            real, clocks.may_be_outdated = clocks.may_be_outdated, lambda: True
            with await self.connect(self.a, "device", 600) as device:
                await self.subscribe(device, "$share/g/shared")
            await self.publish(self.b, "shared", b"waiting")
            await self.a.set_policy("^mqtt-sub", ELSEWHERE)

            clocks.may_be_outdated = real
            await self.until(
                lambda: self.world.metadata.groups().get(HOME, {}).get("leader") in ("b", "c")
            )

            device = await self.connect(self.a, "device", 600)
            assert (device.is_present, await self.payloads(device)) == (True, [b"waiting"])
            await self.a.set_policy("^nothing", ELSEWHERE)

    play(PlacedLater)


@pytest.mark.parametrize("qos", [0, 1])
def test_the_later_retained_change_wins_though_no_running_node_has_the_earlier(qos):
    class Alone(MqttScript):
        async def act(self):
            await self.c.stop()
            await retain(self.world, self.a, b"earlier")
            await self.a.stop()
            await self.b.stop()
            await self.start(self.c)
            await retain(self.world, self.c, b"later", qos)
            await self.start(self.a, self.b)
            await self.until(lambda: self.a.is_linked_with_all and self.b.is_linked_with_all)
            for node in self.world.nodes.values():
                assert await retained_at(self.world, node) == b"later"

    play(Alone)


def test_the_will_of_a_node_that_returns_replaces_no_later_retained_message():
    class LateWill(MqttScript):
        async def act(self):
            await self.connect(self.a, "device", will=Will("retained", b"offline", retain=True))
            self.a.kill()
            await retain(self.world, self.b, b"online")
            await self.start(self.a)
            await asyncio.sleep(1)
            for node in self.world.nodes.values():
                assert await retained_at(self.world, node) == b"online"

    play(LateWill)


def test_a_backup_revives_no_retained_message_whose_tombstone_is_gone():
    class Backup(MqttScript):
        async def act(self):
            await retain(self.world, self.a, b"removed since")
            await self.c.stop()
            shared = [self.world, self.c, self.c.random]
            backup = copy.deepcopy(self.c.disk, {id(each): each for each in shared})
            await self.start(self.c)
            await retain(self.world, self.b, b"")
            await asyncio.sleep(125)
            state = self.b._process.broker.plugin_state
            assert not state.records_of("/", "mqtt.retained")

            self.c.kill()
            self.c.disk = backup
            await self.start(self.c)

            await self.until(lambda: self.c.is_linked_with_all)
            for node in (self.c, self.a, self.b):
                assert await retained_at(self.world, node) == b""

    play(Backup)
