"""Bytes in arbitrary pieces to stream-protocol connections of a real broker.

An input is a byte of switches, a byte that seeds the pieces and the pauses between them, and then
the client's bytes.
"""

from contextlib import closing
from random import Random
from struct import pack

from fuzz.frames import LIMITS, converse, require_nothing_left
from leveret.broker.access.logins import REFUSAL_DELAY_MS
from tests.protocols.stream.client import (
    FIRST,
    LAST,
    NEXT,
    NO_START,
    RESPONSE,
    Key,
    at_offset,
    at_time,
    entry,
    frame,
    listed,
    pairs,
    publish_frame,
    sub_entry,
    text,
)
from tests.protocols.stream.manual import open_socket
from tests.support.manual import START_MS, ManualNode

_FROM_THE_START, _TWO_CLIENTS, _SLOW_READER, _RESTART = 1, 2, 4, 8
_STREAMS = ["a", "a", "a", "x-0", "x-1", ""]
_STARTS = [FIRST, FIRST, LAST, NEXT, at_offset(1), at_offset(99), at_time(START_MS + 5)]
_ARGUMENTS = {"max-age": "1s", "max-length-bytes": 500, "stream-max-segment-size-bytes": 200}
_PROPERTIES = {
    "single-active-consumer": "true",
    "super-stream": "x",
    "filter.0": "f",
    "match-unfiltered": "true",
}


def _request(key, *fields):
    return frame(key, b"\0\0\0\1" + b"".join(fields))


def _handshake(frame_bytes_max):
    return b"".join(
        [
            _request(Key.PEER_PROPERTIES, pairs({"product": "fuzz"})),
            _request(Key.SASL_HANDSHAKE),
            _request(Key.AUTHENTICATE, text("PLAIN"), entry(b"\0guest\0guest")),
            frame(Key.TUNE, pack(">II", frame_bytes_max, 0)),
            _request(Key.OPEN, text("/")),
        ]
    )


def seeds():
    random = Random(0)
    yield bytes([_FROM_THE_START, 0]) + _handshake(0) + _command(random)
    for number in range(30):
        opening = _request(Key.CREATE, text("a"), pairs(_some(random, _ARGUMENTS)))
        opening += _request(Key.DECLARE_PUBLISHER, b"\0", text("p" * (number % 2)), text("a"))
        commands = b"".join(_command(random) for _ in range(number))
        yield bytes([number * 2 % 16, number]) + opening + commands


def check(data):
    if len(data) < 2:
        return
    switches, random = data[0], Random(data[1])
    with closing(ManualNode(broker_limits=LIMITS)) as node:
        unsent = {}
        for frame_bytes_max in (1024, 4096) if switches & _TWO_CLIENTS else (1024,):
            socket = open_socket(node.broker, bool(switches & _SLOW_READER))
            opening = b"" if switches & _FROM_THE_START else _handshake(frame_bytes_max)
            unsent[socket] = opening + data[2:]
        sockets = list(unsent)
        converse(node.host, unsent, random)
        node.host.advance(REFUSAL_DELAY_MS + random.choice([0, 4000]))
        require_nothing_left(node.broker)
        for queue in node.broker.vhosts["/"].queues.values():
            assert not queue.stream.readers, "a reader outlives its connection"
        for socket in sockets:
            for sent in _split(bytes(socket.output)):
                assert len(sent) == 4 + int.from_bytes(sent[:4]), "an answer is cut short"
        if switches & _RESTART:
            node.restart()


def mutate(data, random, mutate_bytes):
    """Mutate an input, mostly within one frame, or few would get past their first change."""
    head, frames = data[:2].ljust(2, b"\0"), _split(data[2:])
    roll = random.random()
    if roll < 0.1 or not frames:
        return mutate_bytes(data)
    index = random.randrange(len(frames))
    if roll < 0.5:
        frames[index] = entry(mutate_bytes(frames[index][4:] or b"\0"))
    elif roll < 0.8:
        frames.insert(index, _command(random))
    else:
        frames[index : index + random.randrange(4)] *= random.choice([0, 2])
    return head + b"".join(frames)


def _split(data):
    frames, at = [], 0
    while at < len(data):
        frames.append(data[at : (at := at + 4 + int.from_bytes(data[at : at + 4]))])
    return frames


def _some(random, choices):
    return {name: value for name, value in choices.items() if random.random() < 0.3}


def _publish(random):
    messages = [bytes(random.choice([0, 5, 100])) for _ in range(random.randint(1, 4))]
    entries = [
        *map(entry, messages),
        *[sub_entry(messages, random.randrange(2))][: len(messages) % 2],
    ]
    filter_value = random.choice([None, None, "f", "g"])
    return publish_frame(random.choice([0, 0, 1]), entries, random.randrange(9), filter_value)


def _command(random):
    if random.random() < 0.4:
        return _publish(random) * random.choice([1, 1, 4])
    stream, name = text(random.choice(_STREAMS)), text(random.choice("pq"))
    id, start, credit = (
        bytes([random.randrange(2)]),
        random.choice(_STARTS),
        random.choice([0, 1, 9]),
    )
    properties = pairs(_some(random, _PROPERTIES) | {"name": "p"})
    subscribe = _request(Key.SUBSCRIBE, id, stream, start, pack(">H", credit), properties)
    answer = pack(">IH", random.randint(1, 3), 1) + random.choice([NO_START, start])
    partitions = listed([text("x-0"), text("x-1")]), listed([text("0"), text("1")])
    return random.choice(
        [
            *[subscribe] * 4,
            *[frame(RESPONSE | Key.CONSUMER_UPDATE, answer)] * 2,
            frame(Key.CREDIT, id + pack(">H", credit)),
            frame(Key.STORE_OFFSET, name + stream + pack(">Q", random.randrange(9))),
            frame(Key.HEARTBEAT),
            _request(Key.DECLARE_PUBLISHER, id, name, stream),
            _request(random.choice([Key.DELETE_PUBLISHER, Key.UNSUBSCRIBE]), id),
            _request(random.choice([Key.QUERY_SEQUENCE, Key.QUERY_OFFSET]), name, stream),
            _request(random.choice([Key.DELETE, Key.STATS]), stream),
            _request(random.choice([Key.PARTITIONS, Key.DELETE_SUPER]), text("x")),
            _request(Key.CREATE, stream, pairs(_some(random, _ARGUMENTS))),
            _request(Key.CREATE_SUPER, text("x"), *partitions, pairs({})),
            _request(Key.ROUTE, text("1"), text("x")),
            _request(Key.METADATA, listed([stream, name])),
            _request(Key.RESOLVE, stream, start, properties),
            _request(Key.VERSIONS, listed([pack(">HHH", Key.DELIVER, 1, 2)])),
            _request(Key.AUTHENTICATE, text("PLAIN"), entry(b"\0guest\0guest")),
        ]
    )
