"""The AMQP 1.0 conversations of the sweep. Each is valid but for one value."""

from functools import partial

from leveret.message.amqp10 import codes
from leveret.message.amqp10.types import Described, Symbol, Timestamp, UByte, UInt, ULong, UShort
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.frames import (
    AMQP_FRAME,
    AMQP_HEADER,
    SASL_FRAME,
    SASL_HEADER,
    frame_of,
)
from tests.protocols.amqp10.raw import message
from tests.protocols.sweep.trees import EXTREMES, encode, paths, replaced

ENTRANCE = "/exchanges/amq.topic/sweep.in"  # Every reader gets what is published here.
WINDOW = 1 << 20

_S = Symbol
_NAME = "NAME0000"  # In the bytes of a case, this stands for a name of its own.
_PIECE_BYTES = 100_000
_LOGIN = SASL_HEADER + p.frame(0, p.SaslInit("PLAIN", b"\0guest\0guest")) + AMQP_HEADER
_OPEN = _LOGIN + p.frame(0, p.Open(_NAME))
_BEGIN = p.frame(0, p.Begin(None, 0, WINDOW, WINDOW))
SESSION = _OPEN + _BEGIN

_FIELDS = {_S("k"): "v"}
_ERROR = Described(0x1D, [_S("amqp:not-found"), "text", _FIELDS])
_ADDED = {_S("x-opt-delivery-time"): Timestamp(1), _S("x-note"): 1}
_STATES = [
    Described(0x23, [UInt(0), ULong(0)]),
    Described(0x25, [_ERROR]),
    Described(0x27, [True, False, _ADDED]),
    Described(0x34, [b"id", Described(0x24, [])]),
]
_FILTERS = {
    "amqp:sql-filter": "a = 1",
    "apache.org:selector-filter:string": "a = 1",
    "amqp:application-properties-filter": {"a": 1},
    "amqp:properties-filter": {
        _S(name): None for name in ("message-id", "user-id", "creation-time", "group-sequence")
    }
    | {_S("subject"): "&p:s"},
    "rabbitmq:stream-offset-spec": "first",
    "rabbitmq:stream-filter": ["a"],
    "rabbitmq:stream-match-unfiltered": True,
}
_LINK_PROPERTIES = """rabbitmq:priority rabbitmq:consumer-timeout x-stream-consumer-name
    x-stream-former-consumer-name x-stream-automatic-offset-tracking x-single-active-consumer"""
_QUEUE_ARGUMENTS = """admit-jms-selector admit-sql-filter cache-ttl consumer-disconnected-timeout
    consumer-timeout dead-letter-exchange dead-letter-routing-key dead-letter-strategy
    deduplication-header delayed-retry-max delayed-retry-min delayed-retry-multiplier
    delayed-retry-type deliver-after delivery-limit expires fair-by history history-bytes
    max-in-memory-length max-length max-length-bytes max-priority message-deduplication
    message-groups message-ttl overflow park queue-leader-locator queue-mode queue-type
    queue-version single-active-consumer unknown delivery-rate deduplication-property ha-policy
    converted-from max-in-memory-bytes queue-master-locator quorum-initial-group-size"""
_STREAM_ARGUMENTS = """initial-cluster-size max-age max-length-bytes stream-filter-size-bytes
    stream-max-segment-size-bytes"""
_EXCHANGE_ARGUMENTS = {
    "direct": "alternate-exchange",
    "x-delayed-message": "x-delayed-type",
    "x-consistent-hash": "hash-header hash-property",
    "x-message-deduplication": "x-cache-size x-cache-ttl",
}
_HEADERS = """CC BCC a timestamp_in_ms x-basic-properties x-basic-type x-cc x-correlation-id
    x-data-sections x-death x-deduplication-header x-delay x-deliver-at x-delivery-count x-exchange
    x-first-death-queue x-group-id x-message-id x-mqtt-user-property x-opt-deaths
    x-opt-delivery-delay x-opt-delivery-time x-opt-rabbitmq-received-time x-reply-to-topic
    x-routing-key x-stream-filter-value x-stream-offset x-subject"""
_ODD_NAMES = [
    "",
    "%ff",
    "%ed%a0%80",
    "%00",
    "%0d%0a",
    "%",
    "%2F",
    "\0",
    "é" * 128,
    "x" * 255,
    "#.*",
]
_ADDRESSES = """{} /queues/{} /queue/{} /amq/queue/{} /topic/{} /exchanges/{} /exchange/{}/k
    /exchanges/amq.topic/{} /exchange/amq.topic/{} /queues/amq.rabbitmq.reply-to.{}"""
_PATHS = {
    "PUT": "/queues/{} /exchanges/{}",
    "GET": """/queues/{} /bindings?src={}&dstq=http&key= /bindings?src=amq.topic&dste={}&key=
        /bindings?src=amq.topic&dstq=http&key={}""",
    "DELETE": """/queues/{} /queues/{}/messages /exchanges/{} /bindings/src={};dstq=q;key=;args=
        /bindings/src=amq.topic;dstq=http;key={};args=""",
}
_DATA = encode(Described(codes.DATA, b"body"))


def conversations():
    """Yield a function for each case, which takes a name of 8 bytes and returns what to send."""
    for group in (_performatives, _filters, _requests):
        for tree, places, script in group():
            for path in places or paths(tree):
                for value in EXTREMES:
                    yield partial(_conversation, script, tree, path, value)
    for name in _ODD_NAMES:
        for address in _ADDRESSES.split():
            yield partial(_addressing, address.format(name))
        for method, targets in _PATHS.items():
            for target in targets.split():
                yield partial(_asking, method, target.format(name))


def messages():
    """Yield a function for each case, which returns an encoded message."""
    for section, places, after in _sections():
        for path in places or paths(section):
            for value in EXTREMES:
                yield partial(_message, section, path, value, after)


def sender(address, handle=0, name="sender"):
    target = p.Coordinator() if address is None else p.Target(address)
    attach = p.Attach(name, handle, p.SENDER, source=p.Source(), target=target)
    attach.initial_delivery_count = 0
    return p.frame(0, attach)


def receiver(address, handle=1, name="receiver", **fields):
    attach = p.Attach(name, handle, p.RECEIVER, source=p.Source(address), **fields)
    return p.frame(0, attach) + _credit(handle)


def transfer(payload, handle=0, delivery_id=0):
    frames = []
    for at in range(0, len(payload), _PIECE_BYTES):
        more = at + _PIECE_BYTES < len(payload)
        fields = p.Transfer(handle, delivery_id, b"tag", 0, more=more)
        frames.append(p.frame(0, fields, payload[at : at + _PIECE_BYTES]))
    return b"".join(frames)


def _conversation(script, tree, path, value, name):
    return script(encode(replaced(tree, path, value))).replace(_NAME.encode(), name)


def _addressing(address, name):
    """Use an address for a target, for a durable subscription, and in `to` and `reply-to`."""
    source = p.Source(address, 2, "never", capabilities=("shared",))
    fields = Described(codes.PROPERTIES, [None, None, address, address, address])
    return b"".join(
        [
            SESSION + sender(address) + sender("", 2, "anonymous"),
            p.frame(0, p.Attach(address + name.decode(), 1, p.RECEIVER, source=source)),
            _credit(1) + transfer(encode(fields) + _DATA) + transfer(encode(fields) + _DATA, 2, 1),
        ]
    )


def _asking(method, target, name):
    return _with_body(method, target)(encode({}))


def _message(section, path, value, after):
    encoded = encode(replaced(section, path, value))
    return _DATA + encoded if after is None else encoded + after


def _credit(handle):
    return p.frame(0, p.Flow(0, WINDOW, 0, WINDOW, handle, 0, WINDOW, echo=True))


def _between(before, after=b"", payload=b"", kind=AMQP_FRAME):
    return lambda body: before + frame_of(kind, 0, body + payload) + after


def _attach(role, source, target, properties=_FIELDS):
    modes = [UByte(2), UByte(0)]
    rest = [{b"tag": None}, False, UInt(0), ULong(0), _S("c"), _S("c"), properties]
    return Described(0x12, ["link", UInt(int(role)), role, *modes, source, target, *rest])


def _terminus(address):
    return [address, UInt(0), _S("never"), UInt(0), address is None, _FIELDS]


def _performatives():
    """Yield each tree, the paths to sweep (or None for all), and the script that sends it."""
    send = sender(_NAME) + transfer(message(b"m"))
    use = send + receiver(_NAME)
    init = Described(0x41, [_S("PLAIN"), b"\0guest\0guest", "host"])
    yield init, None, _between(SASL_HEADER, SESSION[len(_LOGIN) - 8 :], kind=SASL_FRAME)
    limits = [UInt(4096), UShort(8), UInt(60_000)]
    about = {_S("product"): "p", _S("connection_name"): "n", _S("capabilities"): {"c": True}}
    opening = Described(0x10, ["id", "vhost:/", *limits, *[_S("c")] * 4, about])
    yield opening, None, _between(_LOGIN, _BEGIN + use)
    begin = Described(0x11, [None, UInt(0), *[UInt(4096)] * 3, _S("c"), _S("c"), _FIELDS])
    yield begin, None, _between(_OPEN, use)
    for address in (_NAME, None, "/topic/t"):
        rest = [_S("move"), {}, _STATES[2], _S("amqp:accepted:list"), _S("shared")]
        source = Described(0x28, _terminus(address) + rest)
        target = Described(0x29, [*_terminus(address), _S("c")])
        for role, attach, script in (
            (5, _attach(True, source, None), _between(SESSION + send, _credit(1))),
            (6, _attach(False, None, target), _between(SESSION, transfer(message(b"m")))),
        ):
            own = [(1, 0), *[path for path in paths(attach) if path[:2] == (1, role)]]
            yield attach, None if address == _NAME else own, script
    numbers = [UInt(number) for number in (0, 9, 1, 9, 1, 0, 9, 0)]
    flow = Described(0x13, [*numbers, True, True, {_S("txn-id"): None}])
    yield replaced(flow, (1, 10), _FIELDS), None, _between(SESSION + use)
    yield flow, [(1, 10, 1)], _between(SESSION + use)
    fields = [UInt(0), UInt(0), b"tag", UInt(0), False, False, UByte(0), _STATES[3]]
    publishing = _between(SESSION + sender(_NAME), payload=_DATA)
    yield Described(0x14, [*fields, False, False, False]), None, publishing
    for state in _STATES:
        disposition = Described(0x15, [True, UInt(0), UInt(0), False, state, False])
        own = [path for path in paths(disposition) if path[:2] == (1, 4)]
        yield disposition, None if state is _STATES[2] else own, _between(SESSION + use)
    for code, ending in ((0x16, [UInt(1), True, _ERROR]), (0x17, [_ERROR]), (0x18, [_ERROR])):
        yield Described(code, ending), None, _between(SESSION + use)
    for request in (Described(0x31, [None]), Described(0x32, [b"id", False])):
        tree = Described(codes.AMQP_VALUE, request)
        yield tree, None, lambda body: SESSION + sender(None) + transfer(body)


def _filters():
    for address in ("/queues/stream", "/topic/sweep.in"):
        script = _between(SESSION, _credit(1) + sender(ENTRANCE) + transfer(message(b"m", a=1)))
        for name, value in _FILTERS.items():
            filters = {_S("f"): Described(_S(name), value)}
            attach = _attach(True, Described(0x28, [address, *[None] * 6, filters]), None)
            yield attach, [path for path in paths(attach) if path[:5] == (1, 5, 1, 7, 1)], script
        for name in _LINK_PROPERTIES.split():
            attach = _attach(True, Described(0x28, [address]), None, {_S(name): None})
            yield attach, [(1, 13, 1)], script


def _request(method, path, body=None):
    return [Described(codes.PROPERTIES, ["id", None, path, method, "$me"]), body]


def _encode_request(properties, body):
    return properties + b"\x00\x53\x77" + body


def _managing(*requests, then=b""):
    """Return a conversation that makes the requests, each a pair of encoded values."""
    paired = {"paired": True}
    frames = [SESSION, sender("/management", 2, "pair")]
    frames.append(receiver("/management", 3, "pair", properties=paired))
    frames += [transfer(_encode_request(*each), 2, id) for id, each in enumerate(requests)]
    return b"".join(frames) + then


def _with_body(method, path, then=b"", after=()):
    properties = encode(_request(method, path)[0])
    later = [tuple(map(encode, request)) for request in after]
    return lambda body: _managing((properties, body), *later, then=then)


def _requests():
    queue, exchange = f"/queues/{_NAME}", f"/exchanges/{_NAME}"
    reject = p.frame(0, p.Disposition(p.RECEIVER, 0, 9, True, p.Rejected()))
    use = sender(queue) + transfer(message(b"m", a=1), 0, 2) + receiver(queue) + reject
    declare = _with_body("PUT", queue, use, [_request("GET", queue)])
    flags = {"durable": True, "auto_delete": False, "arguments": {"a": 1}}
    yield flags | {"exclusive": False}, None, declare
    for kind, names in (("classic", _QUEUE_ARGUMENTS), ("stream", _STREAM_ARGUMENTS)):
        for name in names.split():
            arguments = {f"x-{name}": kind, "x-queue-type": kind}
            yield {"arguments": arguments}, [(1, 1)], declare
    declare = _with_body("PUT", exchange, sender(exchange) + transfer(message(b"m"), 0, 1))
    yield flags | {"type": "topic", "internal": False}, None, declare
    for kind, names in _EXCHANGE_ARGUMENTS.items():
        for name in names.split():
            yield {"arguments": {name: None}, "type": kind}, [(1, 1)], declare
    listing = _request("GET", "/bindings?src=amq.headers&dstq=http&key=k")
    use = sender("/exchanges/amq.headers") + transfer(message(b"m", a=1), 0, 2)
    binding = {"source": "amq.headers", "destination_queue": "http", "binding_key": "k"}
    arguments = {"arguments": {"x-match": "any", "a": 1}}
    yield binding | arguments, None, _with_body("POST", "/bindings", use, [listing])
    yield None, [()], _with_body("PUT", "/auth/tokens")
    yield _request("GET", "/queues/http")[0], None, lambda head: _managing((head, encode(None)))


def _sections():
    """Yield each section, the paths to sweep (or None for all), and what follows it (or None)."""
    yield Described(codes.HEADER, [True, UByte(1), UInt(60_000), False, UInt(0)]), None, _DATA
    texts = ["id", b"guest", "/queues/q", "subject", "/queues/r", "id", _S("a/b"), _S("gzip")]
    rest = [Timestamp(1 << 50), Timestamp(1), "group", UInt(1), "group"]
    yield Described(codes.PROPERTIES, texts + rest), None, _DATA
    yield Described(codes.DELIVERY_ANNOTATIONS, _FIELDS), None, _DATA
    for code, key in ((codes.MESSAGE_ANNOTATIONS, _S), (codes.APPLICATION_PROPERTIES, str)):
        yield Described(code, {key("x-a"): 1}), None, _DATA
        for name in _HEADERS.split():
            yield Described(code, {key(name): None}), [(1, 1)], _DATA
    death = {"queue": "dying", "reason": "expired", "count": 1, "time": Timestamp(1)}
    death |= {"exchange": "", "routing-keys": ["k"], "original-expiration": "1"}
    yield Described(codes.MESSAGE_ANNOTATIONS, {_S("x-death"): [death]}), None, _DATA
    for code, body in ((codes.DATA, b""), (codes.AMQP_SEQUENCE, [1]), (codes.AMQP_VALUE, "")):
        yield Described(code, body), None, b""
    yield Described(codes.FOOTER, _FIELDS), None, None
    large = encode(Described(codes.DATA, bytes(1 << 20))) + _DATA  # It gets a file of its own.
    for name in ("x-data-sections", "x-basic-properties"):
        yield Described(codes.MESSAGE_ANNOTATIONS, {_S(name): None}), [(1, 1)], large
