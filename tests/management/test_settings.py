import pytest
from pika.exceptions import ConnectionClosedByBroker

from tests.management.client import escaped
from tests.support.messaging import wait_on


def test_a_vhost_admits_its_creator_and_keeps_what_a_put_leaves_out(api, vhost):
    assert api.get(f"permissions/{vhost}/guest")["configure"] == ".*"
    assert api.put(f"vhosts/{vhost}", description="d", tags="a, b") == 204
    api.put(f"vhost-limits/{vhost}/max-queues", value=0)
    api.put(f"vhosts/{vhost}", default_queue_type="quorum")
    metadata = {"description": "d", "tags": ["a", "b"], "default_queue_type": "quorum"}
    assert api.get(f"vhosts/{vhost}")["metadata"] == metadata
    assert api.get(f"vhost-limits/{vhost}") == [{"vhost": vhost, "value": {"max-queues": 0}}]
    assert api.status("PUT", f"queues/{vhost}/q") == 400
    api.delete(f"vhost-limits/{vhost}/max-queues")
    assert api.get(f"vhost-limits/{vhost}") == []


def test_a_user_is_changed_and_deleted(api, new_user):
    user = new_user(["management", "custom"])
    name = user.credentials[0]
    assert user.get("whoami") == {"name": name, "tags": ["management", "custom"]}
    assert name in api.names("users/without-permissions")
    api.put(f"user-limits/{name}/max-connections", value=3)
    assert api.put(f"users/{name}", password="other", tags="monitoring") == 204
    assert api.get(f"users/{name}")["limits"] == {"max-connections": 3}
    assert api.as_user(name, "other").get("whoami")["tags"] == ["monitoring"]
    assert user.status("GET", "whoami") == 401
    assert api.status("POST", "users/bulk-delete", {"users": [name, "absent"]}) == 400
    api.post("users/bulk-delete", users=[name, name])
    assert api.status("GET", f"users/{name}") == 404


def test_topic_permissions_bind_a_publish(api, vhost, new_user):
    user = new_user("management", vhost)
    path = f"topic-permissions/{vhost}/{user.credentials[0]}"
    assert api.put(path, exchange="amq.topic", write="^mine", read="") == 201
    message = {"routing_key": "theirs", "payload": ""}
    assert user.status("POST", f"exchanges/{vhost}/amq.topic/publish", message) == 401
    assert api.status("DELETE", f"{path}/other") == 404
    api.delete(path)
    assert user.status("POST", f"exchanges/{vhost}/amq.topic/publish", message) == 200


def test_a_policymaker_cannot_lift_what_restrains_them(api, vhost, new_user):
    user = new_user("policymaker", vhost)
    api.put(f"parameters/vhost-limits/{vhost}/limits", value={"max-queues": 1})
    operator_policy = {"value": {"pattern": "", "definition": {"expires": 1}}}
    assert user.status("PUT", f"parameters/operator_policy/{vhost}/o", operator_policy) == 401
    assert user.status("DELETE", f"parameters/vhost-limits/{vhost}/limits") == 401
    assert user.put(f"parameters/federation-upstream/{vhost}/up", value={"uri": "x"}) == 201
    assert user.names("parameters") == ["limits", "up"]
    user.delete(f"parameters/federation-upstream/{vhost}/up")


def test_the_cluster_name_is_a_global_parameter(api):
    api.put("cluster-name", name="warren")
    assert api.get("global-parameters/cluster_name")["value"] == "warren"
    assert api.get("overview")["cluster_name"] == "warren"
    api.delete("global-parameters/cluster_name")
    assert api.get("cluster-name")["name"] == api.get("overview")["node"]


def test_connections_channels_and_consumers(api, vhost, open_channel):
    channel = open_channel(client_properties={"connection_name": "worker"})
    channel.queue_declare("q", arguments={"x-single-active-consumer": True})
    channel.basic_qos(prefetch_count=2)
    for tag in ("first", "second"):
        channel.basic_consume("q", print, consumer_tag=tag)
    for _ in range(3):
        channel.basic_publish("", "q", b"12345")
    (connection,) = api.get(f"vhosts/{vhost}/connections")
    assert (connection["user_provided_name"], connection["channels"]) == ("worker", 1)
    assert connection["recv_oct"] > 0
    shown = api.get(f"channels/{escaped(connection['name'] + ' (1)')}")
    assert (shown["confirm"], shown["messages_unacknowledged"]) == (True, 2)
    assert shown["message_stats"]["confirm"] == 3
    states = [(each["consumer_tag"], each["active"]) for each in api.get(f"consumers/{vhost}")]
    assert states == [("first", True), ("second", False)]
    queue = api.get(f"queues/{vhost}/q")
    assert (queue["messages"], queue["messages_ready"], queue["message_bytes"]) == (3, 1, 15)
    assert queue["single_active_consumer_tag"] == "first"


def test_an_open_transaction_is_counted(api, vhost, open_channel):
    channel = open_channel().connection.channel()
    channel.tx_select()
    channel.basic_publish("", "q", b"")
    channel.queue_declare("q")
    shown = api.get(f"vhosts/{vhost}/channels")[1]
    assert (shown["transactional"], shown["messages_uncommitted"]) == (True, 1)


def test_who_sees_and_closes_a_connection(api, vhost, new_user, open_channel):
    owner, other = new_user("management", vhost), new_user("management", vhost)
    monitor, channel = new_user("monitoring"), open_channel(owner)
    (name,) = owner.names("connections")
    assert (other.names("connections"), other.names("channels")) == ([], [])
    assert other.get("overview")["object_totals"]["connections"] == 0
    assert name in monitor.names("connections")
    assert vhost in monitor.names("vhosts")
    assert monitor.status("DELETE", f"connections/{escaped(name)}") == 401
    assert owner.status("DELETE", f"connections/{escaped(name)}", None, {"X-Reason": "tea"}) == 204
    assert owner.names("connections") == []
    with pytest.raises(ConnectionClosedByBroker, match="CONNECTION_FORCED - tea"):
        wait_on(channel, lambda: False)


def test_logins_are_counted_until_reset(api):
    path = f"auth/attempts/{api.get('overview')['node']}"
    api.delete(path)
    assert {each["protocol"]: each["auth_attempts"] for each in api.get(path)}["http"] == 1
