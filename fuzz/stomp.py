"""Bytes in arbitrary pieces to STOMP connections of a real broker.

An input is a byte of switches, a byte that seeds the pieces and the pauses between them, and then
the client's bytes, in which `$ID` stands for the start of that connection's message ids.
"""

from contextlib import closing
from random import Random

from fuzz.frames import LIMITS, converse, require_nothing_left
from leveret.protocols.stomp.codec.server_frames import frame_end
from leveret.protocols.stomp.connection import StompConnection
from tests.protocols.stomp.client import frame, frames_in
from tests.support.manual import ManualNode, ManualSocket

_FROM_THE_START, _TWO_CLIENTS, _SLOW_READER, _RESTART = 1, 2, 4, 8
_VERSIONS = ["1.2", "1.2", "1.1", "1.0"]  # By the next two bits.
_DESTINATIONS = ["/queue/a", "/queue/a", "/queue/b%2F", "/topic/k", "/exchange/amq.fanout"]
_MESSAGE_HEADERS = {
    "receipt": "r:1",
    "persistent": "true",
    "priority": 2,
    "expiration": 20,
    "reply-to": "/temp-queue/t",
    "x-deliver-after": 10,
    "x-group-id": "g",
    "x-deduplication-header": "d",
    "a\n:": "\\\r",
}
_SUBSCRIPTION_HEADERS = {"receipt": "s", "prefetch-count": 2, "x-consumer-timeout": 1000}
_QUEUE_HEADERS = {
    "durable": "true",
    "auto-delete": "false",
    "x-max-length": 2,
    "x-dead-letter-exchange": "amq.fanout",
    "x-delayed-retry-min": 5,
    "x-message-groups": "true",
    "x-message-deduplication": "true",
}


def seeds():
    random = Random(0)
    yield bytes([_FROM_THE_START, 0]) + frame("STOMP", heart_beat="1,1") + _commands(random)
    for number in range(40):
        commands = b"".join(_commands(random) for _ in range(number // 2))
        yield bytes([number * 6 % 64, number]) + commands


def check(data):
    if len(data) < 2:
        return
    switches, random = data[0], Random(data[1])
    with closing(ManualNode(broker_limits=LIMITS)) as node:
        unsent = {}
        for _ in range(2 if switches & _TWO_CLIENTS else 1):
            socket = ManualSocket(node.broker, bool(switches & _SLOW_READER), StompConnection)
            unsent[socket] = data[2:]
            if not switches & _FROM_THE_START:
                version = _VERSIONS[switches >> 4 & 3]
                socket.connection.feed(frame("CONNECT", accept_version=version))
                node.host.settle()
                session = frames_in(socket.output)[0]["session"]
                unsent[socket] = data[2:].replace(b"$ID", f"{session}@@".encode())
        sockets = list(unsent)
        converse(node.host, unsent, random)
        node.host.advance(random.choice([0, 50, 4000]))
        for queue in list(node.broker.vhosts["/"].queues.values()):
            queue.backend.purge_now()  # Delayed messages would pass for a leak.
        node.host.settle()
        require_nothing_left(node.broker)
        for socket in sockets:
            _require_whole_frames(bytes(socket.output))
        if switches & _RESTART:
            node.restart()


def mutate(data, random, mutate_bytes):
    """Mutate an input, mostly in one frame, or few would get past their first change."""
    head, frames = data[:2].ljust(2, b"\0"), data[2:].split(b"\0")
    roll, index = random.random(), random.randrange(len(frames))
    if roll < 0.2:
        return mutate_bytes(data)
    if roll < 0.5:
        frames[index] = mutate_bytes(frames[index] or b"\n")
    elif roll < 0.8:
        frames.insert(index, _commands(random)[:-1])
    else:
        frames[index : index + random.randrange(4)] *= random.choice([0, 2])
    return head + b"\0".join(frames)


def _some(random, headers):
    return {name: value for name, value in headers.items() if random.random() < 0.3}


def _commands(random):
    roll, destination = random.random(), random.choice(_DESTINATIONS)
    if roll < 0.5:
        return _send(random, destination) * random.choice([1, 1, 3])
    if roll < 0.75:
        headers = _some(random, _SUBSCRIPTION_HEADERS) | {"id": random.randrange(1000)}
        if not destination.startswith("/queue/"):
            headers |= _some(random, _QUEUE_HEADERS)
        mode = random.choice(["auto", "client", "client", "client-individual"])
        opening = frame("SUBSCRIBE", b"", headers, destination=destination, ack=mode)
        ending = frame("UNSUBSCRIBE", b"", headers) * random.choice([0, 0, 1])
        return opening + _send(random, destination) + ending
    if roll < 0.85:
        return _settle(random)
    within = {"transaction": random.randrange(1000)}
    work = _send(random, destination, **within) + _settle(random, **within) * random.randrange(2)
    ending = frame(random.choice(["COMMIT", "ABORT"]), receipt="t", **within)
    return frame("BEGIN", **within) + work + ending * random.choice([0, 1, 1])


def _send(random, destination, **more):
    body = random.choice([b"", b"m", b"\0\n", b"x" * 50, b"y" * 300, b"\0" * 300])
    return frame("SEND", body, _some(random, _MESSAGE_HEADERS), destination=destination, **more)


def _settle(random, **more):
    headers = _some(random, {"requeue": "false", "receipt": "a"})
    command, tag = random.choice(["ACK", "NACK"]), random.randint(1, 4)
    return frame(command, b"", headers, id=f"$ID{tag}", **more)


def _require_whole_frames(output):
    """Check the broker's frames. The last may be cut short while its body is read from a file."""
    at = 0
    while at < len(output) and (end := frame_end(output, at)) <= len(output):
        for sent in frames_in(output[at:end]):
            assert sent.command in ("CONNECTED", "MESSAGE", "RECEIPT", "ERROR")
            assert len(sent.headers) == len(sent.lines), "a header is repeated"
        at = end
    assert at == len(output) or output.startswith(b"MESSAGE\n", at), "an answer is cut short"
