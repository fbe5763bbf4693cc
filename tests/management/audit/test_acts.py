"""Each act is recorded once, with who did it, from where, and how many messages went."""

import json
import socket

import pika
import pytest
from pika.exceptions import AMQPError, ChannelClosedByBroker

from tests.cli.commands import Ctl
from tests.management.audit.searching import actions, counts, entries, only
from tests.management.client import Api, escaped
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

DELAYED = pika.BasicProperties(headers={"x-deliver-after": 3_600_000})


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    """A broker of its own, since other tests' churn would have these events summarised."""
    with BrokerProcess(tmp_path_factory.mktemp("acts") / "data") as broker:
        yield broker
    assert "Traceback" not in broker.log(), broker.log()


@pytest.fixture(scope="module")
def api(managed):
    return Api.of(managed)


def fill(channel, queue, count):
    for _ in range(count):
        channel.basic_publish("", queue, b"")


def test_a_deletion_names_the_connection_and_counts_every_message(
    api, managed, vhost, new_user, open_channel
):
    user = new_user("", vhost)
    channel = open_channel(user, client_properties={"connection_name": "billing 7"})
    channel.queue_declare("orders", durable=True)
    fill(channel, "orders", 5)
    channel.basic_publish("", "orders", b"", DELAYED)
    channel.basic_get("orders")
    channel.basic_get("orders")
    (connection,) = api.names(f"vhosts/{vhost}/connections")
    channel.queue_delete("orders")

    entry = only(api, vhost=vhost, action="queue.deleted")
    name, address = user.credentials[0], connection.partition(" ")[0]
    assert counts(entry) == (6, 3, 2, 1)
    assert (entry["user"], entry["address"], entry["client"]) == (name, address, "billing 7")
    assert (
        f' INFO queue.deleted vhost={vhost} name=orders messages=6 user={name} via="AMQP 0-9-1"'
        f' address={address} client="billing 7" durable=true'
    ) in managed.log()


def test_a_request_gives_its_reason_and_the_control_socket_its_process(
    api, managed, vhost, new_user
):
    for name in ("a", "b"):
        api.put(f"queues/{vhost}/{name}", durable=True)
        api.publish(vhost, name)
    headers = {"X-Reason": "ticket 12", "X-Forwarded-For": "192.0.2.7"}
    user = new_user("management", vhost)
    user.send("DELETE", f"queues/{vhost}/a/contents", headers=headers)
    ctl = Ctl("--data-dir", managed.data_dir)
    ctl("delete_queue", "-p", vhost, "b")

    purge, deletion = (
        only(api, vhost=vhost, action="queue.purged"),
        only(api, vhost=vhost, action="queue.deleted"),
    )
    assert (purge["user"], purge["via"]) == (user.credentials[0], "HTTP")
    assert (purge["messages"], purge["reason"]) == (1, "ticket 12")
    assert purge["address"].endswith(" for 192.0.2.7")
    assert (deletion["user"], deletion["via"]) == ("(local operator)", "control socket")
    assert deletion["address"].startswith("uid ")
    rows = json.loads(ctl("audit", "-p", vhost, "--name", "b", "--formatter", "json"))
    assert [(row["action"], row["messages"]) for row in rows] == [
        ("queue.deleted", 1),
        ("queue.created", ""),
    ]


def test_what_the_broker_deletes_by_itself_says_why(api, vhost, open_channel):
    channel = open_channel()
    channel.exchange_declare("passing", auto_delete=True)
    channel.queue_declare("unused", auto_delete=True)
    channel.queue_bind("unused", "passing")
    channel.basic_cancel(channel.basic_consume("unused", print))
    channel.queue_declare("idle", durable=True)
    fill(channel, "idle", 3)
    api.put(f"policies/{vhost}/expiry", pattern="idle", definition={"expires": 1})
    channel.queue_declare("own", exclusive=True)
    fill(channel, "own", 2)
    channel.connection.close()

    for kind, name, user, messages, reason in [
        ("queue", "idle", "", 3, "x-expires"),
        ("queue", "unused", "", 0, "last consumer"),
        ("exchange", "passing", "", None, "last binding"),
        ("queue", "own", "guest", 2, "exclusive"),
    ]:
        entry = only(api, vhost=vhost, action=f"{kind}.deleted", name=name)
        assert (entry["user"], entry["messages"]) == (user, messages)
        assert reason in entry["reason"]


def test_what_goes_with_a_vhost_or_a_user_is_put_down_to_its_deleter(
    api, vhost, new_user, open_channel
):
    admin, leaver = new_user("administrator"), new_user("", vhost).credentials[0]
    channel = open_channel()
    channel.queue_declare("orders", durable=True)
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "direct"})
    fill(channel, "orders", 3)
    channel.basic_publish("later", "", b"", pika.BasicProperties(headers={"x-delay": 3_600_000}))
    api.put(f"policies/{vhost}/limit", pattern="", definition={"max-length": 9})
    admin.delete(f"users/{leaver}")
    admin.delete(f"vhosts/{vhost}")

    found = entries(api, user=admin.credentials[0])
    assert sorted((entry["action"], entry["name"], entry["messages"]) for entry in found) == [
        ("exchange.deleted", "later", 1),
        ("permission.deleted", "guest", None),
        ("permission.deleted", leaver, None),
        ("policy.cleared", "limit", None),
        ("queue.deleted", "orders", 3),
        ("user.deleted", leaver, None),
        ("vhost.deleted", vhost, 4),
    ]


def test_what_changes_nothing_is_no_event(api, vhost, open_channel):
    channel = open_channel()

    def declare():
        channel.queue_declare("q")
        channel.exchange_declare("x")
        channel.queue_bind("q", "x")
        api.put(f"vhosts/{vhost}")
        api.put(f"policies/{vhost}/p", pattern="", definition={"max-length": 9})

    declare()
    fill(channel, "q", 1)
    before = actions(api, vhost=vhost)
    assert before[2:] == ["queue.created", "exchange.created", "binding.created", "policy.set"]
    declare()
    channel.queue_delete("absent")
    channel.queue_unbind("q", "x", "absent")
    for path in (f"queues/{vhost}/q", f"queues/{vhost}/q/contents", f"vhosts/{vhost}"):
        api.delete(f"dry-run/{path}")
    api.take(vhost, "q", ackmode="ack_requeue_true")
    with pytest.raises(ChannelClosedByBroker):
        channel.queue_delete("q", if_empty=True)
    assert actions(api, vhost=vhost) == before


def test_a_connection_has_a_line_when_it_opens_and_one_with_the_reason_when_it_closes(
    api, managed, vhost, new_user, open_channel
):
    user = new_user("", vhost)

    def lines(name):
        return [line for line in managed.log().splitlines() if f"client={name}" in line]

    def open_named(name):
        return open_channel(user, client_properties={"connection_name": f"{name}-{vhost}"})

    open_named("polite").connection.close()
    open_named("lost").connection._impl._transport._sock.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: not api.get(f"vhosts/{vhost}/connections"))
    open_named("ejected")
    api.send("DELETE", f"connections/username/{user.credentials[0]}", headers={"X-Reason": "bye"})

    for name, reason in [
        ("polite", "closed by the client"),
        ("lost", "socket"),
        ("ejected", "bye"),
    ]:
        opened, closed = lines(f"{name}-{vhost}")
        assert f"connection.created vhost={vhost} user={user.credentials[0]} " in opened
        assert " connection.closed " in closed
        assert "address=127.0.0.1:" in closed
        assert reason in closed.partition("reason=")[2]


def test_no_secret_is_recorded(api, managed, vhost, new_user, open_channel):
    name = new_user("management").credentials[0]
    api.put(f"users/{name}", password="hush-1", tags="management")
    shovel = {"src-queue": "absent", "src-predeclared": True, "reconnect-delay": 0}
    uri = f"amqp://{name}:hush-2@/{vhost}"
    api.put(f"parameters/shovel/{vhost}/s", value=shovel | {"src-uri": uri, "dest-uri": uri})
    api.put(f"queues/{vhost}/q", arguments={"origin": "amqp://a:hush-3@b"})
    assert api.as_user(name, "hush-4").status("GET", "whoami") == 401
    assert api.status("GET", "whoami", headers={"Authorization": "Bearer hush-6"}) == 401
    with pytest.raises(AMQPError):
        open_channel(api.as_user("hush-5", name))  # The password was typed as the name.

    failures = entries(api, action="user.authentication.failure")
    assert {(name, "HTTP"), ("", "HTTP"), ("", "AMQP 0-9-1")} <= {
        (e["user"], e["via"]) for e in failures
    }
    assert "user.password.changed" in actions(api, name=name)
    recorded = json.dumps(entries(api)) + managed.log()
    assert "hush-" not in recorded
    assert api.get(f"users/{name}")["password_hash"] not in recorded


def test_a_name_cannot_forge_a_line_or_a_field(api, managed, vhost, open_channel):
    name = 'a" user=root\n2030-01-01 INFO queue.deleted \x1b[2K\u2028\u202e'
    channel = open_channel(client_properties={"connection_name": name})
    channel.queue_declare("q")
    channel.queue_bind("q", "amq.direct", arguments={b"\xff": b"\xff"})
    api.put(
        f"policies/{vhost}/{escaped(name)}", pattern="", definition={"alternate-exchange": name}
    )

    assert only(api, vhost=vhost, name=name)["details"]["definition"] == {
        "alternate-exchange": name
    }
    bound = only(api, vhost=vhost, action="binding.created")
    assert (bound["client"], list(bound["details"]["arguments"])) == (name, ["\\xff"])
    log = managed.log()
    assert f"name={json.dumps(name)} user=guest" in log
    assert not any(text in log for text in ("\n2030", "\x1b", "\u2028", "\u202e"))


def test_filters_and_pages(api, vhost, new_user):
    for number in range(5):
        api.put(f"queues/{vhost}/q{number}")
    found = entries(api, vhost=vhost, action="queue")
    assert [entry["name"] for entry in found] == ["q4", "q3", "q2", "q1", "q0"]

    paged, before = [], ""
    while before is not None:
        page = api.get(f"audit?vhost={vhost}&action=queue&limit=2&before={before}")
        paged, before = paged + page["items"], page["next"]
        assert page["complete"]
    assert paged == found

    time = found[2]["timestamp"]
    same_time = [entry for entry in found if entry["timestamp"] == time]
    assert entries(api, vhost=vhost, action="queue", since=time, until=time) == same_time
    assert entries(api, vhost=vhost, action="queue", since="1h", until="2999-01-01") == found
    assert entries(api, vhost=vhost, search="Q3", node=found[0]["node"]) == [found[1]]
    for filters in ({"until": "1h"}, {"action": "que"}, {"name": "q"}, {"node": "other"}):
        assert entries(api, vhost=vhost, **filters) == []
    for query in ("since=yesterday", "limit=0", "limit=1001", "before=x", "queue=q1"):
        assert api.status("GET", f"audit?{query}") == 400
    assert new_user("monitoring,policymaker", vhost).status("GET", "audit") == 401
