"""Run with `pytest examples/testing`. The fixtures come with Leveret."""

from contextlib import closing
from datetime import timedelta

import pytest
from shop import Shop


@pytest.fixture
def shop(amqp_url):
    with closing(Shop(amqp_url)) as shop:
        yield shop


def test_only_an_unpaid_order_is_cancelled_after_15_minutes(shop, leveret_broker):
    shop.place("a")
    shop.place("b")
    shop.pay("a")

    leveret_broker.advance_clock(timedelta(minutes=14))
    shop.cancel_overdue()
    assert shop.orders == {"a": "paid", "b": "placed"}

    leveret_broker.advance_clock(timedelta(minutes=1))
    shop.cancel_overdue()
    assert shop.orders == {"a": "paid", "b": "cancelled"}


def test_the_shop_reconnects(shop, leveret_broker):
    leveret_broker.drop_connections()
    shop.place("a")
    assert leveret_broker.queue("orders.waiting").ready == 1


def test_orders_outlive_a_restart_of_the_broker(shop, leveret_broker):
    shop.place("a")
    leveret_broker.restart()
    shop.place("b")
    assert [message.body for message in leveret_broker.messages("orders.waiting")] == [b"a", b"b"]
