class Crash(BaseException):
    """The process dies here. Not an `Exception`, which the broker could catch."""


class BrokenPromiseError(AssertionError):
    pass


def require(holds, problem, *subjects):
    if not holds:
        raise BrokenPromiseError(", ".join([problem, *map(str, subjects)]))
