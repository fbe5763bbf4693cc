"""Reading settings, and their reference in the manual, which must say what the code does."""

import json
import re
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

from leveret.cli.main import serve
from leveret.server.settings import (
    BUILT_IN_PLUGINS,
    SettingError,
    Settings,
    load_settings,
    misspelt_variables,
)
from tests.support.process import BrokerProcess

pytestmark = pytest.mark.leveret_only

PAGE = Path(__file__).parents[2] / "docs/settings.md"
ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in PAGE.read_text().splitlines()
    if line.startswith("| `")
]
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def column(number):
    return {row[0].strip("`"): row[number] for row in ROWS}


def defaults():
    found = msgspec.structs.asdict(Settings())
    del found["plugin"]
    for plugin in BUILT_IN_PLUGINS:
        if shape := getattr(import_module(BUILT_IN_PLUGINS[plugin]), "Settings", None):
            table = msgspec.structs.asdict(shape())
            found |= {f"plugin.{plugin}.{key}": value for key, value in table.items()}
    return found


def test_every_setting_has_one_row():
    assert sorted(row[0].strip("`") for row in ROWS) == sorted(defaults())
    assert all(column(2).values())


def test_the_defaults_are_those_of_the_code(monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    expected = {
        name: "none" if value in (None, "", [], {}) else f"`{json.dumps(value)}`"
        for name, value in defaults().items()
    }
    expected["data_dir"] = expected["data_dir"].replace(str(Path.home()), "~", 1)
    assert {name: cell.partition(" (")[0] for name, cell in column(1).items()} == expected
    for count, amount, unit in re.findall(r"`(\d+)` \((\d+) (\w+)\)", PAGE.read_text()):
        assert int(count) == int(amount) * UNITS[unit]


def test_the_options_are_those_of_serve():
    options = {
        option.name: f"`{option.opts[0]}`" for option in serve.params if option.name != "config"
    }
    assert {name: cell for name, cell in column(4).items() if cell} == options


def test_the_help_of_serve_gives_the_true_defaults():
    for option in serve.params:
        if stated := re.search(r"\[default: ([\d.]+)\]", option.help):
            assert stated[1] == str(defaults()[option.name])


def is_read_as(variable, name):
    """Return whether that variable's value reaches that setting, or is refused under its name."""
    try:
        settings = load_settings(None, {variable: "x1"}, {})
    except SettingError as error:
        return str(error).split()[0] in (variable, name)
    if name.startswith("plugin."):
        _, plugin, key = name.split(".")
        return settings.plugin == {plugin: {key: "x1"}}
    return getattr(settings, name) in ("x1", ["x1"])


def test_the_variables_are_those_that_are_read():
    for name, cell in column(3).items():
        suffix = name.upper().replace(".", "_")
        read = [v for v in (f"LEVERET_{suffix}", f"RABBITMQ_{suffix}") if is_read_as(v, name)]
        assert re.findall(r"`(\w+)`", cell) == read != [], name


@pytest.mark.parametrize("written", ['["a.example", "b"]', '"a.example, b"'])
def test_a_list_is_an_array_or_a_text_with_commas(tmp_path, written):
    (tmp_path / "leveret.toml").write_text(f"http_host_names = {written}")
    assert load_settings(tmp_path / "leveret.toml", {}, {}).http_host_names == ["a.example", "b"]


def test_a_choice_may_be_in_capitals():
    assert load_settings(None, {"LEVERET_LOG_LEVEL": "DEBUG"}, {}).log_level == "debug"


def test_a_misspelt_variable_is_logged(tmp_path):
    with BrokerProcess(tmp_path / "data", tls_olny=True) as broker:
        assert "LEVERET_TLS_OLNY is ignored; did you mean LEVERET_TLS_ONLY?" in broker.log()


def test_variables_that_mean_something_else_are_not_called_misspelt():
    others = ["AMQP_URL", "API_URL", "CA_FILE", "COMPILE", "CONFIG", "PASSWORD", "USER"]
    from_kubernetes = ["PORT", "PORT_5672_TCP", "SERVICE_HOST", "SERVICE_PORT"]
    ours = re.findall(r"LEVERET_\w+", " ".join(column(3).values()))
    assert misspelt_variables(ours + [f"LEVERET_{name}" for name in others + from_kubernetes]) == {}
