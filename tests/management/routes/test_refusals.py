"""A refusal has a stable code, its parameters and its field, so that a client can word it."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.errors import RefusalError
from leveret.management.json_codec import from_json

RIGHTS = {"configure": "", "write": "", "read": ""}


def cause(answer):
    return answer.json["code"], answer.json.get("field"), answer.json["parameters"]


@pytest.mark.parametrize(
    ("name", "value", "code", "parameters"),
    [
        ("message-ttl", -1, "too_small", {"min": 0}),
        ("expires", 0, "too_small", {"min": 1}),
        ("max-length", "5", "wrong_type", {"expected": "integer"}),
        ("park", 1, "wrong_type", {"expected": "boolean"}),
        ("dead-letter-exchange", 1, "wrong_type", {"expected": "string"}),
        ("dead-letter-exchange", "x" * 256, "too_long", {"bytes_max": 255}),
        ("dead-letter-strategy", "x", "not_a_choice", {"choices": "at-most-once, at-least-once"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_argument_and_a_policy_key_name_their_field(api, vhost, name, value, code, parameters):
    declared = api.send("PUT", f"queues/{vhost}/q", {"arguments": {f"x-{name}": value}})
    assert cause(declared) == (code, f"arguments.x-{name}", parameters)
    policy = api.send("PUT", f"policies/{vhost}/p", {"pattern": "", "definition": {name: value}})
    assert cause(policy) == (code, f"definition.{name}", parameters)


@pytest.mark.parametrize(
    ("path", "body", "code", "field"),
    [
        ("queues/{}/amq.q", {}, "reserved_name", "name"),
        ("queues/{}/q", {"durable": 5}, "wrong_type", "durable"),
        ("exchanges/{}/x", {"type": "topik"}, "not_a_choice", "type"),
        ("policies/{}/p", {"definition": {}}, "required", "pattern"),
        ("policies/{}/p", {"pattern": "(", "definition": {}}, "invalid_pattern", "pattern"),
        ("policies/{}/p", {"pattern": "", "definition": {"a": 1}}, "unknown_key", "definition.a"),
        ("permissions/{}/guest", RIGHTS | {"write": "["}, "invalid_pattern", "write"),
        ("permissions/{}/nobody", RIGHTS, "not_found", "user"),
        ("vhost-limits/{}", {"max-queues": 1 << 63}, "too_large", "max-queues"),
    ],
)
def test_a_form_is_told_which_field_is_wrong(api, vhost, path, body, code, field):
    assert cause(api.send("PUT", path.format(vhost), body))[:2] == (code, field)


@pytest.mark.parametrize(
    ("kind", "body", "field"),
    [
        ("headers", {"arguments": {"x-match": "some"}}, "arguments.x-match"),
        ("x-consistent-hash", {"routing_key": "a"}, "routing_key"),
    ],
)
def test_a_binding_is_told_what_its_exchange_refuses(api, vhost, kind, body, field):
    api.put(f"exchanges/{vhost}/x", type=kind)
    assert cause(api.send("POST", f"bindings/{vhost}/e/x/e/amq.topic", body))[1] == field


def test_a_missing_right_and_a_missing_object_are_named(api, vhost, new_user):
    reader = new_user("management", vhost, configure="")
    wanted = {"right": "configure", "kind": "queue", "name": "q"}
    assert cause(reader.send("PUT", f"queues/{vhost}/q", {})) == ("access_refused", None, wanted)
    bound = api.send("POST", f"bindings/{vhost}/e/amq.topic/q/q", {})
    assert cause(bound) == ("not_found", None, {"kind": "queue", "name": "q"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("method", "path"), [("PUT", "queues/{}/q"), ("POST", "definitions/{}")])
def test_a_missing_comma_is_given_its_place(api, vhost, method, path, encoding):
    text = '{\r\n "队": 1\r\n  "b": 2}'.encode(encoding)
    code, _, parameters = cause(api.send(method, path.format(vhost), text))
    assert (code, parameters["line"], parameters["column"]) == ("not_json", 3, 3)


@settings(derandomize=True, max_examples=300, database=None)
@given(st.binary(max_size=12) | st.text('{}[]":,a1\\\n', max_size=12).map(str.encode))
def test_any_bytes_are_read_or_refused(text):
    with suppress(RefusalError):
        assert isinstance(from_json(text, dict[str, int]), dict)
