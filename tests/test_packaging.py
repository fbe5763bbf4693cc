"""What the build names is there. packaging/check_installs.py tries the installs themselves."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_setup_names_no_module_that_has_gone():
    """One that was renamed would silently be left interpreted, or be compiled by mistake."""
    lists = {
        node.targets[0].id: ast.literal_eval(node.value)
        for node in ast.parse((ROOT / "setup.py").read_text()).body
        if isinstance(node, ast.Assign)
    }
    compiled, interpreted = tuple(lists["COMPILED_PACKAGES"]), lists["INTERPRETED"]
    named = [*compiled, *interpreted]
    assert [name for name in named if not (ROOT / "src/leveret" / name).exists()] == []
    assert [name for name in interpreted if not name.startswith(compiled)] == []
