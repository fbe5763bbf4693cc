"""Starting and stopping: settings, the data directory, and what the operator is told."""

import ctypes
import os
import re
import signal
import socket
import sqlite3
import stat
import subprocess
from contextlib import closing, contextmanager

import pytest
from pika import spec

from leveret import __version__
from tests.support.files import CATALOG, fingerprint
from tests.support.process import READY_LINE
from tests.support.running import LEVERET, environment, leveret, refusal
from tests.support.waiting import DEADLINE_S
from tests.support.wire import Wire

pytestmark = pytest.mark.leveret_only

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH = 24, 1, 2


@contextmanager
def serving(*arguments, **variables):
    """Run `leveret serve`.

    Unlike the `broker` fixture, this passes options and sets no variable.
    """
    command = [*LEVERET, "serve", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(**variables), text=True, **pipes) as process:
        try:
            ready = READY_LINE.search(process.stdout.readline())
            assert ready, process.stderr.read()
            yield process, ready[0]
        finally:
            process.kill()


def serve(data_dir, *arguments, **options):
    return leveret("serve", "--data-dir", data_dir, "--amqp-port", 0, *arguments, **options)


def heed_permissions():
    """Make file modes apply even to root. For other users the calls fail, and are not needed."""
    for capability in (CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH):
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)


def test_version_names_the_build():
    result = leveret("--version")
    assert result.returncode == 0
    expected = rf"leveret {re.escape(__version__)} \((compiled|interpreted)\)\n"
    assert re.fullmatch(expected, result.stdout)


@pytest.mark.parametrize("winner", ["option", "variable", "file"])
def test_an_option_beats_a_variable_and_a_variable_beats_the_file(tmp_path, winner):
    config = tmp_path / "leveret.toml"
    config.write_text(f"data_dir = '{tmp_path / 'file'}'\namqp_port = 0\n")
    arguments = ["--data-dir", tmp_path / "option"] if winner == "option" else []
    variables = {} if winner == "file" else {"LEVERET_DATA_DIR": tmp_path / "variable"}

    with serving("--config", config, *arguments, **variables):
        assert {path.name for path in tmp_path.iterdir()} == {config.name, winner}


def test_a_config_file_may_come_from_windows(tmp_path):
    config = tmp_path / "leveret.toml"
    text = f"\ufeffdata_dir = '{tmp_path / 'données'}'\r\n# A comment\r\namqp_port = 0\r\n"
    config.write_bytes(text.encode())

    with serving(LEVERET_CONFIG=config):
        assert (tmp_path / "données" / CATALOG).exists()


def test_the_default_data_directory_is_private_and_under_the_state_home(tmp_path):
    with serving("--amqp-port", 0, XDG_STATE_HOME=tmp_path / "state") as (process, _):
        data_dir = tmp_path / "state" / "leveret"
        assert str(data_dir) in process.stderr.readline()
        assert stat.S_IMODE(data_dir.stat().st_mode) == 0o700
        assert not [path for path in data_dir.rglob("*") if path.stat().st_mode & 0o077]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LEVERET_AMQP_PORT", "65536"),
        ("LEVERET_BIND", "two\nlines"),
        ("LEVERET_LOG_LEVEL", "loud"),
        ("LEVERET_BODY_BYTES_MAX", "1GB"),
        ("LEVERET_MESSAGE_MEMORY_BYTES", "1"),
        ("LEVERET_MEMORY_ALARM_BYTES", "-1"),
        ("LEVERET_DISK_FREE_BYTES_MIN", "1.5"),
        ("LEVERET_PARKED_BYTES_MAX", "9" * 30),
        ("LEVERET_UNACKED_MAX", "many"),
        ("LEVERET_TRANSACTION_BYTES_MAX", str(1 << 31)),
    ],
)
def test_a_bad_variable_is_named(data_dir, name, value):
    variables = {"LEVERET_DATA_DIR": data_dir, "LEVERET_AMQP_PORT": 0, name: value}
    assert refusal(leveret("serve", variables=variables)).startswith(f"{name} cannot be {value!r}")
    assert not data_dir.exists()


@pytest.mark.parametrize(("option", "value"), [("--amqp-port", "amqp"), ("--data-dir", "")])
def test_a_bad_option_is_named(data_dir, option, value):
    assert refusal(serve(data_dir, option, value)).startswith(f"{option} cannot be {value!r}")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read {}: No such file or directory"),
        (b"amqp_port = ", "{} is not valid TOML: "),
        pytest.param(b"a = " + b"[" * 5000, "{} is nested too deeply", id="nested"),
        ("bind = 'x'".encode("utf-16"), "{} is not UTF-8 text"),
        (b"amqp-port = 1", "{} has the unknown setting 'amqp-port'; did you mean 'amqp_port'?"),
        (b"unacked_max = true", "unacked_max in {} cannot be True: "),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, data_dir, content, complaint):
    config = tmp_path / "leveret.toml"
    if content is not None:
        config.write_bytes(content)
    assert refusal(serve(data_dir, "--config", config)).startswith(complaint.format(config))


def test_a_home_directory_that_does_not_exist_is_named(tmp_path):
    line = refusal(serve("~no-such-user/data", cwd=tmp_path))
    assert "~no-such-user/data" in line
    assert not any(tmp_path.iterdir())


def test_a_taken_port_is_named(data_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal(serve(data_dir, "--amqp-port", port)) == (
            f"cannot listen on 127.0.0.1:{port}: the port is already in use;"
            " choose another with --amqp-port"
        )


@pytest.fixture(params=["serve", "check", "repair"])
def problem_with(request):
    """Run a command that must refuse the data directory, and return its reason."""

    def run(data_dir, **options):
        if request.param == "serve":
            verb, result = "use", serve(data_dir, **options)
        else:
            verb, flags = request.param, ["--repair"] if request.param == "repair" else []
            result = leveret("check", "--data-dir", data_dir, *flags, **options)
        opening, _, problem = refusal(result).partition(": ")
        assert opening == f"cannot {verb} the data directory {data_dir}"
        return problem

    return run


def test_a_locked_data_directory_is_refused(broker, data_dir, problem_with):
    assert problem_with(data_dir) == "it is locked by another Leveret process"
    broker.channel().queue_declare("still-served", durable=True)


def test_an_unreadable_data_directory_is_refused(data_dir, problem_with):
    data_dir.mkdir(0)
    try:
        assert problem_with(data_dir, preexec_fn=heed_permissions).endswith("Permission denied")
    finally:
        data_dir.chmod(0o700)


def test_a_file_is_refused_as_a_data_directory(data_dir, problem_with):
    data_dir.write_text("precious")
    assert problem_with(data_dir).lower().endswith("not a directory")
    assert data_dir.read_text() == "precious"


def test_a_newer_format_is_refused_and_left_alone(broker, data_dir, problem_with):
    broker.stop()
    with closing(sqlite3.connect(data_dir / CATALOG)) as catalog:
        catalog.execute("PRAGMA user_version = 99")
    before = fingerprint(data_dir)

    assert problem_with(data_dir).startswith("it has format version 99, and this Leveret reads ")
    assert fingerprint(data_dir) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_broker_cleanly_and_clients_are_told(data_dir, number):
    with (
        serving("--data-dir", data_dir, "--amqp-port", 0) as (process, url),
        closing(Wire(url)) as wire,
    ):
        wire.handshake().open_channel()

        os.kill(process.pid, number)

        assert wire.read_close()[:2] == (
            320,
            "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'",
        )
        wire.cast(0, spec.Connection.CloseOk())
        assert process.wait(DEADLINE_S) == 0
        assert process.stderr.read().endswith("Stopped cleanly.\n")
