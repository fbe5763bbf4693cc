"""The application that the Celery tests run, as a worker and as its client."""

import os

from celery import Celery
from celery.signals import worker_ready


def add(left, right):
    return left + right


def create_app(broker_url, queue):
    app = Celery("tests", broker=broker_url, backend="rpc://", set_as_current=False)
    app.conf.update(
        task_default_queue=queue,
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        broker_connection_retry_on_startup=True,
    )
    app.task(add, name="add", shared=False)
    return app


@worker_ready.connect
def keep_the_loop_turning(sender, **_):
    # When a delivery overtakes qos-ok, Celery waits for its next timer before raising prefetch.
    sender.timer.call_repeatedly(0.01, lambda: None)


if __name__ == "__main__":
    queue = os.environ["QUEUE"]
    create_app(os.environ["AMQP_URL"], queue).worker_main(
        ["worker", "--concurrency=1", f"--hostname={queue}@test"]
    )
