"""The manual names every verb, and the systemd unit names real commands."""

import re
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from leveret.cli.ctl.parser import VERBS

pytestmark = pytest.mark.leveret_only

ROOT = Path(__file__).parents[2]


def test_every_verb_is_listed():
    page = (ROOT / "docs/command-line.md").read_text()
    assert [name for name in VERBS if f"`{name}`" not in page] == []


def test_the_unit_runs_commands_that_are_installed():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    unit = (ROOT / "packaging/leveret.service").read_text()
    commands = re.findall(r"^Exec\w+=/opt/leveret/bin/(\w+) (\w+)", unit, re.M)
    assert commands == [
        ("leveret", "serve"),
        ("leveretctl", "await_startup"),
        ("leveretctl", "reload"),
    ]
    for name, _ in commands:
        module, function = scripts[name].split(":")
        assert callable(getattr(import_module(module), function))
