import tomllib

import pytest

from leveret.cli.conf.translation import Translation
from leveret.cli.errors import CommandError
from leveret.server.settings import load_settings
from tests.cli.commands import LEVERET, SAMPLES, failure, run

pytestmark = pytest.mark.leveret_only

CERTIFICATE = "ssl_options.certfile = /c.pem\n"


@pytest.fixture
def translate(tmp_path):
    """Returns the settings but for `bind`'s usual value, and the keys that were left out."""

    def settings_and_left_out(text):
        (tmp_path / "rabbitmq.conf").write_text(text, newline="")
        translation = Translation([tmp_path / "rabbitmq.conf"])
        (tmp_path / "leveret.toml").write_text(translation.toml())
        load_settings(tmp_path / "leveret.toml", {}, {})
        settings = tomllib.loads(translation.toml())
        if settings.setdefault("bind", "127.0.0.1") == "0.0.0.0":
            del settings["bind"]
        return settings, list(translation.left_out())

    return settings_and_left_out


def test_the_command_prints_settings_and_names_what_it_left_out():
    result = run(*LEVERET, "import-config", SAMPLES / "rabbitmq.conf")
    assert tomllib.loads(result.stdout) == {
        "bind": "10.0.0.5",
        "amqp_port": 5673,
        "amqps_port": 5671,
        "http_bind": "0.0.0.0",
        "http_port": 15673,
        "tls_certificate": "/etc/ssl/shop/server.pem",
        "tls_key": "/etc/ssl/shop/server.key",
        "tls_client_ca": "/etc/ssl/shop/ca.pem",
        "tls_client_certificate": "required",
        "tls_login_from": "common_name",
        "default_user": "operator",
        "default_pass": "sésame=1",
        "default_vhost": "shop",
        "guest_loopback_only": False,
        "password_hashing": "sha512",
        "definitions": "/etc/rabbitmq/definitions.json",
        "log_level": "warning",
        "log_format": "json",
        "body_bytes_max": 16 << 20,
        "memory_alarm_bytes": 2 << 30,
        "disk_free_bytes_min": 50_000_000,
    }
    assert [line.split()[2] for line in result.stderr.splitlines() if line.startswith("Left")] == [
        "listeners.tcp.local:",
        "ssl_options.versions.1:",
        "heartbeat:",
        "cluster_partition_handling:",
        "log.file.level:",
    ]


def test_a_later_file_wins_and_a_missing_one_is_an_error(tmp_path):
    later = tmp_path / "later.conf"
    words = [*LEVERET, "import-config", SAMPLES / "rabbitmq.conf", later]
    assert failure(run(*words)) == f"cannot read {later}: No such file or directory"
    later.write_text("default_pass = $(SECRET)")
    assert 'default_pass = "hush"' in run(*words, variables={"SECRET": "hush"}).stdout


@pytest.mark.parametrize(
    ("text", "count"),
    [("7", 7), ("50MB", 50 * 10**6), ("50M", 50 << 20), ("2GiB", 2 << 30), ("1.5 gb", 15 * 10**8)],
)
def test_sizes(translate, text, count):
    assert translate(f"disk_free_limit.absolute = {text}") == ({"disk_free_bytes_min": count}, [])


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("# Only a comment", {}),
        ("\ufeff\tlisteners.tcp.1=5673 # Here\r\n\r\n", {"amqp_port": 5673}),
        ("listeners.tcp.1 = :::5673", {"amqp_port": 5673}),
        ("listeners.tcp.1 = ::1:5673", {"bind": "::1", "amqp_port": 5673}),
        ('listeners.tcp.1 = "[::1]:5673"', {"bind": "::1", "amqp_port": 5673}),
        (
            CERTIFICATE + "listeners.tcp = none\nlisteners.ssl.1 = 10.0.0.1:1",
            {"bind": "10.0.0.1", "amqps_port": 1, "tls_only": True, "tls_certificate": "/c.pem"},
        ),
        (
            CERTIFICATE + "listeners.tcp.1 = 127.0.0.1:1\nlisteners.ssl.1 = 2",
            {"bind": "127.0.0.1", "amqp_port": 1, "amqps_port": 2, "tls_certificate": "/c.pem"},
        ),
        (
            "management.listener.port = 1\nmanagement.listener.ip = 10.0.0.1",
            {"http_bind": "10.0.0.1", "http_port": 1},
        ),
        (
            "management.ssl.port = 1\nmanagement.ssl.certfile = /m.pem",
            {"http_bind": "0.0.0.0", "https_port": 1, "tls_certificate": "/m.pem"},
        ),
        ("default_user = ann", {"default_user": "ann", "default_pass": "guest"}),
        ("default_pass = 'a#b\\' # It's quoted", {"default_pass": "a#b\\"}),
        ('default_pass = "a"#b', {"default_pass": '"a"'}),
        ("loopback_users = none", {"guest_loopback_only": False}),
        ("log.file.level = critical", {"log_level": "error"}),
        ("definitions.local.path = /d.json", {"definitions": "/d.json"}),
    ],
)
def test_what_is_carried_over(translate, text, settings):
    assert translate(text) == (settings, [])


@pytest.mark.parametrize(
    "line",
    [
        "ssl_options.certfile = /unused.pem",
        "loopback_users.ann = true",
        "password_hashing_module = rabbit_password_hashing_md5",
        "load_definitions = /etc/rabbitmq/definitions.d",
        "vm_memory_high_watermark.relative = 0.4",
        "no.such.key = $(NO_SUCH_VARIABLE)",
        "include conf.d/*.conf",
    ],
)
def test_what_is_left_out(translate, line):
    assert translate(line) == ({}, [line.partition(" = ")[0]])


def test_a_broker_without_listeners_is_not_opened_to_the_network(translate):
    assert translate("listeners.tcp = none") == ({"bind": "127.0.0.1"}, ["listeners.tcp"])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\ndefault_pass hush", "line 2: expected key = value"),
        ("[{rabbit, []}].", "Erlang terms"),
        ("default_pass =", "default_pass needs a value"),
        ("default_pass = $(NO_SUCH_VARIABLE)", "needs the variable NO_SUCH_VARIABLE"),
        ("listeners.tcp.1 = 10.0.0.1", "must have a port"),
        ("listeners.ssl.1 = 5671", "needs ssl_options.certfile"),
        ("disk_free_limit.absolute = 1.500", "must be a size"),
        ("max_message_size = 1GiB", "does not fit body_bytes_max"),
    ],
)
def test_a_mistake_is_named(translate, text, problem):
    with pytest.raises(CommandError, match=problem) as raised:
        translate(text)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "settings", "left_out"),
    [
        (
            "stomp.listeners.tcp.1 = 61613\nmqtt.listeners.tcp.default = 0.0.0.0:1883\n"
            "web_stomp.tcp.port = 15674\nweb_mqtt.tcp.port = 15675\nmqtt.prefetch = 10",
            {
                "stomp_port": 61613,
                "mqtt_port": 1883,
                "web_stomp_port": 15674,
                "web_mqtt_port": 15675,
            },
            ["mqtt.prefetch"],
        ),
        (
            CERTIFICATE + "mqtt.listeners.tcp = none\nmqtt.listeners.ssl.default = 8883",
            {"mqtts_port": 8883, "tls_certificate": "/c.pem"},
            [],
        ),
        (
            "web_stomp.ssl.port = 15673\nweb_stomp.ssl.certfile = /w.pem",
            {"web_stomps_port": 15673, "tls_certificate": "/w.pem"},
            [],
        ),
        ("stomp.listeners.tcp.1 = 127.0.0.1:61613", {}, ["stomp.listeners.tcp.1"]),
        (
            CERTIFICATE + "listeners.tcp = none\nlisteners.ssl.1 = 5671\nmqtt.listeners.tcp.1 = 1",
            {"tls_only": True, "amqps_port": 5671, "tls_certificate": "/c.pem"},
            ["mqtt.listeners.tcp.1"],
        ),
    ],
)
def test_stomp_and_mqtt_listeners_are_kept_unless_that_would_expose_them(
    translate, text, settings, left_out
):
    assert translate(text) == (settings, left_out)
