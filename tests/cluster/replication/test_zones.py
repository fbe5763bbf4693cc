"""Replicas are spread over zones, and a queue whose replicas share one says so."""

import pytest

from tests.cluster.clients import api_of, durable
from tests.cluster.harness import Cluster
from tests.support.messaging import drain, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


def test_replicas_move_to_a_new_zone_and_outlast_the_loss_of_another(tmp_path, on):
    cluster = Cluster(tmp_path, size=0, lease=3)
    east1, east2, west = (cluster.add(zone=zone) for zone in ("east", "east", "west"))
    with cluster:
        api, channel = api_of(west), on(east1)

        def members_and_zone_findings(name):
            queue = api.get(f"queues/%2F/{name}")
            found = [each for each in queue["diagnosis"] if "zone" in each["code"]]
            return queue["in_sync"], [(each["code"], each["severity"]) for each in found]

        earlier = durable(channel, {"x-queue-type": "quorum"})
        mirrored = durable(channel, {"x-ha-policy": "all"})
        publish(channel, earlier, b"kept")
        first_three = ["n1", "n2", "n3"]
        assert members_and_zone_findings(earlier) == (first_three, [("depends_on_zone", "warning")])
        assert members_and_zone_findings(mirrored) == (first_three, [("shared_zone", "info")])

        cluster.add(zone="north").start()
        wait_until(lambda: members_and_zone_findings(earlier) == (["n1", "n3", "n4"], []))
        later = [durable(channel, {"x-queue-type": "quorum"}) for _ in range(6)]
        assert {frozenset(cluster.groups()[name].nodes) for name in later} == {
            frozenset(["n1", "n3", "n4"])
        }

        east1.kill()
        east2.kill()
        assert drain(on.when_reached(west, earlier), earlier) == [b"kept"]
