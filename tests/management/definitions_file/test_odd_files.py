"""Files that RabbitMQ 3.10 or 4.3 loads although no export of theirs looks like that."""

import base64
import hashlib
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import leveret
from tests.cli.commands import Ctl
from tests.management.client import Api

HASH = base64.b64encode(b"salt" + hashlib.sha256(b"saltsecret").digest()).decode()
BY_HAND = rb"""// Written by hand.
{
  "policies": [
    {"name": "p", "pattern": "^a\.b\d", 'definition': {"max-length": 1,},}, /* "x": [ */
  ],
  "queues": ["The queues, // all of them", null, {"name": 'it\'s "q",]'},], // Done
}"""


def test_comments_commas_quotes_and_backslashes_are_read_as_by_rabbitmq_3(api, vhost):
    assert api.status("POST", f"definitions/{vhost}", BY_HAND) == 204
    assert api.get(f"policies/{vhost}/p")["pattern"] == r"^a\.b\d"
    assert api.names(f"queues/{vhost}") == ['it\'s "q",]']
    assert api.status("POST", "definitions", b"") == 204


def test_leveretctl_reads_the_same(managed, api, vhost):
    ctl = Ctl("--data-dir", managed.data_dir)
    ctl("import_definitions", "-p", vhost, "-", stdin=BY_HAND)
    assert ctl.failure(65, "import_definitions", "-") == "- is empty"
    assert api.names(f"queues/{vhost}") == ['it\'s "q",]']


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b'{\r\n "queues": [\r\n  {"name": "\xc3\xa9" "a"}]}', "line 3, column 16: expected ','"),
        (b'/* a\nb */ {"a": "\\.\\.",\n "b": [1,,]}', "line 3, column 11: trailing comma"),
        (b'{"queues": [\n', "line 2, column 1: the text ends too early"),
        (b'\xef\xbb\xbf{\n"a": "caf\xe9"}', "line 2, column 10: the text is not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=["no comma", "after repairs", "cut short", "not UTF-8", "deep"],
)
def test_what_is_not_json_is_refused_with_its_line_and_column(api, text, reason):
    answer = api.send("POST", "definitions", text)
    assert answer.status == 400
    assert reason in answer.json["reason"]


TEXT = st.text("a,]}/*'\"\\\né", max_size=6)
VALUES = st.recursive(
    TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8
)


@given(VALUES, st.binary(max_size=4) | TEXT.map(str.encode))
def test_a_repair_changes_no_value_and_gives_json_or_a_position(value, tail):
    from leveret.broker.errors import RefusalError
    from leveret.management.definitions_file.syntax import to_strict_json

    text = b"/* '\" */ [%s, // ]\n]" % json.dumps(value, ensure_ascii=False).encode()
    assert json.loads(to_strict_json(text)) == [value]
    with suppress(RefusalError):
        json.loads(to_strict_json(text[: -len(tail)] + tail))


def test_bindings_of_the_default_exchange_are_left_out(api, vhost):
    link = {"source": "", "destination": "q", "destination_type": "queue", "routing_key": "q"}
    links = [link, link | {"routing_key": "k"}, link | {"source": "amq.direct"}]
    links.append(links[-1] | {"destination": "", "destination_type": "exchange"})
    api.post(f"definitions/{vhost}", queues=[{"name": "q"}], bindings=links)
    found = [
        (binding["source"], binding["routing_key"]) for binding in api.get(f"bindings/{vhost}")
    ]
    assert sorted(found) == [("", "q"), ("amq.direct", "q")]


@pytest.mark.parametrize(
    ("entry", "shown"),
    [
        ({"durable": None, "auto_delete": None}, {"durable": True, "auto_delete": False}),
        ({"durable": 0, "auto_delete": "True"}, {"durable": False, "auto_delete": True}),
        ({"type": "rabbit_quorum_queue"}, {"type": "quorum"}),
        ({"type": "undefined", "arguments": ""}, {"type": "classic", "arguments": {}}),
        ({"arguments": {"x-queue-type": "undefined"}}, {"type": "classic"}),
        (
            {"arguments": {"x-message-ttl": "60000", "x-max-length": 5.0, "x-expires": None}},
            {"arguments": {"x-message-ttl": 60000, "x-max-length": 5}},
        ),
        (
            {"arguments": {"x-message-deduplication": "true", "mine": "5"}},
            {"arguments": {"x-message-deduplication": True, "mine": "5"}},
        ),
    ],
)
def test_queues(api, vhost, entry, shown):
    api.post(f"definitions/{vhost}", queues=[{"name": "q"} | entry])
    assert api.get(f"queues/{vhost}/q?columns={','.join(shown)}") == shown


def test_exchanges(api, vhost):
    odd = {"internal": None, "auto_delete": 0, "arguments": {"alternate-exchange": None}}
    entries = [{"name": "amq.direct", "vhost": "absent"}, {"name": "e", "type": "topic"} | odd]
    api.post("definitions", exchanges=[{"vhost": vhost} | entry for entry in entries])
    shown = {"durable": True, "internal": False, "auto_delete": False, "arguments": {}}
    assert api.get(f"exchanges/{vhost}/e?columns={','.join(shown)}") == shown


@pytest.mark.parametrize(
    ("entry", "queue_type"),
    [
        ({"metadata": [], "limits": ""}, "classic"),
        ({"metadata": {"description": [], "default_queue_type": "rabbit_quorum_queue"}}, "quorum"),
    ],
)
def test_virtual_hosts(api, vhost, entry, queue_type):
    api.post("definitions", vhosts=[{"name": vhost} | entry], rabbit_version=[])
    shown = api.get(f"vhosts/{vhost}")
    assert (shown["description"], shown["default_queue_type"]) == ("", queue_type)


def test_policies(api, vhost):
    keys = {"message-ttl": 10**13, "consumer-disconnected-timeout": 1, "member-placement-tag": "a"}
    rule = {"pattern": r"^\Qa.b|\E", "definition": keys}
    operators = {"pattern": "b", "definition": {"delayed-retry-type": "disabled"}}
    api.post(
        f"definitions/{vhost}",
        policies=[{"name": "p"} | rule],
        parameters=[{"component": "operator_policy", "name": "o", "value": operators}],
        queues=[{"name": "a.b|"}, {"name": "axb|"}],
    )
    found = [(queue["policy"], queue["operator_policy"]) for queue in api.get(f"queues/{vhost}")]
    assert found == [("p", "o"), ("", "o")]


def test_users():
    rights = {"configure": "a", "write": "b", "read": "c"}
    sha512 = base64.encodebytes(b"salt" + hashlib.sha512(b"saltsecret").digest()).decode()
    users = [
        {"name": "old", "password": "secret", "administrator": True, "permissions": {"/": rights}},
        {"name": "wrapped", "password_hash": sha512, "tags": "management"},
        {"name": "odd", "password_hash": HASH, "hashing_algorithm": "bcrypt", "tags": "management"},
    ]
    with leveret.Broker(password_hashing="sha512") as broker:
        api = Api(broker.http_url)
        api.post("definitions", users=users)
        assert rights.items() <= api.as_user("old").get("permissions/%2F/old").items()
        assert api.as_user("wrapped").status("GET", "whoami") == 200
        assert api.as_user("odd").status("GET", "whoami") == 401


def test_a_binding_of_an_mqtt_session_that_is_not_in_the_file_is_left_out(api, vhost):
    binding = {"source": "amq.topic", "destination_type": "queue", "routing_key": "t"}
    bindings = [binding | {"destination": name} for name in ("mqtt-subscription-mqos1", "q")]
    api.post(f"definitions/{vhost}", queues=[{"name": "q"}], bindings=bindings)
    assert [one["destination"] for one in api.get(f"definitions/{vhost}")["bindings"]] == ["q"]


def test_a_vhosts_export_says_where_it_is_from_and_has_no_stomp_subscription(api, vhost):
    api.put(f"vhosts/{vhost}", description="Shop", defaultqueuetype="quorum")
    api.put(f"vhost-limits/{vhost}/max-queues", value=7)
    api.put(f"queues/{vhost}/stomp-subscription-x", auto_delete=True)
    exported = api.get(f"definitions/{vhost}")
    assert (exported["original_vhost_name"], exported["description"]) == (vhost, "Shop")
    assert exported["metadata"]["default_queue_type"] == "quorum"
    assert (exported["limits"], exported["queues"]) == ({"max-queues": 7}, [])
