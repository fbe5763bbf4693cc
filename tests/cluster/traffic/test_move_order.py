"""The order of dead letters that a queue on another node refuses."""

import pytest

from tests.cluster.clients import dead_letters_to, durable
from tests.cluster.harness import Cluster
from tests.support.messaging import QUORUM, drain
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-message-ttl": 0}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), size=2) as cluster:
        yield cluster.nodes


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
def test_a_small_letter_does_not_overtake_a_large_one_that_did_not_fit(nodes, on, kind):
    channel, bodies = on(nodes[1]), [b"a" * 60, b"b" * 60, b"c"]
    target = durable(channel, kind | {"x-max-length-bytes": 100, "x-overflow": "reject-publish"})
    source = durable(on(nodes[0]), AT_LEAST_ONCE | dead_letters_to(target))
    on.wire(nodes[0]).publish_burst(source, bodies)
    received = []
    wait_until(lambda: received.extend(drain(channel, target)) or len(received) >= 3)
    assert received == bodies
