"""A program that embeds brokers in every way, and fails if one leaves anything behind."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import tempfile
import time
import urllib.request

import pika
import psutil
import uvloop

from leveret import Broker
from leveret.embedding import BrokerControl, StartError


def state():
    process, ours = psutil.Process(), logging.getLogger("leveret")
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "files": os.listdir(tempfile.gettempdir()) + os.listdir(),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), list(gc.callbacks)),
        "logging": [(logger.level, list(logger.handlers)) for logger in (logging.root, ours)],
        "switch interval": sys.getswitchinterval(),
        "open files limit": resource.getrlimit(resource.RLIMIT_NOFILE),
        "environment": dict(os.environ),
        "tasks": asyncio.all_tasks() if asyncio._get_running_loop() else None,
    }


@contextlib.contextmanager
def leaving_nothing():
    before = state()
    yield
    # The kernel lists a thread for a moment after it has been joined.
    deadline = time.monotonic() + 10
    while (after := state())["threads"] != before["threads"] and time.monotonic() < deadline:
        time.sleep(0.001)
    assert after == before, {name: (before[name], after[name]) for name in before}


def taken_port():
    return socket.create_server(("127.0.0.1", 0))


def on_a_thread():
    with leaving_nothing(), Broker(stomp_port=0, web_stomp_port=0) as broker:
        with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
            channel = connection.channel()
            channel.queue_declare("q", durable=True)
            channel.basic_publish("", "q", bytes(2 << 20), pika.BasicProperties(delivery_mode=2))
        urllib.request.urlopen(broker.http_url + "api/auth").close()
        BrokerControl(broker).restart()
    with (
        leaving_nothing(),
        contextlib.suppress(ZeroDivisionError),
        contextlib.ExitStack() as open_,
        Broker(stomp_port=0, web_stomp_port=0) as broker,
    ):
        for port in broker.ports.values():
            open_.enter_context(socket.create_connection(("127.0.0.1", port)))
        raise ZeroDivisionError
    with (
        taken_port() as taken,
        leaving_nothing(),
        contextlib.suppress(StartError),
        Broker(amqp_port=taken.getsockname()[1]),
    ):
        raise AssertionError("it started")


async def on_the_loop():
    # uvloop keeps a spare descriptor from its first socket on.
    (await asyncio.start_server(print, sock=taken_port())).close()
    await asyncio.sleep(0)
    with leaving_nothing(), contextlib.ExitStack() as open_:
        async with Broker(stomp_port=0, web_stomp_port=0) as broker:
            for port in broker.ports.values():
                open_.enter_context(socket.create_connection(("127.0.0.1", port)))
            await asyncio.sleep(0.01)
    with taken_port() as taken, leaving_nothing(), contextlib.suppress(StartError):
        async with Broker(amqp_port=taken.getsockname()[1]):
            raise AssertionError("it started")

    async def use():
        async with Broker():
            pass

    for turns in range(0, 40, 2):  # Cancelled while it starts, and while it stops.
        with leaving_nothing():
            task = asyncio.create_task(use())
            for _ in range(turns):
                await asyncio.sleep(0)
            while task.cancel():
                await asyncio.sleep(0)


gc.disable()  # A leak must not be collected by chance.
on_a_thread()
asyncio.run(on_the_loop())
uvloop.run(on_the_loop())
print("nothing is left")
