"""Plugins are found and loaded by name, and one that cannot be loaded stops the start."""

import sys
from dataclasses import dataclass
from importlib.metadata import distribution

import pytest

from leveret import Broker
from leveret.embedding import SettingError, StartError
from leveret.server.settings import BUILT_IN_PLUGINS, load_settings
from tests.management.client import Api

pytestmark = pytest.mark.leveret_only


@dataclass
class Table:
    depth: int = 1


class Opaque:
    pass


async def answer(request) -> None:
    pass


async def answer_opaquely(request) -> Opaque:
    return Opaque()


def test_the_built_in_plugins_are_where_their_entry_points_say():
    declared = distribution("leveret").entry_points.select(group="leveret.plugins")
    assert {entry.name: entry.value for entry in declared} == {
        name: f"{module}:setup" for name, module in BUILT_IN_PLUGINS.items()
    }


def test_only_named_plugins_are_loaded(install):
    install("trial", "a_module_that_does_not_exist:setup")
    with Broker() as broker:
        assert Api(broker.http_url).names("plugins") == list(BUILT_IN_PLUGINS)
        assert list(broker.ports) == ["http", "amqp"]
    with Broker(plugins=[]) as broker:
        assert Api(broker.http_url).get("plugins") == []


def test_a_missing_plugin_stops_the_start(install):
    install("trial", print)
    with pytest.raises(StartError, match=r"'trail': no installed .* did you mean 'trial'"):
        Broker(plugins="defaults,trail").__enter__()


def test_a_name_that_two_packages_claim_stops_the_start(install):
    install("trial", print, "one")
    install("trial", print, "other")
    with pytest.raises(StartError, match="'trial': it is in one and other"):
        Broker(plugins=["trial"]).__enter__()


@pytest.mark.parametrize(
    ("setup", "table", "problem"),
    [
        ("not_installed:setup", {}, "ModuleNotFoundError: No module named 'not_installed'"),
        (lambda r: 1 / 0, {}, "ZeroDivisionError"),
        (lambda r: sys.exit(3), {}, "SystemExit: 3"),
        (lambda r: r.on_start(lambda runtime: 1 / 0), {}, "ZeroDivisionError"),
        (lambda r: r.add_exchange_type("topic", dict), {}, "type 'topic' exists already"),
        (lambda r: r.add_route("GET /api/queues/{v}", answer), {}, "exists already"),
        (lambda r: r.add_route("/api/x", answer), {}, "not a method and a path"),
        (lambda r: r.add_route("GET /api/x", answer, "admin"), {}, "'admin' is not one of"),
        (lambda r: r.add_route("GET /api/x", lambda request: 1), {}, "must be an async function"),
        (lambda r: r.add_route("GET /api/x", answer_opaquely), {}, "Opaque"),
        (lambda r: r.add_stream_protocol("amqp", answer), {}, "cannot name a protocol"),
        (lambda r: r.settings(Table), {"depht": 2}, "unknown setting 'depht'; did you mean"),
        (lambda r: r.settings(Table), {"depth": "deep"}, "Expected `int`.*depth"),
        (lambda r: None, {"depth": 2}, "unknown setting 'depth'"),
        (lambda r: None, {"port": 0}, "adds no protocol"),
    ],
)
def test_a_plugin_that_fails_to_load_stops_the_start_with_its_name(start, setup, table, problem):
    with pytest.raises(StartError, match=f"^cannot load the plugin 'trial': .*{problem}"):
        start(setup, table)


def test_a_variable_beats_the_plugins_table(tmp_path):
    (tmp_path / "leveret.toml").write_text("[plugin.a]\nx = 1\ny = 2")
    variables = {"LEVERET_PLUGIN_A_X": "3", "LEVERET_PLUGIN_A_B_X": "4"}
    settings = load_settings(tmp_path / "leveret.toml", variables, {"plugins": "a, a-b"})
    assert settings.plugin == {"a": {"x": "3", "y": 2}, "a-b": {"x": "4"}}


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"plugins": ["mqtt"], "stomp_port": 0}, "stomp_port needs 'stomp' among the plugins"),
        ({"mqtts_port": 0}, "mqtts_port needs tls_certificate"),
        ({"tls_certificate": "c", "tls_only": True, "web_mqtt_port": 0}, "tls_only forbids"),
        ({"plugin": {"mqtt": {"port": 1}}}, "set mqtt_port, not plugin.mqtt.port"),
        ({"plugins": ["a"], "plugin": {"a": {"port": -1}}}, "plugin.a.port cannot be -1"),
        ({"websocket_origins": "shop.example"}, "write it like https://"),
    ],
)
def test_ports_and_origins_that_cannot_work_are_refused(settings, problem):
    with pytest.raises(SettingError, match=problem):
        Broker(**settings)
