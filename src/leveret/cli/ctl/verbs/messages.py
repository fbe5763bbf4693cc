"""Verbs that look at a queue's messages, move them, and explain where one would go."""

import base64
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlencode

from leveret.cli.api import ApiError
from leveret.cli.ctl.output import Value, paragraphs
from leveret.cli.ctl.verb import Invocation, Item, Verb
from leveret.cli.ctl.where import WHERE_OPTIONS, where_of
from leveret.cli.errors import CommandError, ExitStatus
from leveret.cli.text import compact_json, counted

_QUEUE = "queues/{vhost}/{queue}"
NO_QUEUE = ("Queue not found", ExitStatus.UNAVAILABLE)
_MOVE_OPTIONS = {"count": None, "origin": None, "id": None, "dry_run": False} | WHERE_OPTIONS
_PEEKED = 10
_SHOWN_BYTES = 1000
_RABBITMQ_SHOWN_BYTES = 64
_OBSTACLES = {"full": "is full", "down": "is down"}


def _peek(call: Invocation) -> Value:
    is_one = call["position"] is not None and call["count"] is None
    first = 1 if call["position"] is None else call.positive("position")
    count = 1 if is_one else _PEEKED if call["count"] is None else call.positive("count")
    query = {"offset": first - 1, "count": count}
    if call["start"] is not None:
        query["start"] = call["start"]
    if call["truncate"] is not None or call["formatter"] != "json":
        query["truncate"] = _SHOWN_BYTES if call["truncate"] is None else call.number("truncate")
    kind = "delayed" if call["delayed"] else "messages"
    messages = call.api.get(f"{call.path(_QUEUE)}/{kind}?{urlencode(query)}")
    if call["position"] is not None and not messages:
        raise CommandError("Target queue does not have a message at that position")
    blocks = [list(_describe(number, each)) for number, each in enumerate(messages, first)]
    nothing = f"No message is {'delayed' if call['delayed'] else 'ready'}."
    data = {"result": "ok", "message": _as_in_rabbitmq(messages[0])} if is_one else messages
    return paragraphs(blocks or [[nothing]], data)


def _body_of(message: Item) -> bytes:
    payload: str = message["payload"]
    return (
        base64.b64decode(payload) if message["payload_encoding"] == "base64" else payload.encode()
    )


def flat_properties(message: Item) -> Item:
    properties = dict(message["properties"])
    headers = properties.pop("headers", None) or {}
    return properties | {f"header.{name}": value for name, value in dict(headers).items()}


def _as_in_rabbitmq(message: Item) -> Item:
    """Return the JSON of `rabbitmq-queues peek`, and the whole payload."""
    start = _body_of(message)[:_RABBITMQ_SHOWN_BYTES].decode(errors="replace")
    return {
        "exchange": message["exchange"],
        "routing_keys": [message["routing_key"]],
        "header.x-delivery-count": message["delivery_count"],
        **flat_properties(message),
        f"payload (max {_RABBITMQ_SHOWN_BYTES} bytes)": start,
        **{name: message[name] for name in ("payload", "payload_encoding", "payload_bytes")},
    }


def _describe(number: int, message: Item) -> Iterator[str]:
    notes = [
        counted(message["payload_bytes"], "byte"),
        *(["redelivered"] if message["redelivered"] else []),
    ]
    yield f"Message {number} ({', '.join(notes)})"
    fields = {"exchange": message["exchange"] or "(default)", "routing_key": message["routing_key"]}
    if "stream_offset" in message:
        fields["offset"] = message["stream_offset"]
    for name in ("written_at", "due_at", "expires_at"):
        if message.get(name):
            fields[name] = utc_time(message[name])
    if message["delivery_count"]:
        fields["delivery_count"] = message["delivery_count"]
    yield from field_lines(fields | flat_properties(message))
    yield from body_lines(message)


def field_lines(fields: Item) -> Iterator[str]:
    width = min(max(map(len, fields)), 32)
    for name, value in fields.items():
        yield f"  {name:{width}}  {value if isinstance(value, str) else compact_json(value)}"


def body_lines(message: Item) -> Iterator[str]:
    size, body = message["payload_bytes"], _body_of(message)
    # The bar keeps a body from passing for a field, or for the next message.
    lines = body.decode(errors="backslashreplace").removesuffix("\n").split("\n") if body else []
    yield from (f"  | {line}" for line in lines)
    if len(body) < size:
        yield f"  ... and {counted(size - len(body), 'more byte')}; see --truncate"


def utc_time(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _move(action: str, done: str, call: Invocation) -> Value:
    path, move_id = f"{call.path(_QUEUE)}/{action}", call["id"] or uuid.uuid4().hex
    body = {"destination": call["destination"], "origin": call["origin"], "id": move_id}
    if keys := where_of(call):
        body["where"] = keys
    if call["count"] is not None:
        body["count"] = call.positive("count")
    if call["dry_run"]:
        impact = call.api.request_json("POST", f"dry-run/{path}", body)
        risks = [note["sentence"] for note in impact["notes"]] or ["No message would be at risk."]
        if "matched" in impact:
            risks.insert(0, f"{counted(impact['matched'], 'message')} would be {done}.")
        return paragraphs([[f"Dry run. Nothing was {done}.", *risks]], impact)
    try:
        result = call.api.request_json("POST", path, body)
    except CommandError as error:
        if isinstance(error, ApiError) and error.body.get("code") == "not_found":
            raise CommandError(str(error)) from None  # It is the destination that is missing.
        if error.status != ExitStatus.TIMED_OUT:
            raise
        advice = f"the {action} may be going on. To wait for it, repeat this with --id {move_id}"
        raise CommandError(f"{error}; {advice}", error.status) from None
    where = "back" if call["destination"] is None else f"to queue '{call['destination']}'"
    text = f"{done.capitalize()} {counted(result['moved'], 'message')} {where}"
    if result["skipped"]:
        text += f", and left {result['skipped']:,} in place"
    if result["problem"]:
        raise CommandError(f"{text}: {result['problem']}", data=result)
    return paragraphs([[text]], {"result": "ok"} | result)


def _explain(call: Invocation) -> Value:
    headers = call.json("headers")
    if not isinstance(headers, dict):
        raise CommandError("--headers must be a JSON object", ExitStatus.USAGE)
    name = call["exchange"] or "amq.default"
    path = call.path("exchanges/{vhost}/{name}/explain", name=name)
    probe = {"routing_key": call["routing_key"] or "", "headers": headers}
    route = call.api.request_json("POST", path, probe)
    blocks = [list(_verdict(route)), list(map(_describe_hop, route["hops"]))]
    return paragraphs(list(filter(None, blocks)), route)


def _verdict(route: Item) -> Iterator[str]:
    if route["refusal"]:
        yield f"The publish would be refused: {route['refusal']['reason']}"
    elif queues := route["queues"]:
        yield f"The message would reach {counted(len(queues), 'queue')}: {', '.join(queues)}"
    else:
        yield "The message would reach no queue. It would be dropped, or returned if mandatory."
    for obstacle in route["obstacles"]:
        problem = _OBSTACLES[obstacle["code"]]
        yield f"Queue '{obstacle['queue']}' {problem}, so the publish would get a nack."
    if not route["may_publish"]:
        yield "This user may not publish it."


def _describe_hop(hop: Item) -> str:
    arguments = f" {compact_json(hop['arguments'])}" if hop["arguments"] else ""
    why = {
        "binding": f"binding '{hop['routing_key']}'{arguments}",
        "alternate": "alternate exchange, as no binding matches",
        "default": "by its name",
    }[hop["via"]]
    source = hop["source"] or "amq.default"
    return f"  exchange '{source}' -> {hop['destination_type']} '{hop['destination']}' ({why})"


VERBS = [
    Verb(
        "peek queue [position]",
        "Show messages without taking them",
        "Peeking at queue '{queue}' in vhost '{vhost}' ...",
        _peek,
        {"count": None, "truncate": None, "delayed": False, "start": None},
        if_not_found=NO_QUEUE,
    ),
    Verb(
        "move queue [destination]",
        "Move messages to a queue, or dead letters back to theirs",
        "Moving messages from queue '{queue}' in vhost '{vhost}' ...",
        partial(_move, "move", "moved"),
        _MOVE_OPTIONS,
        if_not_found=NO_QUEUE,
    ),
    Verb(
        "copy queue [destination]",
        "Copy messages of a queue or a stream to a queue",
        "Copying messages from queue '{queue}' in vhost '{vhost}' ...",
        partial(_move, "copy", "copied"),
        _MOVE_OPTIONS,
        if_not_found=NO_QUEUE,
    ),
    Verb(
        "explain exchange [routing_key]",
        "Show where a message would go, without sending one",
        "Tracing a message through exchange '{exchange}' in vhost '{vhost}' ...",
        _explain,
        {"headers": "{}"},
        if_not_found=("Exchange not found", ExitStatus.UNAVAILABLE),
    ),
]
