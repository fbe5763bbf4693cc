"""The `/management` link pair."""

import pytest
from proton import Array, Link, Message, int32, symbol, uint, ulong
from proton.reactor import LinkOption

from tests.support.messaging import Inbox, drain, exchange_exists, publish, queue_exists
from tests.support.proton_client import detaches


class Paired(LinkOption):
    def apply(self, link):
        link.source.address = link.target.address = "/management"
        link.snd_settle_mode = Link.SND_SETTLED
        link.properties = {symbol("paired"): True}


def management_of(client):
    """Return a function that makes a request, and returns the status and the body."""
    sender = client.sender("/management", Paired(), name="pair")
    receiver = client.receiver("/management", Paired(), name="pair")

    def request(method, path, body=None):
        message = Message(body, id=ulong(7), subject=method, address=path, reply_to="$me")
        delivery = sender.delivery(sender.delivery_tag())
        # Proton leaves a null body out, and RabbitMQ needs it.
        sender.stream(bytes(message.encode()) + (b"\x00Sw@" if body is None else b""))
        sender.advance()
        delivery.settle()
        response = receiver.receive()
        assert (response.correlation_id, response.properties) == (7, {"http:response": "1.1"})
        assert isinstance(response.subject, str)
        return int(response.subject), response.body

    return request


@pytest.fixture
def ask(client):
    return management_of(client)


@pytest.mark.leveret_only
def test_a_symbol_may_stand_for_a_string(ask, channel, new_name, new_queue):
    exchange, queue = new_name(), new_queue(durable=True)
    assert ask("PUT", f"/exchanges/{exchange}", {"type": symbol("direct")})[0] == 204
    binding = {"source": exchange, "destination_queue": queue, "binding_key": "k"}
    assert ask("POST", "/bindings", {key: symbol(text) for key, text in binding.items()})[0] == 204
    channel.basic_publish(exchange, "k", b"m")
    assert drain(channel, queue) == [b"m"]


@pytest.mark.leveret_only
@pytest.mark.parametrize("path", ["/queues/%ff", "/exchanges/%ff"])
def test_a_name_must_be_utf8(ask, path):
    assert ask("PUT", path, {}) == (400, "'%ff' does not encode UTF-8")


def test_a_queue_is_declared_described_purged_and_deleted(ask, channel, connection, name):
    path, arguments = f"/queues/{name}", {"x-max-length": int32(5), "x-queue-type": "classic"}
    assert ask("GET", path)[0] == 404
    status, created = ask("PUT", path, {"arguments": arguments})
    assert status == 201
    assert ask("PUT", path, {"arguments": arguments}) == (200, created)
    assert ask("PUT", path, {"arguments": arguments, "auto_delete": True})[0] == 409
    publish(channel, name, b"1", b"2")
    status, queue = ask("GET", path)
    leader, replicas = queue.pop("leader"), queue.pop("replicas")
    assert isinstance(replicas, Array)
    assert leader in replicas.elements
    assert queue == {
        "name": name,
        "vhost": "/",
        "type": "classic",
        "durable": True,
        "auto_delete": False,
        "exclusive": False,
        "arguments": arguments,
        "message_count": 2,
        "consumer_count": 0,
    }
    typed = queue["message_count"], queue["consumer_count"], queue["arguments"]["x-max-length"]
    assert [type(value) for value in typed] == [ulong, uint, int32]
    assert ask("DELETE", f"{path}/messages") == (200, {"message_count": 2})
    publish(channel, name, b"3")
    assert ask("DELETE", path) == (200, {"message_count": 1})
    assert ask("DELETE", path) == (200, {"message_count": 0})
    assert not queue_exists(connection, name)


def test_a_deletion_is_answered_before_its_links_are_detached(ask, client, new_queue):
    address = f"/queues/{new_queue(durable=True)}"
    client.receiver(address)
    client.sender(address)
    assert ask("DELETE", address)[0] == 200
    with detaches("amqp:resource-deleted"):
        client.round_trip()


def test_an_exchange_is_declared_and_deleted(ask, connection, name):
    path = f"/exchanges/{name}"
    assert [ask("PUT", path, {"type": "topic"}) for _ in range(2)] == [(204, None)] * 2
    assert ask("PUT", path, {"type": "fanout"})[0] == 409
    connection.channel().exchange_declare(name, "topic", durable=True)
    assert ask("DELETE", path) == (204, None)
    assert not exchange_exists(connection, name)


def test_bindings_are_told_apart_by_their_arguments(ask, channel, queue, new_exchange):
    exchange = new_exchange("headers")
    ends = {"source": exchange, "destination_queue": queue, "binding_key": "a b;c"}
    for colour in ("red", "blue"):
        assert ask("POST", "/bindings", ends | {"arguments": {"colour": colour}}) == (204, None)
    status, bindings = ask("GET", f"/bindings?src={exchange}&dstq={queue}&key=a%20b%3Bc")
    locations = {
        binding.pop("arguments")["colour"]: binding.pop("location") for binding in bindings
    }
    assert (status, bindings) == (200, [ends, ends])
    assert ask("DELETE", locations["red"]) == (204, None)
    for colour in ("red", "blue"):
        publish(channel, "", colour.encode(), exchange=exchange, headers={"colour": colour})
    assert drain(channel, queue) == [b"blue"]


def test_a_binding_without_arguments_has_a_known_path(ask, new_exchange):
    source, destination = new_exchange(), new_exchange()
    binding = {"source": source, "destination_exchange": destination, "binding_key": ""}
    ask("POST", "/bindings", binding | {"arguments": {}})
    query = f"/bindings?src={source}&dste={destination}&key="
    path = f"/bindings/src={source};dste={destination};key=;args="
    assert ask("GET", query) == (200, [binding | {"arguments": {}, "location": path}])
    assert ask("DELETE", path) == (204, None)
    assert ask("GET", query) == (200, [])


def test_a_responder_can_ask_whether_its_requester_is_there(ask, channel, queue, client):
    inbox = Inbox(channel, "amq.rabbitmq.reply-to", auto_ack=True)
    publish(channel, queue, b"question", reply_to="amq.rabbitmq.reply-to")
    reply_to = client.receiver(f"/queues/{queue}").receive().reply_to
    assert ask("GET", reply_to)[0] == 200
    inbox.cancel()
    channel.close()
    assert ask("GET", reply_to)[0] == 404


def test_a_refusal_has_a_status_and_a_reason(ask, name):
    nowhere = {
        "source": "amq.direct",
        "destination_queue": name,
        "binding_key": "",
        "arguments": {},
    }
    for request, status, reason in [
        (("PUT", "/queues/amq.mine", {}), 403, "reserved prefix"),
        (("PUT", "/queues/a%0Ab", {}), 400, "line feed"),
        (("PUT", f"/queues/{name}", {"arguments": {"x-max-length": "5"}}), 409, "x-max-length"),
        (("PUT", f"/queues/{name}", {"colour": "red"}), 400, "colour"),
        (("PUT", f"/queues/{name}", {"durable": "yes"}), 400, "durable"),
        (("DELETE", f"/queues/{name}/messages"), 404, name),
        (("PUT", f"/exchanges/{name}", {"type": "round"}), 400, "round"),
        (("DELETE", "/exchanges/amq.direct"), 403, "amq.direct"),
        (("POST", "/bindings", nowhere), 400, name),
        (("POST", "/bindings", nowhere | {"source": ""}), 403, "default exchange"),
        (("DELETE", "/bindings/src=a"), 400, "src=a"),
    ]:
        answer = ask(*request)
        assert answer[0] == status, (request, answer)
        assert reason in answer[1]


@pytest.mark.leveret_only
def test_an_unknown_request_is_answered(ask):
    assert ask("PATCH", "/users") == (400, "there is no operation PATCH /users")
    assert ask("PUT", "/auth/tokens", b"secret") == (204, None)


@pytest.mark.leveret_only
def test_a_request_needs_a_link_for_its_response(client):
    sender = client.sender("/management", name="alone")
    with detaches("amqp:illegal-state", "a receiver named 'alone'"):
        sender.send(Message(subject="GET", address="/queues/any", reply_to="$me"))
