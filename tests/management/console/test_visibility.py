"""A user is offered only the controls, links and virtual hosts that they can use."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.leveret_only


def expect_actions(console, titles):
    expect(console.main.locator(".page-head .actions .button")).to_have_text(titles)


def test_controls_follow_the_permission(new_console, new_user, api, vhost, open_channel):
    channel = open_channel()
    channel.queue_declare("mine.exclusive", exclusive=True)
    for name in ("mine", "theirs"):
        channel.exchange_declare(name)
        channel.queue_declare(name)
        channel.queue_bind(name, name)
    user = new_user("management", vhost, "^mine", "^mine", "^mine")
    console = new_console(user)
    for kind, name, titles in (
        ("queues", "mine", ["Pause…", "Map", "Purge…", "Delete…"]),
        ("queues", "theirs", ["Map"]),
        ("queues", "mine.exclusive", ["Pause…", "Map"]),
        ("exchanges", "mine", ["Publish…", "Map", "Delete…"]),
        ("exchanges", "theirs", ["Map"]),
    ):
        console.visit(kind, vhost, name)
        console.expect_heading(name)
        expect_actions(console, titles)
    expect(console.main.get_by_role("button", name="New binding")).to_have_count(0)
    console.visit("bindings")
    expect(console.rows.locator(".buttons")).to_have_text(["Unbind…", ""])

    console.visit("queues")
    expect_actions(console, ["New queue"])
    api.put(f"permissions/{vhost}/{user.credentials[0]}", configure="", write="", read=".*")
    for section in ("queues", "exchanges", "bindings"):
        console.visit(section)
        console.expect_heading(section.title())
        expect_actions(console, [])


def test_an_administrator_without_a_permission_is_told_so(new_console, new_user, api, vhost):
    api.put(f"queues/{vhost}/q")
    console = new_console(new_user("administrator"))
    console.visit("queues", vhost, "q")
    console.expect_text("so you can look but not act")
    expect_actions(console, ["Map"])


def test_monitoring_gets_links_only_to_its_own_vhosts(
    new_console, new_user, api, vhost, open_channel
):
    channel = open_channel()
    channel.queue_declare("q")
    channel.basic_consume("q", print)
    console = new_console(new_user("monitoring", "%2F"))
    console.visit("channels")
    console.main.get_by_label("Virtual host").select_option(vhost)
    expect(console.main.locator("[aria-busy=true], .loading")).to_have_count(0)
    console.rows.get_by_role("link").click()
    expect(console.rows.locator("td:first-child")).to_have_text("q")
    expect(console.rows.get_by_role("link", name="q", exact=True)).to_have_count(0)
    console.page.locator("aside").get_by_role("link", name="Queues").click()
    console.expect_text("No queues yet")
    expect(console.main.get_by_label("Virtual host")).to_have_count(0)


def test_another_users_channel_is_not_a_link(new_console, new_user, vhost, open_channel):
    user = new_user("management", vhost)
    for tag, channel in (("own", open_channel(user)), ("other", open_channel())):
        channel.queue_declare("q")
        channel.basic_consume("q", print, consumer_tag=tag)
    console = new_console(user)
    console.visit("consumers")
    for tag, links in (("own", 2), ("other", 1)):
        expect(console.rows.filter(has_text=tag).get_by_role("link")).to_have_count(links)


def test_the_navigation_forgets_a_deleted_host(console, api, vhost):
    console.page.problems.allow("status of 404")
    console.visit("queues", vhost=vhost)
    console.expect_text("No queues yet")
    console.visit("discards")
    leading_there = console.page.locator(f"aside a[href*='{vhost}']")
    expect(leading_there.first).to_be_visible()
    api.delete(f"vhosts/{vhost}")
    expect(leading_there).to_have_count(0)

    console.click("Live", console.page)
    console.page.go_back()
    expect(console.page.locator(".toast")).to_contain_text(f"“{vhost}” does not exist")
    expect(console.main).not_to_contain_text("Not found")
    assert vhost not in console.page.url
