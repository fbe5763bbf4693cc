"""A queue's history on a real cluster: consumers of other nodes, a catch-up, a failover, a move."""

import pytest

from tests.cluster.clients import api_of, durable
from tests.cluster.harness import Cluster
from tests.support.messaging import QUORUM, Inbox, drain, get, numbered, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

HISTORY = {"x-history": "1h"}
LARGE = bytes(range(256)) * 5000  # It is kept in a file.


def found(node, queue, state):
    return api_of(node).get(f"find/%2F?queue={queue}&state={state}&truncate=10")["matches"]


def replay(node, queue, **body):
    return api_of(node).post(f"queues/%2F/{queue}/replay", where={}, **body)


def test_a_history_follows_its_queue_from_node_to_node(tmp_path, on):
    with Cluster(tmp_path, lease=3) as cluster:
        first, second, third = cluster.nodes
        queue, classic = durable(on(first), QUORUM | HISTORY), durable(on(first), HISTORY)
        bodies = [*numbered(3), LARGE]
        for name in (queue, classic):
            publish(on(first), name, *bodies)
        third.stop()

        channel = on(second)
        held = get(channel, queue)
        who = {"consumer_tag": "", "user": "guest", "node": second.name}
        assert found(first, queue, "unacked")[0]["holder"].items() > who.items()
        channel.basic_ack(held.tag)
        inbox = Inbox(channel, queue, auto_ack=True)
        inbox.wait_for(3)
        inbox.cancel()
        wait_until(lambda: len(found(second, queue, "acked")) == 4)
        acked = found(second, queue, "acked")
        assert [each["consumer"]["consumer_tag"] for each in acked] == ["", *[inbox.tag] * 3]
        assert {(each["consumer"]["node"], each["delivery_count"]) for each in acked} == {
            (second.name, 1)
        }

        third.start()
        wait_until(lambda: len(cluster.groups()[queue].in_sync) == 3)
        on(second).queue_purge(classic)
        api_of(first).post(f"queues/%2F/{classic}/relocate", node=third.name)
        wait_until(lambda: {*cluster.groups()[classic].nodes} == {third.name})
        first.kill()
        wait_until(lambda: cluster.groups()[queue].leader in (second.name, third.name))

        target = durable(on(second), {"x-max-length": 6})
        assert replay(second, classic, destination=target) == {"replayed": 4}
        publish(on(second), queue, b"proves that it has a leader")
        stopped = replay(third, queue, destination=target)
        assert (stopped["replayed"], stopped["remaining"]) == (2, 2)
        assert drain(on(second), target) == [*bodies, *bodies[:2]]
        assert replay(third, queue, destination=target, skip=2) == {"replayed": 2}
        assert drain(on(second), target) == bodies[2:]
