"""A Celery task, sent through a real broker to a real worker in this process."""

import json

import pytest
from celery import Celery
from celery.contrib.testing.worker import start_worker


def total(prices):
    return sum(prices)


@pytest.fixture
def app(amqp_url):
    with Celery("shop", broker=amqp_url, backend="rpc://") as app:
        app.conf.broker_heartbeat = 0  # Or the worker sleeps until its next one before it stops.
        app.task(total, name="total", shared=False)
        yield app


def test_the_task_is_queued_with_its_arguments(app, leveret_broker):
    app.send_task("total", [[20, 22]])
    [message] = leveret_broker.messages("celery")
    assert message.headers["task"] == "total"
    assert json.loads(message.body)[0] == [[20, 22]]


def test_a_worker_runs_the_task(app):
    with start_worker(app, perform_ping_check=False):
        assert app.send_task("total", [[20, 22]]).get(timeout=30) == 42
