"""The page of the audit log."""

from playwright.sync_api import expect


def test_a_queue_that_is_not_found_leads_to_who_deleted_it(console, api, vhost, new_user):
    for name in ("orders", "other"):
        api.put(f"queues/{vhost}/{name}", durable=True)
    api.publish(vhost, "orders")
    deleter = new_user("management", vhost)
    deleter.delete(f"queues/{vhost}/orders")
    console.page.problems.allow("status of 404")
    console.visit("queues", vhost, "orders")
    console.follow("See who deleted it in the audit log")
    expect(console.rows).to_contain_text(["queue.deleted", "queue.created"])
    console.main.get_by_label("Action", exact=True).select_option("queue.deleted")
    expect(console.rows).to_have_count(1)
    expect(console.rows).to_contain_text(deleter.credentials[0])
