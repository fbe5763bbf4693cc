"""Success is reported only for what has happened."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.leveret_only


def test_a_wrong_file_is_refused_and_a_mended_one_is_read_anew(console, api, vhost, tmp_path):
    console.page.problems.allow("status of 400")
    file = tmp_path / "definitions.json"
    console.visit("definitions")
    for text, problem in (
        ('{"name": "shop", "version": "1.0.0"}', "This is not a definitions file"),
        ('{"queue": [{"name": "q"}]}', "Did you mean “queues”?"),
        ('{"queues": [\n  {"name": "q"}\n  {"name": "r"}]}', "line 3, column 3. A comma"),
    ):
        file.write_text(text)
        console.choose_import(file, vhost)
        console.expect_text(problem)
    file.write_text(json.dumps({"queues": [{"name": "q"}]}))
    for note in ("was imported: 1 new", "changed nothing"):
        console.choose_import(file, vhost)
        console.submit("Import")
        console.expect_toast(note)
    assert api.names(f"queues/{vhost}") == ["q"]


def test_a_new_password_and_an_import_of_ones_own_user_are_confirmed(
    new_console, new_user, api, tmp_path
):
    user = new_user("administrator")
    name = user.credentials[0]
    console = new_console(user)
    console.visit("users", name)
    console.click("Edit…")
    console.fill({"Password": "other", "Repeat it": "other"})
    console.submit("Save user")
    console.expect_toast("Your password was changed")
    assert api.as_user(name, "other").get("whoami")["name"] == name

    console.page.problems.allow("status of 401")
    file = tmp_path / "users.json"
    file.write_text(json.dumps({"users": [{"name": name, "password": "third", "tags": ""}]}))
    console.visit("definitions")
    console.choose_import(file, "")
    console.submit("Import")
    console.expect_text("Your session has ended")
    console.expect_text("“users.json” was imported: 1 overwritten")


def test_a_policy_says_where_it_applies_and_where_it_loses(console, api, vhost):
    api.put(f"queues/{vhost}/orders")
    api.put(f"policies/{vhost}/first", pattern="", priority=9, definition={"max-length": 9})
    console.visit("policies", vhost=vhost)
    console.click("New policy")
    console.fill({"Pattern": "^orders", "Priority": "10"})
    console.expect_in_dialog("It applies to 1 queue now")
    console.choose("Applies to", "quorum_queues")
    console.expect_in_dialog("It applies to nothing now")
    console.choose("Applies to", "queues")
    console.choose("Add a key", "max-length")
    console.fill({"Name": "second", "Priority": "1", "max-length": "1"})
    console.submit("Save policy")
    console.expect_toast("It applies to nothing now. For 1 that it matches, it loses to “first”")


def test_a_duplicate_is_not_published_and_x_delay_is_not_ignored(console, api, vhost):
    api.put(f"queues/{vhost}/q", arguments={"x-message-deduplication": True})
    api.publish(vhost, "q", headers={"x-deduplication-header": "k"})
    console.visit("queues", vhost, "q")
    console.click("Publish…")
    expect(console.field("Add a header")).not_to_contain_text("(x-delay)")
    console.choose("Add a header", "x-deduplication-header")
    console.fill({"x-deduplication-header": "k"})
    console.click("Publish message", console.dialog)
    console.expect_in_dialog("It is a duplicate, and was discarded by “q”")

    console.choose("Add a header", "?")
    console.fill({"x-deduplication-header": "l", "Key": "x-delay", "Value": "60000"})
    console.click("Publish message", console.dialog)
    console.expect_field_error("Value", "Use x-deliver-after")
    console.fill({"Key": "x-deliver-after"})
    console.choose("Type", "number")
    console.submit("Publish message")
    console.expect_toast("It waits in “q” until it is due")


def test_a_publish_tells_of_the_messages_that_it_pushed_out(console, api, vhost):
    api.put(f"queues/{vhost}/q", arguments={"x-max-length-bytes": 2})
    api.publish(vhost, "q", "ab")
    console.visit("queues", vhost, "q")
    console.click("Publish…")
    console.fill({"Body": "c"})
    console.submit("Publish message")
    console.expect_toast("“q” was full, and dropped or dead-lettered 1 older message")
    console.click("Publish…")
    console.fill({"Body": "too long"})
    console.click("Publish message", console.dialog)
    console.expect_in_dialog("It was dropped at once by “q”", "1 older message")


def test_a_policymaker_sees_why_a_shovel_moves_nothing(new_console, new_user, api, vhost):
    api.put(f"queues/{vhost}/orders")
    api.put(f"queues/{vhost}/full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    api.publish(vhost, "orders")
    uris = {"src-uri": f"amqp:///{vhost}", "dest-uri": f"amqp:///{vhost}", "dest-queue": "full"}
    for name, source in (("refused", "orders"), ("mistyped", "odrers")):
        api.put(f"parameters/shovel/{vhost}/{name}", value=uris | {"src-queue": source})
    console = new_console(new_user("policymaker", vhost))
    console.visit("shovels", vhost=vhost)
    console.click("New shovel")
    console.fill({"Name": "new"})
    for end, name in (("Source", "ordres"), ("Destination", "full")):
        console.dialog.get_by_role("group", name=end).get_by_label("Queue", exact=True).fill(name)
    console.expect_in_dialog("There is no queue “ordres”")
    console.submit("Create shovel")
    expect(console.rows).to_contain_text(["Check its source", "ordres", "Held up"])
    expect(console.main).not_to_contain_text("Running")
    assert "ordres" not in api.names(f"queues/{vhost}")
    chinese = new_console(locale="zh-CN")
    chinese.visit("shovels", vhost=vhost)
    expect(chinese.rows.locator("summary")).to_contain_text(["队列或交换机不存在", "目标拒收"])


def test_sending_back_names_a_full_queue_and_goes_on(console, api, vhost):
    api.put(f"queues/{vhost}/dead")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    for name in ("full", "free"):
        api.put(f"queues/{vhost}/{name}", arguments=arguments | {"x-max-length": 1})
        api.publish(vhost, name)
        api.take(vhost, name, ackmode="reject_requeue_false")
    api.publish(vhost, "full")
    console.visit("queues", vhost, "dead", "messages")
    console.click("Send back…")
    console.expect_in_dialog("1 died in “full”", "1 died in “free”")
    console.click("Send back", console.dialog)
    console.expect_in_dialog("Moved 1 message", "“full” could not take", "up to 1 message")
    assert [queue["messages"] for queue in api.get(f"queues/{vhost}")] == [1, 1, 1]


def lose_the_answer(route):
    route.fetch()
    route.abort()


def lose_it_between_nodes(route):
    route.fetch()
    route.fulfill(status=503, json={"reason": "down", "code": "node_down"})


@pytest.mark.parametrize("lose", [lose_the_answer, lose_it_between_nodes])
def test_a_lost_answer_is_not_taken_for_a_failure(console, api, vhost, lose):
    console.page.problems.allow("net::ERR_FAILED|status of 503")
    for name in ("from", "to"):
        api.put(f"queues/{vhost}/{name}", durable=True)
    for _ in range(3):
        api.publish(vhost, "from")
    console.page.route(lambda url: url.endswith("/move") and "dry-run" not in url, lose)
    console.page.route("**/publish?*", lose)
    console.visit("queues", vhost, "from")
    console.click("Move…")
    console.fill({"To the queue": "to", "How many": "2"})
    console.submit("Move")
    console.expect_toast("Moved 2 messages")
    assert [queue["messages"] for queue in api.get(f"queues/{vhost}")] == [1, 2]
    console.click("Publish…")
    console.click("Publish message", console.dialog)
    console.expect_in_dialog("it is not known whether this was done")
