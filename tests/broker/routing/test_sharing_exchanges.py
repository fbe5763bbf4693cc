"""The exchange types that give each message to one of their queues."""

from tests.support.messaging import closes_channel, depth, drain, is_routed, numbered, publish

# What RabbitMQ 4.3 did with each key, given these bindings and one to an exchange.
BOUND = ["b", "a", "q10", "q2", "Z", "é", "aa", "a"]
QUEUE_OF_KEY = {
    "": "a", "a": "a", "order-1": "q2", "é": "Z", "0123456789a": "q10", "0123456789ab": "a",
    "0123456789abc": "exchange", "x" * 23: "a", "y" * 24: "q2", "z" * 255: "q10", "k4": "aa",
    "k6": "é", "k7": "b",
}  # fmt: skip
QUEUE_OF_CC_KEY = {"c0": "q10", "c1": "a", "c2": "Z", "c4": "q2", "c5": "aa"}


def test_modulus_hash_chooses_the_queue_that_rabbitmq_chooses(channel, new_exchange, name):
    exchange, inner = new_exchange("x-modulus-hash"), new_exchange("fanout")
    queues = {suffix: f"{name}-{suffix}" for suffix in [*BOUND, "exchange"]}
    for queue in queues.values():
        channel.queue_declare(queue, exclusive=True)
    for index, suffix in enumerate(BOUND):
        channel.queue_bind(queues[suffix], exchange, str(index))
    channel.exchange_bind(inner, exchange)
    channel.queue_bind(queues["exchange"], inner)

    for key in QUEUE_OF_KEY:
        publish(channel, key, key.encode(), exchange=exchange)
    for key in QUEUE_OF_CC_KEY:
        publish(channel, "a", key.encode(), exchange=exchange, headers={"CC": [key]})

    arrivals = [(b.decode(), suffix) for suffix, q in queues.items() for b in drain(channel, q)]
    assert sorted(arrivals) == sorted((QUEUE_OF_KEY | QUEUE_OF_CC_KEY).items())


def test_modulus_hash_follows_its_bindings(channel, new_exchange, bound_queue):
    exchange = new_exchange("x-modulus-hash")
    first, second = bound_queue(exchange, "1"), bound_queue(exchange, "1")
    channel.queue_bind(second, exchange, "2")
    channel.queue_delete(first)
    channel.queue_unbind(second, exchange, "2")
    assert all(is_routed(channel, key, exchange) for key in "abcdef")
    assert depth(channel, second) == 6
    channel.queue_unbind(second, exchange, "1")
    assert not is_routed(channel, "a", exchange)


def test_local_random_gives_each_message_to_one_queue(channel, new_exchange, new_queue):
    exchange = new_exchange("x-local-random")
    assert not is_routed(channel, "", exchange)
    gone, *queues = [new_queue(exclusive=True) for _ in range(4)]
    for queue in (gone, *queues):
        channel.queue_bind(queue, exchange, "")
    channel.queue_delete(gone)

    publish(channel, "any", *numbered(90), exchange=exchange, headers={"CC": ["more"]})
    publish(channel, "any", *numbered(90), exchange=exchange)

    depths = [depth(channel, queue) for queue in queues]
    assert sum(depths) == 180
    assert 0 < min(depths) <= max(depths) < 105  # A cached route would give one queue 90 more.


def test_local_random_takes_no_binding_key(channel, new_exchange, queue):
    with closes_channel(channel, 406, "Non empty binding 'k' key not permitted"):
        channel.queue_bind(queue, new_exchange("x-local-random"), "k")


def test_local_random_takes_no_quorum_queue(channel, new_exchange, new_queue):
    queue = new_queue({"x-queue-type": "quorum"}, durable=True)
    detail = "Queue type rabbit_quorum_queue not valid for this exchange type"
    with closes_channel(channel, 406, detail):
        channel.queue_bind(queue, new_exchange("x-local-random"), "")
