"""Errors in a client's use of STOMP itself."""

from typing import Final

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.message.table import to_text

_QUOTED_BYTES_MAX: Final = 300


class StompError(RefusalError):
    """A refusal whose `title`, the same as RabbitMQ's, is the ERROR frame's `message` header."""

    def __init__(self, title: str, detail: str) -> None:
        super().__init__(ReplyCode.COMMAND_INVALID, detail)
        self.title = title


def malformed(detail: str) -> StompError:
    return StompError("Malformed frame", detail)


def invalid_header(name: bytes, problem: str) -> StompError:
    return StompError("Invalid header", f"{quoted(name)} {problem}")


def quoted(text: bytes) -> str:
    """Quote a client's text for an error message, cutting it short if it is long."""
    more = "..." if len(text) > _QUOTED_BYTES_MAX else ""
    return f"'{to_text(text[:_QUOTED_BYTES_MAX])}{more}'"
