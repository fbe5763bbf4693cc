"""Fixtures for the tests of embedded brokers."""

import os
import subprocess
import sys

import pytest

from tests.support.waiting import DEADLINE_S


@pytest.fixture
def run_python(tmp_path):
    """Give a function that runs a new interpreter, with `tmp_path / "temp"` for temporary files."""
    (tmp_path / "temp").mkdir()
    variables = {"TMPDIR": str(tmp_path / "temp"), "PYTHONDONTWRITEBYTECODE": "1"}
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=inherited | variables,
            capture_output=True,
            text=True,
            timeout=4 * DEADLINE_S,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert not list((tmp_path / "temp").glob("leveret-*"))
        return result

    return run
