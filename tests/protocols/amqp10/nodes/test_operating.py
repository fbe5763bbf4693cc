"""Permissions, limits and an operator's tools treat AMQP 1.0 clients as any other."""

from contextlib import ExitStack, closing
from urllib.parse import quote

import pytest
from proton import Delivery, Endpoint, Message
from proton.reactor import AtMostOnce, DurableSubscription, Selector
from proton.utils import ConnectionClosed

from tests.cli.commands import Ctl
from tests.management.client import Api
from tests.protocols.amqp10.nodes.test_management import Paired
from tests.support.operator import PASSWORD
from tests.support.proton_client import Proton, Terminus, Transaction, detaches, send, take
from tests.support.shared_broker import broker  # noqa: F401
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

UNAUTHORIZED = "amqp:unauthorized-access"


@pytest.fixture
def log_in(operator):
    def connect(user="guest", **options):
        password = "guest" if user == "guest" else PASSWORD
        url = f"amqp://{user}:{password}@127.0.0.1:{operator.broker.port}"
        client = Proton(url, virtual_host=f"vhost:{operator.vhost}", **options)
        return stack.enter_context(closing(client))

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def api(operator):
    return Api.of(operator.broker)


def session_error(client, link):
    session = link.link.session
    client.wait(lambda: session.state & Endpoint.REMOTE_CLOSED)
    return session.remote_condition


def test_each_link_needs_its_permission(operator, log_in):
    operator.put(f"queues/{operator.vhost}/orders", {"durable": True})
    client = log_in(operator.add_user(configure="", write="^amq.topic$", read="^orders$"))
    client.receiver("orders")
    client.sender("/exchanges/amq.topic/key")
    for attach, address, options, lacking in [
        (client.sender, "orders", {}, "write access to exchange 'amq.default'"),
        (client.sender, "/exchanges/amq.direct", {}, "write access to exchange 'amq.direct'"),
        (client.receiver, "/queues/other", {}, "read access to queue 'other'"),
        (client.receiver, "other", {}, "configure access to queue 'other'"),
        (client.receiver, "/topics/news", {}, "read access to exchange 'amq.topic'"),
        (client.receiver, None, {"dynamic": True}, "configure access to queue 'amq.dyn-"),
    ]:
        with detaches(UNAUTHORIZED, lacking):
            attach(address, **options)
    assert [queue["name"] for queue in operator.request("GET", f"queues/{operator.vhost}")[1]] == [
        "orders"
    ]


def test_a_lack_of_permission_ends_a_management_session(operator, log_in):
    client = log_in(operator.add_user(configure=""))
    sender = client.sender("/management", Paired(), name="pair")
    client.receiver("/management", Paired(), name="pair")
    sender.send(Message({}, subject="PUT", address="/queues/mine", reply_to="$me"))
    assert session_error(client, sender).name == UNAUTHORIZED


def test_topic_permissions_bound_publishes_and_subscriptions(operator, log_in):
    user, durable = operator.add_user(), DurableSubscription()
    rights = {"exchange": "amq.topic", "write": r"^eu\.", "read": r"^eu\."}
    operator.put(f"topic-permissions/{operator.vhost}/{user}", rights)
    log_in(container_id="app").receiver("/topics/us.secret", durable, name="news").link.detach()
    client = log_in(user, container_id="app")
    receiver, sender = client.receiver("/topics/eu.#"), client.sender(None)
    send(sender, "allowed", address="/topics/eu.news")
    assert take(receiver) == "allowed"
    with detaches(UNAUTHORIZED, "write access to topic 'us.news'"):
        send(sender, "refused", address="/topics/us.news")
        client.round_trip()
    with detaches(UNAUTHORIZED, "read access to topic '#'"):
        client.receiver("/topics/#")
    with detaches(UNAUTHORIZED, "read access to topic 'us.secret'"):
        client.receiver("/topics/eu.#", durable, name="news")


def test_a_withdrawn_permission_stops_attached_links(operator, log_in):
    user = operator.add_user()
    producer, consumer = log_in(user), log_in(user)
    sender, receiver = producer.sender("orders"), consumer.receiver("orders")
    assert send(sender, "before") == Delivery.ACCEPTED
    operator.permit(user, "", "", "")
    assert session_error(consumer, receiver).name == UNAUTHORIZED
    with detaches(UNAUTHORIZED, "write access"):
        send(sender, "after")
        producer.round_trip()


def test_the_limit_on_queues_counts_dynamic_ones(operator, log_in):
    operator.put(f"vhost-limits/{operator.vhost}/max-queues", {"value": 1})
    client = log_in()
    first = client.receiver(None, dynamic=True)
    with detaches("amqp:precondition-failed", "queue limit"):
        client.receiver("/topics/news")
    first.close()
    client.receiver("/topics/news")


def test_an_operator_sees_the_sessions_and_closes_the_connection(operator, api, log_in):
    client = log_in(container_id="billing")
    sender = client.sender("orders", name="in")
    receiver = client.receiver("orders", Selector("n > 0"), name="out")
    volatile = Terminus("rabbitmq:volatile-queue")
    client.receiver(None, volatile, AtMostOnce(), dynamic=True, name="replies")
    for number in (1, 2):
        send(sender, "order", properties={"n": number})
    receiver.receive()
    Transaction(client).send(sender, "uncommitted")

    (connection,) = api.get(f"vhosts/{operator.vhost}/connections")
    assert (connection["protocol"], connection["container_id"]) == ("AMQP 1-0", "billing")
    path = f"connections/{quote(connection['name'])}"
    (session,) = api.get(f"{path}/sessions")
    incoming, outgoing = session["incoming_links"], session["outgoing_links"]
    assert (session["channel_number"], session["outgoing_unsettled_deliveries"]) == (0, 1)
    assert [(link["target_address"], link["delivery_count"]) for link in incoming] == [
        ("orders", 3),
        ("amqp:coordinator:list", 1),
    ]
    assert [(link["source_address"], link["queue_name"]) for link in outgoing] == [
        ("orders", "orders"),
        ("/queues/amq.rabbitmq.reply-to", ""),
    ]
    assert [each["value"] for each in outgoing[0]["filter"]] == ["n > 0"]
    (channel,) = api.get(f"{path}/channels")
    counts = channel["message_stats"]
    assert (counts["publish"], counts["deliver"], channel["messages_uncommitted"]) == (2, 1, 1)

    def queue():
        return api.get(f"queues/{operator.vhost}/orders")

    assert [each["consumer_tag"] for each in queue()["consumer_details"]] == ["out"]
    metrics = api.send("GET", "/metrics").body.decode()
    assert 'rabbitmq_global_consumers{protocol="amqp10"} 2' in metrics
    ctl = Ctl("--data-dir", operator.broker.data_dir)
    assert ["{1,0}", "billing"] in ctl.rows("list_connections", "protocol", "container_id")
    created = api.get(f"audit?vhost={operator.vhost}&action=queue.created")
    assert '"AMQP 1-0"' in str(created).replace("'", '"')

    api.send("DELETE", path, headers={"X-Reason": "moving house"})
    with pytest.raises(ConnectionClosed, match="moving house"):
        client.round_trip()
    wait_until(lambda: queue()["messages_ready"] == 2)


def test_the_diagnosis_names_a_consumer_without_credit(operator, api, log_in):
    client = log_in()
    send(client.sender("orders"), "order")
    client.receiver("orders")

    def codes():
        return [each["code"] for each in api.get(f"queues/{operator.vhost}/orders")["diagnosis"]]

    wait_until(lambda: codes() == ["no_link_credit"])
