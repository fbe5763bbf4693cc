"""Quorum and mirrored queues on three real nodes."""

import pytest

from tests.cluster.harness import Cluster

pytestmark = pytest.mark.leveret_only
QUORUM = {"x-queue-type": "quorum"}


def test_confirmed_messages_outlive_their_leader(tmp_path):
    with Cluster(tmp_path) as cluster, cluster.nodes[1].connect() as connection:
        with cluster.nodes[0].connect() as first:
            first.channel().queue_declare("q", durable=True, arguments=QUORUM)
        channel = connection.channel()
        channel.confirm_delivery()
        for number in range(20):
            if number == 10:
                cluster.nodes[0].kill()
            channel.basic_publish("", "q", b"%d" % number)
        bodies = [channel.basic_get("q", auto_ack=True)[2] for _ in range(20)]
        assert bodies == [b"%d" % number for number in range(20)]
