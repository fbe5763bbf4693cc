"""A firewall that resets connections makes a running node look killed. Nothing may be misrouted."""

from contextlib import closing

import pytest
from pika import spec

from tests.cluster.firewall import Firewall
from tests.cluster.harness import Cluster
from tests.support.messaging import drain, get, publish
from tests.support.waiting import wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.leveret_only

LEASE = 30  # No test waits for a lease to expire.


def behind_firewall(folder, size):
    cluster = Cluster(folder, size=0, lease=LEASE)
    cluster.network = Firewall()
    for _ in range(size):
        cluster.add()
    return cluster


def confirming(on, node):
    wire = on.resources.enter_context(closing(Wire(node.url)))
    wire.handshake().open_channel().call(1, spec.Confirm.Select())
    return wire


def is_unanswered(wire):
    """Return whether a publish is held. A routed one would be confirmed before these opens."""
    opened = [wire.call(number, spec.Channel.Open()) for number in (2, 3)]
    return all(isinstance(method, spec.Channel.OpenOk) for method in opened)


@pytest.mark.parametrize(
    ("size", "notices"), [(2, True), (2, False), (3, True)], ids=["one", "unaware", "a majority"]
)
def test_nodes_that_look_killed_confirm_nothing_by_old_bindings(tmp_path, on, size, notices):
    with behind_firewall(tmp_path, size) as cluster:
        n1, *cut_off = cluster.nodes
        outside, inside = on(n1), on(cut_off[0])
        inside.queue_declare("old", durable=True)
        inside.queue_bind("old", "amq.fanout")
        to_fanout, to_new_queue = confirming(on, cut_off[0]), confirming(on, cut_off[0])

        cluster.cut(cut_off, [n1, cluster.etcd])
        pairs = [("n1", node.name) for node in cut_off]
        cluster.network.reject(pairs + [pair[::-1] for pair in pairs if notices])
        wait_until(lambda: cluster.live() == ["n1"])
        outside.queue_declare("new", durable=True)
        outside.queue_bind("new", "amq.fanout")
        to_fanout.publish("", b"to both", exchange="amq.fanout")
        to_new_queue.publish("new", b"by name")
        assert is_unanswered(to_fanout)
        assert is_unanswered(to_new_queue)

        cluster.heal()
        # The node pauses once etcd answers, since its lease was revoked. A link may be back sooner.
        answers = {b"to both": to_fanout.read_method(), b"by name": to_new_queue.read_method()}
        confirmed = {body for body, answer in answers.items() if isinstance(answer, spec.Basic.Ack)}
        assert confirmed <= set(drain(outside, "new"))
        cut_off[0].wait_for_log("taken it for dead")
        wait_until(lambda: len(cluster.live()) == size)
        resumed = on.when_reached(cut_off[0], "old")
        assert confirmed & {b"to both"} <= set(drain(resumed, "old")) <= {b"to both"}


def test_a_node_that_looks_killed_holds_its_dead_letters(tmp_path, on):
    with behind_firewall(tmp_path, 2) as cluster:
        n1, n2 = cluster.nodes
        outside, inside = on(n1), on(n2)
        inside.queue_declare("q", durable=True, arguments={"x-dead-letter-exchange": "amq.fanout"})
        inside.queue_declare("old", durable=True)
        inside.queue_bind("old", "amq.fanout")
        publish(inside, "q", b"letter")
        delivery = get(inside, "q")

        cluster.cut([n2], [n1, cluster.etcd])
        cluster.network.reject([("n1", "n2")])
        outside.queue_declare("new", durable=True)
        outside.queue_bind("new", "amq.fanout")
        inside.basic_reject(delivery.tag, requeue=False)
        assert drain(inside, "old") == []

        cluster.heal()
        n2.wait_for_log("taken it for dead")
        wait_until(lambda: cluster.live() == ["n1", "n2"])
        assert get(on.when_reached(n2, "old"), "old").body == b"letter"
        assert get(outside, "new").body == b"letter"


def test_a_killed_node_holds_up_no_change_for_its_lease(tmp_path, on):
    with Cluster(tmp_path, size=2, lease=3600) as cluster:
        n1, n2 = cluster.nodes
        channel = on(n1)
        n2.kill()
        channel.queue_declare("q", durable=True)
        channel.queue_bind("q", "amq.fanout")
        publish(channel, "", b"routed", exchange="amq.fanout")
        assert drain(channel, "q") == [b"routed"]
