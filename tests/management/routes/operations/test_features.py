"""Feature flags, and which deprecated features are in use."""

import pytest


@pytest.fixture
def used(new_user, vhost):
    """Return a function that lists the features in use in `vhost` alone."""
    user = new_user("management", vhost)
    return lambda: user.names("deprecated-features/used")


def test_every_flag_is_enabled_and_can_be_enabled_again(api, new_user):
    flags = new_user("management").get("feature-flags")
    assert {flag["state"] for flag in flags} == {"enabled"}
    for name in [*(flag["name"] for flag in flags), "khepri_db", "rabbitmq_4.3.0"]:
        assert api.put(f"feature-flags/{name}/enable") == 204
    assert "stream_filtering" in [flag["name"] for flag in flags]
    assert api.status("PUT", "feature-flags/absent/enable") == 400


def test_a_transient_queue_counts_unless_it_is_exclusive(api, open_channel, used):
    channel = open_channel()
    channel.queue_declare("own", exclusive=True)
    channel.queue_declare("kept", durable=True)
    assert used() == []
    channel.queue_declare("shared")
    assert used() == ["transient_nonexcl_queues"]
    assert set(used()) < set(api.names("deprecated-features"))
    channel.queue_delete("shared")
    assert used() == []


def test_a_global_prefetch_counts_while_its_channel_is_open(open_channel, used):
    channel = open_channel()
    channel.basic_qos(prefetch_count=5)
    assert used() == []
    channel.basic_qos(prefetch_count=5, global_qos=True)
    assert used() == ["global_qos"]
    channel.close()
    assert used() == []


def test_policies_and_arguments_count(api, vhost, used):
    api.put(f"queues/{vhost}/q", durable=True, arguments={"x-queue-master-locator": "random"})
    api.put(f"policies/{vhost}/ha", pattern="^ha", definition={"ha-mode": "all"})
    assert used() == ["classic_queue_mirroring", "queue_master_locator"]
