"""Any node shows and changes a stream, even one that has no copy of it."""

import pytest

from tests.broker.stream.reading import SINGLE_ACTIVE, STREAM, Reader
from tests.cli.commands import Ctl
from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.management.prometheus.reading import per_object, values
from tests.support.messaging import numbered, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

PATH = "queues/%2F/log"


def test_a_stream_is_operated_through_a_node_without_a_copy(tmp_path):
    with (
        Cluster(tmp_path, size=2, lease=30, password_hashing="sha256") as cluster,
        cluster.nodes[0].connect() as at_leader,
        cluster.nodes[1].connect() as elsewhere,
    ):
        leader, other = cluster.nodes
        api, ctl = Api.of(other), Ctl("--data-dir", other.data_dir)
        channel = at_leader.channel()
        channel.confirm_delivery()
        channel.queue_declare("log", durable=True, arguments=STREAM | {"x-initial-cluster-size": 1})
        publish(channel, "log", *numbered(4))
        active = Reader(at_leader.channel(), "log", "first", SINGLE_ACTIVE, prefetch=4)
        active.wait_for(4)
        Reader(elsewhere.channel(), "log", "first", SINGLE_ACTIVE)
        slow = {"x-stream-consumer-name": "slow"}
        Reader(elsewhere.channel(), "log", "first", slow, prefetch=1).wait_for(1)
        publish(channel, "log", *numbered(6))
        active.ack(0, 1, 2)

        def lags():
            readers = Api.of(leader).get(f"{PATH}/readers")
            return {(each["name"], each["activity_status"]): each["lag"] for each in readers}

        group = {("billing", "single_active"): 3, ("billing", "waiting"): 7}
        wait_until(lambda: lags() == group | {("slow", "up"): 9})
        lag = values(per_object(api), "leveret_stream_reader_lag", node=other.name)
        assert sorted(lag) == [7, 9]
        wait_until(lambda: api.get("queues")[0]["readers"] == {leader.name: 1, other.name: 2})
        stalled = [found["parameters"].get("name") for found in api.get(PATH)["diagnosis"]]
        assert stalled.count("slow") == 1

        api.post(f"{PATH}/truncate", before=2)
        api.put(f"{PATH}/offsets/audit", start="first")
        assert api.get("stream/%2F/log/tracking")["offsets"] == {"audit": 1, "billing": 2}
        assert api.get(f"{PATH}/messages?start=5")[0]["stream_offset"] == 5

        ctl("grow", other.name, "all", "--streams")
        wait_until(lambda: len(api.get(PATH)["in_sync"]) == 2)
        ctl("restart_stream", "log", "--preferred-leader-node", other.name)

        def replicas():
            copies = api.get(f"{PATH}/replicas")
            return [(each["role"], each["first_offset"], each["offset"]) for each in copies]

        wait_until(lambda: replicas() == [("replica", 2, 9), ("writer", 2, 9)])
        ctl("delete_replica", "log", leader.name)
        wait_until(lambda: replicas() == [("writer", 2, 9)])
