"""Logging in, tuning, frames that cannot be understood, and closing."""

from struct import pack
from urllib.parse import quote

import pytest

from tests.protocols.stream.client import (
    NO_VHOST,
    OK,
    RESPONSE,
    TOO_LARGE,
    UNKNOWN_FRAME,
    Key,
    entry,
    frame,
    listed,
    port_of,
    publish_frame,
    text,
)
from tests.support.operator import PASSWORD, Operator, unique
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize("tune_key", [Key.TUNE, RESPONSE | Key.TUNE])
def test_a_client_opens_and_closes(dial, broker, tune_key):
    client = dial().greet()
    assert client.server_properties["version"].startswith("4.")
    assert "PLAIN" in client.mechanisms
    assert client.authenticate() == client.tune_and_open(tune_key=tune_key) == OK
    assert client.offered == (1 << 20, 60)
    assert client.advertised == ("localhost", port_of(broker))
    assert client.call(Key.CLOSE, pack(">H", OK) + text("bye")) == OK
    assert client.next_frame() is None


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (text("PLAIN") + entry(b"\0guest\0wrong"), 8),
        (text("PLAIN") + entry(b"guest"), 9),
        (text("EXTERNAL") + entry(b""), 7),
    ],
)
def test_a_refused_login_gets_its_code(dial, content, code):
    client = dial().greet()
    assert client.call(Key.AUTHENTICATE, content) == code
    assert client.next_frame() is None


def test_a_vhost_that_is_missing_forbidden_or_full_is_refused(dial, log_in, operator):
    user = operator.add_user()
    log_in(user)
    operator.put(f"vhost-limits/{operator.vhost}/max-connections", {"value": 1})
    for vhost in ("missing", "/", operator.vhost):
        client = dial().greet()
        assert client.authenticate(user, PASSWORD) == OK
        assert client.tune_and_open(vhost) == NO_VHOST
        assert client.next_frame() is None


def test_a_certificate_logs_in_and_the_name_asked_for_is_advertised(
    dial, broker, authority, operator
):
    user = operator.add_user()
    tls = authority.context(user)
    tls.check_hostname = False
    client = dial(tls).greet()
    assert "EXTERNAL" in client.mechanisms
    assert client.authenticate(mechanism="EXTERNAL") == client.tune_and_open(operator.vhost) == OK
    assert client.advertised == ("localhost", port_of(broker, "streams"))
    assert client.create("s") == OK
    assert client.metadata("s") == {"s": (OK, client.advertised, [])}


def test_a_client_logs_in_again_with_a_new_password(log_in, operator):
    user = operator.add_user()
    client = log_in(user)
    operator.put(f"users/{user}", {"password": "another-one", "tags": ""})
    assert client.authenticate(user, "another-one") == client.create("s") == OK
    assert client.authenticate(user, PASSWORD) == 8
    assert client.next_frame() is None


@pytest.mark.parametrize(("mechanism", "code"), [("PLAIN", 21), ("ANONYMOUS", 20)])
def test_a_second_login_changes_neither_user_nor_mechanism(log_in, operator, mechanism, code):
    client = log_in(operator.add_user())
    assert client.authenticate(mechanism=mechanism) == code
    assert client.next_frame() is None


@pytest.mark.parametrize(
    "data",
    [
        b"AMQP\0\0\x09\x01",
        pack(">I", 8193),
        frame(Key.OPEN, pack(">I", 1) + text("/")),
        frame(Key.CREATE, pack(">I", 1) + text("s") + listed([])),
        publish_frame(0, [entry(b"m")]),
    ],
)
def test_nothing_but_the_handshake_comes_before_a_login(dial, data):
    client = dial().greet()
    client.send(data)
    assert client.next_frame() is None


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (frame(999), UNKNOWN_FRAME),
        (frame(Key.DELETE, pack(">I", 1) + text("s"), version=2), UNKNOWN_FRAME),
        (frame(Key.DELETE, pack(">IH", 1, 9) + b"s"), UNKNOWN_FRAME),
        (frame(Key.OPEN, pack(">I", 1) + text("/")), UNKNOWN_FRAME),
        (frame(Key.PUBLISH, pack(">BIQI", 0, 1, 0, 2) + b"m"), UNKNOWN_FRAME),
        (pack(">I", 4097) + bytes(4097), TOO_LARGE),
    ],
    ids=["key", "version", "string", "open", "entry", "size"],
)
def test_a_bad_frame_gets_a_close(log_in, data, code):
    client = log_in(frame_max=4096)
    client.send(data)
    assert client.close_code() == code
    client.send(frame(RESPONSE | Key.CLOSE, pack(">IH", 1, OK)))
    assert client.next_frame() is None


def test_publish_is_second_among_the_versions(log_in):
    answer = log_in().ask(Key.VERSIONS, listed([]))
    assert answer.take("H") == OK
    versions = answer.array(lambda: answer.take("HHH"))
    assert versions == sorted(versions)
    assert versions[1] == (Key.PUBLISH, 1, 2)
    assert versions[-1] == (Key.RESOLVE, 1, 1)


def test_a_connection_and_its_consumer_are_listed_and_can_be_closed(dial, operator):
    name, client = unique("app"), dial()
    assert client.greet(connection_name=name).authenticate() == OK
    assert client.tune_and_open(operator.vhost) == client.create("s") == client.declare("s") == OK
    assert client.subscribe("s", id=7) == OK
    client.publish(b"a", b"b")
    client.receive(2)

    def listed_at(path):
        return wait_until(lambda: operator.request("GET", path)[1])

    (connection,) = listed_at(f"vhosts/{operator.vhost}/connections")
    assert (connection["protocol"], connection["user_provided_name"]) == ("stream", name)
    assert connection["node"] == f"leveret@{client.advertised[0]}"
    (consumer,) = listed_at(f"consumers/{operator.vhost}")
    assert (consumer["consumer_tag"], consumer["active"]) == ("stream.subid-7", True)
    (reader,) = listed_at(f"stream/consumers/{operator.vhost}")
    expected = {"subscription_id": 7, "consumed": 2, "credits": 999, "offset": 1, "offset_lag": 0}
    assert expected.items() <= reader.items()
    (writer,) = listed_at(f"stream/publishers/{operator.vhost}/s")
    assert (writer["published"], writer["confirmed"], writer["errored"]) == (2, 2, 0)
    path = f"stream/connections/{operator.vhost}/{quote(connection['name'])}"
    assert (listed_at(f"{path}/publishers"), listed_at(f"{path}/consumers")) == ([writer], [reader])
    assert listed_at(path)["name"] == listed_at(f"stream/connections/{operator.vhost}")[0]["name"]
    assert operator.request("GET", path.replace(operator.vhost, "%2F"))[0] == 404
    other = Operator(operator.broker, (operator.add_user(tags="management"), PASSWORD))
    assert (other.request("GET", "stream/publishers")[1], other.request("GET", path)[0]) == (
        [],
        401,
    )
    queue = listed_at(f"queues/{operator.vhost}/s")
    counts = queue["message_stats"]
    assert (queue["consumers"], counts["publish"], counts["deliver_no_ack"]) == (1, 2, 2)
    operator.delete(f"connections/{quote(connection['name'])}")
    assert client.next_frame() is None
    assert operator.request("GET", f"consumers/{operator.vhost}")[1] == []
