"""Proton, rhea and RabbitMQ's own client, through other nodes than the leader, and after it goes.

A scenario is a generator. It runs up to its `yield`, the leader is killed, and its test goes on.
"""

import os
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from proton.reactor import Selector
from rabbitmq_amqp_python_client import (
    Environment,
    Message,
    OutcomeState,
    StreamConsumerOptions,
    StreamFilterOptions,
)

from leveret.message.amqp10.types import Described, Symbol
from leveret.protocols.amqp10 import performatives as p
from tests.cluster.harness import Cluster
from tests.cluster.replicas import groups, wait_until_in_sync
from tests.protocols.amqp10.raw import RawClient, queue_address
from tests.support.messaging import QUORUM
from tests.support.official_reader import OfficialReader
from tests.support.proton_client import Proton, send, take
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only

NODE_MODULES = Path(__file__).parents[2] / "protocols/stomp/browser/node_modules"


def numbered_sender(client, queue):
    sender = client.sender(queue)
    return lambda *numbers: [send(sender, n, properties={"n": n}, durable=True) for n in numbers]


def a_selector_holds_on_both_other_nodes(setup):
    """One of the two becomes the leader, so both ways of following it are taken."""
    queue = setup.declare("selected", QUORUM)
    clients = [setup.enter(closing(Proton(node.url))) for node in setup.others]
    publish = numbered_sender(clients[0], queue)
    receivers = [
        client.receiver(queue, Selector(f"n % 3 = {at}")) for at, client in enumerate(clients)
    ]
    publish(0, 1, 2)
    assert [receiver.receive().body for receiver in receivers] == [0, 1]
    yield
    publish(3, 4, 5)
    assert [[receiver.receive().body for _ in "12"] for receiver in receivers] == [[0, 3], [1, 4]]
    rest = clients[1].receiver(queue)
    assert [take(rest), take(rest)] == [2, 5]


def a_drain_with_a_selector_is_exact_on_both_other_nodes(setup):
    queue = setup.declare("drained", QUORUM)
    publish = numbered_sender(setup.enter(closing(Proton(setup.others[0].url))), queue)
    publish(*range(12))
    links = []
    for at, node in enumerate(setup.others):
        raw = setup.enter(closing(RawClient(node.url))).open().begin()
        filters = {Symbol("sql-filter"): Described(0x120, f"n % 4 = {at} AND n > 3")}
        source = p.Source(queue_address(queue), filter=filters)
        links.append((raw, raw.attach(p.RECEIVER, source, p.Target())))
    assert [len(raw.drain(handle, 0, 9)[0]) for raw, handle in links] == [2, 2]
    yield
    publish(12)
    assert [len(raw.drain(handle, 9, 9)[0]) for raw, handle in links] == [3, 2]


def rhea_selects_what_was_published_under_both_leaders(setup):
    if not NODE_MODULES.exists():
        yield
        pytest.skip("run: npm install --prefix tests/protocols/stomp/browser")
    queue = setup.declare("rhea", QUORUM)
    publish = numbered_sender(setup.enter(closing(Proton(setup.others[0].url))), queue)
    publish(1, 2)
    yield
    publish(3, 4)
    script = Path(__file__).with_name("rhea_selector.js")
    command = ["node", script, setup.others[1].url, queue, "n in (2, 4)", "2"]
    environment = os.environ | {"NODE_PATH": str(NODE_MODULES)}
    assert subprocess.check_output(command, env=environment, timeout=DEADLINE_S) == b"2\n4\n"


def the_official_client_goes_on_reading_a_stream(setup):
    address = queue_address(setup.declare("events", {"x-queue-type": "stream"}))
    writing, reading = [
        setup.enter(closing(Environment(node.url))).connection() for node in setup.others
    ]
    writing.dial()
    reading.dial()
    publisher = writing.publisher(address)
    options = StreamConsumerOptions(0, StreamFilterOptions(sql="n % 2 = 1"))
    reader = OfficialReader(reading, address, options)

    def publish_and_read(*numbers):
        for n in numbers:
            delivery = publisher.publish(Message(body=b"event", application_properties={"n": n}))
            assert delivery.remote_state == OutcomeState.ACCEPTED
        (event,) = reader.take(1)
        return event.application_properties["n"], event.annotations["x-stream-offset"]

    assert publish_and_read(0, 1) == (1, 1)
    yield
    assert publish_and_read(2, 3) == (3, 3)


SCENARIOS = [
    a_selector_holds_on_both_other_nodes,
    a_drain_with_a_selector_is_exact_on_both_other_nodes,
    rhea_selects_what_was_published_under_both_leaders,
    the_official_client_goes_on_reading_a_stream,
]


@pytest.fixture(scope="module")
def after_failover(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("amqp10")) as cluster, ExitStack() as stack:
        leader, *others = cluster.nodes
        with leader.connect() as founder:
            channel = founder.channel()

            def declare(name, arguments):
                return channel.queue_declare(name, durable=True, arguments=arguments).method.queue

            setup = SimpleNamespace(others=others, declare=declare, enter=stack.enter_context)
            running = {function: function(setup) for function in SCENARIOS}
            for scenario in running.values():
                next(scenario)
        wait_until_in_sync(cluster)
        assert {group.leader for group in groups(cluster).values()} == {leader.name}
        leader.kill()
        yield running


@pytest.mark.parametrize("function", SCENARIOS, ids=lambda function: function.__name__)
def test_a_client_outlives_the_leader(after_failover, function):
    assert next(after_failover[function], "ended") == "ended"
