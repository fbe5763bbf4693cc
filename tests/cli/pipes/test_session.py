"""What `publish` and `consume` share: the connection, its heartbeats and its errors."""

import socket
from contextlib import closing

import pytest

from tests.cli.commands import LEVERET, failure, output, run, running
from tests.support.messaging import depth, publish
from tests.support.waiting import DEADLINE_S, wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.leveret_only


def test_many_lines_pass_through_in_order(command, channel, name):
    lines = b"".join(b"%d\n" % number for number in range(25_000)) + b"\n\xff\r\n"
    output(run(*command("publish", name, "--declare"), stdin=lines + b"no line feed"))
    assert depth(channel, name) == 25_003
    printed = output(run(*command("consume", name, "--count", 25_003), stdin=b""))
    assert printed == lines + b"no line feed\n"
    assert depth(channel, name) == 0


@pytest.mark.parametrize("option", ["-Hbare", "-Hn:=nonsense", f"--type={'x' * 256}"])
def test_a_bad_option_is_wrong_usage(command, option):
    result = run(*command("publish", "q", option))
    assert (result.returncode, "Invalid value" in result.stderr) == (2, True)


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
        # Once the broker drops this later, silent client, it would have dropped the commands too.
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
