"""Tells which build of Leveret is installed."""

from importlib.util import find_spec

from leveret import __version__


def version_line() -> str:
    """Return the version, and whether the core is compiled, without importing the core."""
    spec = find_spec("leveret.runtime.scheduler")
    assert spec is not None
    build = "interpreted" if str(spec.origin).endswith(".py") else "compiled"
    return f"leveret {__version__} ({build})"
