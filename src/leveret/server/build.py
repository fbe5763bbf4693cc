from leveret import __version__
from leveret.runtime import future


def version_line() -> str:
    compiled = not future.__file__.endswith(".py")
    return f"leveret {__version__} ({'compiled' if compiled else 'interpreted'})"
