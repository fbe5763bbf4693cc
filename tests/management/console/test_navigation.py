"""Sorting, scrolling and the keyboard's focus, on a desk and on a phone."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.leveret_only

PHONE = {"width": 360, "height": 720}
IS_FOCUS_IN_SIGHT = """() => {
    const { left, top, width } = document.activeElement.getBoundingClientRect();
    return document.activeElement.contains(document.elementFromPoint(left + width / 2, top + 4));
}"""


def declare(api, vhost, count):
    queues = [{"name": f"q{number:03}", "durable": False} for number in range(count)]
    api.post(f"definitions/{vhost}", queues=queues)


def link(console, name):
    return console.main.get_by_role("link", name=name, exact=True)


def test_a_phone_shows_rates_and_sorts_by_any_column(new_console, api, vhost):
    declare(api, vhost, 3)
    api.publish(vhost, "q001", headers={"x-deliver-after": 3_600_000})
    console = new_console(viewport=PHONE)
    console.visit("queues", vhost=vhost)
    expect(console.rows.first).to_contain_text("In 0/s Out 0/s", use_inner_text=True)
    menu = console.main.get_by_label("Sort by", exact=True)
    menu.select_option(label="Delayed")
    expect(console.rows.first).to_contain_text("q001")
    expect(console.rows.first).to_contain_text("Delayed 1", use_inner_text=True)
    console.click("Reverse the order")
    expect(console.rows.last).to_contain_text("q001")
    with console.page.expect_request("**sort=message_stats.publish_details.rate**"):
        menu.select_option(label="In")


def test_the_focus_stays_in_sight_on_a_phone(new_console, api, vhost):
    declare(api, vhost, 30)
    console = new_console(viewport=PHONE)
    page = console.page
    console.visit("queues", vhost=vhost)
    link(console, "q029").focus()
    for key in ["Shift+Tab"] * 20 + ["Tab"] * 20:
        page.keyboard.press(key)
        assert page.evaluate(IS_FOCUS_IN_SIGHT), page.locator(":focus").text_content()

    menu = page.get_by_role("button", name="Menu")
    menu.press("Enter")
    page.get_by_label("Language").press("Tab")
    expect(page.locator("main :focus")).to_have_count(0)
    page.locator("aside").get_by_role("link", name="Map").press("Escape")
    expect(menu).to_be_focused()
    expect(menu).to_have_attribute("aria-expanded", "false")
    menu.press("Enter")
    page.locator("aside").get_by_role("link", name="Queues").press("Enter")  # The same page.
    expect(console.main).to_be_focused()


def test_the_focus_stays_with_its_row(console, api, vhost, open_channel):
    channel = open_channel()
    declare(api, vhost, 4)
    for name in ("q001", "q002", "q003"):
        channel.queue_bind(name, "amq.direct")
    console.visit("bindings", vhost=vhost)
    unbind = console.rows.filter(has_text="q002").get_by_role("button")
    unbind.focus()
    channel.queue_bind("q000", "amq.direct")
    expect(console.rows).to_have_count(4)
    expect(unbind).to_be_focused()
    channel.queue_unbind("q002", "amq.direct")
    expect(console.rows.filter(has_text="q003")).to_be_focused()  # The row, and not its button.

    console.visit("queues", vhost=vhost, sort="messages_ready")
    link(console, "q000").focus()
    api.publish(vhost, "q000")
    expect(console.rows.last).to_contain_text("q000")
    expect(link(console, "q000")).to_be_focused()


def test_a_page_starts_at_its_top_and_back_returns_to_the_row(console, api, vhost):
    declare(api, vhost, 100)
    page = console.page
    console.visit("queues", vhost=vhost)
    link(console, "q049").scroll_into_view_if_needed()
    turn = console.main.get_by_role("button", name="Next page")
    turn.press("Enter")
    expect(link(console, "q050")).to_be_in_viewport()
    expect(turn).to_be_focused()
    expect(turn).to_be_in_viewport()

    link(console, "q090").scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    assert top > 500
    console.follow("q090")
    expect(console.tile("Ready")).to_be_in_viewport()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(link(console, "q090")).to_be_focused()
        assert page.evaluate("scrollY") == top


def test_connections_are_sorted_by_the_name_that_is_shown(console, vhost, open_channel):
    for name in "dbeac":
        open_channel(client_properties={"connection_name": name})
    console.visit("connections", vhost=vhost)
    console.click("Connection")
    names = console.rows.locator("td:first-child a")
    expect(names).to_have_text(list("abcde"))
    console.click("Connection")
    expect(names).to_have_text(list("edcba"))
