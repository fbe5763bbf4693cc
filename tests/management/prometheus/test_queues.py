"""A queue's oldest message, head timestamp and consumer utilisation, in the API and as metrics."""

import time

import pika
import pytest

from tests.management.client import Api
from tests.management.prometheus.reading import per_object, values
from tests.storage.releases.archives import unpack
from tests.support.messaging import Inbox, get
from tests.support.running import store
from tests.support.waiting import wait_until

AGE = "leveret_queue_oldest_message_age_seconds"


@pytest.fixture
def channel(leveret_broker):
    with pika.BlockingConnection(pika.URLParameters(leveret_broker.url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def figure(control, field, metric):
    """Return a figure of the queue "q" as the API shows it, and as the metric does."""
    api = Api(control.http_url)
    view = api.get(f"queues/{control.vhost}/q")
    return view[field], *values(per_object(api), metric, vhost=control.vhost, queue="q")


def test_the_oldest_message_may_be_unacknowledged_or_of_any_priority(leveret_broker, channel):
    def age_hours():
        return [age // 3600 for age in figure(leveret_broker, "oldest_message_age_seconds", AGE)]

    channel.queue_declare("q", arguments={"x-max-priority": 2})
    assert figure(leveret_broker, "oldest_message_age_seconds", AGE) == (0, 0)
    for priority in (2, 0, 1):
        store(channel, "q", b"", priority=priority)
        leveret_broker.advance_clock(3600)
    first, second = get(channel, "q"), get(channel, "q")
    assert age_hours() == [3, 3]
    channel.basic_ack(first.tag)
    assert channel.queue_purge("q").method.message_count == 1
    assert age_hours() == [1, 1]
    channel.basic_nack(second.tag)
    channel.basic_qos()
    assert age_hours() == [1, 1]


def test_age_and_timestamp_outlast_paging_and_a_restart(start, ending):
    broker = start(message_memory_bytes=1 << 20)
    channel = broker.channel()
    channel.queue_declare("q", durable=True)
    before_publish = time.monotonic()
    store(channel, "q", b"first", timestamp=1000)
    after_publish = time.monotonic()
    store(channel, "q", *[bytes(50_000)] * 30, timestamp=2000)
    for restart in (lambda: broker, lambda: broker.restart(ending)):
        api = Api(restart().http_url)
        wait_until(lambda api=api: api.get("queues/%2F/q")["head_message_timestamp"] == 1000)
        age_min, scrape = time.monotonic() - after_publish, per_object(api)
        (age,) = values(scrape, AGE, queue="q")
        assert age_min - 0.01 <= age <= time.monotonic() - before_publish + 0.01
        assert values(scrape, "rabbitmq_queue_head_message_timestamp", queue="q") == [1000]


def test_an_age_that_an_earlier_release_did_not_record_is_absent(start, data_dir):
    unpack(2, data_dir)
    broker = start()
    api, channel = Api(broker.http_url), broker.channel()
    store(channel, "orders", b"new")
    assert api.get("queues/%2F/orders")["oldest_message_age_seconds"] is None
    assert values(per_object(api), AGE, queue="orders") == []
    assert values(api.send("GET", "/metrics").body.decode(), AGE) == []
    channel.queue_purge("orders")
    store(channel, "orders", b"new")
    assert len(values(per_object(api), AGE, queue="orders")) == 1


def test_the_head_timestamp_is_the_least_of_the_oldest_and_the_next(leveret_broker, channel):
    def head():
        metric = "rabbitmq_queue_head_message_timestamp"
        return figure(leveret_broker, "head_message_timestamp", metric)

    channel.queue_declare("q")
    assert head() == (None,)
    for timestamp in (1000, 500, 2000):
        store(channel, "q", b"", timestamp=timestamp)
    assert head() == (1000, 1000)
    get(channel, "q")
    assert head() == (500, 500)


def test_utilisation_is_the_time_in_which_no_message_waits_for_credit(leveret_broker, channel):
    def after_a_while():
        channel.basic_qos(prefetch_count=1)  # The broker has then seen all that came before.
        leveret_broker.advance_clock(5)
        return {
            value
            for name in ("consumer_utilisation", "consumer_capacity")
            for value in figure(leveret_broker, name, f"rabbitmq_queue_{name}")
        }

    channel.queue_declare("q")
    assert after_a_while() == {0}
    inbox = Inbox(channel, "q")
    store(channel, "q", b"fills the prefetch")
    assert after_a_while() == {1}
    store(channel, "q", b"waits")
    assert after_a_while() == {0}
    channel.basic_ack(inbox.wait_for(1)[0].tag)
    assert after_a_while() == {1}
    store(channel, "q", b"waits, and is fetched")
    get(channel, "q")
    assert after_a_while() == {1}


def test_detailed_metrics_select_queues_by_a_pattern(api, vhost):
    for name in ("orders", "invoices"):
        api.put(f"queues/{vhost}/{name}", durable=True, arguments={"x-queue-type": "quorum"})
    api.publish(vhost, "orders")
    path = f"/metrics/detailed?family=queue_metrics&vhost={vhost}&queue="
    scrape = api.send("GET", path + "^ord").body.decode()
    assert "invoices" not in scrape
    assert values(scrape, "leveret_detailed_queue_state", queue="orders", state="running") == [1]
    assert values(scrape, "leveret_detailed_queue_finding", code="no_consumer") == [1]
    assert values(scrape, "rabbitmq_detailed_queue_info", queue_type="rabbit_quorum_queue") == [1]
    assert api.status("GET", path + "(") == 400


def test_dead_letters_are_counted_by_reason(api, vhost):
    def counts():
        scrape = api.send("GET", "/metrics").body.decode()
        return values(scrape, "rabbitmq_global_messages_dead_lettered_maxlen_total")

    moved, dropped = counts()
    api.put(f"queues/{vhost}/drops", arguments={"x-max-length": 0})
    route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "kept"}
    api.put(f"queues/{vhost}/moves", arguments={"x-max-length": 0} | route)
    api.put(f"queues/{vhost}/kept")
    for name in ("drops", "moves", "moves"):
        api.publish(vhost, name)
    wait_until(lambda: counts() == [moved + 2, dropped + 1])
