"""Logins, versions, heart-beats, limits and what the API shows."""

from contextlib import closing
from urllib.parse import quote

import pytest

from tests.management.client import Api
from tests.protocols.stomp.client import Stomp, frame, port_of
from tests.server.network.test_tls import Authority, serving
from tests.support.messaging import depth, get, queue_exists
from tests.support.operator import PASSWORD, Operator
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.mark.parametrize(
    ("opening", "version"),
    [
        (b"CONNECT\n\n\0", "1.0"),
        (b"CONNECT\nlogin: guest\npasscode: guest\n\n\0", "1.0"),
        (b"CONNECT\naccept-version:1.0,1.1,2.0\nhost:/\n\n\0", "1.1"),
        (b"STOMP\r\naccept-version:1.2,1.0\r\nhost:localhost\r\n\r\n\0", "1.2"),
        (b"\n\nSTOMP\naccept-version:1.2\nhost:127.0.0.1\n\n\0", "1.2"),
    ],
)
def test_the_highest_common_version_is_agreed(dial, opening, version):
    client = dial()
    client.write(opening)
    connected = client.expect("CONNECTED")
    assert (connected["version"], connected["heart-beat"]) == (version, "0,0")
    assert connected["server"].startswith("Leveret/")


@pytest.mark.parametrize(
    ("opening", "title", "text"),
    [
        (frame("CONNECT", accept_version="2.0"), "Version mismatch", "1.0,1.1,1.2"),
        (frame("CONNECT", login="guest", passcode="no"), "Bad CONNECT", "for user 'guest'"),
        (frame("CONNECT", host="misspelt"), "Bad CONNECT", "Virtual host 'misspelt'"),
        (frame("CONNECT", heart_beat="soon"), "Invalid header", "'heart-beat'"),
        (frame("SEND", destination="/queue/q"), "Illegal command", "CONNECT first"),
        (frame("CONNECT", b"x" * 5000), "Frame too large", "4096 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_connect_is_refused(dial, opening, title, text):
    client = dial()
    client.write(opening)
    actual_title, actual_text = client.last_error()
    assert actual_title == title
    assert text in actual_text


def test_only_the_stomp_command_escapes_a_password(dial, operator):
    user = operator.add_user()
    operator.put(f"users/{user}", {"password": r"a:\c", "tags": ""})
    for command, passcode in (("CONNECT", r"a:\c"), ("STOMP", r"a\c\\c")):
        client = dial()
        lines = f"accept-version:1.2\nhost:{operator.vhost}\nlogin:{user}\npasscode:{passcode}"
        client.write(f"{command}\n{lines}\n\n\0".encode())
        client.expect("CONNECTED")


def test_frames_that_follow_connect_unanswered_are_served(dial, operator, channel):
    client = dial()
    login = {"host": operator.vhost, "login": operator.add_user(), "passcode": PASSWORD}
    client.write(frame("CONNECT", **login) + frame("SEND", b"m", destination="/queue/q"))
    client.close()
    wait_until(lambda: queue_exists(channel.connection, "q"))
    assert get(channel, "q").body == b"m"


def test_a_user_enters_only_its_own_virtual_hosts(dial, operator):
    client = dial()
    client.cast("CONNECT", login=operator.add_user(), passcode=PASSWORD, host="/")
    assert "access to vhost '/' refused" in client.last_error()[1]


@pytest.mark.parametrize(
    ("lacking", "command", "destination"),
    [
        ("configure", "SEND", "/queue/old"),
        ("configure", "SUBSCRIBE", "/topic/t"),
        ("write", "SEND", "/amq/queue/old"),
        ("write", "SEND", "/topic/t"),
        ("write", "SUBSCRIBE", "/topic/t"),
        ("read", "SUBSCRIBE", "/queue/old"),
        ("read", "SUBSCRIBE", "/topic/t"),
    ],
)
def test_permissions_are_enforced(log_in, operator, listed, client, lacking, command, destination):
    client.send("/queue/old", b"m")
    limited = log_in(user=operator.add_user(**{lacking: ""}))
    limited.cast(command, destination=destination, id="s")
    assert limited.last_error()[0] == "access_refused"
    assert [(queue["name"], queue["messages"]) for queue in listed("queues")] == [("old", 1)]


def test_a_revoked_permission_stops_a_repeated_send(log_in, operator):
    user = operator.add_user()
    client = log_in(user=user)
    client.send("/topic/a", b"m")
    rights = {"exchange": "amq.topic", "write": "^b$", "read": ""}
    operator.put(f"topic-permissions/{operator.vhost}/{user}", rights)
    client.cast("SEND", destination="/topic/a", receipt="r")
    assert "access to topic 'a'" in client.last_error()[1]


def test_the_connection_limit_is_enforced(dial, operator, client):
    operator.put(f"vhost-limits/{operator.vhost}/max-connections", {"value": 1})
    second = dial()
    second.cast("CONNECT", host=operator.vhost)
    assert "connection limit (1) is reached" in second.last_error()[1]


def test_the_api_shows_and_closes_a_connection(log_in, operator, listed):
    client = log_in("1.1", heart_beat="20000,0")
    client.subscribe("/queue/q", id="7", ack="client", prefetch_count=3, x_priority=2)
    client.send("/queue/q", b"m")
    client.message()
    ((connection,), (channel,), (consumer,)) = map(listed, ["connections", "channels", "consumers"])
    assert (connection["protocol"], connection["timeout"]) == ("STOMP 1.1", 20)
    assert (channel["messages_unacknowledged"], channel["message_stats"]["publish"]) == (1, 1)
    assert (consumer["consumer_tag"], consumer["prefetch_count"]) == ("T_7", 3)
    assert consumer["arguments"] == {"x-priority": 2}

    operator.delete(f"connections/{quote(connection['name'])}")
    assert client.last_error()[0] == "connection_forced"
    assert depth(operator.channel(), "q") == 1


def test_stomp_logins_are_counted_apart_from_amqps(broker, log_in):
    api = Api.of(broker)
    path = f"auth/attempts/{api.get('overview')['node']}"
    api.delete(path)
    log_in()
    counts = {row["protocol"]: row["auth_attempts_succeeded"] for row in api.get(path)}
    assert (counts["stomp"], counts["amqp091"]) == (1, 0)


def test_a_certificate_logs_in(tmp_path):
    authority = Authority(tmp_path).install()
    settings = {"stomps_port": 0, "tls_login_from": "common_name"}
    with serving(tmp_path, authority, **settings) as broker, Operator(broker) as operator:
        operator.add_user(name="till")
        port = port_of(broker, "stomps")
        with closing(Stomp(port, authority.context("till"))) as client:
            client.log_in(host=operator.vhost).subscribe("/queue/q")
            client.send("/queue/q", b"m", user_id="till")
            assert client.message()["user-id"] == "till"
        with closing(Stomp(port, authority.context("stranger"))) as client:
            client.cast("CONNECT")
            assert client.last_error() == ("Bad CONNECT", "Access refused for user 'stranger'")
