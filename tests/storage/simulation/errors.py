"""How a simulated run ends early."""


class Crash(BaseException):
    """Simulates the death of the process. It is no `Exception`, which the broker could catch."""


class BrokenPromiseError(AssertionError):
    """The broker has violated one of its guarantees."""

    pass


def require(holds, problem, *subjects):
    if not holds:
        raise BrokenPromiseError(", ".join([problem, *map(str, subjects)]))
