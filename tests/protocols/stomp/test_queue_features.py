"""Delays, retries, de-duplication and groups, asked for in headers that are all text."""

import pytest

from tests.support.messaging import HOUR_MS, drain

pytestmark = pytest.mark.leveret_only


def test_a_message_waits_until_it_is_due(client):
    client.subscribe("/queue/q")
    client.send("/queue/q", b"after", x_deliver_after=HOUR_MS)
    client.send("/queue/q", b"at", x_deliver_at=1000)
    client.send("/queue/q", b"soon", x_deliver_after=1)
    at, soon = client.messages(2)
    assert (at.body, soon.body, client.arrived()) == (b"at", b"soon", [])
    assert "x-deliver-after" not in soon.headers
    client.cast("SEND", destination="/queue/q", x_deliver_after="soon")
    assert "x-deliver-after" in client.last_error()[1]


def test_a_delayed_exchange_routes_when_due(client, channel):
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "direct"})
    client.subscribe("/exchange/later/k")
    client.send("/exchange/later/k", b"late", x_delay=HOUR_MS)
    client.send("/exchange/later/k", b"soon", x_delay=1)
    assert (client.message().body, client.arrived()) == (b"soon", [])


def test_a_nack_waits_for_its_retry(client):
    client.subscribe("/queue/q", ack="client-individual", x_delayed_retry_min=1, id="s")
    client.send("/queue/q", b"m")
    client.cast("NACK", id=client.message()["ack"])
    assert client.message()["x-delivery-count"] == "1"
    client.subscribe(
        "/queue/slow",
        ack="client",
        x_delayed_retry_min=HOUR_MS,
        x_delayed_retry_multiplier=1.5,
        id="t",
    )
    client.send("/queue/slow", b"m")
    client.cast("NACK", id=client.message()["ack"])
    assert client.arrived() == []


def test_a_duplicate_has_its_receipt_and_is_dropped(client, channel):
    options = {"x_message_deduplication": "true", "x_cache_ttl": HOUR_MS, "persistent": "true"}
    client.send("/queue/q", b"first", b"again", x_deduplication_header="7", **options)
    client.send("/queue/q", b"other", x_deduplication_header="8")
    assert drain(channel, "q") == [b"first", b"other"]


def test_a_group_has_one_message_outstanding(client):
    client.subscribe("/queue/q", ack="client-individual", x_message_groups="true")
    client.send("/queue/q", b"a1", b"a2", x_group_id="a")
    client.send("/queue/q", b"b1", x_group_id="b")
    first, other = client.messages(2)
    assert (first.body, other.body, client.arrived()) == (b"a1", b"b1", [])
    client.cast("ACK", id=first["ack"])
    assert client.message().body == b"a2"


def test_a_header_names_the_tenant(client):
    for tenant in "aab":
        client.send("/queue/fair", tenant.encode(), tenant=tenant, x_fair_by="tenant")
    client.subscribe("/queue/fair", x_fair_by="tenant")
    assert [frame.body for frame in client.messages(3)] == [b"a", b"b", b"a"]
