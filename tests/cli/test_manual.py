"""The commands in the manual run, and it names every verb."""

import re
import shlex
import shutil
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from leveret.cli.ctl.grammar import VERBS
from tests.cli.commands import LEVERET, LEVERETCTL, SAMPLES, run

pytestmark = pytest.mark.leveret_only

ROOT = Path(__file__).parents[2]
PREAMBLE = f"""set -euo pipefail
leveret() {{ {shlex.join(LEVERET)} "$@"; }}
leveretctl() {{ {shlex.join(LEVERETCTL)} "$@"; }}
"""


@pytest.mark.parametrize("page", ["command-line.md", "moving-in.md"])
def test_the_examples_run(page, broker, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    script = "".join(block for block in blocks if not block.startswith(("sudo", "rabbitmqctl")))
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    variables = {"LEVERET_DATA_DIR": broker.data_dir, "LEVERET_AMQP_URL": broker.url}
    result = run("bash", "-c", PREAMBLE + script, variables=variables, cwd=tmp_path)
    assert (result.returncode, bool(result.stdout)) == (0, True), result


def test_every_verb_is_listed():
    page = (ROOT / "docs/command-line.md").read_text()
    assert [name for name in VERBS if f"`{name}`" not in page] == []


def test_the_unit_runs_commands_that_are_installed():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    unit = (ROOT / "packaging/leveret.service").read_text()
    commands = re.findall(r"^Exec\w+=/opt/leveret/bin/(\w+) (\w+)", unit, re.M)
    assert commands == [("leveret", "serve"), ("leveretctl", "await_startup")]
    for name, _ in commands:
        module, function = scripts[name].split(":")
        assert callable(getattr(import_module(module), function))
