"""Consumer timeouts: where they come from, whom they free, and what the client sees."""

from contextlib import closing

import pytest

from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.mqtt.packets import PUBLISH
from tests.protocols.stomp.client import Stomp, port_of
from tests.support.messaging import HOUR_MS, QUORUM, Inbox, drain, get, publish, wait_on
from tests.support.process import BrokerProcess

pytestmark = pytest.mark.leveret_only

DEFAULT_MS = 2 * HOUR_MS
OPERATOR = "operator-policies"


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    settings = {"consumer_timeout": DEFAULT_MS, "mqtt_port": 0, "stomp_port": 0}
    with BrokerProcess(tmp_path_factory.mktemp("timeouts") / "data", **settings) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def channel(operator):
    return operator.channel()


def timeout(ms):
    return {} if ms is None else {"x-consumer-timeout": ms}


@pytest.mark.parametrize(
    ("own", "argument", "policy", "operator_policy", "effective"),
    [
        (None, None, None, None, DEFAULT_MS),
        (None, None, None, 3 * HOUR_MS, 3 * HOUR_MS),
        (None, None, 60_000, 70_000, 60_000),
        (None, 80_000, 60_000, None, 80_000),
        (None, 80_000, 60_000, 70_000, 70_000),
        (90_000, 80_000, 60_000, None, 90_000),
        (90_000, None, None, 70_000, 70_000),
    ],
)
def test_the_most_specific_timeout_applies_up_to_the_operators(
    operator, channel, own, argument, policy, operator_policy, effective
):
    channel.queue_declare("q", arguments=timeout(argument))
    Inbox(channel, "q", arguments=timeout(own))
    for kind, ms in (("policies", policy), (OPERATOR, operator_policy)):
        if ms is not None:
            operator.set_policy({"consumer-timeout": ms}, kind=kind)
    [consumer] = operator.request("GET", f"consumers/{operator.vhost}")[1]
    assert consumer["consumer_timeout"] == effective


def test_a_policy_frees_stomp_and_mqtt_clients_that_already_hang(broker, operator):
    stomp, mqtt = Stomp(port_of(broker)), Raw(dial(broker))
    with closing(stomp), closing(mqtt):
        stomp.log_in(host=operator.vhost).subscribe("/queue/q", ack="client")
        stomp.send("/queue/q", b"m")
        stomp.message()
        mqtt.connect("c", persistent=True, user=f"{operator.vhost}:guest", password="guest")
        mqtt.subscribe("t")
        mqtt.publish("t", b"m")
        mqtt.expect(PUBLISH)
        operator.set_policy({"consumer-timeout": 1})
        channel = operator.channel()
        assert get(channel, "q", auto_ack=True).redelivered
        assert get(channel, "mqtt-subscription-cqos1", auto_ack=True).redelivered
        assert "timed out" in stomp.last_error()[1]


def test_a_quorum_queue_cancels_the_consumer_and_ignores_its_late_acks(operator, channel):
    channel.queue_declare("q", durable=True, arguments=QUORUM)
    channel.queue_declare("other")
    publish(channel, "other", b"kept")
    publish(channel, "q", b"0", b"1")
    worker, cancels = operator.channel(), []
    worker.add_on_cancel_callback(cancels.append)
    get(worker, "other")
    first, second = Inbox(worker, "q").wait_for(2)
    operator.set_policy({"consumer-timeout": 1}, pattern="^q$", kind=OPERATOR)
    wait_on(worker, lambda: cancels)
    operator.delete(f"{OPERATOR}/{operator.vhost}/policy")
    worker.basic_ack(first.tag)
    worker.basic_ack(second.tag, multiple=True)
    again = Inbox(worker, "q").wait_for(2)
    assert [(message.body, message.redelivered) for message in again] == [
        (b"0", True),
        (b"1", True),
    ]
    worker.close()
    assert drain(channel, "other") == []
