"""How a command gives up."""

from enum import IntEnum


class ExitStatus(IntEnum):
    """The exit statuses of `leveretctl`. They are rabbitmqctl's, which took them from sysexits."""

    OK = 0
    USAGE = 64
    BAD_DATA = 65
    NO_USER = 67
    UNAVAILABLE = 69
    EXISTS = 70
    TIMED_OUT = 75
    BAD_CONFIG = 78


class CommandError(Exception):
    """One line for the operator. `leveret` exits with 1 for any, `leveretctl` with `status`."""

    def __init__(self, message: str, status: ExitStatus = ExitStatus.UNAVAILABLE) -> None:
        super().__init__(message)
        self.status = status
