"""Consumers, channels and connections, as they come and go."""

from random import Random

from pika import spec

from benchmarks.growth.rig import message
from benchmarks.load import queue_names


def consumers(rig, size):
    publisher, tags = rig.connect(), queue_names(size)
    for what, arguments, has_priorities in (
        ("plain", {}, False),
        ("by priority", {}, True),
        ("single active", {"single_active_consumer": True}, False),
    ):
        client = rig.connect()
        client.declare([what], **arguments)
        with rig.measure(f"consume, {what}"):
            client.calls(
                spec.Basic.Consume(0, what, tag, arguments={"x-priority": -number * has_priorities})
                for number, tag in enumerate(tags)
            )
        with rig.measure(f"cancel, {what}"):
            client.calls(spec.Basic.Cancel(tag) for tag in tags)
    client = rig.connect()
    client.declare(["full"], max_length=10)
    client.calls([spec.Basic.Qos(prefetch_count=1)])
    client.calls(spec.Basic.Consume(0, "full", tag) for tag in tags)
    with rig.measure("deliver one to each"):
        publisher.send(*[message("full")] * size)
        client.receive(size, acks=False)
    with rig.measure("publish to their full queue"):
        publisher.send_all([message("full")] * size)
    with rig.measure("delete their queue"):
        publisher.calls([spec.Queue.Delete(queue="full")])


def shared_prefetch(rig, size):
    client, names = rig.connect(), queue_names(size)
    client.declare(names, durable=False)
    client.send_all([message(name) for name in names])
    with rig.measure("one delivery at a time from many queues"):
        client.consume(names, prefetch=1)
        for tag in range(1, size + 1):
            client.read_method()
            client.read_content()
            client.cast(1, spec.Basic.Ack(tag))
    with rig.measure("close the channel"):
        client.calls([spec.Channel.Close(200, "", 0, 0)])


def channels(rig, size):
    client, numbers = rig.connect(), range(2, 2 + size)
    client.declare(["q"])
    for what in ("one by one", "with their connection"):
        with rig.measure("open, and consume"):
            client.calls([spec.Channel.Open()] * size, numbers)
            client.calls([spec.Basic.Consume(queue="q")] * size, numbers)
        with rig.measure(f"close {what}"):
            if what == "one by one":
                client.calls([spec.Channel.Close(200, "", 0, 0)] * size, numbers)
            else:
                client.close()


def connections(rig, size):
    publisher = rig.connect()
    publisher.declare(["q"])
    with rig.measure("open, and consume"):
        clients = [rig.connect() for _ in range(size)]
        for client in clients:
            client.calls([spec.Basic.Qos(prefetch_count=1), spec.Basic.Consume(queue="q")])
    with rig.measure("deliver one to each"):
        publisher.send_all([message("q")] * size)
    for kind in ("connections", "channels", "consumers"):
        with rig.measure(f"list {kind}"):
            rig.api("GET", f"/api/{kind}")
    with rig.measure("hang up in random order"):
        for client in Random(1).sample(clients, size):
            client.close()
        publisher.wait_for_ready("q", size)


SCENARIOS = {
    "consumers": (consumers, 1000),
    "shared-prefetch": (shared_prefetch, 500),
    "channels": (channels, 200),
    "connections": (connections, 200),
}
