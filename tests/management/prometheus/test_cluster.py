"""The metrics of queues in a cluster: with remote clients, a new leader, and a lost disk."""

import shutil

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.management.prometheus.reading import get, per_object, totals, values
from tests.support.messaging import Inbox
from tests.support.promtool import assert_alerts
from tests.support.running import store
from tests.support.waiting import wait_until

AGE = "leveret_queue_oldest_message_age_seconds"
QUORUM = {"x-queue-type": "quorum"}


def test_queues_through_a_failover_and_the_loss_of_a_disk(tmp_path):
    with Cluster(tmp_path, lease=3, metrics_port=0, password_hashing="sha256") as cluster:
        n1, n2, n3 = cluster.nodes
        api = Api.of(n2)
        api.put("queues/%2F/plain", durable=True, node="n1")
        api.put("queues/%2F/quorum", durable=True, node="n1", arguments=QUORUM)
        wait_until(lambda: len(api.get("queues/%2F/quorum")["in_sync"]) == 3)
        wait_until(lambda: not any(values(totals(n1), "leveret_condition")))
        assert_alerts([totals(n1)], [])

        with n2.connect() as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            store(channel, "quorum", b"old", timestamp=1000)
            transactional = connection.channel()
            transactional.tx_select()
            store(transactional, "plain", b"taken", b"waits")
            transactional.tx_commit()
            channel.basic_qos(prefetch_count=1)
            Inbox(channel, "plain").wait_for(1)
            wait_until(lambda: 0 <= api.get("queues/%2F/plain")["consumer_utilisation"] < 0.9)
        scrape = per_object(api)
        for part, expected in (("count", [0, 3, 0]), ("sum", [0, 13, 0])):
            name = f"rabbitmq_message_size_bytes_{part}"
            assert [values(scrape, name, node=node.name)[0] for node in (n1, n2, n3)] == expected
        assert values(scrape, "rabbitmq_queue_info", queue="quorum", membership="follower") == [
            1,
            1,
        ]
        assert values(totals(n1), "rabbitmq_queue_messages") == [3]
        (age,) = values(scrape, AGE, queue="quorum")

        n1.kill()
        wait_until(lambda: values(per_object(api), "leveret_queue_state", state="running") == [1])
        wait_until(lambda: values(per_object(api), "leveret_queue_state", state="down") == [1])
        scrape = per_object(api)
        assert values(scrape, AGE, queue="quorum")[0] > age
        assert values(scrape, "rabbitmq_queue_head_message_timestamp", queue="quorum") == [1000]
        assert values(scrape, "rabbitmq_queue_messages", queue="plain") == []
        assert values(scrape, "leveret_queue_finding", queue="plain", code="home_down") == [1]
        assert values(totals(n3), "rabbitmq_unreachable_cluster_peers_count") == [1]

        shutil.rmtree(n1.data_dir)
        n1.start()
        lost = {"queue": "plain", "code": "disk_replaced"}
        wait_until(lambda: values(per_object(api), "leveret_queue_finding", **lost) == [1])
        scrape = per_object(api)
        assert values(scrape, "leveret_queue_state", queue="plain", state="down") == [1]
        for name in ("rabbitmq_queue_messages", "rabbitmq_queue_messages_ready", AGE):
            assert values(scrape, name, queue="plain") == []

        assert get(n1, "/readyz") == (200, "ok\n")
        n3.kill()
        n2.kill()
        cluster.etcd.stop()
        wait_until(lambda: get(n1, "/readyz")[0] == 503)
        assert get(n1, "/livez") == (200, "ok\n")
