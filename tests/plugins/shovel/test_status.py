"""What a shovel's status and its dry runs say."""

import pytest

from tests.management.impact.dry_runs import dry_run, notes, totals
from tests.plugins.shovel.sides import value
from tests.support.waiting import wait_until


def policymaker(side):
    side.api.put(f"users/{side.vhost}", password="secret", tags="policymaker")
    rights = dict.fromkeys(("configure", "write", "read"), ".*")
    side.api.put(f"permissions/{side.vhost}/{side.vhost}", **rights)
    return side.api.as_user(side.vhost)


def test_a_mistyped_source_is_named_before_and_after(near, far):
    body = {"value": value(near.inside, far.uri, src_queue="qq")}
    shown = dry_run(near.api, "PUT", f"parameters/shovel/{near.vhost}/s", body)
    assert notes(shown["notes"]) == [("shovel_creates_queue", "qq")]
    near.define(near.inside, far.uri, src_queue="qq")
    near.wait_until_running()
    assert (near.status()["health"], near.status()["declared"]) == ("running", ["qq"])


def test_a_policymaker_sees_that_a_destination_refuses_everything(near, far):
    far.channel.queue_declare("full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    near.fill([b"1"])
    near.define(near.inside, far.uri, dest_queue="full")
    near.wait_for_reason("refuses")
    (status,) = policymaker(near).get("shovels")
    assert (status["state"], status["health"]) == ("running", "held_up")


def test_deleting_says_where_the_messages_stay(near, relay):
    relay.cut()
    near.define(near.inside, relay.uri, src_exchange="amq.fanout")
    own = wait_until(lambda: near.api.get(f"exchanges/{near.vhost}/amq.fanout/bindings/source"))
    own = own[0]["destination"]
    near.channel.basic_publish("amq.fanout", "", b"1")
    shown = dry_run(near.api, "DELETE", f"parameters/shovel/{near.vhost}/s")
    assert totals(shown) == {"shovels": 1}
    expected = [("shovel_stops_collecting", "amq.fanout"), ("shovel_queue_kept", own, 1)]
    assert notes(shown["notes"]) == expected
    near.api.delete(f"parameters/shovel/{near.vhost}/s")
    wait_until(lambda: not near.api.get(f"exchanges/{near.vhost}/amq.fanout/bindings/source"))
    near.wait_for_counts(1, queue=own)


def test_deleting_its_source_names_the_shovel(near, far):
    near.define(near.inside, far.uri)
    shown = dry_run(near.api, "DELETE", f"queues/{near.vhost}/q")
    assert notes(shown["notes"]) == [("shovel_affected", "s", "q")]


def test_a_policymaker_edits_their_shovel_without_its_password(near, far):
    far.api.put(f"users/{far.vhost}", password="hidden", tags="")
    user, path = policymaker(near), f"parameters/shovel/{near.vhost}/s"
    uri = far.uri.replace("guest:guest", f"{far.vhost}:hidden")
    user.put(path, value=value(near.inside, uri))
    shown = user.get(path)["value"]
    user.put(path, value=shown | {"dest-queue": "other"})
    assert near.api.get(path)["value"] == value(near.inside, uri, dest_queue="other")
    moved = shown | {"dest-uri": shown["dest-uri"] + "-2"}
    assert user.send("PUT", path, {"value": moved}).json["code"] == "masked_password"
    near.api.put(path, value=value(near.inside, uri))  # Now it is an administrator's.
    assert user.send("PUT", path, {"value": shown}).json["code"] == "masked_password"


@pytest.mark.parametrize(
    ("keys", "code", "field"),
    [
        ({"src_uri": "http://x"}, "invalid_uri", "value.src-uri"),
        ({"src_uri": "amqp:///absent"}, "not_found", "value.src-uri"),
        ({"src_prefetch_count": -1}, "too_small", "value.src-prefetch-count"),
        ({"src_quue": "q"}, "unknown_key", "value.src-quue"),
        ({}, "shovel_loop", "value"),
    ],
)
def test_a_refusal_names_its_key(near, keys, code, field):
    body = {"value": value(near.inside, near.inside, **keys)}
    refused = near.api.send("PUT", f"parameters/shovel/{near.vhost}/s", body).json
    assert (refused["code"], refused["field"]) == (code, field)


def test_one_shovel_comes_with_its_parameter_but_no_password(near, far):
    near.define(near.inside, far.uri)
    masked = value(near.inside, far.uri.replace(":guest@", ":********@"))
    assert near.status()["value"] == masked
    assert policymaker(near).get(f"shovels/vhost/{near.vhost}/s")["value"] == masked


def test_an_internal_shovel_is_deleted_only_as_a_parameter(near, far):
    near.define(near.inside, far.uri, internal=True)
    assert near.api.status("DELETE", f"shovels/vhost/{near.vhost}/s") == 400
    near.api.delete(f"parameters/shovel/{near.vhost}/s")
