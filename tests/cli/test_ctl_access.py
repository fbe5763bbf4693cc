import json
import stat

import pika
import pytest
from pika.exceptions import ProbableAuthenticationError

from tests.cli.commands import SAMPLES

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def log_in(connect):
    def with_password(user, password, vhost="/"):
        return connect(credentials=pika.PlainCredentials(user, password), virtual_host=vhost)

    return with_password


def test_the_life_of_a_user(ctl, log_in):
    ctl("add_user", "ann", stdin="first secret\r\n")
    assert ctl.failure(70, "add_user", "ann", "other") == 'User "ann" already exists'
    ctl("set_permissions", "ann", "^a", "", ".*")
    ctl("set_user_tags", "ann", "monitoring", "mine")
    log_in("ann", "first secret").close()
    ctl("change_password", "ann", "--", "-second")
    assert ["ann", "[monitoring, mine]"] in ctl.rows("list_users")
    assert ctl.rows("authenticate_user", "ann", "--", "-second") == [["Success"]]
    assert "invalid credentials" in ctl.failure(65, "authenticate_user", "ann", "first secret")
    assert "not provided" in ctl.failure(65, "change_password", "ann")
    ctl("clear_password", "ann")
    with pytest.raises(ProbableAuthenticationError):
        log_in("ann", "-second")
    ctl("delete_user", "ann")
    assert ctl.failure(67, "change_password", "ann", "third") == 'User "ann" does not exist'


def test_vhosts_and_permissions(ctl):
    vhost = ["-p", "a/b"]
    ctl("add_vhost", "a/b", "--description", "The shop", "--tags", "old")
    ctl("add_vhost", "a/b")
    ctl("set_vhost_tags", "a/b", "x", "y")
    assert ["a/b", "The shop", "x,y"] in ctl.rows("list_vhosts", "name", "description", "tags")
    ctl(*vhost, "set_permissions", "guest", r"^a\.", "", ".*")
    assert ctl.rows("list_permissions", *vhost) == [["guest", r"^a\.", "", ".*"]]
    assert ["a/b", r"^a\.", "", ".*"] in ctl.rows("list_user_permissions", "guest")
    for exchange in ("one", "two"):
        ctl("set_topic_permissions", *vhost, "guest", exchange, "w", "r")
    ctl("clear_topic_permissions", *vhost, "guest", "one")
    assert ctl.rows("list_topic_permissions", *vhost) == [["guest", "two", "w", "r"]]
    assert ctl.rows("list_user_topic_permissions", "guest") == [["a/b", "two", "w", "r"]]
    for _ in range(2):
        ctl("clear_permissions", *vhost, "guest")
    assert "nobody" in ctl.failure(67, "clear_permissions", *vhost, "nobody")
    ctl("delete_vhost", "a/b")
    assert ctl.failure(65, "delete_vhost", "a/b") == "Virtual host 'a/b' does not exist"
    assert "a/b" in ctl.failure(69, "set_permissions", *vhost, "guest", "", "", "")


def test_limits(ctl):
    ctl("set_user_limits", "guest", '{"max-connections": 50, "max-channels": 60}')
    ctl("clear_user_limits", "guest", "max-channels")
    assert ctl.rows("list_user_limits", "--global") == [["guest", '{"max-connections":50}']]
    ctl("clear_user_limits", "guest", "all")
    assert ctl.rows("list_user_limits", "--user", "guest") == [["{}"]]
    ctl("set_vhost_limits", '{"max-connections": 50}')
    ctl("set_vhost_limits", '{"max-queues": 70}')
    assert "whole numbers" in ctl.failure(69, "set_vhost_limits", '{"max-queues": "1"}')
    assert ctl.rows("list_vhost_limits") == [['{"max-queues":70}']]
    ctl("clear_vhost_limits")
    assert ctl.rows("list_vhost_limits") == []


@pytest.mark.parametrize("kind", ["", "operator_"])
def test_policies(ctl, kind):
    words = [f"set_{kind}policy", "cap", "^a"]
    ctl(*words, '{"max-length": 5}', "--priority", "-1", "--apply-to", "queues")
    row = ["/", "cap", "^a", "queues", '{"max-length":5}', "-1"]
    assert ctl.rows(f"list_{kind}policies") == [row]
    assert "nonsense" in ctl.failure(69, *words, '{"nonsense": 5}')
    ctl(f"clear_{kind}policy", "cap")
    assert ctl.failure(69, f"clear_{kind}policy", "cap") == "Parameter does not exist"


def test_parameters(ctl):
    ctl("set_parameter", "vhost-limits", "limits", '{"max-queues": 70}')
    assert ctl.rows("list_parameters") == [["vhost-limits", "limits", '{"max-queues":70}']]
    ctl("clear_parameter", "vhost-limits", "limits")
    ctl("set_cluster_name", "blue")
    ctl("set_global_parameter", "sizes", "[1, 2]")
    parameters = dict(ctl.rows("list_global_parameters"))
    assert (parameters["cluster_name"], parameters["sizes"]) == ('"blue"', "[1,2]")
    ctl("clear_global_parameter", "sizes")
    assert "not valid JSON" in ctl.failure(69, "set_global_parameter", "sizes", "[")


def test_definitions_come_in_and_go_out(ctl, log_in, tmp_path):
    saved_on_windows = tmp_path / "in.json"
    saved_on_windows.write_text((SAMPLES / "definitions.json").read_text(), encoding="utf-16")
    ctl("import_definitions", saved_on_windows)
    log_in("mover", "old secret", "store").close()
    ctl("add_user", "newcomer", "secret")
    file = tmp_path / "out.json"
    file.touch(0o644)
    result = ctl.attempt("export_definitions", file)
    warning, advice = result.stderr.splitlines()
    assert (result.returncode, stat.S_IMODE(file.stat().st_mode)) == (0, 0o600)
    assert 'user "newcomer"' in warning
    assert "password_hashing" in advice
    ctl("delete_user", "newcomer")
    assert "orders" in [q["name"] for q in json.loads(ctl("export_definitions", "-"))["queues"]]
    ctl("import_definitions", "-", stdin=file.read_text())
    ctl("authenticate_user", "newcomer", "secret")
    ctl("delete_user", "newcomer")
    ctl("delete_vhost", "store")


def test_bad_definitions_are_named(ctl):
    assert "line 2" in ctl.failure(65, "import_definitions", "-", stdin="{\n,")
    assert "NaN" in ctl.failure(65, "import_definitions", "-", stdin='{"queues": NaN}')


def test_the_export_of_one_vhost_needs_its_name(ctl, channel, name):
    export = json.dumps({"queues": [{"name": name}]})
    problem = ctl.failure(69, "import_definitions", "-", stdin=export)
    assert (name in problem, "give -p" in problem) == (True, True)
    ctl("import_definitions", "-p", "/", "-", stdin=export)
    channel.queue_declare(name, passive=True)


def test_an_export_names_what_rabbitmq_may_refuse(ctl):
    quorum = {"x-queue-type": "quorum", "x-delivery-limit": 3}
    queues = {
        "a": {"x-delivery-limit": 3},
        "b": quorum | {"x-max-priority": 2, "x-overflow": "reject-publish-dlx"},
        "c": {"x-queue-mode": "sleepy"},
        "fine": {"x-queue-mode": "lazy", "x-max-priority": 2},
        "fine too": quorum,
    }
    policies = {
        "p": {"park": False},
        "q": {"delayed-retry-min": 5, "message-groups": True},
        "fine": {"delivery-limit": 3, "queue-version": 2},
    }
    delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "topic"}}
    file = {
        "exchanges": [{"name": "later", **delayed}],
        "queues": [{"name": name, "arguments": given} for name, given in queues.items()],
        "policies": [{"name": n, "pattern": "^z", "definition": d} for n, d in policies.items()],
    }
    ctl("add_vhost", "back")
    ctl("import_definitions", "-p", "back", "-", stdin=json.dumps(file))
    ctl("set_operator_policy", "-p", "back", "o", "^z", '{"queue-version": 3}')
    result = ctl.attempt("export_definitions", "-")
    ctl("delete_vhost", "back")
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if '"back"' in line] == [
        f'Warning: RabbitMQ may refuse {entry} in vhost "back", for {settings}.'
        for entry, settings in [
            ('classic queue "a"', "x-delivery-limit"),
            ('quorum queue "b"', "x-max-priority, x-overflow"),
            ('classic queue "c"', "x-queue-mode"),
            ('exchange "later"', "its type, x-delayed-message"),
            ('policy "p"', "park"),
            ('policy "q"', "delayed-retry-min, message-groups"),
            ('operator policy "o"', "queue-version"),
        ]
    ]
