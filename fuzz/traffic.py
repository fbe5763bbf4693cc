"""Real client frames over a few names, so that random ones often meet."""

from decimal import Decimal

from pika import spec

from tests.support.wire import BODY, HEARTBEAT, PROTOCOL_HEADER, frame, header_frame, method_frame

_QUEUES = ["a", "a", "a", "b", "b", "", "leveret.parked", "amq.rabbitmq.reply-to"]
_EXCHANGES = ["x", "x", "y", "amq.topic", "amq.headers", "amq.fanout"]
_KEYS = ["a", "a", "b", "a.b", "#", "*.b", "", "leveret.parked"]
_DEATH = {"count": 1, "reason": "expired", "queue": "a", "routing-keys": ["a"]}
_HEADERS = {
    "CC": [["b"], [1, "a"]],
    "BCC": [["a"]],
    "k": [1, "v", None, True, Decimal("1.5"), b"\xff", {"k": [{}]}],
    "x-death": [[_DEATH], [1, _DEATH | {"reason": "rejected"}], "text"],
    "x-last-death-queue": ["a", 1],
    "x-parked-at": [1, "text"],
}
_PROPERTIES = {
    "content_type": ["text/plain"],
    "delivery_mode": [2],
    "priority": [1, 2, 255],
    "expiration": ["0", "5", "1500"],
    "reply_to": ["a", "a", "amq.rabbitmq.reply-to"],
    "timestamp": [1],
    "user_id": ["guest"],
}
_QUEUE_ARGUMENTS = {
    "x-queue-type": ["classic", "quorum"],
    "x-expires": [20, 2000],
    "x-message-ttl": [0, 10, 3000],
    "x-dead-letter-exchange": ["", "x", "amq.fanout"],
    "x-dead-letter-strategy": ["at-least-once"],
    "x-max-length": [0, 1, 3],
    "x-max-length-bytes": [100],
    "x-overflow": ["reject-publish", "reject-publish-dlx"],
    "x-max-priority": [2, 255],
    "x-single-active-consumer": [True],
    "x-delivery-limit": [0, 1],
    "x-consumer-timeout": [10],
    "x-park": [False],
}
_BINDING_ARGUMENTS = {"x-match": ["any", "all-with-x"], "k": _HEADERS["k"]}


def handshake(mechanism="PLAIN", response="\0guest\0guest", heartbeat=0):
    capabilities = {"consumer_cancel_notify": True, "authentication_failure_close": True}
    properties = {"product": "py-amqp", "capabilities": capabilities}
    return PROTOCOL_HEADER + b"".join(
        [
            method_frame(0, spec.Connection.StartOk(properties, mechanism, response)),
            method_frame(0, spec.Connection.TuneOk(8, 4096, heartbeat)),
            method_frame(0, spec.Connection.Open("/")),
            method_frame(1, spec.Channel.Open()),
            method_frame(2, spec.Channel.Open()),
        ]
    )


def topology(random):
    methods = [_declare_exchange(random, "x"), _declare_exchange(random, "y")]
    for queue in "ab":
        methods.append(spec.Queue.Declare(0, queue, durable=True, arguments=arguments(random)))
        methods.append(spec.Queue.Bind(0, queue, "x", random.choice(_KEYS)))
    return b"".join(method_frame(1, method) for method in methods)


def command(random):
    """One method, or one whole message."""
    channel = random.choice([1, 1, 1, 2])
    roll = random.random()
    if roll < 0.4:
        return _publish(random, channel)
    if roll < 0.75:
        return method_frame(channel, _messaging_method(random))
    if roll < 0.92:
        return method_frame(channel, _topology_method(random))
    close = method_frame(channel, spec.Channel.Close(200, "", 0, 0))
    reopen = method_frame(channel, spec.Channel.Open())
    return random.choice(
        [
            close + reopen,
            close + reopen,
            method_frame(channel, spec.Channel.CloseOk()) + reopen,
            frame(HEARTBEAT, 0, b""),
            method_frame(0, spec.Connection.UpdateSecret("secret", "why")),
            method_frame(0, spec.Connection.Close(200, "", 0, 0)),
        ]
    )


def arguments(random):
    chosen = _some(random, _QUEUE_ARGUMENTS)
    if "x-dead-letter-exchange" in chosen and random.random() < 0.5:
        chosen["x-dead-letter-routing-key"] = random.choice(_KEYS)
    return chosen


def properties(random):
    chosen = _some(random, _PROPERTIES, 0.4)
    return b"".join(
        spec.BasicProperties(headers=_some(random, _HEADERS) or None, **chosen).encode()
    )


def _some(random, choices, share=0.25):
    return {name: random.choice(some) for name, some in choices.items() if random.random() < share}


def _publish(random, channel):
    exchange = random.choice(["", "", random.choice(_EXCHANGES)])
    method = spec.Basic.Publish(0, exchange, random.choice(_KEYS), random.random() < 0.3)
    pieces = [bytes(random.choice([1, 10, 70])) for _ in range(random.choice([0, 1, 1, 2]))]
    return (
        method_frame(channel, method)
        + header_frame(channel, sum(map(len, pieces)), properties(random))
        + b"".join(frame(BODY, channel, piece) for piece in pieces)
    )


def _messaging_method(random):
    queue, consumer, tag = random.choice(_QUEUES), random.choice("cde"), random.randrange(4)
    first, second, third = (random.random() < 0.4 for _ in range(3))
    options = _some(random, {"x-priority": [-1, 1], "x-consumer-timeout": [10]})
    return random.choice(
        [
            spec.Basic.Consume(0, queue, consumer, False, first, second and third, False, options),
            spec.Basic.Consume(0, queue, "", False, first),
            spec.Basic.Cancel(consumer, first),
            spec.Basic.Get(0, queue, first),
            spec.Basic.Get(0, queue),
            spec.Basic.Ack(tag, first or not tag),
            spec.Basic.Nack(tag, first or not tag, second),
            spec.Basic.Nack(0, True, second),
            spec.Basic.Reject(tag, first),
            spec.Basic.Recover(True),
            spec.Basic.Qos(0, tag, first),
            spec.Channel.Flow(True),
            spec.Confirm.Select(first),
            spec.Tx.Select(),
            spec.Tx.Rollback() if first and second else spec.Tx.Commit(),
        ]
    )


def _topology_method(random):
    queue, key = random.choice(_QUEUES), random.choice(_KEYS)
    source, destination = random.choice(_EXCHANGES), random.choice(_EXCHANGES)
    flags = [random.random() < 0.25 for _ in range(5)]
    conditions = _some(random, _BINDING_ARGUMENTS)
    return random.choice(
        [
            spec.Queue.Declare(0, queue, *flags, arguments(random)),
            spec.Queue.Bind(0, queue, source, key, flags[0], conditions),
            spec.Queue.Unbind(0, queue, source, key, conditions),
            spec.Queue.Purge(0, queue, flags[0]),
            spec.Queue.Delete(0, queue, *flags[:3]),
            _declare_exchange(random, source),
            spec.Exchange.Bind(0, destination, source, key, flags[0], conditions),
            spec.Exchange.Unbind(0, destination, source, key, flags[0], conditions),
            spec.Exchange.Delete(0, source, *flags[:2]),
        ]
    )


def _declare_exchange(random, name):
    return spec.Exchange.Declare(
        exchange=name,
        type=random.choice(["direct", "fanout", "topic", "headers"]),
        durable=random.random() < 0.7,
        auto_delete=random.random() < 0.3,
        arguments=_some(random, {"alternate-exchange": _EXCHANGES}),
    )
