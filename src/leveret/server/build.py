from leveret import __version__
from leveret.runtime import pending


def version_line() -> str:
    compiled = not pending.__file__.endswith(".py")
    return f"leveret {__version__} ({'compiled' if compiled else 'interpreted'})"
