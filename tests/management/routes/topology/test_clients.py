import pytest
from pika.exceptions import ConnectionClosedByBroker

from tests.management.client import escaped
from tests.support.messaging import wait_on


def test_connections_channels_and_consumers(api, vhost, open_channel):
    channel = open_channel(client_properties={"connection_name": "worker"})
    channel.queue_declare("q", arguments={"x-single-active-consumer": True})
    channel.basic_qos(prefetch_count=2)
    for tag in ("first", "second"):
        channel.basic_consume("q", print, consumer_tag=tag)
    for _ in range(3):
        channel.basic_publish("", "q", b"12345")
    (connection,) = api.get(f"vhosts/{vhost}/connections")
    assert (connection["user_provided_name"], connection["channels"]) == ("worker", 1)
    assert connection["recv_oct"] > 0
    shown = api.get(f"channels/{escaped(connection['name'] + ' (1)')}")
    assert (shown["confirm"], shown["messages_unacknowledged"]) == (True, 2)
    assert shown["message_stats"]["confirm"] == 3
    states = [
        (consumer["consumer_tag"], consumer["active"]) for consumer in api.get(f"consumers/{vhost}")
    ]
    assert states == [("first", True), ("second", False)]
    queue = api.get(f"queues/{vhost}/q")
    assert (queue["messages"], queue["messages_ready"], queue["message_bytes"]) == (3, 1, 15)
    assert queue["single_active_consumer_tag"] == "first"


def test_an_open_transaction_is_counted(api, vhost, open_channel):
    channel = open_channel().connection.channel()
    channel.tx_select()
    channel.basic_publish("", "q", b"")
    channel.queue_declare("q")
    shown = api.get(f"vhosts/{vhost}/channels")[1]
    assert (shown["transactional"], shown["messages_uncommitted"]) == (True, 1)


def test_who_sees_and_closes_a_connection(api, vhost, new_user, open_channel):
    owner, other = new_user("management", vhost), new_user("management", vhost)
    monitor, channel = new_user("monitoring"), open_channel(owner)
    (name,) = owner.names("connections")
    assert (other.names("connections"), other.names("channels")) == ([], [])
    assert other.get("overview")["object_totals"]["connections"] == 0
    assert name in monitor.names("connections")
    assert vhost in monitor.names("vhosts")
    assert monitor.status("DELETE", f"connections/{escaped(name)}") == 401
    assert owner.status("DELETE", f"connections/{escaped(name)}", None, {"X-Reason": "tea"}) == 204
    assert owner.names("connections") == []
    with pytest.raises(ConnectionClosedByBroker, match="CONNECTION_FORCED - tea"):
        wait_on(channel, lambda: False)
