"""A form grants and overwrites only what it has shown."""

import json

import pytest
from playwright.sync_api import expect

from tests.management.client import Api
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

RIGHTS = ("configure", "write", "read")


def test_a_permission_starts_from_what_the_user_has(console, api, vhost, new_user):
    console.page.problems.allow("status of 412")
    narrow = new_user("", vhost, "^a", "^b", "^c").credentials[0]
    path = f"permissions/{vhost}/{narrow}"
    console.visit("permissions", vhost=vhost)
    console.click("Set a permission")
    console.fill({"User": new_user("").credentials[0]})
    expect(console.field("Write")).to_have_attribute("placeholder", "Nothing")
    console.fill({"User": narrow})
    expect(console.field("Write")).to_have_value("^b")
    console.fill({"Read": "^mine"})
    api.put(path, configure="", write="^b", read="^c")
    console.click("Save permission", console.dialog)
    console.expect_in_dialog("changed since this form was opened")
    console.submit("Save permission")
    assert [api.get(path)[right] for right in RIGHTS] == ["", "^b", "^mine"]


def test_a_form_offers_only_hosts_in_which_it_can_succeed(new_console, new_user, api, vhost):
    user = new_user("management", vhost)
    api.put(f"permissions/%2F/{user.credentials[0]}", configure="", write="", read=".*")
    console = new_console(user)
    console.visit("queues")
    console.click("New queue")
    expect(console.field("Virtual host").locator("option")).to_have_text([vhost])


def test_a_stale_form_brings_back_no_tag_and_no_user(console, api, new_user):
    console.page.problems.allow("status of (404|412)")
    name = new_user("management,administrator").credentials[0]
    console.visit("users", name)
    console.click("Edit…")
    console.expect_ready("Save user")
    console.field("monitoring").check()
    api.put(f"users/{name}", password="newer", tags="management")
    console.click("Save user", console.dialog)
    console.expect_in_dialog("changed since this form was opened")
    expect(console.field("administrator")).not_to_be_checked()
    console.submit("Save user")
    assert api.as_user(name, "newer").get("whoami")["tags"] == ["management", "monitoring"]

    console.click("Edit…")
    console.expect_ready("Save user")
    api.delete(f"users/{name}")
    console.click("Save user", console.dialog)
    console.expect_in_dialog("deleted since this form was opened")
    assert name not in api.names("users")


def test_a_stale_form_brings_back_no_policy(console, api, vhost):
    console.page.problems.allow("status of (404|412)")
    api.put(f"policies/{vhost}/p", pattern="q", definition={"max-length": 1})
    console.visit("policies", vhost=vhost)
    console.click("Edit…")
    console.expect_ready("Save policy")
    api.delete(f"policies/{vhost}/p")
    console.click("Save policy", console.dialog)
    console.expect_in_dialog("deleted since this form was opened")
    assert api.names(f"policies/{vhost}") == []


def test_the_only_administrator_stays_one(tmp_path, new_console):
    with BrokerProcess(tmp_path / "data", password_hashing="sha256") as broker:
        api = Api.of(broker)
        console = new_console(api)
        console.page.problems.allow("status of 400")
        console.visit("users", "guest")
        console.main.get_by_role("button", name="Edit…").first.click()  # Not the permission's.
        console.field("administrator").uncheck()
        console.click("Save user", console.dialog)
        console.expect_in_dialog("No administrator would be left")
        console.submit("Cancel")
        console.click("Delete…")
        console.expect_in_dialog("No administrator would be left")
        assert api.get("whoami")["tags"] == ["administrator"]
        console.page.close()


def test_limits_are_saved_together_or_not_at_all(console, api, vhost):
    console.visit("vhosts", vhost)
    console.click("Set limits")
    console.fill({"Connections": "5", "Queues": "9" * 30})
    console.click("Save limits", console.dialog)
    console.expect_field_error("Queues", "It must be at most")
    assert api.get(f"vhost-limits/{vhost}") == []


def test_a_file_is_imported_only_into_the_scope_that_it_fits(console, api, vhost, tmp_path):
    console.page.problems.allow("status of 400")
    file = tmp_path / "whole.json"
    queues = [{"vhost": name, "name": name} for name in "ab"]
    file.write_text(json.dumps({"vhosts": [{"name": "a"}, {"name": "b"}], "queues": queues}))
    console.visit("definitions")
    console.choose_import(file, vhost)
    console.expect_text("The file is of several virtual hosts (a, b)")

    ends = {"src-uri": "amqp:///a", "src-queue": "q", "dest-uri": "amqp:///a", "dest-queue": "r"}
    shovel = {"component": "shovel", "name": "drain", "value": ends}
    file.write_text(json.dumps({"queues": [{"name": "q"}], "parameters": [shovel]}))
    console.choose_import(file, vhost)
    console.expect_in_dialog("Queues1 new", "“drain” is left out")
    console.submit("Import")
    console.expect_toast("was imported: 1 new")
    assert (api.names(f"queues/{vhost}"), api.names(f"shovels/{vhost}")) == (["q"], [])


def test_an_edit_of_a_shovel_keeps_its_other_keys(console, api, vhost):
    path, uri = f"parameters/shovel/{vhost}/s", f"amqp:///{vhost}"
    value = {"src-uri": [uri, uri], "src-exchange": "amq.topic", "src-exchange-key": "#"}
    value |= {"dest-uri": uri, "src-delete-after": 9, "dest-queue-args": {"x-max-length": 5}}
    api.put(path, value=value | {"dest-queue": "old"})
    console.visit("shovels", vhost=vhost)
    expect(console.rows).to_contain_text("Running")
    console.click("Edit…")
    destination = console.dialog.get_by_role("group", name="Destination")
    destination.get_by_label("Queue", exact=True).fill("new")
    console.expect_in_dialog("The shovel will create it")
    console.submit("Save shovel")
    assert api.get(path)["value"] == value | {"dest-queue": "new"}
    wait_until(lambda: "new" in api.names(f"queues/{vhost}"))
    console.click("Delete…")
    console.expect_in_dialog("What is published to “amq.topic” from now on is no longer collected")
