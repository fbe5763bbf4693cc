"""A fault in a plugin's protocol ends one connection, and loses no message."""

import pytest

from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import DeliverySink
from leveret.embedding import BrokerControl, QueueState
from tests.management.client import Api, escaped
from tests.server.plugins.lines import Lines
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

REQUEUED = QueueState(ready=1, unacked=0, consumers=0)


class Raw(DeliverySink):
    """A protocol on the broker's own objects.

    It consumes `q`, and fails where a line tells it to.
    """

    def __init__(self, broker, link):
        self._link, self._failing = link, []
        self._client = Client(broker.vhosts["/"], broker.users.by_name["guest"])
        self._scheduler = broker.scheduler
        broker.connections.add(
            self._client,
            link.endpoint,
            on_alarm=lambda: self._check("alarm"),
            on_shut_down=self.shut_down,
        )

    def _check(self, method):
        assert method not in self._failing

    def feed(self, data):
        self._failing = data.decode().split()
        self._check("feed")
        session = Session(self._client, self, 1)
        self._scheduler.spawn(session.subscribe("q", auto_ack="auto" in self._failing))

    def drained(self):
        pass

    def lost(self):
        self._check("lost")
        self._client.close()

    def shut_down(self, reason):
        self._check("shut_down")
        self._link.close()

    def deliver(self, to, tag, message, redelivered):
        self._check("deliver")
        self._link.write([message.body + b"\n"])

    def return_unroutable(self, message):
        pass

    def on_consumer_cancelled(self, subscription):
        self._check("cancelled")

    def fail(self, refusal):
        pass


def serving(start, add):
    broker = start(add, {"port": 0})
    api = Api(broker.http_url)
    api.put("queues/%2F/q")
    api.publish("%2F", "q", "m")
    return broker, api, BrokerControl(broker)


@pytest.fixture
def raw(start):
    return serving(start, lambda registry: registry.add_protocol("trial", Raw))


def test_a_factory_that_fails_closes_that_socket(start):
    broker, api, _ = serving(start, lambda r: r.add_protocol("trial", lambda *_: 1 / 0))
    with Lines(broker.ports["trial"]) as client:
        assert client.read() is None
    assert api.get("plugins")[0]["faults"] == 1


@pytest.mark.parametrize("failing", ["feed", "feed lost", "deliver", "deliver auto"])
def test_a_fault_ends_that_connection_and_loses_no_message(raw, failing):
    broker, api, control = raw
    with Lines(broker.ports["trial"]) as client:
        assert client.ask(failing) is None
    assert (control.queue("q"), api.get("connections")) == (REQUEUED, [])
    with Lines(broker.ports["trial"]) as client:
        assert client.ask("none") == "m"


def test_messages_are_requeued_even_if_the_connection_fails_to_close(raw):
    broker, _, control = raw
    with Lines(broker.ports["trial"]) as client:
        assert client.ask("lost") == "m"
    assert control.queue("q") == REQUEUED


@pytest.mark.parametrize("failing", ["alarm", "cancelled", "cancelled shut_down"])
def test_a_fault_in_a_callback_from_the_broker_ends_that_connection(raw, failing):
    broker, api, control = raw
    with Lines(broker.ports["trial"]) as client:
        assert client.ask(failing) == "m"
        if failing == "alarm":
            control.block_publishers()
        else:
            api.delete("queues/%2F/q")
        assert client.read() is None
    wait_until(lambda: not api.get("connections"))


async def tail(peer):
    channel = await peer.log_in(*(await peer.read_line()).decode().split())
    async for delivery in channel.consume("q"):
        assert delivery.body != b"fail"
        await peer.send(delivery.body + b"\n")


@pytest.fixture
def stream(start):
    return serving(start, lambda registry: registry.add_stream_protocol("trial", tail))


@pytest.mark.parametrize("ending", ["left", "closed", "fault"])
def test_a_stream_requeues_its_messages_however_it_ends(stream, ending):
    broker, api, control = stream
    with Lines(broker.ports["trial"]) as client:
        assert client.ask("guest guest") == "m"
        if ending == "closed":
            api.delete(f"connections/{escaped(api.names('connections')[0])}")
        elif ending == "fault":
            api.publish("%2F", "q", "fail")
        assert ending == "left" or client.read() is None
    wait_until(lambda: control.queue("q") == QueueState(1 + (ending == "fault"), 0, 0))
    assert api.get("plugins")[0]["faults"] == (ending == "fault")


@pytest.mark.parametrize("line", ["guest wrong", "guest guest missing", "x" * 70_000], ids=len)
def test_a_peers_mistake_closes_its_stream_and_is_no_fault(stream, line):
    broker, api, _ = stream
    with Lines(broker.ports["trial"]) as client:
        assert client.ask(line) is None
    assert api.get("plugins")[0]["faults"] == 0


def test_a_peer_that_does_not_log_in_is_dropped(start):
    broker = start(lambda r: r.add_stream_protocol("trial", tail, login_seconds=0.05), {"port": 0})
    with Lines(broker.ports["trial"]) as client:
        assert client.read() is None
