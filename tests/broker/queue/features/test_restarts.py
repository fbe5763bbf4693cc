"""What each feature keeps when the broker is killed or stopped. One restart serves all checks."""

from contextlib import suppress
from types import SimpleNamespace

import pika
import pytest
from pika.exceptions import AMQPError, NackError

from tests.broker.queue.features.helpers import GROUPS, UNIQUE, after, keyed, publish_in_groups
from tests.management.client import Api
from tests.support.messaging import HOUR_MS, drain, get, publish, try_get
from tests.support.process import BrokerProcess

pytestmark = pytest.mark.leveret_only

KEYS_MAX = 50
QUEUES = {
    "delays": {},
    "routed": {},
    "retries": GROUPS | {"x-delayed-retry-min": HOUR_MS},
    "groups": GROUPS | {"x-max-priority": 5},
    "until-settled": UNIQUE,
    "by-policy": {},
}
WAITING = ["queues/%2F/delays/delayed", "queues/%2F/retries/delayed", "exchanges/%2F/later/delayed"]


def open_channel(broker):
    channel = pika.BlockingConnection(pika.URLParameters(broker.url)).channel()
    channel.confirm_delivery()
    return channel


def prepare(channel, api):
    def send(key, body, headers, **options):
        publish(channel, key, body, headers=headers, delivery_mode=2, **options)

    definition = {"message-deduplication": True, "cache-ttl": HOUR_MS}
    api.put("policies/%2F/p", pattern="by-policy", definition=definition)
    for name, arguments in QUEUES.items():
        channel.queue_declare(name, durable=True, arguments=arguments)
    inner_type = {"x-delayed-type": "direct"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=inner_type)
    channel.queue_bind("routed", "later", "blind")
    for queue in ("until-settled", "by-policy"):
        send(queue, b"consumed", keyed("consumed"))
        drain(channel, queue)
        send(queue, b"kept", keyed("kept"))
        publish(channel, queue, b"transient", headers=keyed("transient"))
    publish_in_groups(channel, "retries", b"a1", b"a2", b"b1", delivery_mode=2)
    channel.basic_nack(get(channel, "retries").tag)
    publish_in_groups(channel, "groups", b"a1", delivery_mode=2)
    publish_in_groups(channel, "groups", b"a2", delivery_mode=2, priority=5)
    get(channel, "groups")
    for name in ("far", "cancelled"):
        send("delays", name.encode(), after(HOUR_MS), message_id=name)
        send("", name.encode(), {"x-delay": HOUR_MS}, message_id=name, exchange="later")
    api.delete("queues/%2F/delays/delayed/cancelled")
    api.delete("exchanges/%2F/later/delayed/cancelled")
    listed = [due_times(api, path) for path in WAITING]
    send("delays", b"near", after(200))
    send("", b"near", {"x-delay": 200, "BCC": ["blind"]}, exchange="later")
    return listed


def due_times(api, path):
    return [(seen["payload"], seen["due_at"]) for seen in api.get(path)]


@pytest.fixture(scope="module", params=["kill", "stop"])
def restarted(request, tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("restarts") / "data"
    with BrokerProcess(data_dir, deduplication_keys_max=KEYS_MAX) as broker:
        channel = open_channel(broker)
        listed = prepare(channel, Api(broker.http_url))
        getattr(broker, request.param)()
        with suppress(AMQPError):
            channel.connection.close()
        channel = open_channel(broker.start())
        yield SimpleNamespace(channel=channel, api=Api(broker.http_url), listed=listed)
        channel.connection.close()
    assert "Traceback" not in broker.log(), broker.log()


def test_delays_and_retries_keep_their_due_times(restarted):
    for queue in ("delays", "routed"):
        assert get(restarted.channel, queue).body == b"near"
    assert [due_times(restarted.api, path) for path in WAITING] == restarted.listed
    assert [[body for body, _ in seen] for seen in restarted.listed] == [["far"], ["a1"], ["far"]]


def test_a_retry_still_holds_its_group(restarted):
    assert drain(restarted.channel, "retries") == [b"b1"]


def test_an_unacknowledged_message_is_still_first_in_its_group(restarted):
    message = get(restarted.channel, "groups")
    assert (message.body, message.redelivered) == (b"a1", True)
    assert try_get(restarted.channel, "groups") is None


@pytest.mark.parametrize(
    ("queue", "admitted"),
    [("until-settled", [b"consumed", b"transient"]), ("by-policy", [b"transient"])],
)
def test_keys_are_kept_with_their_messages(restarted, queue, admitted):
    for key in (b"consumed", b"kept", b"transient"):
        publish(restarted.channel, queue, key, headers=keyed(key))
    assert drain(restarted.channel, queue) == [b"kept", *admitted]


def test_past_the_limit_on_keys_a_publish_is_refused(restarted):
    channel = restarted.channel
    channel.queue_declare("many", arguments=UNIQUE)
    with pytest.raises(NackError):  # noqa: PT012
        for number in range(KEYS_MAX + 1):
            publish(channel, "many", b"", headers=keyed(number))
    publish(channel, "many", b"a duplicate", headers=keyed(0))
    channel.queue_delete("many")
