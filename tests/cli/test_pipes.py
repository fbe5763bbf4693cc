import json
import os
import pty
import signal
import socket
from contextlib import closing
from decimal import Decimal

import pytest

from leveret.amqp.client import Confirm
from leveret.cli.pipes.publish import Outcomes
from tests.cli.commands import LEVERET, failure, output, run, running
from tests.support.messaging import consumer_count, depth, get, numbered, publish
from tests.support.waiting import DEADLINE_S, wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def command(broker):
    return lambda *words, query="": [*LEVERET, *words, "--url", broker.url + query]


def test_many_lines_pass_through_in_order(command, channel, name):
    lines = b"".join(b"%d\n" % number for number in range(25_000)) + b"\n\xff\r\n"
    output(run(*command("publish", name, "--declare"), stdin=lines + b"no line feed"))
    assert depth(channel, name) == 25_003
    printed = output(run(*command("consume", name, "--count", 25_003), stdin=b""))
    assert printed == lines + b"no line feed\n"
    assert depth(channel, name) == 0


@pytest.mark.parametrize("size", [0, 3_000_000])
def test_the_whole_input_is_one_message(command, queue, size):
    body = os.urandom(size)
    output(run(*command("publish", queue, "--whole"), stdin=body))
    assert output(run(*command("consume", queue, "-c", 1, "--raw"), stdin=b"")) == body


def test_options_set_properties_and_headers(command, channel, new_exchange, bound_queue):
    exchange = new_exchange()
    queue = bound_queue(exchange, "key")
    options = ["-e", exchange, "--priority", 0, "--expiration", 3_600_000, "--timestamp", 7]
    options += ["--content-type", "text/plain", "--message-id", "é", "--user-id", "guest"]
    options += ["-H", "text=a=1", "-H", 'list:=[1, true, {"a": null}]']
    output(run(*command("publish", "key", *options), stdin="hello\n"))
    properties = get(channel, queue).properties
    assert {name: value for name, value in vars(properties).items() if value is not None} == {
        "content_type": "text/plain",
        "headers": {"text": "a=1", "list": [1, True, {"a": None}]},
        "delivery_mode": 2,
        "priority": 0,
        "expiration": "3600000",
        "message_id": "é",
        "timestamp": 7,
        "user_id": "guest",
    }


@pytest.mark.parametrize("option", ["-Hbare", "-Hn:=nonsense", f"--type={'x' * 256}"])
def test_a_bad_option_is_wrong_usage(command, option):
    result = run(*command("publish", "q", option))
    assert (result.returncode, "Invalid value" in result.stderr) == (2, True)


def test_unroutable_messages_are_a_failure(command, name):
    assert failure(run(*command("publish", name), stdin="a\nb\n")) == "2 sent, 2 reached no queue"
    output(run(*command("publish", name, "--allow-unroutable"), stdin="a\nb\n"))


def test_refused_messages_are_a_failure(command, new_queue):
    queue = new_queue({"x-max-length": 2, "x-overflow": "reject-publish"})
    result = run(*command("publish", queue), stdin="x\n" * 5)
    assert failure(result) == "5 sent, 3 refused by the broker"


def test_a_failure_ends_a_publisher_whose_input_stays_open(command, name):
    with running(*command("publish", "key", "--exchange", name)) as process:
        process.stdin.write(b"x\n")
        assert process.wait(DEADLINE_S) == 1
        assert b"NOT_FOUND - no exchange" in process.stderr.read()


def test_confirms_are_counted_in_any_order():
    outcomes = Outcomes()
    outcomes.sent = 6
    for tag, is_multiple, is_ack in [(2, False, True), (5, False, False), (4, True, False)]:
        outcomes.note(Confirm(tag, is_multiple, is_ack))
    assert outcomes.failures() == "6 sent, 4 refused by the broker, 1 not confirmed"


def test_json_lines_have_the_properties(command, channel, queue):
    publish(channel, queue, b"\xff", headers={"price": Decimal("1.5"), "raw": b"\x00"}, type="t")
    assert json.loads(output(run(*command("consume", queue, "-c", 1, "--json")))) == {
        "exchange": "",
        "routing_key": queue,
        "redelivered": False,
        "properties": {"headers": {"price": "1.5", "raw": "AA=="}, "type": "t"},
        "payload": "/w==",
        "payload_encoding": "base64",
    }


@pytest.mark.parametrize("prefetch", [3, 1000])
def test_a_count_takes_no_more_than_it_prints(command, channel, queue, prefetch):
    publish(channel, queue, *numbered(20))
    printed = output(run(*command("consume", queue, "-c", 10, "--prefetch", prefetch)))
    assert printed.split() == list("0123456789")
    following = get(channel, queue)
    assert (following.body, following.redelivered) == (b"10", False)


def test_an_idle_consumer_stops_and_acknowledges(command, channel, queue):
    publish(channel, queue, b"a", b"b")
    assert output(run(*command("consume", queue, "-c", 9, "--idle-timeout", 0.1))) == "a\nb\n"
    assert depth(channel, queue) == 0


def test_a_closed_pipe_ends_it_quietly_and_takes_nothing(command, channel, queue):
    with running(*command("consume", queue)) as process:
        process.stdout.close()
        publish(channel, queue, b"unread")
        assert (process.wait(DEADLINE_S), process.stderr.read()) == (0, b"")
    assert get(channel, queue).body == b"unread"


def test_what_cannot_be_written_stays_in_the_queue(command, channel, queue):
    publish(channel, queue, b"kept")
    with open(os.devnull) as read_only, running(*command("consume", queue), stdout=read_only) as p:
        assert p.wait(DEADLINE_S) == 1
        assert p.stderr.read().startswith(b"Error: cannot write to standard output")
    assert get(channel, queue).body == b"kept"


def test_ctrl_c_ends_it_quietly_while_the_output_is_blocked(command, channel, queue):
    publish(channel, queue, b"x" * 2_000_000)
    with running(*command("consume", queue)) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert (process.wait(DEADLINE_S), process.stderr.read()) == (130, b"")
    assert depth(channel, queue) == 1


def test_deleting_the_queue_ends_its_consumer(command, channel, queue):
    with running(*command("consume", queue)) as process:
        wait_until(lambda: consumer_count(channel, queue))
        channel.queue_delete(queue)
        assert process.wait(DEADLINE_S) == 1
        assert b"cancelled the consumer" in process.stderr.read()


def test_a_terminal_is_shown_no_control_characters(command, channel, queue):
    publish(channel, queue, b"\x1b[2J\xff")
    screen, terminal = pty.openpty()
    with running(*command("consume", queue, "-c", 1), stdout=terminal) as process:
        assert process.wait(DEADLINE_S) == 0
    assert os.read(screen, 100).startswith(rb"\x1b[2J\udcff")
    os.close(screen)
    os.close(terminal)


def test_heartbeats_go_on_while_input_and_output_block(broker, command, channel, new_queue):
    source, target, body = new_queue(), new_queue(), b"x" * 2_000_000
    publish(channel, source, body)
    with (
        running(*command("consume", source, "-c", 1, query="?heartbeat=1")) as consumer,
        running(*command("publish", target, query="?heartbeat=1")) as publisher,
    ):
        publisher.stdin.write(b"first\n")
        first_byte = consumer.stdout.read(1)
        wait_until(lambda: depth(channel, target))
        # A later client, which is silent, shows when they would have been dropped.
        with closing(Wire(broker.url)) as silent:
            silent.handshake(heartbeat=1).read_until_hang_up()
        assert publisher.communicate(b"second\n", DEADLINE_S) == (b"", b"")
        assert consumer.communicate(timeout=DEADLINE_S) == (body[len(first_byte) :] + b"\n", b"")
        assert (publisher.returncode, consumer.returncode) == (0, 0)
    assert (depth(channel, source), depth(channel, target)) == (0, 2)


def test_what_the_broker_refuses_is_one_line(broker, name):
    def refusal(url, **variables):
        return failure(run(*LEVERET, "consume", name, "--url", url, variables=variables))

    bare = f"amqp://127.0.0.1:{broker.port}"
    assert refusal(bare).startswith("NOT_FOUND - no queue")
    assert refusal(bare + "/a%2Fb") == "NOT_ALLOWED - vhost a/b not found"
    assert refusal(bare, LEVERET_PASSWORD="wrong").startswith("ACCESS_REFUSED")
    assert "hush" not in refusal(f"amqp://ann:hush/hush@127.0.0.1:{broker.port}/")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"amqp://127.0.0.1:{deaf.getsockname()[1]}"
        assert refusal(url) == f"cannot connect to {url}: Connection refused"
