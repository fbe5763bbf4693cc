"""Will messages: their delay, and what happens when they cannot be published at once."""

from random import Random

import pytest

from leveret.broker.access.permissions import Permission
from leveret.broker.access.users import User
from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.records import PermissionRecord, UserRecord
from leveret.message.table import encode_table
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.manual import open_link, serve
from tests.protocols.mqtt.packets import V5, Will
from tests.protocols.mqtt.test_power_cuts import LIMITS
from tests.storage.simulation.disk import SimulatedDisk
from tests.storage.simulation.host import Clock
from tests.storage.simulation.node import Node

pytestmark = pytest.mark.leveret_only


def tap(vhost, name, length_max=100):
    arguments = encode_table({"x-max-length": length_max, "x-overflow": "reject-publish"})
    queue = vhost.get_or_create_queue(
        QueueDeclaration(name, durable=True, arguments=arguments)
    ).result()
    vhost.bind(vhost.exchanges["amq.topic"], queue, "w", b"")
    return queue


def fill(node):
    """Bind two queues to the topic, and fill one of them."""
    for name, length_max in (("full", 1), ("roomy", 100)):
        tap(node.broker.vhosts["/"], name, length_max)
    node.connect().publish("w")


def depths(node):
    return node.queues["full"].ready(), node.queues["roomy"].ready()


@pytest.mark.parametrize(
    ("ending", "is_published"),
    [
        (lambda node, client: client.disconnect(), False),
        (lambda node, client: client.disconnect(4), True),
        (lambda node, client: client.close(), True),
        (lambda node, client: client.send(b"\0\0"), True),
        (lambda node, client: node.wait(20), True),
        (lambda node, client: node.connect("w"), True),
    ],
    ids=["DISCONNECT", "with will", "dropped", "malformed", "silent", "taken over"],
)
def test_a_will_is_published_unless_its_client_disconnects_normally(node, ending, is_published):
    watcher = node.connect()
    watcher.subscribe("w", 2)
    properties = {"UserProperty": [("why", "battery")], "MessageExpiryInterval": 100_000}
    will = Will("w", b"gone", 2, True, properties)
    ending(node, node.connect("w", will=will, keep_alive=10))
    seen = [(packet.payload, packet.qos, packet.properties) for packet in watcher.unasked()]
    assert seen == [(b"gone", 2, properties)] * is_published
    watcher.subscribe("w")
    assert len(watcher.unasked()) == is_published


@pytest.mark.parametrize(("delay", "expiry"), [(10, 100), (100, 10)])
def test_a_will_waits_for_its_delay_or_the_end_of_its_session(node, delay, expiry):
    node.connect("watcher", persistent=True).subscribe("w")
    will = Will("w", properties={"WillDelayInterval": delay})
    node.connect("w", will=will, SessionExpiryInterval=expiry).close()
    node.restart(9000)
    watcher = node.connect("watcher", persistent=True)
    assert watcher.unasked() == []
    node.wait(1)
    assert len(watcher.unasked()) == 1


@pytest.mark.parametrize("resumes", [True, False])
def test_resuming_the_session_cancels_a_delayed_will(node, resumes):
    watcher = node.connect()
    watcher.subscribe("w")
    node.connect("w", persistent=True, will=Will("w", properties={"WillDelayInterval": 10})).close()
    node.connect("w", persistent=resumes)
    assert len(watcher.unasked()) == (not resumes)
    node.wait(20)
    assert watcher.unasked() == []


@pytest.mark.parametrize("restarts", [False, True])
def test_a_will_waits_for_a_full_queue_and_reaches_the_others_once(node, restarts):
    fill(node)
    node.connect(will=Will("w", qos=1)).close()
    node.wait(60)
    if restarts:
        node.restart()
    assert depths(node) == (1, 2)
    node.queues["full"].backend.purge_now()
    node.wait(20)
    assert depths(node) == (1, 2)
    assert not node.broker.plugin_state.records_of("/", "mqtt.will")
    assert "refused" not in node.broker.discards.by_cause


def test_wills_that_wait_leave_room_for_sessions(new_node, caplog):
    node = new_node(session_bytes=20_000)
    fill(node)
    for _ in range(30):
        node.connect(will=Will("w", qos=1)).close()
    assert node.connect("s", persistent=True).connack.reason == 0
    waiting = len(node.broker.plugin_state.records_of("/", "mqtt.will"))
    assert 0 < waiting == 30 - node.broker.discards.by_cause["refused"]
    assert "half of session_bytes_max" in caplog.text


@pytest.mark.parametrize("is_back", [False, True])
def test_a_will_that_a_pause_held_up_does_not_follow_its_clients_return(node, is_back):
    client = node.connect("w", will=Will("w", b"offline", 1, retain=True))
    node.broker.pause_reason = "it is cut off"
    client.close()
    node.wait(5)
    node.broker.pause_reason = None
    node.connect("w" if is_back else "other").publish("w", b"online", retain=True)
    node.wait(5)
    watcher = node.connect()
    watcher.subscribe("w")
    assert watcher.payloads(1) == [b"online" if is_back else b"offline"]


@pytest.mark.parametrize("seed", range(4))
def test_a_will_outlives_a_power_cut_just_after_its_connack(seed):
    random, clock = Random(seed), Clock()
    disk = SimulatedDisk(clock, random)
    node = Node(clock, disk, LIMITS, random)
    tap(node.vhost, "q")
    node.host.run_for(500)
    link = open_link(serve(node.broker))
    link.connection.feed(packets.connect(V5, "w", will=Will("w", qos=1)))
    while not link.output:
        node.host.run_for(1)
    disk.cut_power()
    node = Node(clock, disk, LIMITS, random)
    serve(node.broker)
    assert node.vhost.queues["q"].ready() == 1


@pytest.mark.parametrize(("write", "count"), [("amq.topic", 1), ("^$", 0)])
def test_the_will_of_a_plugins_user_keeps_its_permissions_across_a_restart(node, write, count):
    user = User(UserRecord(0, "device", "", "", ()))
    user.permissions["/"] = Permission(PermissionRecord(0, "device", "/", "", write, ""))
    node.broker.logins.external_backend = lambda login, conclude: conclude(user)
    tap(node.broker.vhosts["/"], "q")
    will = Will("w", qos=1, properties={"WillDelayInterval": 10})
    client = node.connect("w", persistent=True, will=will, user="device", password="token")
    assert client.connack.reason == 0
    node.restart(20_000)
    node.wait(1)
    assert node.queues["q"].ready() == count


def test_wills_that_an_alarm_held_up_do_not_follow_their_clients_return(node):
    names = [f"device{number}" for number in range(600)]  # Too many for one turn.
    clients = [node.connect(name, will=Will(name, b"offline", 1, retain=True)) for name in names]
    node.broker.flow_control.set_low_on_memory(True)
    for client in clients:
        client.close()
    for name in names:
        node.connect(name).send(packets.publish(V5, name, b"online", 1, retain=True))
    node.wait(1)
    node.broker.flow_control.set_low_on_memory(False)
    node.wait(5)
    watcher = node.connect()
    watcher.subscribe("#")
    assert set(watcher.payloads(len(names))) == {b"online"}
