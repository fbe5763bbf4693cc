"""Provisions a broker through its HTTP API, and connects to it as the users that it made."""

import base64
import http.client
import json
import uuid
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pika
from pika.exceptions import AMQPError

from tests.support.waiting import DEADLINE_S

PASSWORD = "s3cret-of-the-tests"


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


class Operator:
    def __init__(self, broker, credentials=("guest", "guest")):
        self.broker = broker
        self.vhost = unique("vhost")
        self._credentials = credentials
        self._connections = []

    def __enter__(self):
        self.put(f"vhosts/{self.vhost}")
        return self

    def __exit__(self, *error):
        for connection in self._connections:
            with suppress(AMQPError):
                connection.close()

    def request(self, method, path, body=None):
        token = base64.b64encode(":".join(self._credentials).encode()).decode()
        headers = {"Authorization": f"Basic {token}", "Content-Type": "application/json"}
        address = urlsplit(self.broker.http_url).netloc
        with closing(http.client.HTTPConnection(address, timeout=DEADLINE_S)) as connection:
            connection.request(method, f"/api/{path}", body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")

    def put(self, path, body=None):
        status, answer = self.request("PUT", path, body)
        assert status in (201, 204), answer

    def delete(self, path):
        status, answer = self.request("DELETE", path)
        assert status == 204, answer

    def add_user(self, configure=".*", write=".*", read=".*", tags="", name=None):
        name = name or unique("user")
        self.put(f"users/{name}", {"password": PASSWORD, "tags": tags})
        self.permit(name, configure, write, read)
        return name

    def permit(self, user, configure, write, read):
        rights = {"configure": configure, "write": write, "read": read}
        self.put(f"permissions/{self.vhost}/{user}", rights)

    def set_policy(self, definition, name="policy", pattern=".*", kind="policies", **more):
        self.put(
            f"{kind}/{self.vhost}/{name}", {"pattern": pattern, "definition": definition, **more}
        )

    def connect(self, user=None, password=PASSWORD, vhost=None):
        credentials = pika.PlainCredentials(*((user, password) if user else self._credentials))
        parameters = pika.ConnectionParameters(
            "127.0.0.1", self.broker.port, vhost or self.vhost, credentials
        )
        self._connections.append(pika.BlockingConnection(parameters))
        return self._connections[-1]

    def channel(self, user=None):
        channel = self.connect(user).channel()
        channel.confirm_delivery()
        return channel
