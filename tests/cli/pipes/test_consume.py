"""`leveret consume` prints messages, and acknowledges only those that are safe."""

import json
import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
from decimal import Decimal

import pytest

from tests.cli.commands import LEVERET, output, run, running
from tests.support.messaging import consumer_count, depth, drain, get, numbered, publish
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only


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


def test_a_closed_pipe_ends_the_command_quietly_and_consumes_nothing(command, channel, queue):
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


def test_ctrl_c_ends_the_command_quietly_while_the_output_is_blocked(command, channel, queue):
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


@pytest.mark.parametrize("reader", ["head -2", "{ read a; read b; echo $a; echo $b; }"])
def test_a_reader_that_leaves_takes_only_what_it_has_read(command, channel, queue, reader):
    publish(channel, queue, *numbered(50))
    pipeline = f"{shlex.join(command('consume', queue))} | {reader}"
    assert output(run("bash", "-o", "pipefail", "-c", pipeline)) == "0\n1\n"
    assert drain(channel, queue) == numbered(50)[2:]


def test_a_message_that_is_read_in_part_stays(command, channel, queue):
    publish(channel, queue, b"unread")
    with running(*command("consume", queue, "-c", 1)) as process:
        assert process.stdout.read(2) == b"un"
        process.stdout.close()
        assert process.wait(DEADLINE_S) == 0
    assert drain(channel, queue) == [b"unread"]


@pytest.mark.parametrize("read", [b"0\n1\n", b"0\n1\n2"])
def test_the_reader_of_a_socket_takes_only_what_it_has_read(command, channel, queue, read):
    publish(channel, queue, *numbered(50))
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen(command("consume", queue), stdout=theirs) as process:
        try:
            assert ours.recv(len(read), socket.MSG_WAITALL) == read
            ours.close()
            assert process.wait(DEADLINE_S) == 0
        finally:
            process.kill()
    assert drain(channel, queue) == numbered(50)[2:]


def test_acknowledging_early_waits_for_no_reader(command, channel, queue):
    publish(channel, queue, b"a", b"b")
    with running(*command("consume", queue, "-c", 2, "--ack-early")) as process:
        assert (process.wait(DEADLINE_S), depth(channel, queue)) == (0, 0)
        assert process.stdout.read() == b"a\nb\n"


def test_what_cannot_be_synced_to_a_file_stays(command, channel, queue, tmp_path):
    publish(channel, queue, b"kept")
    words = command("consume", queue, "-c", 1)
    failing = "import os; os.fdatasync = lambda _: os.close(-1); import leveret.__main__"
    for status, start in [(1, [sys.executable, "-c", failing]), (0, LEVERET)]:
        with (
            (tmp_path / "out").open("wb") as file,
            running(*start, *words[len(LEVERET) :], stdout=file) as process,
        ):
            assert (process.wait(DEADLINE_S), depth(channel, queue)) == (status, status)
    assert (tmp_path / "out").read_bytes() == b"kept\n"
