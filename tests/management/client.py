"""An HTTP client that checks every answer against the server's own OpenAPI description."""

import base64
import http.client
import json
import re
from contextlib import closing
from dataclasses import dataclass, replace
from urllib.parse import quote, urlsplit

from tests.support.waiting import DEADLINE_S

_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}


def escaped(name):
    return quote(name, safe="")


def basic(name, password):
    return "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()


class Description:
    """An OpenAPI description, against which responses are checked."""

    def __init__(self, document):
        self.document = document
        self._paths = [
            (re.compile(re.sub(r"\{\w+\}", "[^/]*", path) + "/?"), methods)
            for path, methods in sorted(document["paths"].items())
        ]

    def check(self, method, target, answer):
        path, _, query = target.partition("?")
        operations = [
            methods[method.lower()]
            for pattern, methods in self._paths
            if pattern.fullmatch(path) and method.lower() in methods
        ]
        if not operations:
            assert answer.status in (403, 404, 405) or method == "HEAD"
            return
        responses = operations[0]["responses"]
        assert str(answer.status) in responses or answer.status >= 400, (target, answer)
        content = responses.get(str(answer.status), responses["default"]).get("content")
        if content is None:
            assert not answer.body
        elif schema := content[answer.headers["Content-Type"]].get("schema"):
            is_whole = "columns=" not in query and "disable_stats=true" not in query
            flaws = self._violations(answer.json, schema, is_whole, target)
            assert not [f for f in flaws if "unknown=null" not in query or " is None," not in f]

    def _violations(self, value, schema, is_whole, where):
        """Yield violations of a schema. Unlike in JSON Schema, an undescribed field is one."""
        if "$ref" in schema:
            schema = self.document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            flaws = [list(self._violations(value, choice, is_whole, where)) for choice in choices]
            yield from min(flaws, key=len)
        elif "type" in schema and type(value) not in _TYPES[schema["type"]]:
            yield f"{where} is {value!r}, not of type {schema['type']}"
        elif value not in schema.get("enum", [value]):
            yield f"{where} is {value!r}"
        elif isinstance(value, list):
            for item in value:
                yield from self._violations(item, schema.get("items", {}), is_whole, f"{where}[]")
        elif isinstance(value, dict):
            if is_whole:
                yield from (
                    f"{where} lacks {n}" for n in schema.get("required", []) if n not in value
                )
            for name, inner in value.items():
                others = None if "properties" in schema else schema.get("additionalProperties", {})
                described = schema.get("properties", {}).get(name, others)
                if described is None:
                    yield f"{where}.{name} is not described"
                else:
                    yield from self._violations(inner, described, is_whole, f"{where}.{name}")


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.json["reason"]


@dataclass
class Api:
    """A client of the API. Paths are relative to /api/ unless they start with a slash."""

    url: str
    description: Description | None = None
    credentials: tuple[str, str] | None = ("guest", "guest")

    @classmethod
    def of(cls, broker):
        return cls(broker.http_url, Description(cls(broker.http_url).get("openapi.json")))

    def as_user(self, name, password="secret"):
        return replace(self, credentials=(name, password))

    def anonymous(self):
        return replace(self, credentials=None)

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=DEADLINE_S)

    def send(self, method, path, body=None, headers=None):
        target = path if path.startswith("/") else f"/api/{path}"
        usual = {"Authorization": basic(*self.credentials)} if self.credentials else {}
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
            usual["Content-Type"] = "application/json"
        with closing(self.connect()) as connection:
            connection.request(method, target, body, usual | (headers or {}))
            response = connection.getresponse()
            answer = Answer(response.status, response.headers, response.read())
        if self.description is not None:
            self.description.check(method, target, answer)
        return answer

    def status(self, method, path, body=None, headers=None):
        return self.send(method, path, body, headers).status

    def get(self, path):
        return self._succeed("GET", path).json

    def names(self, path):
        return [item["name"] for item in self.get(path)]

    def put(self, path, **body):
        return self._succeed("PUT", path, body).status

    def post(self, path, **body):
        answer = self._succeed("POST", path, body)
        return answer.json if answer.body else None

    def delete(self, path):
        self._succeed("DELETE", path)

    def publish(self, vhost, key, payload="", exchange="amq.default", **properties):
        path = f"exchanges/{vhost}/{exchange}/publish"
        return self.post(path, routing_key=key, payload=payload, properties=properties)["routed"]

    def take(self, vhost, queue, count=100, ackmode="ack_requeue_false", **options):
        return self.post(f"queues/{vhost}/{queue}/get", count=count, ackmode=ackmode, **options)

    def _succeed(self, method, path, body=None):
        answer = self.send(method, path, body)
        assert answer.status < 300, answer.body
        return answer
