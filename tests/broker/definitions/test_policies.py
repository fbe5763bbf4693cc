"""Policies and operator policies, as a client sees their effects."""

# ruff: noqa: F811
import pytest
from pika.exceptions import NackError

from tests.broker.access.conftest import broker, operator  # noqa: F401
from tests.support.messaging import (
    QUORUM,
    Inbox,
    drain,
    get,
    is_routed,
    numbered,
    publish,
    queue_exists,
    reject_next,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def channel(operator):
    channel = operator.channel()
    channel.queue_declare("dead")
    return channel


def kept_of_ten(channel, queue):
    publish(channel, queue, *numbered(10))
    return len(drain(channel, queue))


def test_a_limit_trims_an_existing_queue_and_ends_with_its_policy(operator, channel):
    channel.queue_declare("q")
    publish(channel, "q", *numbered(5))
    operator.set_policy({"max-length": 2})
    assert drain(channel, "q") == [b"3", b"4"]
    operator.delete(f"policies/{operator.vhost}/policy")
    assert kept_of_ten(channel, "q") == 10


def test_only_the_matching_policy_of_highest_priority_applies(operator, channel):
    operator.set_policy({"max-length": 1, "overflow": "reject-publish"}, "low", priority=0)
    operator.set_policy({"max-length": 3}, "high", "^q", priority=1)
    operator.set_policy({"max-length": 5}, "other", "^z", priority=2)
    operator.set_policy({"max-length": 7}, "exchanges", priority=3, **{"apply-to": "exchanges"})
    channel.queue_declare("q")
    assert kept_of_ten(channel, "q") == 3
    with pytest.raises(NackError):
        publish(channel, "dead", *numbered(2))


@pytest.mark.parametrize(
    ("argument", "policy", "operators"), [(2, 4, 6), (4, 2, 6), (6, 4, 2), (None, None, 2)]
)
def test_the_lowest_limit_wins(operator, channel, argument, policy, operators):
    channel.queue_declare("q", arguments=argument and {"x-max-length": argument})
    if policy:
        operator.set_policy({"max-length": policy})
    operator.set_policy({"max-length": operators}, kind="operator-policies")
    assert kept_of_ten(channel, "q") == 2


def test_an_argument_beats_a_policys_dead_letter_key(operator, channel):
    channel.queue_declare("own dead")
    channel.queue_declare("plain")
    own = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "own dead"}
    channel.queue_declare("own", arguments=own)
    operator.set_policy({"dead-letter-exchange": "", "dead-letter-routing-key": "dead"})
    for queue in ("plain", "own"):
        publish(channel, queue, queue.encode())
        reject_next(channel, queue)
    assert (get(channel, "dead").body, get(channel, "own dead").body) == (b"plain", b"own")


def test_a_policy_does_not_change_what_a_redeclare_must_say(operator, channel):
    operator.set_policy({"message-ttl": 1000})
    assert channel.queue_declare("dead").method.queue == "dead"


def test_a_ttl_is_for_messages_that_arrive_afterwards(operator, channel):
    channel.queue_declare("q")
    publish(channel, "q", b"before")
    definition = {"message-ttl": 1, "dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
    operator.set_policy(definition, pattern="^q$")
    publish(channel, "q", b"after")
    assert get(channel, "dead").body == b"after"
    assert drain(channel, "q") == [b"before"]


def test_expires_removes_an_existing_queue(operator, channel):
    operator.set_policy({"expires": 1})
    wait_until(lambda: operator.request("GET", f"queues/{operator.vhost}") == (200, []))
    assert not queue_exists(channel.connection, "dead")


def test_a_delivery_limit_applies_to_quorum_queues_only(operator, channel):
    channel.queue_declare("classic")
    channel.queue_declare("quorum", durable=True, arguments=QUORUM)
    operator.set_policy({"delivery-limit": 0})
    for queue in ("classic", "quorum"):
        publish(channel, queue, queue.encode())
        channel.basic_nack(get(channel, queue).tag)
    assert (drain(channel, "classic"), drain(channel, "quorum")) == ([b"classic"], [])
    assert drain(channel, "leveret.parked") == [b"quorum"]


def test_a_consumer_timeout_reaches_a_live_consumer(operator, channel):
    consuming = operator.channel()
    Inbox(consuming, "dead")
    operator.set_policy({"consumer-timeout": 1})
    publish(channel, "dead", b"never acked")
    assert get(channel, "dead").redelivered


def test_an_alternate_exchange_reaches_a_publisher_that_repeats_its_route(operator, channel):
    channel.queue_bind("dead", "amq.fanout")
    assert not is_routed(channel, "key", "amq.direct")
    operator.set_policy({"alternate-exchange": "amq.fanout"}, pattern="direct")
    assert is_routed(channel, "key", "amq.direct")


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({"max-lenght": 1}, "'max-lenght' is not a recognised policy setting"),
        ({"max-length": -1}, "value_negative"),
        ({"max-length": "1"}, "expected integer"),
        ({"max-length": 1 << 63}, "out of range"),
        ({"overflow": "never"}, "invalid_overflow"),
        ({"alternate-exchange": 1}, "alternate-exchange"),
    ],
)
def test_an_invalid_definition_is_refused_with_the_cause(operator, definition, cause):
    body = {"pattern": "", "definition": definition}
    status, answer = operator.request("PUT", f"policies/{operator.vhost}/p", body)
    assert status == 400
    assert cause in answer["reason"]
