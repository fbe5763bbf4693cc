"""Logging in, rights, languages, themes, the keyboard, and a broker in trouble."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.management.client import Api
from tests.management.console.driver import ODD, Console
from tests.support.process import BrokerProcess

pytestmark = pytest.mark.leveret_only

PHONE = {"width": 360, "height": 720}
FOR_EVERYONE = [
    "Overview", "Map", "Queues", "Exchanges", "Bindings", "Find messages", "Discards",
    "Connections", "Channels", "Consumers", "Virtual hosts",
]  # fmt: skip


def sections(console):
    return console.page.locator("aside nav a")


def test_a_login_outlasts_a_reload_and_keeps_no_password(page, api, new_user):
    name = new_user("management").credentials[0]
    api.put(f"users/{name}", password="pässword:1", tags="management")
    console = Console(page, api.url)
    page.problems.allow("status of 401")
    console.visit("discards")
    with page.expect_response("**/api/token") as refusal:
        console.log_in(name, "wrong")
    assert refusal.value.headers["www-authenticate"].startswith("Bearer")
    console.expect_text("The name or the password is wrong.")
    console.log_in(*new_user("").credentials)
    console.expect_text("no tag that allows the console")
    console.log_in(name, "pässword:1")
    console.expect_heading("Discards")
    page.reload()
    console.expect_heading("Discards")

    (token,) = page.evaluate("Object.values({...localStorage, ...sessionStorage})")
    bearer = {"Authorization": f"Bearer {token}"}
    assert (api.status("GET", "whoami", headers=bearer), page.context.cookies()) == (200, [])
    console.click("Log out", page)
    expect(page.get_by_label("Password")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0
    assert api.status("GET", "whoami", headers=bearer) == 401


def test_a_user_sees_only_what_their_tags_allow(new_console, new_user, api, vhost):
    api.put(f"queues/{vhost}/private")
    user = new_user("management", vhost, "", "", "")
    console = new_console(user)
    console.visit("users")
    console.expect_text("Your user lacks the tag")
    expect(sections(console)).to_have_text([*FOR_EVERYONE, "Policies"])
    for title in [*FOR_EVERYONE, "Policies"]:  # None of them asks for what would be refused.
        sections(console).get_by_text(title, exact=True).click()
        console.expect_heading(title)
        expect(console.main.locator(".loading")).to_have_count(0)
    expect(console.main.get_by_role("button", name="New policy")).to_have_count(0)
    assert console.page.problems == []

    console.page.problems.allow("status of 401")
    console.visit("queues", vhost, "private", "messages")
    console.expect_text("You may not see this")
    api.delete(f"users/{user.credentials[0]}")
    console.expect_text("Your session has ended")


def test_every_page_fits_a_phone_in_chinese(vhost, api, open_channel, new_console):
    channel = open_channel(client_properties={"connection_name": ODD * 3})
    channel.queue_declare(name := ODD * 3, arguments={"x-message-tll": 1})
    channel.queue_bind(name, "amq.topic", name)
    channel.basic_consume(name, print)
    (connection,) = api.names(f"vhosts/{vhost}/connections")
    console = new_console(locale="zh-CN", viewport=PHONE)
    page = console.page

    def expect_whole():
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        expect(console.main.locator(".loading")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], page.url
        expect(console.main.locator("img")).to_have_count(0)

    console.visit("queues", vhost, name)
    console.expect_text("你是不是想写“x-message-ttl”")
    expect(page.locator("html")).to_have_attribute("lang", "zh-CN")
    expect_whole()
    for segments, title in (
        (("connections", connection), name),
        (("channels", f"{connection} (1)"), f"{connection} (1)"),
        (("exchanges", vhost, "amq.topic"), "amq.topic"),
        (("vhosts", vhost), vhost),
    ):
        console.visit(*segments)
        console.expect_heading(title)
        expect_whole()
    for link in sections(console).all():
        console.click("菜单", page)
        link.click()
        console.expect_heading(link.text_content())
        expect_whole()


def test_the_theme_and_the_language_follow_the_browser_until_chosen(new_console):
    console = new_console(color_scheme="dark", locale="de-DE")
    page = console.page

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0])

    console.visit("plugins")
    console.expect_heading("Plugins")
    expect(console.rows.filter(has_text="x-consistent-hash")).to_contain_text("Loaded")
    assert brightness() < 64
    page.get_by_label("Theme").select_option("light")
    page.get_by_label("Language").select_option("zh")
    console.expect_heading("插件")
    assert brightness() > 192


def test_a_queue_is_made_found_and_deleted_by_keyboard(console, api, vhost):
    keyboard, new = console.page.keyboard, console.main.get_by_role("button", name="New queue")
    console.visit("queues", vhost=vhost)
    console.expect_text("No queues yet")
    for key in ("Tab", "Enter", "Tab", "Enter"):  # Past the navigation, to the first button.
        keyboard.press(key)
    expect(console.field("Name")).to_be_focused()
    keyboard.press("Escape")
    expect(new).to_be_focused()
    keyboard.press("Enter")
    expect(console.field("Name")).to_be_focused()
    keyboard.type("typed\n")
    console.expect_heading("typed")
    console.page.go_back()
    expect(console.rows).to_have_count(1)
    keyboard.type("/other")
    console.expect_text("Nothing matches “other”")

    console.visit("queues", vhost, "typed")
    console.main.get_by_role("button", name="Delete…").press("Enter")
    expect(console.dialog.get_by_role("button", name="Cancel")).to_be_focused()
    expect(console.dialog.get_by_role("button", name="Delete queue")).to_be_enabled()
    console.page.problems.allow("status of 404")
    keyboard.press("Tab")
    keyboard.press("Enter")
    console.expect_heading("Queues")
    assert api.names(f"queues/{vhost}") == []


def test_an_alarm_an_outage_and_a_restart_are_each_reported(tmp_path, new_console):
    with BrokerProcess(tmp_path / "data", disk_free_bytes_min=1 << 60) as broker:
        console = new_console(Api(broker.http_url))
        console.page.problems.allow("status of (401|503)|net::ERR_")
        console.visit()
        console.expect_text("Disk alarm: publishers are blocked")
        expect(console.main.locator(".gauge.error")).to_contain_text("Disk")
        broker.stop()
        console.expect_text("The broker has not answered since")
        expect(console.tile("Queues")).to_have_text("0")
        broker.settings["http_port"] = urlsplit(broker.http_url).port
        broker.start()
        console.expect_text("Your session has ended")
