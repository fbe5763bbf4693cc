"""Runs `leveret` for a node, and puts numbered messages through its queues."""

import subprocess
import sys

import pika

from tests.support.waiting import DEADLINE_S

QUORUM = {"x-queue-type": "quorum"}
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def leveret(node, *arguments, answer="", status=0):
    """Run a command with the node's settings, and return all that it prints."""
    done = subprocess.run(
        [sys.executable, "-m", "leveret", *map(str, arguments)],
        env=node._environment(),
        input=answer,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE_S,
        check=False,
    )
    assert done.returncode == status, done.stdout
    assert "Traceback" not in done.stdout
    return done.stdout


def put(node, queue, *bodies, arguments=QUORUM):
    """Declare a queue that `amq.direct` routes its name to, and publish through that binding."""
    with node.connect() as connection:
        channel = connection.channel()
        channel.queue_declare(queue, durable=True, arguments=arguments)
        channel.queue_bind(queue, "amq.direct", queue)
    send(node, queue, *bodies)


def send(node, key, *bodies):
    with node.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for body in bodies:
            channel.basic_publish("amq.direct", key, body, PERSISTENT, mandatory=True)


def take_all(node, queue):
    with node.connect() as connection:
        channel = connection.channel()
        return list(iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None))
