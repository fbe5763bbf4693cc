"""SIGHUP and `leveretctl reload` apply changed settings, and the set_* verbs override three."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pika
import pytest
import trustme
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker

import leveret
from leveret.server.memory.alarm import available_memory
from leveret.server.settings import SettingError, Settings, SettingSources
from leveret.server.settings.changes import LIVE_SETTINGS, compare
from tests.cli.commands import Ctl
from tests.management.client import Api
from tests.server.network.test_tls import Authority, connect, https_status_line
from tests.support.messaging import Inbox, depth, numbered, publish
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

NODE = "nodes/leveret@here"


class Reloadable(BrokerProcess):
    """A broker with TLS, whose settings file the tests rewrite."""

    def __init__(self, folder):
        self.file, self.authority = folder / "leveret.toml", Authority(folder).install()
        ports = {"amqps_port": 0, "https_port": 0}
        super().__init__(folder / "data", config=self.file, node_name="leveret@here", **ports)
        self.ctl = Ctl("--data-dir", self.data_dir)
        self.write()

    def write(self, **settings):
        settings = {"tls_certificate": self.authority.certificate} | settings
        lines = [f"{name} = {json.dumps(value, default=str)}" for name, value in settings.items()]
        self.file.write_text("\n".join(lines))

    def reload(self, **settings):
        self.write(**settings)
        return Api(self.http_url).post(f"{NODE}/reload")

    def hang_up(self, expected):
        """Send SIGHUP, wait for a text in the log, and return the log's new lines."""
        known = len(self.log())
        os.kill(self.pid, signal.SIGHUP)
        wait_until(lambda: expected in self.log()[known:])
        return self.log()[known:]

    def node(self, *fields):
        return tuple(map(Api(self.http_url).get(NODE).get, fields))

    def connect(self):
        return closing(pika.BlockingConnection(pika.URLParameters(self.url)))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    broker = Reloadable(tmp_path_factory.mktemp("reloading"))
    secret = broker.file.with_name("anonymous")
    secret.write_text("first secret")
    broker.variables = {
        "LEVERET_GROUP_INDEX_BYTES": "5000000",
        "LEVERET_ANONYMOUS_LOGIN_PASS_FILE": str(secret),
    }
    with broker:
        yield broker
    assert "Traceback" not in broker.log()


@pytest.fixture
def broker(shared):
    yield shared
    shared.write()
    Api(shared.http_url).post(f"{NODE}/reload?reset=true")


def test_sighup_applies_what_can_change_and_names_the_rest(broker):
    broker.file.with_name("anonymous").write_text("second secret")
    broker.write(body_bytes_max=5, bind="::1", group_index_bytes=1, log_format="json")
    with broker.connect() as earlier:
        log = broker.hang_up("need a restart")
        publish(earlier.channel(), "nowhere", b"longer than five")
        assert earlier.channel().is_open
    reloaded, waiting = [json.loads(line) for line in log.splitlines() if line[0] == "{"][:2]
    assert reloaded["event"]["details"] == {  # The variable still beats the file.
        "anonymous_login_pass": "changed",
        "log_format": "text -> json",
        "body_bytes_max": "134217728 -> 5",
    }
    assert waiting["message"] == "These changed settings need a restart: bind."
    assert "second secret" not in broker.log()
    assert broker.node("settings_needing_restart") == (["bind"],)
    with broker.connect() as later:
        channel = later.channel()
        channel.confirm_delivery()
        with pytest.raises(ChannelClosedByBroker, match="406"):
            publish(channel, "nowhere", b"longer than five")
    assert broker.reload()["needs_restart"] == []


def test_a_bad_file_or_certificate_changes_nothing(broker, tmp_path):
    other_key = tmp_path / "other.key"
    trustme.CA().private_key_pem.write_to_path(other_key)
    for bad, cause in [
        ({"log_levle": "debug"}, "did you mean 'log_level'"),
        ({"unacked_max": -1}, "unacked_max in"),
        ({"tls_key": other_key}, "key values mismatch"),
        ({"tls_client_ca": tmp_path / "absent.pem"}, "No such file"),
    ]:
        broker.write(log_level="error", memory_alarm_bytes=1, **bad)
        assert cause in broker.hang_up("Nothing was reloaded")
        assert broker.node("log_level", "mem_alarm") == ("info", False)
    broker.file.write_text("")
    assert "has become empty" in broker.hang_up("Nothing was reloaded")
    broker.file.write_text("log_level = ")
    assert "is not valid TOML" in broker.ctl.failure(78, "reload")
    broker.ctl("--config", str(broker.file), "check_running")
    assert "is not valid TOML" in broker.node("reload_problem")[0]
    wait_until(lambda: "reload_failed" in str(Api(broker.http_url).get("health/conditions")))
    assert https_status_line(broker, broker.authority.context()) == b"HTTP/1.1 401"


def test_other_certificates_and_rules_hold_for_new_connections(broker, tmp_path):
    successor = Authority(tmp_path).install()
    with connect(broker, broker.authority.context()) as earlier:
        outcome = broker.reload(
            tls_certificate=successor.certificate,
            tls_client_ca=successor.ca_file,
            tls_client_certificate="required",
        )
        assert outcome["certificates"] == ["tls_certificate", "tls_client_ca"]
        assert https_status_line(broker, successor.context()) == b"HTTP/1.1 401"
        for context in (successor.context(), successor.context("till", broker.authority)):
            with pytest.raises((AMQPConnectionError, OSError)):
                connect(broker, context)
        with connect(broker, successor.context("till")) as later:
            assert later.channel().is_open
        assert earlier.channel().is_open


def test_an_expired_certificate_is_no_longer_reported_once_another_is_named(broker, tmp_path):
    def is_reported():
        return "certificate_expired" in str(Api(broker.http_url).get("health/conditions"))

    expired = trustme.CA().issue_cert("localhost", not_after=datetime(2020, 1, 1, tzinfo=UTC))
    expired.private_key_and_cert_chain_pem.write_to_path(tmp_path / "expired.pem")
    broker.reload(tls_certificate=tmp_path / "expired.pem")
    wait_until(is_reported)
    broker.reload()
    wait_until(lambda: not is_reported())


def test_rules_for_logins_and_host_names_change(broker):
    api = Api(broker.http_url)
    asks = [{"Host": "mq.example"}, {"X-Forwarded-For": "192.0.2.1"}]
    assert [api.status("GET", "whoami", headers=each) for each in asks] == [403, 401]
    broker.reload(
        http_host_names=["MQ.example"], guest_loopback_only=False, password_hashing="sha512"
    )
    assert [api.status("GET", "whoami", headers=each) for each in asks] == [200, 200]
    api.put("users/ann", password="secret", tags="")
    assert api.get("users/ann")["hashing_algorithm"] == "rabbit_password_hashing_sha512"


def test_a_higher_unacked_limit_lets_a_waiting_consumer_go_on(broker):
    broker.reload(unacked_max=150, message_memory_bytes=1 << 20)
    with broker.connect() as connection:
        channel = connection.channel()
        channel.queue_declare("work", exclusive=True)
        bodies = [body * 4000 for body in numbered(400)]
        publish(channel, "work", *bodies)
        inbox = Inbox(channel, "work")
        inbox.wait_for(150)
        assert depth(connection.channel(), "work") == 250
        broker.reload()
        assert inbox.wait_for_bodies(400) == bodies


def test_a_limit_on_parking_reaches_the_existing_queue(broker):
    with broker.connect() as connection:
        channel = connection.channel()
        arguments = {"x-message-ttl": 0, "x-dead-letter-exchange": "absent"}
        channel.queue_declare("lost", durable=True, arguments=arguments)
        publish(channel, "lost", *[bytes(1000)] * 3)
    api, parked = Api(broker.http_url), "queues/%2F/leveret.parked"
    wait_until(lambda: api.send("GET", parked).json.get("messages") == 3)
    broker.reload(parked_bytes_max=2000)
    wait_until(lambda: api.get(parked)["messages"] == 1)


def test_the_verbs_take_the_forms_of_rabbitmqctl(broker):
    memory, ctl = available_memory(), broker.ctl
    for words, expected in [
        ("set_vm_memory_high_watermark absolute 1GB", {"mem_limit": 10**9, "mem_alarm": False}),
        ("set_vm_memory_high_watermark 0.5", {"mem_limit": memory // 2}),
        ("set_vm_memory_high_watermark 0", {"mem_limit": 0, "mem_alarm": True}),
        ("set_disk_free_limit mem_relative 1.5", {"disk_free_limit": int(memory * 1.5)}),
        ("set_disk_free_limit 900000GB", {"disk_free_limit": 9 * 10**14, "disk_free_alarm": True}),
        ("set_disk_free_limit 2M", {"disk_free_limit": 2 << 20, "disk_free_alarm": False}),
        ("-n rabbit@here set_log_level none", {"log_level": "none"}),
    ]:
        ctl(*words.split())
        assert broker.node(*expected) == tuple(expected.values()), words
    assert "setting.overridden name=log_level" in broker.log()
    assert "Log level: none" in ctl("status")
    assert "at most 1" in ctl.failure(65, "set_vm_memory_high_watermark", "1.5")
    assert "such as 0.6" in ctl.failure(65, "set_vm_memory_high_watermark", "2GB")
    assert "absolute SIZE" in ctl.failure(64, "set_disk_free_limit", "mem_relative")
    assert "debug" in ctl.failure(69, "set_log_level", "loud")


def test_an_override_lasts_until_its_setting_changes_or_is_reset(broker):
    api = Api(broker.http_url)
    api.put(f"{NODE}/vm-memory-high-watermark", relative=0)
    api.put(f"{NODE}/disk-free-limit", absolute=1)
    api.put(f"{NODE}/log-level", level="debug")
    fields = "mem_alarm", "disk_free_limit", "log_level"
    with broker.connect() as connection:
        notices = []
        connection.add_on_connection_blocked_callback(lambda *_: notices.append("blocked"))
        connection.add_on_connection_unblocked_callback(lambda *_: notices.append("unblocked"))
        publish(connection.channel(), "nowhere", b"")
        wait_until(lambda: notices, pause=connection.sleep)

        outcome = broker.reload(disk_free_bytes_min=7)
        assert outcome["overridden"] == ["log_level", "memory_alarm_bytes"]
        assert broker.node(*fields) == (True, 7, "debug")

        broker.write(disk_free_bytes_min=8)
        assert "disk_free_bytes_min: 7 -> 8" in broker.ctl("reload", "--reset")
        assert broker.node(*fields) == (False, 8, "info")
        wait_until(lambda: notices == ["blocked", "unblocked"], pause=connection.sleep)


def test_a_sighup_during_the_start_is_served_after_it(tmp_path):
    broker, pipe = Reloadable(tmp_path), tmp_path / "definitions.json"
    os.mkfifo(pipe)  # Reading it holds up the start.
    broker.write(definitions=pipe)

    def interrupt():
        with pipe.open("w") as definitions:
            broker.write(definitions=pipe, unacked_max=7)
            os.kill(broker.pid, signal.SIGHUP)
            definitions.write("{}")

    with ThreadPoolExecutor() as threads:
        threads.submit(interrupt)
        with broker:
            wait_until(lambda: "1048576 -> 7" in broker.log())


def test_an_embedded_broker_leaves_the_signal_alone():
    def handling():
        return signal.getsignal(signal.SIGHUP), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    before = handling()
    with leveret.Broker():
        assert handling() == before


def test_settings_from_a_pipe_are_not_taken_for_empty_ones(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SettingError, match="not a regular file"):
        SettingSources(tmp_path / "pipe", {}, {}).load_again()


def test_turning_tls_on_and_a_plugins_setting_wait_for_a_restart():
    new = Settings(tls_certificate="a", tls_client_ca="b", plugin={"mqtt": {"x": 1}}, unacked_max=1)
    changes = compare(Settings(), new)
    assert changes.needs_restart == ["tls_certificate", "tls_client_ca", "plugin.mqtt.x"]
    assert changes.effective == Settings(unacked_max=1)


def test_the_manual_lists_exactly_the_settings_that_can_change():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    section = page.partition("## What a reload changes")[2].partition("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(LIVE_SETTINGS)
    assert set(LIVE_SETTINGS) <= set(Settings.__struct_fields__)
