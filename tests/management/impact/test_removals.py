"""A dry run says what a deletion would remove, and the deletion is refused if that has grown."""

import pytest

from tests.management.client import escaped
from tests.management.impact.dry_runs import (
    DELAYING,
    HOUR_MS,
    confirm,
    dry_run,
    fill,
    length,
    notes,
    removed,
    totals,
)


@pytest.mark.parametrize("path", ["queues/{}/q/contents", "queues/{}/q", "vhosts/{}"])
def test_messages_that_arrive_after_the_dry_run_are_not_lost(api, vhost, path):
    path = path.format(vhost)
    fill(api, vhost, "q", 0)
    shown = dry_run(api, "DELETE", path)
    assert (shown["totals"]["messages"], shown["losses"]) == (0, [])
    fill(api, vhost, "q", 4)
    refused = confirm(api, shown, "DELETE", path)
    assert (refused.status, refused.json["code"], length(api, vhost, "q")) == (409, "grown", 4)
    assert refused.json["impact"]["totals"]["messages"] == 4
    api.take(vhost, "q", 1)
    assert confirm(api, refused.json["impact"], "DELETE", path).json["totals"]["messages"] == 3
    assert api.send("GET", f"queues/{vhost}/q").json.get("messages", 0) == 0


@pytest.mark.parametrize("bound", ["message:1", "messages", "messages:-1"])
def test_a_mistyped_bound_removes_nothing(api, vhost, bound):
    fill(api, vhost, "q", 1)
    assert api.status("DELETE", f"queues/{vhost}/q?at_most={bound}") == 400
    assert length(api, vhost, "q") == 1


def test_a_purge_spares_what_consumers_hold_and_a_deletion_does_not(api, vhost, open_channel):
    fill(api, vhost, "q", 3)
    fill(api, vhost, "q", 2, {"x-deliver-after": HOUR_MS})
    channel = open_channel()
    channel.basic_qos(prefetch_count=1)
    next(channel.consume("q"))
    assert totals(dry_run(api, "DELETE", f"queues/{vhost}/q/contents")) == {"messages": 4}
    deletion = dry_run(api, "DELETE", f"queues/{vhost}/q")
    assert totals(deletion) == {"messages": 5, "queues": 1, "consumers": 1}
    assert [(loss["unacknowledged"], loss["delayed"]) for loss in deletion["losses"]] == [(1, 2)]


@pytest.mark.parametrize(
    ("path", "is_delaying", "expected", "along"),
    [
        ("exchanges/{}/end", False, {"exchanges": 3, "bindings": 3}, ["first", "second"]),
        ("exchanges/{}/end", True, {"exchanges": 2, "bindings": 3}, ["second"]),
        (
            "bindings/{}/e/second/e/end/k",
            False,
            {"exchanges": 2, "bindings": 2},
            ["first", "second"],
        ),
    ],
)
def test_auto_delete_exchanges_go_along(api, vhost, path, is_delaying, expected, along):
    api.put(f"exchanges/{vhost}/first", auto_delete=True, **DELAYING)
    api.put(f"exchanges/{vhost}/second", auto_delete=True)
    api.put(f"exchanges/{vhost}/end")
    fill(api, vhost, "q", 0)
    for ends in ("first/e/second", "second/e/end", "end/q/q"):
        api.post(f"bindings/{vhost}/e/{ends}", routing_key="k")
    api.publish(vhost, "k", exchange="first", headers={"x-delay": HOUR_MS * is_delaying})
    before = len(api.get(f"exchanges/{vhost}")), len(api.get(f"bindings/{vhost}"))
    shown = dry_run(api, "DELETE", path.format(vhost))
    assert totals(shown) == expected
    assert removed(shown) == [("exchange", name) for name in along]
    assert confirm(api, shown, "DELETE", path.format(vhost)).status == 200
    after = len(api.get(f"exchanges/{vhost}")), len(api.get(f"bindings/{vhost}"))
    assert (before[0] - after[0], before[1] - after[1]) == tuple(expected.values())


@pytest.mark.parametrize(
    ("path", "losers"),
    [
        ("exchanges/{}/dlx", ["front", "a", "b", "c"]),
        ("queues/{}/a.dead", ["a"]),
        ("bindings/{}/e/dlx/q/b.dead/b", ["b"]),
        ("queues/{}/c.dead", []),
        ("queues/{}/d.dead", ["d"]),
    ],
)
def test_routes_that_would_break_are_named(api, vhost, path, losers):
    api.put(f"exchanges/{vhost}/dlx")
    api.put(f"exchanges/{vhost}/front", arguments={"alternate-exchange": "dlx"})
    to_dlx, key = {"x-dead-letter-exchange": "dlx"}, "x-dead-letter-routing-key"
    by_name = {"x-dead-letter-exchange": "", key: "d.dead"}
    for name, arguments in {
        "a": to_dlx | {key: "a"},
        "b": to_dlx,
        "c": to_dlx,
        "d": by_name,
    }.items():
        api.put(f"queues/{vhost}/{name}", arguments=arguments)
        api.put(f"queues/{vhost}/{name}.dead")
    for queue, routing_key in [("a", "a"), ("b", "b"), ("c", "c"), ("a", "c")]:
        api.post(f"bindings/{vhost}/e/dlx/q/{queue}.dead", routing_key=routing_key)
    shown = dry_run(api, "DELETE", path.format(vhost))
    assert [note[1] for note in notes(shown["notes"])] == losers
    assert shown["totals"]["routes"] == len(losers)


def test_cancelling_counts_every_message_with_that_id(api, vhost):
    fill(api, vhost, "q", 0)
    path = f"queues/{vhost}/q/delayed/twin"

    def delay(*ids):
        for message_id in ids:
            api.publish(vhost, "q", message_id=message_id, headers={"x-deliver-after": HOUR_MS})

    delay("twin", "other", "twin")
    shown = dry_run(api, "DELETE", path)
    assert totals(shown) == {"messages": 2}
    delay("twin")
    refused = confirm(api, shown, "DELETE", path)
    assert (refused.status, len(api.get(f"queues/{vhost}/q/delayed"))) == (409, 4)
    assert totals(confirm(api, refused.json["impact"], "DELETE", path).json) == {"messages": 3}
    assert len(api.get(f"queues/{vhost}/q/delayed")) == 1


@pytest.mark.parametrize(
    ("path", "queues"),
    [
        ("users/{user}", ["alone", "private"]),
        ("connections/{connection}", ["alone", "private"]),
        ("permissions/{vhost}/{user}", ["alone"]),
    ],
)
def test_queues_go_along_with_their_clients(api, vhost, new_user, open_channel, path, queues):
    user = new_user("", vhost)
    theirs, other = open_channel(user), open_channel()
    theirs.queue_declare("private", exclusive=True)
    api.publish(vhost, "private")
    for name in ("alone", "shared"):
        theirs.queue_declare(name, auto_delete=True)
        theirs.basic_consume(name, print)
    other.basic_consume("shared", print)
    (connection,) = api.names(f"connections/username/{user.credentials[0]}")
    path = path.format(user=user.credentials[0], vhost=vhost, connection=escaped(connection))
    shown = dry_run(api, "DELETE", path)
    assert removed(shown) == [("queue", name) for name in queues]
    counted = [shown["totals"][name] for name in ("messages", "connections", "consumers")]
    assert counted == [len(queues) - 1, len(queues) - 1, 2]
    assert len(api.names(f"queues/{vhost}")) == 3


def test_a_virtual_host_takes_all_that_is_in_it(api, vhost, open_channel):
    fill(api, vhost, "q", 2)
    api.put(f"exchanges/{vhost}/later", **DELAYING)
    api.post(f"bindings/{vhost}/e/later/q/q")
    api.publish(vhost, "", exchange="later", headers={"x-delay": HOUR_MS})
    api.put(f"policies/{vhost}/p", pattern="", definition={"max-length": 9})
    open_channel()
    each = dict.fromkeys(
        ["queues", "exchanges", "bindings", "connections", "permissions", "policies"], 1
    )
    assert totals(dry_run(api, "DELETE", f"vhosts/{vhost}")) == each | {"messages": 3}


def test_a_dry_run_is_refused_for_the_conditions_that_the_deletion_is(api, vhost, open_channel):
    def codes(path):
        answers = (api.send("DELETE", prefix + path) for prefix in ("dry-run/", ""))
        return [(answer.status, answer.json["code"]) for answer in answers]

    fill(api, vhost, "full", 1)
    fill(api, vhost, "used", 0)
    open_channel().basic_consume("used", print)
    api.put(f"exchanges/{vhost}/e")
    api.post(f"bindings/{vhost}/e/e/q/used")
    assert codes(f"queues/{vhost}/full?if-empty=true") == [(400, "not_empty")] * 2
    assert codes(f"queues/{vhost}/used?if-unused=true") == [(400, "in_use")] * 2
    assert codes(f"exchanges/{vhost}/e?if-unused=true") == [(400, "in_use")] * 2
    assert dry_run(api, "DELETE", f"queues/{vhost}/full?if-unused=true")["totals"]["messages"] == 1
