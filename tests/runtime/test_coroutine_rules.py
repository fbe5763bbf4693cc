"""Rules for coroutines that only the compiled build would otherwise enforce."""

import ast
from pathlib import Path

import leveret

# These packages run their coroutines in the scheduler, and are compiled.
CORE = ("broker", "cluster/forwarding", "protocols", "runtime", "storage")
RUN_BY_ASYNCIO = "protocols/mqtt/cluster"


def awaits_while_handling_an_exception(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Try):
            for block in (*node.handlers, *node.finalbody):
                yield from (child for child in ast.walk(block) if isinstance(child, ast.Await))


def test_no_coroutine_of_the_core_awaits_inside_except_or_finally():
    """Compiled, its exception would stay in force for the code that runs meanwhile."""
    root = Path(leveret.__file__).parent
    found = [
        f"{path.relative_to(root)}:{node.lineno}"
        for package in CORE
        for path in (root / package).rglob("*.py")
        if not path.is_relative_to(root / RUN_BY_ASYNCIO)
        for node in awaits_while_handling_an_exception(ast.parse(path.read_text()))
    ]
    assert found == []
