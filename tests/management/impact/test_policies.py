"""A dry run says where a policy would apply, and what a change of policies would drop."""

import pytest

from tests.management.impact.dry_runs import confirm, dry_run, fill, length, notes, totals
from tests.support.waiting import wait_until


def policy(definition, pattern="^q", **more):
    return {"pattern": pattern, "definition": definition, **more}


def test_deleting_a_policy_counts_what_a_stricter_one_would_drop(api, vhost):
    api.put(f"policies/{vhost}/lax", **policy({"max-length": 100}, priority=1))
    api.put(f"policies/{vhost}/strict", **policy({"max-length": 2}))
    fill(api, vhost, "q", 7)
    path = f"policies/{vhost}/lax"
    shown = dry_run(api, "DELETE", path)
    assert totals(shown) == {"messages": 5, "policies": 1}
    assert notes(shown["notes"]) == [("policy_takes_over", "strict", 1)]
    fill(api, vhost, "q", 1)
    refused = confirm(api, shown, "DELETE", path)
    assert (refused.status, length(api, vhost, "q")) == (409, 8)
    assert confirm(api, refused.json["impact"], "DELETE", path).json["totals"]["messages"] == 6
    assert wait_until(lambda: length(api, vhost, "q") == 2)


@pytest.mark.parametrize(
    ("kind", "definition", "expected"),
    [
        ("policies", {"max-length": 2}, {"messages": 3}),
        ("operator-policies", {"max-length": 0}, {"messages": 5}),
        ("policies", {"max-length-bytes": 25}, {"messages": 3}),
        ("policies", {"max-length": 2, "overflow": "reject-publish"}, {}),
        ("policies", {"max-length": 2, "dead-letter-exchange": "absent"}, {"dead_lettered": 3}),
        (
            "policies",
            {"max-length": 2, "dead-letter-exchange": "x", "park": False},
            {"messages": 3},
        ),
        ("policies", {"message-ttl": 1}, {}),
    ],
)
def test_a_new_policy_drops_just_what_its_dry_run_said(api, vhost, kind, definition, expected):
    fill(api, vhost, "q", 5)
    fill(api, vhost, "other", 5)
    request = "PUT", f"{kind}/{vhost}/p", policy(definition)
    shown = dry_run(api, *request)
    assert (totals(shown), api.get(f"{kind}/{vhost}")) == (expected, [])
    assert confirm(api, shown, *request).status == 200
    assert wait_until(lambda: length(api, vhost, "q") == 5 - sum(expected.values()))
    discards = api.get(f"queues/{vhost}/q")["discards"]
    assert sum(discards.values()) == expected.get("messages", 0)


def test_dead_letters_that_push_others_out_count_as_lost(api, vhost):
    fill(api, vhost, "q", 5)
    fill(api, vhost, "q.dead", 0)
    definition = {"max-length": 1, "dead-letter-exchange": "", "dead-letter-routing-key": "q.dead"}
    for pattern, total in [("^q$", "dead_lettered"), ("^q", "messages")]:
        shown = dry_run(api, "PUT", f"policies/{vhost}/p", policy(definition, pattern))
        assert (totals(shown), shown["losses"][0]["estimated"]) == ({total: 4}, total == "messages")


def test_a_queue_that_would_expire_and_a_route_that_would_go_are_named(api, vhost):
    fill(api, vhost, "q", 2)
    fill(api, vhost, "dead", 0)
    route = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    api.put(f"policies/{vhost}/p", **policy(route))
    shown = dry_run(api, "PUT", f"policies/{vhost}/p", policy({"expires": 5}))
    assert totals(shown) == {"messages": 2, "queues": 1, "routes": 1}
    expected = [("dead_letter_route_lost", "q", "dead"), ("queue_will_expire", "q", 5)]
    assert notes(shown["notes"]) == expected


@pytest.mark.parametrize(
    ("more", "names", "outranked"),
    [
        ({}, ["q.quorum", "q.exchange"], 1),
        ({"priority": 9, "apply-to": "queues"}, ["q", "q.quorum"], 0),
        ({"apply-to": "classic_queues"}, [], 1),
    ],
)
def test_a_policy_applies_only_where_it_fits_and_wins(api, vhost, more, names, outranked):
    fill(api, vhost, "q", 0)
    fill(api, vhost, "q.quorum", 0, arguments={"x-queue-type": "quorum"})
    api.put(f"exchanges/{vhost}/q.exchange")
    api.put(f"policies/{vhost}/rival", **policy({"max-length": 9}, "^q$", priority=5))
    reach = dry_run(api, "PUT", f"policies/{vhost}/p", policy({"park": True}, **more))["reach"]
    assert (reach["names"], reach["queues"] + reach["exchanges"]) == (names, len(names))
    assert (reach["outranked"], reach["outranked_by"]) == (outranked, ["rival"][:outranked])


def test_held_dead_letters_count_if_they_would_be_neither_retried_nor_parked(api, vhost):
    path = f"policies/{vhost}/p"
    lossy = {"dead-letter-exchange": "absent", "overflow": "reject-publish", "park": False}
    api.put(path, pattern="q", definition=lossy | {"dead-letter-strategy": "at-least-once"})
    fill(api, vhost, "q", 4, arguments={"x-queue-type": "quorum"})
    api.take(vhost, "q", ackmode="reject_requeue_false")
    wait_until(lambda: api.get(f"queues/{vhost}/q")["messages_dlx"] == 4)
    assert dry_run(api, "DELETE", path)["totals"]["messages"] == 0  # They would be parked.
    body = {"pattern": "q", "definition": lossy}
    assert totals(dry_run(api, "PUT", path, body)) == {"messages": 4}
    api.put(path, **body)
    wait_until(lambda: api.get(f"queues/{vhost}/q")["discards"]["not_parked"] == 4)


@pytest.mark.parametrize(
    ("definition", "codes"),
    [
        ({"delivery-rate": 5}, ["history_discarded"]),
        ({"history": "1m"}, ["history_reduced"]),
        ({"history": "2h", "history-bytes": 1000}, ["history_reduced"]),
        ({"history": "2h"}, []),
    ],
)
def test_a_policy_that_would_take_from_a_history_says_so(api, vhost, definition, codes):
    api.put(f"policies/{vhost}/keep", **policy({"history": "1h"}))
    fill(api, vhost, "q", 0)
    shown = dry_run(api, "PUT", f"policies/{vhost}/p", policy(definition, priority=1))
    assert notes(shown["notes"]) == [(code, "q") for code in codes]
