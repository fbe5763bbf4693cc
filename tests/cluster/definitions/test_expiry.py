"""`x-expires` of a queue whose node has been out of reach."""

import pytest

from tests.cluster.clients import api_of, durable
from tests.cluster.harness import Cluster
from tests.support.messaging import drain, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def test_a_thawed_node_does_not_expire_a_queue_that_nobody_could_reach(tmp_path, on):
    with Cluster(tmp_path, size=2, lease=5) as cluster:
        owner, other = cluster.nodes
        channel = on(owner)
        queue = durable(channel, {"x-expires": 3000})
        publish(channel, queue, b"kept", delivery_mode=2)
        owner.freeze()
        wait_until(lambda: owner.name not in cluster.live())
        owner.thaw()

        assert drain(on.when_reached(other, queue), queue) == [b"kept"]
        wait_until(lambda: not api_of(other).names("queues"))
