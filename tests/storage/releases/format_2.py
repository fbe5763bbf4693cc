"""All of format 1, and what format 2 added: each once before a checkpoint and once after it."""

from contextlib import closing

from tests.protocols.mqtt.clients import Raw, dial
from tests.storage.releases import format_1
from tests.storage.releases.archives import pack
from tests.support.messaging import get
from tests.support.running import store

TEN_YEARS_MS = 315_360_000_000
QUEUES = {
    "delayed": None,
    "retried": {"x-delayed-retry-min": TEN_YEARS_MS},
    "unique": {"x-message-deduplication": True},
    "grouped": {"x-message-groups": True},
}
FOR_EVER = {"clean": False, "SessionExpiryInterval": 0xFFFFFFFF}


def add(broker, name):
    channel, body = broker.channel(), name.encode()
    for queue, arguments in QUEUES.items():
        channel.queue_declare(queue, durable=True, arguments=arguments)
    arguments = {"x-delayed-type": "direct"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_bind("delayed", "later", "job")
    store(channel, "retried", body)
    channel.basic_nack(get(channel, "retried").tag)
    store(channel, "delayed", body, headers={"x-deliver-after": TEN_YEARS_MS})
    store(channel, "job", body, exchange="later", headers={"x-delay": TEN_YEARS_MS})
    store(channel, "unique", body, headers={"x-deduplication-header": name})
    store(channel, "grouped", body, headers={"x-group-id": "one"})
    with closing(Raw(dial(broker)).connect(name, **FOR_EVER)) as subscriber:
        subscriber.subscribe(f"for/{name}")
    with closing(Raw(dial(broker)).connect()) as publisher:
        publisher.publish(f"for/{name}", body)
        publisher.publish(f"state/{name}", body, retain=True)


def fill(broker):
    add(broker, "early")
    format_1.fill(broker, format_1.QUEUES | {"odd": None})
    add(broker, "late")


if __name__ == "__main__":
    pack(2, fill, mqtt_port=0)
