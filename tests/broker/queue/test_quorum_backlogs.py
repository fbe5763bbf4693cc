"""A quorum queue's priorities and failure counts across restarts and policies, and in the API."""

import pytest

from tests.support.messaging import QUORUM, drain, get, publish, wait_for_depth
from tests.support.operator import Operator
from tests.support.restarting import broker, data_dir, ending, start  # noqa: F401

pytestmark = pytest.mark.leveret_only

TO_DEAD = {"dead-letter-exchange": "", "dead-letter-routing-key": "dead"}


def fail(channel, times):
    for _ in range(times):
        channel.basic_reject(get(channel, "poison").tag)


def test_priorities_and_failures_survive_a_restart(broker, ending):  # noqa: F811
    channel = broker.channel()
    channel.queue_declare("dead", durable=True)
    arguments = QUORUM | {f"x-{key}": value for key, value in TO_DEAD.items()}
    for queue in ("ranked", "poison"):
        channel.queue_declare(queue, durable=True, arguments=arguments)
    publish(channel, "poison", b"poison")
    fail(channel, 20)
    for priority in (0, None, 9, 4):
        publish(channel, "ranked", str(priority).encode(), priority=priority)
    channel = broker.restart(ending).channel()
    assert drain(channel, "ranked") == [b"9", b"None", b"4", b"0"]
    fail(channel, 1)
    assert get(channel, "dead").body == b"poison"


def test_the_api_and_policies_follow_the_priorities_and_the_limit(broker):  # noqa: F811
    with Operator(broker) as operator:
        channel, path = operator.channel(), f"queues/{operator.vhost}/poison"
        channel.queue_declare("dead")
        channel.queue_declare("poison", durable=True, arguments=QUORUM)

        def shown(*fields):
            view = operator.request("GET", path)[1]
            return [view[field] for field in fields]

        publish(channel, "poison", b"poison")
        assert shown("delivery_limit", "messages_by_priority") == ["unlimited", {"4": 1}]
        fail(channel, 30)  # These do not count later.
        operator.set_policy(TO_DEAD)
        fail(channel, 20)
        wait_for_depth(channel, "poison", 1)
        publish(channel, "poison", b"low", priority=0)
        publish(channel, "poison", b"high", b"high", priority=99)
        counts = shown("delivery_limit", "messages_by_priority", "messages_active_priorities")
        assert counts == [20, {"31": 2, "4": 1, "0": 1}, 3]
        listed = operator.request("GET", f"{path}/messages")[1]
        assert [message["payload"] for message in listed] == ["poison", "high", "high", "low"]
        assert listed[0]["delivery_count"] == 50

        retries = {"delayed-retry-type": "returned", "delayed-retry-min": 1, "delayed-retry-max": 2}
        operator.set_policy(TO_DEAD | retries | {"delivery-limit": -1})
        fail(channel, 1)
        retry = "returned (min: 1ms, max: 2ms)"
        assert shown("delivery_limit", "delayed_retry") == ["unlimited", retry]

        operator.set_policy(TO_DEAD | {"delivery-limit": 40, "message-groups": True})
        assert drain(channel, "poison") == [b"high", b"high", b"low"]
        assert get(channel, "dead").body == b"poison"
