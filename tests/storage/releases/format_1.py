"""Fills a data directory, half before a checkpoint and half after it, and kills its broker."""

from tests.management.client import Api
from tests.storage.releases.archives import pack
from tests.support.messaging import QUORUM, get, reject_next, round_trip, take
from tests.support.running import MIB, padded, store

ORDERS = padded(60, 500)
LARGE = bytes(MIB + 1)
# Format 1 took any value for these, since they meant nothing.
NOW_INVALID = {"x-delayed-retry-min": "soon", "x-max-length": 10}
QUEUES = {
    "orders": None,
    "ranked": {"x-max-priority": 5},
    "counted": QUORUM,
    "odd": NOW_INVALID,
    "dying": {"x-dead-letter-exchange": "missing"},
    "large": None,
}


def define(broker, name):
    api = Api(broker.http_url)
    api.put(f"users/{name}", password="secret", tags="management")
    api.put(f"permissions/%2F/{name}", configure="", write="", read=".*")
    api.put(f"vhosts/{name}")
    api.put(f"policies/%2F/{name}", pattern=f"^{name}$", definition={"max-length": 1})
    channel = broker.channel()
    channel.exchange_declare(name, "topic", durable=True)
    channel.queue_declare(name, durable=True)
    channel.queue_bind(name, name, "a.#")


def fill(broker, queues=QUEUES):
    channel = broker.channel()
    for name, arguments in queues.items():
        channel.queue_declare(name, durable=True, arguments=arguments)
    store(channel, "orders", *ORDERS[:50])
    store(channel, "ranked", b"low", priority=1)
    store(channel, "counted", b"tried")
    store(channel, "odd", b"kept", headers={"x-deliver-after": 10**9})
    store(channel, "dying", b"parked")
    store(channel, "large", LARGE)
    reject_next(channel, "dying")
    get(channel, "counted")
    define(broker, "early")

    channel = broker.restart("stop").channel()
    channel.basic_ack(take(channel, "orders", 5)[-1].tag, multiple=True)
    get(channel, "counted")
    round_trip(channel)
    store(channel, "orders", *ORDERS[50:])
    store(channel, "ranked", b"high", priority=4)
    define(broker, "late")


if __name__ == "__main__":
    pack(1, fill)
