"""leveretctl diagnoses queues, shows and moves their messages, and explains routes."""

import json

import pika
import pytest

pytestmark = pytest.mark.leveret_only

CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture
def publish(channel):
    channel.confirm_delivery()

    def to(queue, *bodies, **properties):
        for body in bodies:
            channel.basic_publish("", queue, body, pika.BasicProperties(**properties))

    return to


def bodies_in(channel, queue):
    return list(iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None))


def test_diagnose_shows_one_queue_or_all_that_need_attention(ctl, channel, name, queue, publish):
    channel.queue_declare(name, arguments={"x-dead-letter-exchange": f"x\n{CLEAR_SCREEN}"})
    publish(queue, b"", headers={"x-deliver-after": 3_600_000})
    assert ctl("-q", "diagnose").splitlines() == [
        f"Queue '{name}' in vhost '/'",
        "  warning: dead_letter_exchange_missing",
        r"    The dead-letter exchange 'x\n\x1b[2J' does not exist. Declare it, and bind a queue"
        " to it.",
    ]
    (finding,) = json.loads(ctl("diagnosis", queue, "--formatter", "json"))
    assert (finding["name"], finding["code"]) == (queue, "only_delayed")
    assert "  info: only_delayed" in ctl("diagnose", "--all", "-p", "/")
    assert [queue, "1", "[only_delayed]"] in ctl.rows(
        "list_queues", "name", "messages_delayed", "diagnosis"
    )
    assert "due_at" in ctl("peek", queue, "--delayed")
    assert "not found" in ctl.failure(69, "diagnose", "absent")


def test_peek_shows_messages_as_text_and_leaves_them(ctl, channel, queue, publish):
    bodies = [f"one\nMessage 9{CLEAR_SCREEN}".encode(), b"\xff" * 30]
    publish(queue, bodies[0], message_id="m\r", headers={"try": 2})
    publish(queue, bodies[1])
    assert ctl("-q", "peek", queue, "--truncate", "17").splitlines() == [
        "Message 1 (17 bytes)",
        "  exchange     (default)",
        f"  routing_key  {queue}",
        r"  message_id   m\r",
        "  header.try   2",
        "  | one",
        r"  | Message 9\x1b[2J",
        "",
        "Message 2 (30 bytes)",
        "  exchange     (default)",
        f"  routing_key  {queue}",
        "  | " + r"\xff" * 17,
        "  ... and 13 more bytes; see --truncate",
    ]
    first = json.loads(ctl("peek", queue, 1, "--formatter", "json"))["message"]
    assert (first["routing_keys"], first["header.try"]) == ([queue], 2)
    assert first["payload (max 64 bytes)"].encode() == bodies[0]
    assert "at that position" in ctl.failure(69, "peek", queue, 3)
    assert "position" in ctl.failure(64, "peek", queue, 0)
    assert bodies_in(channel, queue) == bodies


def test_move_says_how_many_went_and_fails_at_a_full_queue(ctl, channel, name, queue, publish):
    channel.queue_declare(name, arguments={"x-max-length": 2})
    publish(queue, b"a", b"b", b"c")
    assert ctl("move", queue, name, "--dry-run").startswith("Dry run. Nothing was moved.")
    assert ctl.failure(69, "move", queue, "absent") == "no queue 'absent' in vhost '/'"
    once = "-q", "move", queue, name, "--count", 1, "--id", "first"
    assert ctl(*once) == ctl(*once) == f"Moved 1 message to queue '{name}'\n"
    problem = ctl.failure(69, "move", queue, name)
    assert problem.startswith("Moved 1 message to")
    assert problem.endswith("is full")
    assert (bodies_in(channel, name), bodies_in(channel, queue)) == ([b"a", b"b"], [b"c"])


def test_move_sends_dead_letters_back(ctl, channel, name, queue, publish):
    route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
    channel.queue_declare(name, arguments=route)
    publish(name, b"failed")
    channel.basic_reject(channel.basic_get(name)[0].delivery_tag, requeue=False)
    publish(queue, b"stranger")
    assert ctl("-q", "move", queue) == "Moved 1 message back, and left 1 in place\n"
    assert bodies_in(channel, name) == [b"failed"]


def test_explain_shows_each_hop(ctl, channel, name, queue):
    channel.exchange_declare(name, "topic")
    channel.exchange_bind("amq.headers", name, "order.*")
    channel.queue_bind(queue, "amq.headers", "", {"region": "eu"})
    assert ctl("-q", "explain", name, "order.paid", "--headers", '{"region": "eu"}') == (
        f"The message would reach 1 queue: {queue}\n\n"
        f"  exchange '{name}' -> exchange 'amq.headers' (binding 'order.*')\n"
        f"""  exchange 'amq.headers' -> queue '{queue}' (binding '' {{"region":"eu"}})\n"""
    )
    assert "would reach no queue" in ctl("explain", name, "other")
    assert json.loads(ctl("explain", "", queue, "--formatter", "json"))["queues"] == [queue]
    assert ctl.failure(69, "explain", "absent") == "Exchange not found"


def test_list_tenants_shows_who_has_the_most(ctl, channel, name, queue, publish):
    channel.queue_declare(name, arguments={"x-fair-by": "tenant"})
    for tenant in (f"small{CLEAR_SCREEN}", "flood", "flood"):
        publish(name, b"", headers={"tenant": tenant})
    assert ctl.rows("list_tenants", name, "--count", 1) == [["flood", "2"]]
    assert CLEAR_SCREEN not in ctl("list_tenants", name)
    assert "x-fair-by" in ctl.failure(69, "list_tenants", queue)
