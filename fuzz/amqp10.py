"""Bytes in arbitrary pieces to AMQP 1.0 connections of a real broker.

An input is a byte of switches, a byte that seeds the pieces and the pauses between them, and then
the client's bytes. The queues `a`, `b` and `c` exist, each with other features.
"""

from contextlib import closing
from random import Random

from fuzz.frames import LIMITS, converse, require_nothing_left
from leveret.broker.session.client import Client
from leveret.broker.session.queue_operations import declare_queue
from leveret.message.amqp10 import codes, values
from leveret.message.amqp10.types import Described, Symbol, UInt
from leveret.message.table import encode_table
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.connection import Connection
from leveret.protocols.amqp10.frames import AMQP_HEADER, EMPTY_FRAME, SASL_HEADER
from tests.protocols.amqp10.raw import message
from tests.support.manual import ManualNode, ManualSocket

_FROM_THE_START, _TWO_CLIENTS, _SLOW_READER, _RESTART, _ALARMS = 1, 2, 4, 8, 16
_QUEUES = {
    "a": {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "b"},
    "b": {"x-queue-type": "quorum", "x-single-active-consumer": True, "x-consumer-timeout": 1000},
    "c": {"x-max-length": 2, "x-overflow": "reject-publish", "x-message-groups": True},
}
_ADDRESSES = ["/queues/a", "/queues/b", "/queues/c", "/queues/d", "/management", "/topic/k", None]
_TXN_IDS = [b"", b"1", bytes(7) + b"\x01"]
_OPENING = (
    SASL_HEADER
    + p.frame(0, p.SaslInit("PLAIN", b"\0guest\0guest"))
    + AMQP_HEADER
    + p.frame(0, p.Open("fuzz", max_frame_size=512, idle_time_out=1000))
)


def seeds():
    random = Random(0)
    yield bytes([_FROM_THE_START, 0]) + _OPENING + _session(random, 0)
    for number in range(16):
        commands = b"".join(_command(random) for _ in range(3 * number))
        yield bytes([number * 2 % 32, number]) + _session(random, 0) + commands


def check(data):
    if len(data) < 2:
        return
    switches, random = data[0], Random(data[1])
    with closing(ManualNode(broker_limits=LIMITS)) as node:
        broker, host = node.broker, node.host
        operator = Client(broker.vhosts["/"], broker.users.local_operator)
        for name, arguments in _QUEUES.items():
            table = encode_table(arguments)
            host.scheduler.spawn(declare_queue(operator, name, durable=True, arguments=table))
        is_slow, count = bool(switches & _SLOW_READER), 2 if switches & _TWO_CLIENTS else 1
        sockets = [ManualSocket(broker, is_slow, Connection) for _ in range(count)]
        if not switches & _FROM_THE_START:
            for socket in sockets:
                socket.connection.feed(_OPENING)
        host.settle()
        if switches & _ALARMS:
            host.scheduler.spawn(_raise_alarms(broker))
        converse(host, dict.fromkeys(sockets, data[2:]), random)
        host.advance(4000)
        for queue in list(broker.vhosts["/"].queues.values()):
            if queue.options.stream is None:
                queue.backend.purge_now()  # Delayed messages would pass for a leak.
        host.settle()
        require_nothing_left(broker)
        for socket in sockets:
            _require_valid_answers(bytes(socket.output))
        if switches & _RESTART:
            node.restart()


def mutate(data, random, mutate_bytes):
    """Mostly keep the framing intact, or few inputs would get past their first change."""
    head, frames = data[:2].ljust(2, b"\0"), _split(data[2:])
    roll = random.random()
    if roll < 0.15 or not frames:
        return mutate_bytes(data)
    index = random.randrange(len(frames))
    if roll < 0.5 and len(frames[index]) > 8:
        body = mutate_bytes(frames[index][8:])
        frames[index] = (8 + len(body)).to_bytes(4) + frames[index][4:8] + body
    elif roll < 0.85:
        frames.insert(index, _command(random))
    else:
        frames[index : index + random.randrange(4)] *= random.choice([0, 2])
    return head + b"".join(frames)


async def _raise_alarms(broker):
    for is_low in [True, False] * 3:
        await broker.scheduler.sleep(10)
        broker.flow_control.set_low_on_memory(is_low)


def _session(random, channel):
    """Return a session whose links 0 to 2 send to the queues, and 3 to 5 receive from them."""
    frames = [p.frame(channel, p.Begin(None, 0, random.choice([1, 3, 1000, 1000]), 1000))]
    frames += [_attach(random, channel, handle, _ADDRESSES[handle % 3]) for handle in range(6)]
    return b"".join(frames)


def _attach(random, channel, handle, address):
    is_dynamic = address is None and random.random() < 0.3
    target = p.Coordinator() if handle == 6 else p.Target(address, dynamic=is_dynamic)
    attach = p.Attach(f"link{handle % 4}", handle, 3 <= handle <= 5, initial_delivery_count=0)
    attach.source, attach.target = p.Source(address, dynamic=is_dynamic), target
    attach.snd_settle_mode, attach.rcv_settle_mode = random.randrange(3), random.randrange(2)
    attach.max_message_size = random.choice([None, None, None, 300])
    attach.properties = {"rabbitmq:priority": random.randrange(2)}
    return p.frame(channel, attach)


def _command(random):
    roll, handle = random.random(), random.randrange(6)
    if roll < 0.4:
        return _transfers(random, handle % 3, _message(random))
    if roll < 0.62:
        link = 3 + handle % 3, random.choice([None, 0, 2]), random.choice([0, 1, 5, 1000])
        drain, echo = random.random() < 0.3, random.random() < 0.2
        window = random.choice([0, 5, 1000, 1000])
        return p.frame(0, p.Flow(None, window, 0, 1000, *link, drain=drain, echo=echo))
    if roll < 0.68:
        return _management_request(random)
    if roll < 0.85:
        first, last = random.choice([0, 1, 2, 5, 0xFFFFFFFF]), random.choice([None, 3, 1 << 30])
        return p.frame(0, p.Disposition(True, first, last, random.random() < 0.7, _state(random)))
    if roll < 0.93:
        address = random.choice(_ADDRESSES[:3] if random.random() < 0.7 else _ADDRESSES)
        detach = p.frame(0, p.Detach(handle, random.random() < 0.5))
        return detach + _attach(random, 0, handle, address)
    if roll < 0.97:
        work = [p.Declare(), p.Discharge(random.choice(_TXN_IDS), random.random() < 0.3)]
        requests = [_transfers(random, 6, b"\x00\x53\x77" + p.encode(each)) for each in work]
        return _attach(random, 0, 6, None) + b"".join(requests) + p.frame(0, p.Detach(6, True))
    ended = p.frame(0, p.End()) + _session(random, 0)
    return random.choice([ended, ended, _session(random, 1), EMPTY_FRAME, p.frame(0, p.Close())])


def _management_request(random):
    """Return a pair of links that make one request, and then detach."""
    text = random.choice([str, Symbol])
    binding = {"source": "amq.topic", "destination_queue": text("a"), "binding_key": text("k")}
    method, path, body = random.choice(
        [
            ("PUT", "/queues/%64", {"arguments": {"x-max-length": UInt(1)}}),
            ("PUT", "/exchanges/%ff", {"type": text("fanout")}),
            ("PUT", "/exchanges/e", {"type": text("fanout")}),
            ("POST", "/bindings", binding),
            ("GET", "/bindings?src=amq.topic&dstq=a&key=k", None),
            ("DELETE", "/queues/d", None),
        ]
    )
    request_id = random.choice([1, "id", Described(-1, None)])
    properties = values.composite(codes.PROPERTIES, request_id, None, path, method, "$me")
    request = values.encode(properties) + values.encode(Described(codes.AMQP_VALUE, body))
    opening = [
        p.Attach("pair", 7, p.SENDER, target=p.Target("/management")),
        p.Attach("pair", 8, p.RECEIVER, source=p.Source("/management")),
        p.Flow(None, 1000, 0, 1000, 8, 0, 1),
    ]
    frames = [*[p.frame(0, each) for each in opening], _transfers(random, 7, request)]
    return b"".join([*frames, p.frame(0, p.Detach(7, True)), p.frame(0, p.Detach(8, True))])


def _message(random):
    keys = {"x-group-id": "g", "x-deliver-after": 10, "k": UInt(1)}
    properties = {name: value for name, value in keys.items() if random.random() < 0.3}
    body = bytes(random.choice([0, 10, 70, 1200]))
    if random.random() < 0.2:
        to = values.composite(codes.PROPERTIES, None, None, random.choice(_ADDRESSES), "k")
        return values.encode(to) + values.encode(Described(codes.AMQP_VALUE, [body]))
    return message(body, durable=random.random() < 0.5, **properties)


def _transfers(random, handle, payload):
    piece_bytes, frames = random.choice([20, 400, 4000, 4000]), []
    transfer = p.Transfer(handle, random.randrange(4), b"t", 0, random.random() < 0.3)
    if random.random() < 0.05:
        transfer.state = p.TransactionalState(random.choice(_TXN_IDS))
    for at in range(0, len(payload), piece_bytes):
        transfer.more, transfer.aborted = at + piece_bytes < len(payload), random.random() < 0.02
        frames.append(p.frame(0, transfer, payload[at : at + piece_bytes]))
        if transfer.aborted:
            break
    return b"".join(frames)


def _state(random):
    annotations = random.choice([None, {Symbol("x-k"): [1]}, {Symbol("x-opt-delivery-time"): 5}])
    modified = p.Modified(random.random() < 0.5, random.random() < 0.3, annotations)
    outcome = random.choice([p.Accepted(), p.Released(), p.Rejected(), modified, modified, None])
    if random.random() < 0.03:
        return p.TransactionalState(random.choice(_TXN_IDS), outcome)
    return outcome


def _require_valid_answers(output):
    next_ids = {}  # By channel.
    for frame in _split(output):
        if frame in (SASL_HEADER, AMQP_HEADER, EMPTY_FRAME):
            continue
        assert len(frame) == int.from_bytes(frame[:4]), "an answer is cut short"
        answer, channel = p.decode(frame, 8)[0], frame[6:8]
        if isinstance(answer, p.Begin):
            next_ids[channel] = 0
        elif isinstance(answer, p.Transfer):
            assert 0 <= next_ids[channel] - answer.delivery_id <= 1, "a delivery id is skipped"
            next_ids[channel] = answer.delivery_id + 1


def _split(data):
    frames, at = [], 0
    while at < len(data):
        size = 8 if data[at : at + 4] == b"AMQP" else max(int.from_bytes(data[at : at + 4]), 8)
        frames.append(data[at : at + size])
        at += size
    return frames
