import pytest
from playwright.sync_api import expect

from tests.cluster.harness import Cluster
from tests.management.client import Api

pytestmark = pytest.mark.leveret_only


def test_a_queue_is_placed_on_a_node_and_shown_as_down_with_it(tmp_path, new_console):
    with Cluster(tmp_path, size=2) as cluster:
        console = new_console(Api.of(cluster.nodes[0]))
        console.visit("queues")
        console.click("New queue")
        console.fill({"Name": "far"})
        console.choose("Node", "n2")
        console.submit("Create queue")
        console.expect_heading("far")
        console.visit("queues")
        expect(console.rows).to_contain_text("n2")
        mirrored = {"durable": True, "arguments": {"x-ha-policy": "all"}}
        Api.of(cluster.nodes[0]).put("queues/%2F/mirrored", **mirrored)
        expect(console.rows).to_contain_text(["n2", "2 of 2 in sync"])
        cluster.nodes[1].kill()
        expect(console.rows).to_contain_text(["Down", "Unprotected"])
        console.follow("mirrored")
        console.expect_text("n1: Leader")
        console.visit()
        console.expect_text("Node n1")
        console.expect_text("Its node 'n2' is down")
        console.page.close()
