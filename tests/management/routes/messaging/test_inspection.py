"""Browsing and moving messages, and explaining routes."""

import pytest


@pytest.fixture
def queue(api, vhost):
    api.put(f"queues/{vhost}/q", durable=True)
    return f"queues/{vhost}/q"


def payloads(messages):
    return [message["payload"] for message in messages]


def test_looking_takes_nothing_and_flags_nothing(api, vhost, queue):
    for payload in "0123":
        api.publish(vhost, "q", payload)
    assert payloads(api.get(f"{queue}/messages?offset=1&count=2")) == ["1", "2"]
    assert api.status("GET", f"{queue}/messages?count=10001") == 400
    taken = api.take(vhost, "q")
    assert payloads(taken) == list("0123")
    assert not any(message["redelivered"] for message in taken)


def test_moving_to_a_queue_and_back_to_where_they_died(api, vhost):
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    api.put(f"queues/{vhost}/q", arguments=to_dead)
    api.put(f"queues/{vhost}/dead")
    api.put(f"queues/{vhost}/small", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    api.publish(vhost, "dead", "never died")
    for payload in "012":
        api.publish(vhost, "q", payload)
    api.take(vhost, "q", ackmode="reject_requeue_false")
    move = f"queues/{vhost}/dead/move"
    assert api.post(move, count=2) == {"moved": 2, "skipped": 1, "problem": ""}
    assert payloads(api.take(vhost, "q")) == ["0", "1"]
    assert api.status("POST", move, {"destination": "absent"}) == 404
    assert api.status("POST", move, {"destinaton": "small"}) == 400
    assert api.post(move, destination="small")["problem"].endswith("is full")
    assert payloads(api.take(vhost, "small")) == ["never died"]
    assert payloads(api.take(vhost, "dead")) == ["2"]


def test_explain_follows_bindings_and_alternates(api, vhost, queue):
    api.put(f"exchanges/{vhost}/e", type="topic", arguments={"alternate-exchange": "amq.match"})
    api.post(f"bindings/{vhost}/e/e/q/q", routing_key="a.*")
    api.post(f"bindings/{vhost}/e/amq.match/q/q", arguments={"n": 1})

    def hops(**probe):
        answer = api.post(f"exchanges/{vhost}/e/explain", **probe)
        return answer["queues"], [(hop["destination"], hop["via"]) for hop in answer["hops"]]

    assert hops(routing_key="a.b") == (["q"], [("q", "binding")])
    assert hops(headers={"BCC": ["a.b"]}) == (["q"], [("q", "binding")])
    assert hops(headers={"n": 1}) == (["q"], [("amq.match", "alternate"), ("q", "binding")])
    assert hops(headers={"n": 2}) == ([], [("amq.match", "alternate")])
    assert api.get(queue)["messages"] == 0
