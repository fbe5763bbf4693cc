"""A search covers every node, and says what it could not reach."""

import json
import time
from contextlib import closing

import pytest

from tests.cluster.harness import Cluster
from tests.management.client import Api, basic
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

V = "%2F"
FIND = f"find/{V}?message_id=4711"


def move_delayed_messages_one_by_one(near, far):
    """No due time, be it odd or even, makes a queue of another node repeat its last refusal."""
    near.put(f"queues/{V}/later", durable=True)
    far.put(f"queues/{V}/small", durable=True, arguments={"x-max-length": 1})
    due_ms = 1000 * (int(time.time()) + 3600)
    for number in range(4):
        near.publish(V, "later", str(number), headers={"x-deliver-at": due_ms + number})
    request = {"destination": "small", "where": {"state": "delayed"}}
    for number in range(4):
        assert near.post(f"queues/{V}/later/move", **request)["moved"] == 1
        [match] = far.get(f"find/{V}?queue=small")["matches"]
        assert (match["payload"], match["state"]) == (str(number), "delayed")
        far.delete(f"queues/{V}/small/contents")


def test_a_search_spans_the_nodes_is_cancelled_and_reports_a_lost_one(tmp_path):
    with Cluster(tmp_path, lease=60, password_hashing="sha256") as cluster:
        first, second, third = map(Api.of, cluster.nodes)
        second.put(f"queues/{V}/a", durable=True, arguments={"x-queue-type": "quorum"})
        third.put(f"queues/{V}/b", durable=True)
        second.put(f"queues/{V}/c", durable=True, arguments={"x-queue-type": "stream"})
        for key in ("a", "a", "b", "c", "nowhere"):
            second.publish(V, key, key, message_id="4711", delivery_mode=2)
        with cluster.nodes[0].connect() as connection:
            channel = connection.channel()
            channel.basic_qos(prefetch_count=1)
            channel.basic_consume("a", print, consumer_tag="worker")
            wait_until(lambda: first.get(f"{FIND}&state=unacked")["matches"])
            matches = first.get(FIND)["matches"]
            assert [(each["queue"], each["state"]) for each in matches] == [
                ("a", "unacked"), ("a", "ready"), ("b", "ready"), ("c", "ready"),
                (None, "unroutable"),
            ]  # fmt: skip
            holder = matches[0]["holder"]
            assert (holder["consumer_tag"], holder["node"]) == ("worker", "n1")
            pages = [third.get(f"{FIND}&limit=2")]
            while pages[-1]["next"]:
                pages.append(third.get(f"{FIND}&limit=2&after={pages[-1]['next']}"))
            assert [match for page in pages for match in page["matches"]] == matches
            assert len(first.send("GET", f"find/{V}/export").body.splitlines()) == 4
            handles = [match["handle"] for match in matches[:2]]
            assert first.post(f"queues/{V}/a/move", destination="b", handles=handles)["moved"] == 1
        assert first.post(f"queues/{V}/b/remove", where={"body": "a"}) == {"removed": 1}

        move_delayed_messages_one_by_one(second, third)

        cluster.nodes[2].freeze()
        with closing(first.connect()) as waiting:
            login = {"Authorization": basic("guest", "guest")}
            waiting.request("GET", f"/api/{FIND}&id=it", headers=login)
            status = f"find/{V}/searches/it"
            wait_until(lambda: first.send("GET", f"{status}?scope=node").json.get("matched"))
            second.delete(status)
            answer = json.load(waiting.getresponse())
            assert (answer["gaps"], len(answer["matches"])) == (["the search was cancelled"], 3)
        cluster.nodes[2].kill()
        answer = first.get(FIND)
        assert (answer["complete"], answer["gaps"][0]) == (False, "node 'n3' did not answer")
        assert first.status("GET", f"find/{V}/export") == 503
