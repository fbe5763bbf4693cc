"""Errors stand beside their fields in the page's language, and what was typed is kept."""

import re

import pytest
from playwright.sync_api import expect

from tests.management.console.driver import Console

pytestmark = pytest.mark.leveret_only


def test_a_refusal_is_a_chinese_sentence_beside_its_field(vhost, new_console):
    console = new_console(locale="zh-CN")
    console.page.problems.allow("status of 40[01]")
    console.visit("queues", vhost=vhost)
    console.click("新建队列")
    console.click("创建队列", console.dialog)
    console.expect_field_error("名称", "此项必填")
    console.choose("添加参数", "x-message-ttl")
    console.fill({"名称": "q", "x-message-ttl": "-1"})
    console.click("创建队列", console.dialog)
    console.expect_field_error("x-message-ttl", "不能小于 0")
    console.fill({"名称": "amq.q", "x-message-ttl": "1"})
    expect(console.dialog.get_by_role("alert")).to_have_count(0)
    console.click("创建队列", console.dialog)
    console.expect_field_error("名称", "保留名称")

    console.visit("permissions", vhost=vhost)
    console.click("设置权限")
    console.fill({"用户": "nobody"})
    console.click("保存权限", console.dialog)
    console.expect_field_error("用户", "用户“nobody”不存在")


def test_a_refusal_finds_its_field_in_each_form(console, api, vhost, new_user):
    console.page.problems.allow("status of (400|404|412)")
    api.put(f"queues/{vhost}/q")
    user = new_user("").credentials[0]
    binding = {"From the exchange": "amq.topic", "Destination": "q"}
    for page, button, verb, values, label, text in (
        ("queues", "New queue", "Create queue", {}, "Name", ("q", "“q” already exists")),
        ("exchanges", "New exchange", "Create exchange", {}, "Name", ("x" * 256, "255 bytes")),
        ("bindings", "New binding", "Bind", binding, "Destination", ("r", "no queue “r”")),
        ("bindings", "New binding", "Bind", binding, "From the exchange", ("q", "no exchange")),
        ("bindings", "New binding", "Bind", binding, "Binding key", ("k" * 256, "255 bytes")),
        (
            "permissions",
            "Set a permission",
            "Save permission",
            {"User": user},
            "Write",
            ("*", ".*"),
        ),
    ):
        console.visit(page, vhost=vhost)
        console.click(button)
        console.fill(values | {label: text[0]})
        console.click(verb, console.dialog)
        console.expect_field_error(label, text[1])
        console.submit("Cancel")


def test_a_typed_message_outlasts_escape_and_the_session(page, api, vhost, new_user):
    page.problems.allow("status of 401")
    api.put(f"queues/{vhost}/q")
    name, password = new_user("management", vhost).credentials
    console = Console(page, api.url)
    console.visit("queues", vhost, "q")
    console.log_in(name, password)
    console.click("Publish…")
    console.fill({"Body": "given up"})
    console.submit("Cancel")
    console.click("Publish…")
    expect(console.field("Body")).to_have_value("")
    console.fill({"Body": "typed with care"})
    page.keyboard.press("Escape")
    console.expect_toast("What you typed is kept")
    console.click("Publish…")
    expect(console.field("Body")).to_have_value("typed with care")

    api.put(f"users/{name}", password="other", tags="management")
    console.expect_text("Your session has ended")
    console.log_in(name, "other")
    console.submit("Publish message")
    assert [message["payload"] for message in api.take(vhost, "q")] == ["typed with care"]
    console.click("Publish…")
    expect(console.field("Body")).to_have_value("")


@pytest.mark.parametrize("name", ["without-permissions", "..", "~x"])
def test_a_user_may_have_any_name(console, api, name):
    console.page.problems.allow("status of 404")
    console.visit("users")
    console.click("New user")
    console.fill({"Name": name})
    console.submit("Save user")
    assert name in api.names("users")
    console.click("Delete…")
    console.submit("Delete user")
    assert name not in api.names("users")


def test_stray_spaces_in_a_name_are_shown(console, vhost):
    console.visit("queues", vhost=vhost)
    console.click("New queue")
    console.fill({"Name": "a\N{ZERO WIDTH SPACE}b "})
    console.expect_in_dialog(r"are part of this name: “a\u{200b}b␣”")
    console.submit("Create queue")
    console.click("Delete…")
    expect(console.dialog.get_by_role("heading")).to_have_text(re.compile("b␣”"))
