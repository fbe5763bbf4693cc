"""Headers, bodies, and frames that break the rules."""

import random
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.protocols.stomp.client import frame
from tests.support.messaging import depth, get, publish

pytestmark = pytest.mark.leveret_only

HEADERS_AND_PROPERTIES = [
    ("content-type", "text/plain", "content_type", "text/plain"),
    ("content-encoding", "gzip", "content_encoding", "gzip"),
    ("persistent", "true", "delivery_mode", 2),
    ("priority", "3", "priority", 3),
    ("correlation-id", "a:b", "correlation_id", "a:b"),
    ("reply-to", "/queue/r", "reply_to", "/queue/r"),
    ("expiration", "600000", "expiration", "600000"),
    ("amqp-message-id", "m", "message_id", "m"),
    ("timestamp", "1700000000", "timestamp", 1700000000),
    ("type", "order", "type", "order"),
    ("user-id", "guest", "user_id", "guest"),
    ("app-id", "shop", "app_id", "shop"),
]
SEND = b"SEND\ndestination:/queue/q\n"


def test_headers_and_properties_map_both_ways(client, channel):
    headers = {name: text for name, text, _, _ in HEADERS_AND_PROPERTIES} | {"a\n:\\": "é\r:"}
    properties = {name: value for _, _, name, value in HEADERS_AND_PROPERTIES}
    properties["headers"] = {"a\n:\\": "é\r:"}
    client.call("SEND", b"\0", headers, destination="/queue/q")
    assert vars(get(channel, "q", auto_ack=True).properties) == properties | {"cluster_id": None}

    publish(channel, "q", b"", **properties)
    client.subscribe("/queue/q")
    received = client.message().headers
    assert received.pop("message-id")
    own = {"subscription": "s", "destination": "/queue/q", "redelivered": "false"}
    assert received == headers | own | {"content-length": "0"}


def test_typed_headers_are_shown_as_text(client, channel):
    client.subscribe("/queue/q")
    when = datetime.fromtimestamp(5, UTC)
    typed = {"i": -1, "b": True, "d": Decimal("1.5"), "t": when, "x": b"raw"}
    hidden = {"f": {}, "a": [], "v": None, "binary": b"\xff"}
    publish(channel, "q", b"", delivery_mode=1, headers=typed | hidden)
    assert client.message().lines[4:-1] == ["i:-1", "b:true", "d:1.5", "t:5", "x:raw"]


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("1.0", "a\\cb:c:d\\e\\n\\n\\r\ufffd"),
        ("1.1", "a\\cb:c\\cd\\\\e\\n\\n\\r\ufffd"),
        ("1.2", "a\\cb:c\\cd\\\\e\\n\\n\\r\ufffd"),
    ],
)
def test_a_publisher_forges_neither_a_frame_nor_a_header(log_in, channel, version, line):
    client = log_in(version)
    client.subscribe("/queue/q")
    names = "ack content-length destination message-id redelivered subscription user-id type"
    forged = dict.fromkeys([*names.split(), ""], "forged")
    publish(channel, "q", b"body", type="real", headers=forged | {"a:b": "c:d\\e\n\n\r\0"})
    message = client.message()
    assert (message.lines[4:], message.body) == (["type:real", line, "content-length:4"], b"body")
    assert "forged" not in str(message)


@pytest.mark.parametrize(
    ("version", "lines", "value"),
    [
        ("1.0", b"h: a\\c:b \n", "a\\c:b "),
        ("1.1", b"h: a\\c:b \n", " a::b "),
        ("1.2", b"h:a\\\\n\r\n", "a\\n"),
        ("1.2", b"h:first\nh:second\ndestination:/queue/other\n", "first"),
        ("1.2", b"h:\n", ""),
    ],
)
def test_header_lines_are_read_as_the_version_says(log_in, channel, version, lines, value):
    client = log_in(version)
    client.write(SEND + lines + b"receipt:r\n\n\0")
    client.expect("RECEIPT")
    assert get(channel, "q").headers == {"h": value}


@pytest.mark.parametrize("size", [0, 1, 20_000, 1 << 17, (1 << 17) + 1, 3_000_000])
def test_a_body_of_any_size_passes_with_or_without_its_length(client, channel, size):
    binary = random.Random(size).randbytes(size)
    text = binary.replace(b"\0", b"\n")
    client.send("/queue/q", binary, binary, content_length=size, persistent="true")
    client.send("/queue/q", text, text, persistent="true")
    assert get(channel, "q", auto_ack=True).body == binary
    client.subscribe("/queue/q")
    assert [message.body for message in client.messages(3)] == [binary, text, text]


@pytest.mark.parametrize(
    ("data", "title", "text"),
    [
        (b"HELLO\n\n\0", "Bad command", "'HELLO'"),
        (b"CONNECT\n\n\0", "Illegal command", "already logged in"),
        (b"SEND\n\n\0", "Missing destination", "'destination'"),
        (SEND + b"\0", "Malformed frame", "a NUL comes before"),
        (SEND + b"no colon\n\n\0", "Malformed frame", "a colon"),
        (SEND + b"h:\\t\n\n\0", "Malformed frame", "a backslash"),
        (SEND + b"h:\\\n\n\0", "Malformed frame", "a backslash"),
        (SEND + b"content-length:-1\n\n\0", "Malformed frame", "must be a number"),
        (SEND + b"content-length:1\n\nab\0", "Malformed frame", "no NUL follows"),
        (SEND + b"content-length:134217729\n\n", "Frame too large", "134217728 bytes"),
        (SEND + b"h:v\n" * 1000 + b"\n\0", "Malformed frame", "1000 headers"),
        (SEND.ljust(65536, b"h"), "Malformed frame", "65536 bytes"),
        (SEND + b"h" * 256 + b":v\n\n\0", "Invalid header", "255 bytes"),
        (SEND + b"type:" + b"t" * 256 + b"\n\n\0", "Invalid header", "'type' may have 255"),
        (b"SEND\ndestination:/queue/\xff\n\n\0", "Invalid header", "'destination' is not UTF-8"),
        (b"SUBSCRIBE\ndestination:q\nid:\xff\n\n\0", "Invalid header", "'id' is not UTF-8"),
        (SEND + b"priority:256\n\n\0", "Invalid header", "from 0 to 255"),
        (SEND + b"persistent:yes\n\n\0", "Invalid header", "true or false"),
        (SEND + b"message-id:1\n\n\0", "Invalid header", "use 'amqp-message-id'"),
        (SEND + b"expiration:soon\n\n\0", "precondition_failed", "invalid expiration"),
        (SEND + b"user-id:other\n\n\0", "precondition_failed", "authenticated user"),
        (frame("SUBSCRIBE", destination="q", id="s", ack="x"), "Invalid header", "'ack'"),
        (frame("SUBSCRIBE", destination="q", id="/temp-queue/x"), "Invalid header", "'id'"),
        (frame("SUBSCRIBE", destination="/topic/t", durable="true"), "Missing header", "'id'"),
        (
            frame("SUBSCRIBE", destination="/topic/t", id="s") * 2,
            "Duplicated subscription identifier",
            "'T_s'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_closes_only_its_connection(log_in, client, channel, data, title, text):
    offender = log_in()
    offender.write(SEND + b"persistent:true\nreceipt:before\n\n\0" + data)
    assert offender.expect("RECEIPT")["receipt-id"] == "before"
    actual_title, actual_text = offender.last_error()
    assert actual_title == title
    assert text in actual_text
    client.send("/queue/q", b"after")
    assert depth(channel, "q") == 2
