"""Declaring, binding, unbinding and deleting."""

from functools import partial
from random import Random

from pika import spec

from benchmarks.growth.rig import message
from benchmarks.load import queue_names

# By type: the exchange's arguments, and the key and arguments of a binding with a given number.
EXCHANGES = {
    "direct": ({}, lambda number: (f"k{number}", {})),
    "fanout": ({}, lambda number: (f"k{number}", {})),
    "topic": ({}, lambda number: (f"k{number}.#", {})),
    "headers": ({}, lambda number: ("", {"number": number})),
    "x-consistent-hash": ({}, lambda number: (str(1 + number), {})),
    "x-delayed-message": ({"x-delayed-type": "direct"}, lambda number: (f"k{number}", {})),
}


def queues(rig, size):
    client, names = rig.connect(), queue_names(size)
    for kind, arguments in (("classic", {}), ("quorum", {"queue_type": "quorum"})):
        with rig.measure(f"declare {kind} queues"):
            client.declare(names, **arguments)
        with rig.measure(f"publish to each {kind} queue"):
            client.send_all([message(name, persistent=True) for name in names])
        with rig.measure(f"delete {kind} queues"):
            client.calls(spec.Queue.Delete(queue=name) for name in names)
    with rig.measure("declare queues that expire, and let them"):
        client.declare(names, durable=False, expires=1000)
        rig.wait_for_total("queues", 0)
    with rig.measure("declare exclusive queues"):
        client.calls(spec.Queue.Declare(exclusive=True) for _ in names)
    with rig.measure("close their connection"):
        client.close()
        rig.wait_for_total("queues", 0)


def exchanges(rig, size):
    client, names = rig.connect(), queue_names(size)
    for kind, (arguments, _) in EXCHANGES.items():
        with rig.measure(f"declare {kind}"):
            client.calls(
                spec.Exchange.Declare(exchange=name, type=kind, arguments=arguments)
                for name in names
            )
        with rig.measure(f"delete {kind}"):
            client.calls(spec.Exchange.Delete(exchange=name) for name in names)
    client.calls(
        spec.Exchange.Declare(exchange=name, type="fanout", auto_delete=True) for name in names
    )
    with rig.measure("bind them in a chain"):
        client.calls(map(partial(spec.Exchange.Bind, 0), names[1:], names))
    with rig.measure("route through the chain 20 times"):
        client.send_all([message(str(key), names[0]) for key in range(20)])
    with rig.measure("auto-delete the chain"):
        client.calls([spec.Exchange.Delete(exchange=names[-1])])


def bindings(kind, rig, size):
    client, names = rig.connect(), queue_names(size)
    arguments, binding_of = EXCHANGES[kind]
    declare = spec.Exchange.Declare(exchange="x", type=kind, arguments=arguments)
    shuffled = Random(1).sample(range(size), size)

    def bind(destinations):
        client.calls([declare])
        client.calls(
            spec.Queue.Bind(0, name, "x", binding_of(number)[0], False, binding_of(number)[1])
            for number, name in enumerate(destinations)
        )

    def route():
        numbers = range(10 if kind == "fanout" else size)
        client.send_all([message(f"k{each}", "x", {"number": each}) for each in numbers])

    client.declare(names, durable=False)
    with rig.measure("bind"):
        bind(names)
    with rig.measure("route"):
        route()
    with rig.measure("unbind in random order"):
        client.calls(spec.Queue.Unbind(0, names[each], "x", *binding_of(each)) for each in shuffled)
    for what, destinations in (("many queues", names), ("one queue", names[:1] * size)):
        bind(destinations)
        route()
        with rig.measure(f"delete the exchange of {what}"):
            client.calls([spec.Exchange.Delete(exchange="x")])
    bind(names)
    route()
    with rig.measure("delete the bound queues"):
        client.calls(spec.Queue.Delete(queue=name) for name in names)


SCENARIOS = {
    "queues": (queues, 1000),
    "exchanges": (exchanges, 1000),
    **{kind.removeprefix("x-"): (partial(bindings, kind), 1000) for kind in EXCHANGES},
    "fanout": (partial(bindings, "fanout"), 400),  # Neither size is paged out.
}
