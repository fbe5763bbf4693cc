"""Bytes in arbitrary pieces to connections of a real broker.

No exception may escape, the answers must be whole frames, and a connection that has gone must
have left nothing behind. An input is a byte of switches, a byte that seeds the pieces and the
pauses between them, and then the client's bytes.
"""

from contextlib import closing
from random import Random

from fuzz import traffic
from leveret.broker.limits import BrokerLimits
from tests.support.manual import ManualNode, ManualSocket
from tests.support.wire import PROTOCOL_HEADER, frame, sized, table

_FROM_THE_START, _TWO_CLIENTS, _SLOW_READER, _RESTART = 1, 2, 4, 8
_HANDSHAKE = traffic.handshake()
LIMITS = BrokerLimits(
    parked_bytes_max=4096,
    unacked_max=8,
    unacked_share=2,
    transaction_operations_max=16,
    partial_body_bytes=64,
)


def seeds():
    random = Random(0)
    login = table({b"LOGIN": b"S" + sized(b"guest"), b"PASSWORD": b"S" + sized(b"guest")})[4:]
    for opening in (traffic.handshake(heartbeat=1), traffic.handshake("AMQPLAIN", login)):
        yield bytes([_FROM_THE_START, 0]) + opening + traffic.command(random)
    for number in range(40):
        commands = b"".join(traffic.command(random) for _ in range(number))
        yield bytes([number * 2 % 16, number]) + traffic.topology(random) + commands


def check(data):
    if len(data) < 2:
        return
    switches, random = data[0], Random(data[1])
    with closing(ManualNode(broker_limits=LIMITS)) as node:
        count = 2 if switches & _TWO_CLIENTS else 1
        sockets = [ManualSocket(node.broker, bool(switches & _SLOW_READER)) for _ in range(count)]
        if not switches & _FROM_THE_START:
            for socket in sockets:
                socket.connection.feed(_HANDSHAKE)
        converse(node.host, dict.fromkeys(sockets, data[2:]), random)
        node.host.advance(random.choice([0, 50, 4000]))
        require_nothing_left(node.broker)
        for socket in sockets:
            _require_whole_frames(bytes(socket.output).removeprefix(PROTOCOL_HEADER))
        if switches & _RESTART:
            node.restart()


def mutate(data, random, mutate_bytes):
    """Mostly keeps the framing intact, or few inputs would get past their first change."""
    head, frames = data[:2].ljust(2, b"\0"), _split(data[2:])
    roll = random.random()
    if roll < 0.2 or not frames:
        return mutate_bytes(data)
    index = random.randrange(len(frames))
    starts = [at for at, each in enumerate(frames) if each[0] == 1] + [len(frames)]
    if roll < 0.5 and len(frames[index]) >= 8:
        old = frames[index]
        frames[index] = frame(old[0], int.from_bytes(old[1:3]), mutate_bytes(old[7:-1]))
    elif roll < 0.8:
        frames.insert(random.choice(starts), traffic.command(random))
    else:
        first, end = sorted(random.choices(starts, k=2))
        frames[first:end] *= random.choice([0, 2])
    return head + b"".join(frames)


def converse(host, unsent, random):
    piece_bytes_max = random.choice([1, 16, 200, 200, 1 << 16])
    for _ in range(20_000 + 2 * sum(map(len, unsent.values()))):
        if not unsent:
            return
        socket = random.choice(list(unsent))
        if socket.closed or not unsent[socket]:
            if random.random() < 0.7:
                host.settle()
            socket.connection.lost()
            del unsent[socket]
        elif socket.reading:
            size = random.randint(1, piece_bytes_max)
            socket.connection.feed(unsent[socket][:size])
            unsent[socket] = unsent[socket][size:]
            if random.randrange(200) < size:
                _pause(host, socket, random)
        else:
            _pause(host, socket, random)
    raise AssertionError("the broker has stopped reading for good")


def _pause(host, socket, random):
    roll = random.random()
    if roll < 0.4:
        host.step()
    elif roll < 0.8:
        socket.drain()
        host.settle()
    else:
        host.advance(random.choice([1, 12, 1100]))


def require_nothing_left(broker):
    assert not broker.clients, "a client outlives its socket"
    for budget in ("unacked", "transaction", "partial_body", "held_frame", "output"):
        assert getattr(broker, f"{budget}_budget").used == 0, f"the {budget} budget leaks"
    vhost = broker.vhosts["/"]
    assert not vhost.reply_queues, "a reply queue outlives its consumer"
    for queue in vhost.queues.values():
        assert queue.exclusive_owner is None, "an exclusive queue outlives its connection"
        assert not queue.consumers.all, "a consumer outlives its connection"
        assert queue.backlog.damage is None, "a sound disk is reported as damaged"
    if not any(backlog.ready for backlog in broker.store.backlogs.values()):
        assert broker.store.memory.used == 0, "the memory budget leaks"
        assert not broker.store.bodies.files, "a body file leaks"


def _require_whole_frames(output):
    for each in _split(output):
        assert len(each) == 8 + int.from_bytes(each[3:7]), "an answer is cut short"
        assert each[-1] == 0xCE, "an answer lacks its end octet"


def _split(data):
    at = len(PROTOCOL_HEADER) if data.startswith(PROTOCOL_HEADER) else 0
    frames = [data[:at]] if at else []
    while at < len(data):
        stop = at + 8 + int.from_bytes(data[at + 3 : at + 7])
        frames.append(data[at:stop])
        at = stop
    return frames
