"""Opening and closing connections: logins, tuning and heartbeats."""

from contextlib import closing

import pytest
from pika import spec

from tests.support.messaging import drain, publish, queue_exists
from tests.support.wire import (
    FRAME_MAX,
    HEARTBEAT,
    PROTOCOL_HEADER,
    Frame,
    Wire,
    frame,
    method_frame,
    sized,
    table,
)

HEARS_OF_BAD_LOGINS = {"capabilities": {"authentication_failure_close": True}}
CAPABILITIES = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
]


def amqplain(user, password):
    fields = {b"LOGIN": b"S" + sized(user.encode()), b"PASSWORD": b"S" + sized(password.encode())}
    return table(fields)[4:]  # This mechanism sends a table without its length.


def login_refused(mechanism):
    text = (
        f"ACCESS_REFUSED - Login was refused using authentication mechanism {mechanism}. "
        "For details see the broker logfile."
    )
    return (403, text, 0, 0)


def test_start_offers_the_version_mechanisms_and_locale(raw_socket):
    start = raw_socket.greet()
    assert (start.version_major, start.version_minor) == (0, 9)
    assert set(start.mechanisms.split()) == {b"AMQPLAIN", b"ANONYMOUS", b"PLAIN"}
    assert start.locales == b"en_US"


def test_start_describes_the_server_and_its_capabilities(raw_socket):
    properties = raw_socket.greet().server_properties
    described = {"product", "version", "platform", "cluster_name", "copyright", "information"}
    assert described <= properties.keys()
    assert properties["capabilities"] == dict.fromkeys(CAPABILITIES, True)


@pytest.mark.leveret_only
def test_the_version_is_the_rabbitmq_level_that_leveret_serves(raw_socket):
    properties = raw_socket.greet().server_properties
    assert (properties["product"], properties["version"]) == ("Leveret", "4.3.0")
    assert properties["product_version"]


def test_tune_proposes_the_default_limits(raw_socket):
    tune = raw_socket.log_in()
    assert (tune.channel_max, tune.frame_max, tune.heartbeat) == (2047, 131072, 60)


@pytest.mark.parametrize(
    "greeting",
    [
        b"AMQP\x00\x00\x09\x09",
        pytest.param(b"GET / HTTP/1.1\r\n\r\n", marks=pytest.mark.leveret_only),
    ],
)
def test_an_unknown_protocol_is_told_the_one_spoken_here(raw_socket, greeting):
    raw_socket.send(greeting)
    assert raw_socket.read_until_hang_up() == PROTOCOL_HEADER


def test_anonymous_logs_in_from_loopback(raw_socket):
    raw_socket.greet()
    raw_socket.send_login("ANONYMOUS", "any trace")
    assert isinstance(raw_socket.read_method(), spec.Connection.Tune)


def test_amqplain_logs_in(raw_socket):
    credentials = raw_socket.parameters.credentials
    raw_socket.greet()
    raw_socket.send_login("AMQPLAIN", amqplain(credentials.username, credentials.password))
    assert isinstance(raw_socket.read_method(), spec.Connection.Tune)


@pytest.mark.parametrize(
    ("mechanism", "response"),
    [
        ("PLAIN", "\0guest\0wrong"),
        ("PLAIN", "\0nobody\0guest"),
        ("AMQPLAIN", amqplain("guest", "wrong")),
    ],
    ids=["wrong password", "unknown user", "amqplain"],
)
def test_a_bad_login_is_refused(raw_socket, mechanism, response):
    raw_socket.greet()
    raw_socket.send_login(mechanism, response, HEARS_OF_BAD_LOGINS)
    assert raw_socket.read_close() == login_refused(mechanism)


def test_a_bad_login_only_drops_the_socket_of_a_client_without_the_capability(raw_socket):
    raw_socket.greet()
    raw_socket.send_login(response="\0guest\0wrong")
    assert raw_socket.read_until_hang_up() == b""


def test_an_unknown_mechanism_does_not_log_in(raw_socket):
    raw_socket.greet()
    raw_socket.send_login("UNHEARD-OF")
    assert raw_socket.read_close_or_hang_up() in {None, 403, 503}


def test_limits_outside_the_offer_drop_the_socket_without_a_close(broker_url):
    # One test for all, so that the pause before each hang-up is only waited for once.
    limits = [(0, FRAME_MAX), (2048, FRAME_MAX), (2047, 0), (2047, FRAME_MAX + 1), (2047, 4095)]
    wires = [Wire(broker_url) for _ in limits]
    for wire, (channel_max, frame_max) in zip(wires, limits, strict=True):
        wire.log_in()
        wire.cast(0, spec.Connection.TuneOk(channel_max, frame_max, 0))
    for wire in wires:
        with closing(wire):
            assert wire.read_until_hang_up() == b""


def test_an_unknown_vhost_is_refused(raw_socket):
    raw_socket.log_in()
    raw_socket.cast(0, spec.Connection.TuneOk(2047, FRAME_MAX, 0))
    raw_socket.cast(0, spec.Connection.Open("nowhere"))
    assert raw_socket.read_close() == (530, "NOT_ALLOWED - vhost nowhere not found", 10, 40)


def test_a_channel_cannot_open_before_the_connection(raw_socket):
    raw_socket.log_in()
    raw_socket.cast(0, spec.Connection.TuneOk(2047, FRAME_MAX, 0))
    raw_socket.cast(1, spec.Channel.Open())
    assert raw_socket.read_close_or_hang_up() in {None, 503, 504, 505}


def test_a_client_that_never_logs_in_is_dropped(raw_socket):
    raw_socket.greet()
    assert raw_socket.read_until_hang_up() == b""


def test_an_idle_broker_sends_heartbeats_and_keeps_a_client_that_answers(raw_socket):
    wire = raw_socket.handshake(heartbeat=1)
    for _ in range(8):  # At two a second, this outlasts the patience for a silent client.
        assert wire.read_frame() == Frame(HEARTBEAT, 0, b"")
        wire.send(frame(HEARTBEAT, 0, b""))
    assert isinstance(wire.call(1, spec.Channel.Open()), spec.Channel.OpenOk)


def test_a_silent_client_is_dropped_without_a_close_unless_heartbeats_are_off(broker_url, wire):
    with closing(Wire(broker_url)) as silent:
        silent.handshake(heartbeat=1)
        assert silent.read_until_hang_up().replace(frame(HEARTBEAT, 0, b""), b"") == b""
    wire.cast(1, spec.Basic.Qos())
    assert wire.read_frame().kind != HEARTBEAT


def test_close_is_answered(wire):
    reply = wire.call(0, spec.Connection.Close(200, "bye", 0, 0))
    assert isinstance(reply, spec.Connection.CloseOk)


def test_publishes_just_before_an_orderly_close_arrive(connect, channel, queue):
    publisher = connect()
    publish(publisher.channel(), queue, *[b"parting"] * 100)
    publisher.close()
    assert drain(channel, queue) == [b"parting"] * 100


def test_frames_may_arrive_a_byte_at_a_time(wire, connection, name):
    for byte in method_frame(1, spec.Queue.Declare(queue=name)):
        wire.send(bytes([byte]))
    assert wire.expect(spec.Queue.DeclareOk).queue == name
    assert queue_exists(connection, name)


def test_update_secret_is_accepted_and_the_connection_goes_on(wire):
    secret = wire.parameters.credentials.password
    reply = wire.call(0, spec.Connection.UpdateSecret(secret, "renewal"))
    assert isinstance(reply, spec.Connection.UpdateSecretOk)
    assert wire.declare_queue()
