"""What the console shows of a cluster, in health and with nodes down."""

import pytest
from playwright.sync_api import expect

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

QUORUM = {"x-queue-type": "quorum"}
DELAYING = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct"}}


def fill(api, name, node, count, **body):
    api.put(f"queues/%2F/{name}", durable=True, node=node, **body)
    for number in range(count):
        assert api.publish("%2F", name, str(number), delivery_mode=2)


def row(console, name):
    return console.rows.filter(has=console.page.get_by_role("link", name=name, exact=True))


def banners(console):
    return console.main.get_by_role("alert")


def test_what_is_on_a_down_node_is_shown_as_unknown(tmp_path, new_console):
    with Cluster(tmp_path, size=2, password_hashing="sha256") as cluster:
        api = Api.of(cluster.nodes[0])
        console = new_console(api)
        console.page.problems.allow("status of 503")
        console.visit("queues")
        console.click("New queue")
        console.fill({"Name": "far"})
        console.choose("Node", "n2")
        console.submit("Create queue")
        console.expect_heading("far")

        fill(api, "near", "n1", 7)
        console.visit("queues", "/", "near")
        console.click("Move…")
        console.fill({"To the queue": "far", "How many": "4"})
        console.submit("Move")
        expect(console.tile("Ready")).to_have_text("3")
        console.visit("queues", "/", "far", "messages")
        expect(console.main.locator("summary .preview")).to_have_text(["0", "1", "2", "3"])

        fill(api, "mirrored", "n1", 0, arguments={"x-ha-policy": "all"})
        Api.of(cluster.nodes[1]).put("exchanges/%2F/later", durable=True, **DELAYING)
        console.visit("queues")
        expect(console.rows).to_contain_text(["n2", "2 of 2 in sync", "n1"])
        expect(banners(console)).to_have_count(0)
        cluster.nodes[1].kill()
        expect(banners(console).first).to_contain_text("down or out of reach: n2.")
        queues_down = banners(console).filter(has_text="down with their node")
        queues_down.locator("summary").click()
        expect(queues_down.get_by_text("Bring their node back")).to_be_visible()
        expect(queues_down.get_by_role("link", name="far")).to_be_visible()
        queues_down.locator("summary").click()
        expect(console.rows).to_contain_text(["Down", "Unprotected", "No consumer"])
        expect(row(console, "far").locator(".figures")).to_have_text(["Unknown"] * 6)
        console.follow("mirrored")
        console.expect_text("n1: Leader")
        console.expect_text("n2: Down")

        console.visit("queues", "/", "far")
        expect(console.main.locator(".tiles dd")).to_have_text(["Unknown"] * 5)
        for tab in ("Messages Unknown", "Consumers Unknown"):
            console.follow(tab)
            console.expect_text("No node that is in reach can tell")
        console.visit("map")
        expect(console.main.locator(".node", has_text="far")).to_contain_text("Out of reach")
        console.main.get_by_label("Routing key").fill("far")
        console.expect_text("It would be refused by what is down: far")
        console.visit("vhosts")
        expect(console.rows).to_contain_text("≥ 3")

        console.visit()
        expect(console.tile("Ready")).to_have_text("≥ 3")
        expect(console.tile("Delayed")).to_have_text("Unknown")
        expect(console.main.get_by_role("region", name="Node n2")).to_be_in_viewport(ratio=1)
        console.expect_text("The queue's node 'n2' is down")
        console.page.close()

        api.put("users/ann", password="secret", tags="management")
        api.put("permissions/%2F/ann", configure="", write="", read="")
        console = new_console(api.as_user("ann"))
        console.visit("exchanges")
        expect(banners(console).first).to_contain_text("down or out of reach: n2.")
        cluster.nodes[1].start()
        expect(banners(console)).to_have_count(0)
        console.page.close()


def test_too_few_replicas_and_no_leader_are_reported(tmp_path, new_console):
    with Cluster(tmp_path, lease=4, password_hashing="sha256") as cluster:
        first, second, third = cluster.nodes
        api = Api.of(first)

        def wait_for(name, in_sync):
            wait_until(lambda: api.get(f"queues/%2F/{name}")["in_sync"] == in_sync)

        definition = {"ha-mode": "nodes", "ha-params": ["n2", "n3"]}
        api.put("policies/%2F/ha", pattern="^mirrored$", definition=definition)
        fill(api, "quorum", "n2", 2, arguments=QUORUM)
        fill(api, "mirrored", "n2", 1)
        wait_for("mirrored", ["n2", "n3"])
        third.stop()
        api.publish("%2F", "mirrored", "only on n2")
        wait_for("quorum", ["n1", "n2"])
        second.kill()

        console = new_console(api)
        console.page.problems.allow("status of 503")
        console.visit("queues", attention="true")
        expect(banners(console).first).to_contain_text("down or out of reach: n2, n3.")
        expect(row(console, "quorum")).to_contain_text("Too few replicas")
        expect(row(console, "mirrored")).to_contain_text("No leader")
        expect(row(console, "mirrored").locator(".figures").first).to_have_text("Unknown")
        console.follow("quorum")
        console.expect_text("it needs 2 of its 3 replicas in sync, and can reach 1")
        expect(console.tile("Ready")).not_to_have_text("0")

        third.start()
        console.visit("queues", "/", "mirrored")
        console.expect_text("n3: Behind")
        console.expect_text("Only a replica that was in sync can take over: n2")
        expect(console.tile("Ready")).to_have_text("Unknown")
        second.start()
        expect(console.tile("Ready")).to_have_text("2")
        api.post("nodes/n1/drain")
        console.expect_text("This node has been drained")
        cluster.etcd.stop()
        second.freeze()
        console.expect_text("This node is cut off from its cluster")
        console.page.close()
