"""leveretctl exports and imports definitions."""

import json
import stat

import pytest

from tests.cli.commands import SAMPLES

pytestmark = pytest.mark.leveret_only


def test_definitions_are_imported_and_exported(ctl, log_in, tmp_path):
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
        "c": {"x-queue-mode": "sleepy", "x-queue-version": 1},
        "fine": {"x-queue-mode": "lazy", "x-max-priority": 2},
        "fine too": quorum,
    }
    policies = {
        "p": {"ha-mode": "all", "park": False},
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
            ('classic queue "c"', "x-queue-mode, x-queue-version"),
            ('exchange "later"', "its type, x-delayed-message"),
            ('policy "p"', "ha-mode, park"),
            ('policy "q"', "delayed-retry-min, message-groups"),
            ('operator policy "o"', "queue-version"),
        ]
    ]
