"""An import says what it takes and leaves out, and refuses a file that is meant for elsewhere."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.management.client import Api
from tests.management.impact.dry_runs import confirm, dry_run, fill, notes, totals
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("file", "query", "code"),
    [
        ({"name": "app", "version": "1.0.0", "dependencies": {}}, "", "not_definitions"),
        ({"queue": [{"name": "q"}]}, "", "misspelt_section"),
        ({"Queues": [{"name": "q"}], "exchanges": []}, "?strict=true", "misspelt_section"),
        ({}, "?strict=true", "not_definitions"),
        (
            {"queues": [{"name": "q", "vhost": "a"}, {"name": "r", "vhost": "b"}]},
            "?strict=true",
            "several_vhosts",
        ),
    ],
)
def test_a_file_that_is_not_for_here_is_refused(api, vhost, file, query, code):
    for prefix in ("dry-run/", ""):
        assert api.send("POST", f"{prefix}definitions/{vhost}{query}", file).json["code"] == code
    assert api.names(f"queues/{vhost}") == []


def test_an_import_says_what_it_takes_leaves_out_and_drops(api, vhost):
    fill(api, vhost, "old", 3)
    fill(api, vhost, "same", 0)
    file = {
        "rabbit_version": "3.12.0",
        "owner": "billing",
        "users": [{"name": "nobody"}],
        "queues": [{"name": "old", "durable": False}, {"name": "same"}, {"name": "new"}],
        "policies": [{"name": "p", "pattern": "old", "definition": {"max-length": 1}}],
    }
    request = "POST", f"definitions/{vhost}?strict=true", file
    shown = dry_run(api, *request)
    assert shown["imported"]["sections"] == {
        "queues": {"created": 1, "replaced": 0, "unchanged": 2},
        "policies": {"created": 1, "replaced": 0, "unchanged": 0},
    }
    assert notes(shown["imported"]["left_out"]) == [
        ("unknown_section", "owner"),
        ("section_out_of_scope", "users", 1),
        ("kept_as_is", "queue", "old"),
    ]
    assert totals(shown) == {"messages": 2}
    fill(api, vhost, "old", 1)
    refused = confirm(api, shown, *request)
    assert (refused.status, api.names(f"queues/{vhost}")) == (409, ["old", "same"])
    assert confirm(api, refused.json["impact"], *request).json["imported"] == shown["imported"]
    assert api.names(f"queues/{vhost}") == ["new", "old", "same"]


def test_importing_an_export_again_would_change_nothing(api, vhost):
    fill(api, vhost, "q", 0, arguments={"x-max-length": 5})
    api.post(f"bindings/{vhost}/e/amq.topic/q/q", routing_key="#")
    api.put(f"operator-policies/{vhost}/p", pattern="", definition={"max-length": 9})
    api.put(f"vhost-limits/{vhost}", **{"max-queues": 9})
    shown = dry_run(api, "POST", "definitions?strict=true", api.get("definitions"))
    sections = shown["imported"]["sections"]
    assert sections.keys() >= {"users", "vhosts", "permissions", "parameters", "queues", "bindings"}
    assert {(section["created"], section["replaced"]) for section in sections.values()} == {(0, 0)}
    assert (shown["imported"]["left_out"], shown["notes"], totals(shown)) == ([], [], {})


def test_a_copy_of_a_virtual_host_does_not_drain_the_original(api, vhost):
    inside, copy = f"amqp:///{vhost}", f"{vhost}-copy"
    shovel = {"src-uri": inside, "src-queue": "a", "dest-uri": inside, "dest-queue": "b"}
    api.put(f"parameters/shovel/{vhost}/s", value=shovel)
    file = api.get(f"definitions/{vhost}")
    api.delete(f"parameters/shovel/{vhost}/s")
    api.put(f"vhosts/{copy}")
    done = api.send("POST", f"definitions/{copy}?strict=true&at_most=", file).json
    assert notes(done["imported"]["left_out"]) == [("foreign_shovel", "s")]
    assert api.get(f"parameters/shovel/{copy}") == []
    api.delete(f"vhosts/{copy}")
    restored = dry_run(api, "POST", f"definitions/{vhost}?strict=true", file)
    assert notes(restored["notes"]) == [("shovel_starts", "s")]


def test_an_import_that_replaces_the_password_keeps_its_own_session(api, new_user):
    user = new_user("administrator")
    token = {"Authorization": f"Bearer {user.post('token')['token']}"}
    file = {"users": [{"name": user.credentials[0], "password": "new", "tags": "administrator"}]}
    done = api.anonymous().send("POST", "definitions?at_most=", file, token)
    assert notes(done.json["notes"]) == [("own_password",)]
    assert api.anonymous().status("GET", "whoami", None, token) == 200
    assert user.status("GET", "whoami") == 401


def test_a_long_import_applies_its_limits_right_after_it_has_counted(tmp_path):
    policy = {"name": "p", "pattern": "q", "definition": {"max-length": 1}}
    file = {
        "vhosts": [{"name": "new"}],
        "global_parameters": [{"name": str(number), "value": 1} for number in range(1000)],
        "policies": [policy | {"vhost": vhost} for vhost in ("/", "new")],
    }
    with BrokerProcess(tmp_path, password_hashing="sha256") as broker, ThreadPoolExecutor() as pool:
        api = Api.of(broker)
        answer = pool.submit(api.post, "definitions?at_most=messages:0", **file)
        wait_until(lambda: "new" in api.names("vhosts"))
        assert api.names("policies/%2F") == ["p"]
        answer.result()
        assert api.names("policies/new") == ["p"]
