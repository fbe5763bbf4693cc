"""The stream protocol's conversations of the sweep. Each is valid but for one field."""

from functools import partial
from struct import pack

from tests.protocols.stream.client import RESPONSE, Key, entry, frame, publish_frame, text

_NAME = "NAME0000"  # In the bytes of a case, this stands for a name of its own.
_TEXTS = [
    *map(text, ["", b"\xff", "\0\r\n", "é" * 128, "x" * 255, "x" * 32767, "amq.x", "http", "true"]),
    *map(text, ["-1", "0", "²", "1e9", "9" * 5000, f"{2**63 - 1}", f"{2**63}", f"{2**63}Y"]),
    b"\xff\xff",
    b"\x80\x00",
]
_ID = ("I", 1)
_BODY = b"\x00\x53\x75\xa0\x01m"
_ARGUMENTS = {
    "max-age": "1h",
    "queue-leader-locator": "balanced",
    "initial-cluster-size": "1",
    "max-length-bytes": "1000000",
    "stream-filter-size-bytes": "16",
    "stream-max-segment-size-bytes": "100000",
}


def _map(pairs):
    return [("I", len(pairs)), *[item for pair in pairs.items() for item in pair]]


# A command is its key, its version and its fields: strings, bytes, and numbers with their formats.
_HANDSHAKE = [
    (Key.PEER_PROPERTIES, 1, [_ID, *_map({"connection_name": "n", "product": "p"})]),
    (Key.SASL_HANDSHAKE, 1, [_ID]),
    (Key.AUTHENTICATE, 1, [_ID, "PLAIN", ("I", 12), b"\0guest\0guest"]),
    (Key.TUNE, 1, [("I", 1 << 20), ("I", 60)]),
    (Key.OPEN, 1, [_ID, "/"]),
]
_FILTERED = {"filter.0": "f", "match-unfiltered": "true"}
_GROUPED = {"name": "n", "single-active-consumer": "true", "super-stream": "s"}
_FIRST = [("B", 0), ("I", 1), ("Q", 1)]
_BATCH = [("B", 0x80), ("H", 1), ("I", 4 + len(_BODY)), ("I", 4 + len(_BODY))]
_ENTRY = [("I", len(_BODY)), _BODY]
_PUBLISHING = [
    (Key.VERSIONS, 1, [_ID, ("I", 1), ("H", Key.DELIVER), ("H", 1), ("H", 2)]),
    (Key.DECLARE_PUBLISHER, 1, [_ID, ("B", 0), _NAME, "stream"]),
    (Key.PUBLISH, 2, [*_FIRST, "f", *_ENTRY]),
    (Key.PUBLISH, 1, [*_FIRST[:2], ("Q", 2), *_BATCH, *_ENTRY]),
    (Key.QUERY_SEQUENCE, 1, [_ID, _NAME, "stream"]),
    (Key.DELETE_PUBLISHER, 1, [_ID, ("B", 0)]),
]
_CONSUMING = [
    (Key.SUBSCRIBE, 1, [_ID, ("B", 0), "stream", ("H", 4), ("Q", 0), ("H", 1), *_map(_FILTERED)]),
    (Key.SUBSCRIBE, 1, [_ID, ("B", 1), "stream", ("H", 5), ("Q", 0), ("H", 1), *_map(_GROUPED)]),
    (RESPONSE | Key.CONSUMER_UPDATE, 1, [_ID, ("H", 1), ("H", 4), ("Q", 0)]),
    (Key.CREDIT, 1, [("B", 0), ("H", 1)]),
    (Key.STORE_OFFSET, 1, ["n", "stream", ("Q", 0)]),
    (Key.QUERY_OFFSET, 1, [_ID, "n", "stream"]),
    (Key.RESOLVE, 1, [_ID, "stream", ("H", 5), ("Q", 0), *_map({})]),
    (Key.UNSUBSCRIBE, 1, [_ID, ("B", 0)]),
]
_MANAGING = [
    (Key.CREATE, 1, [_ID, _NAME, *_map(_ARGUMENTS)]),
    (Key.METADATA, 1, [_ID, ("I", 1), _NAME]),
    (Key.STATS, 1, [_ID, _NAME]),
]
_PARTITIONING = [
    (Key.CREATE_SUPER, 1, [_ID, _NAME, ("I", 1), f"{_NAME}-0", ("I", 1), "k", *_map({"a": "b"})]),
    (Key.ROUTE, 1, [_ID, "k", _NAME]),
    (Key.PARTITIONS, 1, [_ID, _NAME]),
    (Key.DELETE_SUPER, 1, [_ID, _NAME]),
    (Key.DELETE, 1, [_ID, _NAME]),
    (Key.CLOSE, 1, [_ID, ("H", 1), "reason"]),
]


def _encode_field(field):
    if isinstance(field, tuple):
        return pack(f">{field[0]}", field[1])
    return text(field) if isinstance(field, str) else field


def _encode(commands):
    return b"".join(
        frame(key, b"".join(map(_encode_field, fields)), version)
        for key, version, fields in commands
    )


def _extremes(field):
    if not isinstance(field, tuple):
        return _TEXTS
    size = len(_encode_field(field))
    top = 1 << 8 * size
    return [number.to_bytes(size) for number in (0, 2, top >> 2, top // 2 - 1, top // 2, top - 1)]


OPENING = _encode(_HANDSHAKE)


def conversations():
    """Yield a function for each case, which takes a name of 8 bytes and returns what to send."""
    for commands in (_PUBLISHING, _CONSUMING, _MANAGING, _PARTITIONING):
        script = _HANDSHAKE + commands
        for index in range(0 if commands is _CONSUMING else len(_HANDSHAKE), len(script)):
            for place, field in enumerate(script[index][2]):
                for value in _extremes(field):
                    yield partial(_conversation, script, index, place, value)


def publishing(messages):
    """Return a conversation that appends messages to the stream, which checks none of them."""
    declare = _encode([(Key.DECLARE_PUBLISHER, 1, [_ID, ("B", 0), "", "stream"])])
    frames = [publish_frame(0, [entry(each)]) for each in messages if len(each) < 1 << 19]
    return OPENING + declare + b"".join(frames) + _encode(_PUBLISHING[-1:])


def _conversation(script, index, place, value, name):
    key, version, fields = script[index]
    changed = (key, version, [*fields[:place], value, *fields[place + 1 :]])
    return _encode([*script[:index], changed, *script[index + 1 :]]).replace(_NAME.encode(), name)
