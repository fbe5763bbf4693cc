"""Counts the lines of the broker's source that an action runs, as a measure of its work.

Compiled code cannot be traced, so a scenario runs in a process that imports the source instead.
"""

import importlib
import json
import subprocess
import sys
from importlib import machinery
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def count_lines(action):
    """How many lines of the package `action` runs. Only for use within a scenario."""
    lines = 0

    def on_line(frame, event, argument):
        nonlocal lines
        lines += 1
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_globals.get("__name__", "").startswith("leveret.") else None

    sys.settrace(on_call)
    try:
        action()
    finally:
        sys.settrace(None)
    return lines


def run_interpreted(scenario, *sizes):
    """What `scenario`, a function of a test module, returns for each size."""
    command = [sys.executable, "-m", __name__, scenario.__module__, scenario.__name__]
    output = subprocess.check_output([*command, *map(str, sizes)], cwd=_ROOT)
    return json.loads(output)


def growth(scenario, size):
    """The lines for each unit of work at ten times `size`, over those at `size`."""
    small, large = run_interpreted(scenario, size, 10 * size)
    return large / small / 10


def _prefer_source():
    source = machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES
    for folder in importlib.import_module("leveret").__path__:
        for package in [Path(folder), *Path(folder).rglob("*/")]:
            sys.path_importer_cache[str(package)] = machinery.FileFinder(str(package), source)


if __name__ == "__main__":
    _prefer_source()
    module, name, *sizes = sys.argv[1:]
    scenario = getattr(importlib.import_module(module), name)
    print(json.dumps([scenario(int(size)) for size in sizes]))
