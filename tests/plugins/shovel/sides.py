"""Helpers for the two ends of a shovel, and for a network between them that can fail."""

import select
import socket
import threading
from contextlib import suppress

import pika
from pika.exceptions import AMQPError

from tests.management.client import Api
from tests.support.messaging import Inbox, publish
from tests.support.waiting import wait_until

FROM_1_0 = {"src_protocol": "amqp10", "src_address": "/queues/q", "src_queue": None}
TO_1_0 = {"dest_protocol": "amqp10", "dest_address": "/queues/q", "dest_queue": None}


class Side:
    """One end of a shovel: a virtual host with the queue "q"."""

    def __init__(self, broker, vhost, api=None):
        self.broker, self.vhost = broker, vhost
        self.inside = f"amqp:///{vhost}"
        self.uri = broker.url + vhost
        self.api = api or Api.of(broker)
        self.api.put(f"vhosts/{vhost}")
        self._connect()
        self.channel.queue_declare("q", durable=True)

    def start_again(self):
        self.broker.start()
        self.api = Api.of(self.broker)
        self._connect()

    def close(self):
        with suppress(AMQPError):
            self.channel.connection.close()

    def fill(self, bodies, queue="q", **properties):
        with self.channel.connection.channel() as channel:
            channel.tx_select()
            publish(channel, queue, *bodies, delivery_mode=2, **properties)
            channel.tx_commit()

    def counts(self, queue="q"):
        """Return a queue's numbers of ready and unacknowledged messages."""
        found = self.api.get(f"queues/{self.vhost}/{queue}")
        return found["messages_ready"], found["messages_unacknowledged"]

    def wait_for_counts(self, ready, unacknowledged=0, queue="q"):
        wait_until(lambda: self.counts(queue) == (ready, unacknowledged))

    def take(self, count, queue="q"):
        """Wait for at least `count` messages, and return all that have arrived."""
        inbox = Inbox(self.channel, queue, auto_ack=True)
        messages = inbox.wait_for(count)
        inbox.cancel()
        return messages

    def take_bodies(self, count, queue="q"):
        return [message.body for message in self.take(count, queue)]

    def define(self, source, destination, **keys):
        self.api.put(f"parameters/shovel/{self.vhost}/s", value=value(source, destination, **keys))

    def status(self):
        return self.api.get(f"shovels/vhost/{self.vhost}/s")

    def wait_until_running(self):
        wait_until(lambda: self.status()["state"] == "running")

    def wait_for_reason(self, part):
        return wait_until(lambda: part in (found := self.status()).get("reason", "") and found)

    def wait_until_deleted(self):
        wait_until(lambda: not self.api.get(f"parameters/shovel/{self.vhost}"))

    def _connect(self):
        self.channel = pika.BlockingConnection(pika.URLParameters(self.uri)).channel()
        self.channel.confirm_delivery()


def value(source, destination, **keys):
    """Build a shovel's value, from "q" to "q" unless `keys` say otherwise. None omits a key."""
    usual = {"src_uri": source, "dest_uri": destination, "reconnect_delay": 0.05}
    usual |= {f"{end}_queue": "q" for end in ("src", "dest") if f"{end}_exchange" not in keys}
    return {key.replace("_", "-"): v for key, v in (usual | keys).items() if v is not None}


class Relay:
    """A loopback TCP relay that a test can interrupt."""

    def __init__(self, side):
        self.is_up = True
        self.passes_answers = True
        self.requests = bytearray()
        self._port = side.broker.port
        self._listening = socket.create_server(("127.0.0.1", 0))
        self.uri = side.uri.replace(f":{self._port}/", f":{self._listening.getsockname()[1]}/")
        self._peers, self._upstream = {}, set()
        self._is_open = True
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def cut(self):
        """Drop every connection, and refuse new ones until `is_up` is set again."""
        self.is_up = False
        wait_until(lambda: not self._peers)

    def close(self):
        self._is_open = False
        self._thread.join()
        for open_socket in [self._listening, *self._peers]:
            open_socket.close()

    def _run(self):
        while self._is_open:
            for ready in select.select([self._listening, *self._peers], [], [], 0.01)[0]:
                if ready is self._listening:
                    self._accept()
                elif ready in self._peers:
                    self._pass_on(ready)
            while self._peers and not self.is_up:
                self._peers.popitem()[0].close()

    def _accept(self):
        client = self._listening.accept()[0]
        if not self.is_up:
            client.close()
            return
        server = socket.create_connection(("127.0.0.1", self._port))
        self._upstream.add(server)
        self._peers |= {client: server, server: client}

    def _pass_on(self, ready):
        with suppress(OSError):
            if data := ready.recv(1 << 16):
                if ready not in self._upstream:
                    self.requests += data
                if ready not in self._upstream or self.passes_answers:
                    self._peers[ready].sendall(data)
                return
        self._peers.pop(other := self._peers.pop(ready)).close()
        other.close()
