"""A real Celery worker, with a prefetch of one, works through the broker."""

import os
import signal
import subprocess
import sys
import uuid

import pika
import pytest

from tests.support import celery_app
from tests.support.waiting import DEADLINE_S, wait_until


@pytest.fixture(scope="module")
def worker_queue(broker_url):
    name = f"test-{uuid.uuid4().hex[:12]}"
    yield name
    with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
        channel = connection.channel()
        channel.queue_delete(name)
        channel.exchange_delete(name)


@pytest.fixture(scope="module")
def app(broker_url, worker_queue):
    environment = os.environ | {"AMQP_URL": broker_url, "QUEUE": worker_queue}
    command = [sys.executable, "-P", celery_app.__file__]  # Or it imports our `operator`.
    with (
        subprocess.Popen(command, env=environment, process_group=0) as worker,
        celery_app.create_app(broker_url, worker_queue) as app,
    ):
        try:
            yield app
        finally:
            os.killpg(worker.pid, signal.SIGKILL)  # The worker and its pool.


@pytest.fixture
def inspect(app, worker_queue):
    return app.control.inspect([f"{worker_queue}@test"], timeout=1)


def add(app, left, right):
    return app.send_task("add", (left, right))


def test_tasks_run_and_their_results_come_back_over_rpc(app):
    results = [add(app, number, 100) for number in range(10)]
    assert [result.get(DEADLINE_S) for result in results] == list(range(100, 110))


def test_a_failure_comes_back_too(app):
    with pytest.raises(TypeError):
        add(app, 1, "two").get(DEADLINE_S)


def test_the_worker_answers_a_ping(inspect, worker_queue):
    assert wait_until(inspect.ping) == {f"{worker_queue}@test": {"ok": "pong"}}


@pytest.mark.leveret_only
def test_fifty_held_eta_tasks_do_not_block_a_new_one(app, inspect):
    for _ in range(50):
        app.send_task("add", (0, 0), countdown=3600)
    assert add(app, 1, 2).get(DEADLINE_S) == 3
    [held] = wait_until(inspect.scheduled).values()
    assert len(held) == 50
