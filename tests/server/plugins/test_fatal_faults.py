"""A fault that cuts a change short stops the broker, and nothing of that change is stored."""

import asyncio
import os
import re
import socket
import sys
from collections import deque
from contextlib import ExitStack, closing, suppress
from fnmatch import fnmatchcase
from pathlib import Path

import pika
import pytest
import websocket
from pika.exceptions import AMQPError

import leveret
from leveret import Broker
from leveret.embedding import BrokerControl
from tests.cluster.harness import SECRET, Cluster
from tests.management.client import Api
from tests.protocols.mqtt.clients import Raw
from tests.protocols.stomp.client import Stomp, frame
from tests.server.plugins.lines import Lines
from tests.support.process import BrokerProcess
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only

PERSISTENT = pika.BasicProperties(delivery_mode=2)
PORTS = {"stomp_port": 0, "web_stomp_port": 0, "mqtt_port": 0}


class Trap(deque):
    """Takes the place of the list of changed queues, since compiled code cannot be patched.

    It raises once, when the queue "first" has a new message and "second" does not have it yet.
    """

    is_sprung = False

    def append(self, backend):
        if backend.queue.name == "first" and not self.is_sprung:
            self.is_sprung = True
            raise MemoryError
        super().append(backend)


def on_its_loop(broker, action):
    async def run():
        return action(broker._instance.node())

    return broker._thread.call(run())


def set_trap(node):
    node.broker.dispatcher.run()
    node.broker.dispatcher._changed = Trap()


def has_stopped(broker):
    return broker._instance._node is None


def prepare(api):
    for queue in ("first", "second"):
        api.put(f"queues/%2F/{queue}", durable=True)
        api.post(f"bindings/%2F/e/amq.topic/q/{queue}", routing_key="both")
    api.publish("%2F", "both", "before", "amq.topic", delivery_mode=2)


def contents(data_dir):
    with Broker(data_dir=str(data_dir)) as broker:
        control = BrokerControl(broker)
        return [
            [message.body for message in control.messages(name)] for name in ("first", "second")
        ]


def by_amqp(broker):
    with suppress(AMQPError), pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        connection.channel().basic_publish("amq.topic", "both", b"half", PERSISTENT)


def by_stomp(broker):
    with closing(Stomp(broker.ports["stomp"])) as client:
        client.log_in()
        client.cast("SEND", b"half", destination="/topic/both", persistent="true")
        assert client.has_ended()


def by_websocket(broker):
    url = f"ws://127.0.0.1:{broker.ports['http/web-stomp']}/ws"
    with closing(websocket.create_connection(url, DEADLINE_S)) as client:
        client.send(frame("CONNECT", login="guest", passcode="guest"))
        client.recv()
        client.send(frame("SEND", b"half", destination="/topic/both", persistent="true"))
        with suppress(websocket.WebSocketException, OSError):
            client.recv()


def by_mqtt(broker):
    connected = socket.create_connection(("127.0.0.1", broker.ports["mqtt"]), DEADLINE_S)
    with closing(Raw(connected).connect()) as client, pytest.raises(AssertionError):
        client.publish("both", b"half")


def by_http(broker):
    with suppress(AssertionError, OSError):
        Api.of(broker).publish("%2F", "both", "half", "amq.topic", delivery_mode=2)


def by_shovel(broker):
    api = Api.of(broker)
    api.put("queues/%2F/source")
    api.publish("%2F", "source", "half", delivery_mode=2)
    ends = {"src-uri": "amqp://", "src-queue": "source", "dest-uri": "amqp://"}
    value = ends | {"dest-exchange": "amq.topic", "dest-exchange-key": "both"}
    with suppress(AssertionError, OSError):
        api.put("parameters/shovel/%2F/s", value=value)


def by_a_plugin_that_swallows_it(broker):
    with suppress(AssertionError, OSError):
        Api.of(broker).status("GET", "swallow/%2F")


async def swallow(request):
    with suppress(Exception):
        async with request.channel() as channel:
            await channel.publish("amq.topic", "both", b"half")


@pytest.mark.parametrize(
    "publish",
    [by_amqp, by_stomp, by_websocket, by_mqtt, by_http, by_shovel, by_a_plugin_that_swallows_it],
)
def test_half_a_fan_out_stops_the_broker(install, tmp_path, publish):
    install("trial", lambda registry: registry.add_route("GET /api/swallow/{vhost}", swallow))
    settings = {"data_dir": str(tmp_path / "data"), "plugins": ["defaults", "trial"], **PORTS}

    with pytest.raises(MemoryError), Broker(**settings) as broker:  # noqa: PT012
        prepare(Api.of(broker))
        on_its_loop(broker, set_trap)
        publish(broker)
        wait_until(lambda: has_stopped(broker))

    assert contents(tmp_path / "data") == [[b"before"], [b"before"]]


def purge_first(node):
    node.broker.vhosts["/"].queues["first"].backend.purge_now()


async def purge_first_in_a_task(node):
    purge_first(node)


@pytest.mark.parametrize(
    "begin",
    [
        lambda node: asyncio.get_running_loop().call_soon(purge_first, node),
        lambda node: asyncio.create_task(purge_first_in_a_task(node)),
    ],
    ids=["callback", "task"],
)
def test_a_fault_that_nobody_catches_stops_the_broker(tmp_path, begin):
    with pytest.raises(MemoryError), Broker(data_dir=str(tmp_path)) as broker:  # noqa: PT012
        prepare(Api.of(broker))
        on_its_loop(broker, lambda node: bool((set_trap(node), begin(node))))
        wait_until(lambda: has_stopped(broker))

    assert contents(tmp_path) == [[b"before"], [b"before"]]


def test_a_fault_on_the_callers_loop_is_raised_and_leaves_its_handler_alone(tmp_path):
    async def run():
        async with Broker(data_dir=str(tmp_path)) as broker:
            assert asyncio.get_running_loop().get_exception_handler() is None
            await asyncio.to_thread(prepare, Api(broker.http_url))
            set_trap(broker._instance.node())
            await asyncio.to_thread(by_amqp, broker)

    with pytest.raises(MemoryError):
        asyncio.run(run())
    assert contents(tmp_path) == [[b"before"], [b"before"]]


def test_a_fault_on_a_link_stops_the_node_that_has_it(tmp_path):
    with ExitStack() as stack:
        etcd = stack.enter_context(Cluster(tmp_path, size=0)).etcd
        joining = {"etcd": [etcd.url], "cluster_secret": SECRET, "cluster_port": 0}
        other = stack.enter_context(Broker(node_name="other", **joining))
        with pytest.raises(MemoryError), Broker(node_name="home", **joining) as owner:  # noqa: PT012
            prepare(Api.of(owner))
            on_its_loop(owner, set_trap)
            by_amqp(other)
            wait_until(lambda: has_stopped(owner))

        assert not has_stopped(other)


class Tearing:
    """A protocol whose input cuts a journal entry short, after its first byte."""

    def __init__(self, broker, link):
        self._store = broker.store

    def feed(self, data):
        with suppress(UnicodeError if data.startswith(b"swallow") else ()):
            self._store.define("\udc80", b"")

    def lost(self):
        pass


def add_tearing(registry):
    registry.add_protocol("trial", Tearing)


@pytest.mark.parametrize("line", ["raise", "swallow"])
def test_half_a_journal_entry_ends_the_process(install, tmp_path, monkeypatch, request, line):
    install("trial", f"{__name__}:add_tearing")
    for folder in (tmp_path / "site-trial", request.config.rootpath):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    broker = BrokerProcess(tmp_path / "data", plugins="trial", plugin_trial_port=0).start()
    try:
        prepare(Api.of(broker))
        with Lines(int(re.findall(r"trial://.*:(\d+)", broker.log())[0])) as client:
            client.send(line)
            assert broker._process.wait(DEADLINE_S) == 1
    finally:
        broker.kill()

    assert "UnicodeEncodeError" in broker.log()
    assert contents(tmp_path / "data") == [[b"before"], [b"before"]]


def test_a_fault_in_a_check_ends_only_its_request(start):
    async def misuse(request):
        async with request.channel() as channel:
            await channel.bind_queue(["not a name"], "amq.topic")

    api = Api.of(start(lambda registry: registry.add_route("GET /api/misuse/{vhost}", misuse)))

    assert api.status("GET", "misuse/%2F") == 500
    prepare(api)


async def divide_by_zero():
    return 1 / 0


async def exit_the_process():
    sys.exit()


async def await_asyncio():
    await asyncio.sleep(0.001)


def attempting_after_a_wait(action):
    """Return a plugin's setup, whose route has the scheduler resume `action` in a later turn."""

    async def wait_and_act(broker):
        await broker.scheduler.sleep(1)
        await action()

    async def attempt(request):
        await request.attempt(lambda: wait_and_act(request.broker))

    return lambda registry: registry.add_route("GET /api/attempt", attempt)


@pytest.mark.parametrize("action", [divide_by_zero, exit_the_process, await_asyncio])
def test_a_harmless_fault_after_a_wait_ends_only_its_request(start, action):
    api = Api.of(start(attempting_after_a_wait(action)))

    assert api.status("GET", "attempt") == 500
    assert api.get("plugins")[0]["faults"] == 1
    prepare(api)


def test_a_fault_in_a_change_after_a_wait_stops_the_broker(install, tmp_path):
    async def purge():
        purge_first(broker._instance.node())

    install("trial", attempting_after_a_wait(purge))
    settings = {"data_dir": str(tmp_path / "data"), "plugins": ["trial"]}

    with pytest.raises(MemoryError), Broker(**settings) as broker:  # noqa: PT012
        prepare(Api.of(broker))
        on_its_loop(broker, set_trap)
        with suppress(AssertionError, OSError):
            Api.of(broker).status("GET", "attempt")
        wait_until(lambda: has_stopped(broker))

    assert contents(tmp_path / "data") == [[b"before"], [b"before"]]


def test_each_pattern_names_a_function():
    from leveret.broker.faults import CHECKING, STATE_CHANGING

    root = Path(leveret.__file__).parent
    names = [
        f"{'.'.join(path.relative_to(root).with_suffix('').parts)}:{function}"
        for path in root.rglob("*.py")
        for function in re.findall(r"def (\w+)", path.read_text())
    ]
    stale = [
        pattern
        for pattern in (*STATE_CHANGING, *CHECKING)
        if not any(fnmatchcase(name, pattern) for name in names)
    ]
    assert stale == []
