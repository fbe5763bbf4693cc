"""An administrator pauses a queue, and limits a virtual host."""

import pytest

pytestmark = pytest.mark.leveret_only


def test_a_queue_is_paused_and_resumed_and_its_virtual_host_limited(api, vhost, console):
    api.put(f"queues/{vhost}/orders", arguments={"x-delivery-rate": 0.5})
    console.visit("queues", vhost, "orders")
    console.click("Pause…")
    console.submit("Pause queue")
    console.expect_text("delivers nothing until it is resumed")
    console.click("Resume…")
    console.submit("Resume queue")
    assert api.get(f"queues/{vhost}/orders")["paused"] is False

    console.visit("vhosts", vhost)
    console.click("Set limits")
    console.fill({"Publishes a second": "100", "Stored bytes": "5000"})
    console.submit("Save limits")
    limits = {"max-publishes-per-second": 100, "max-stored-bytes": 5000}
    assert api.get(f"vhost-limits/{vhost}")[0]["value"] == limits
