"""From standard input to an exchange, without waiting for one confirm before the next message."""

import codecs
import io
import os
import re
from dataclasses import dataclass

from leveret.cli.errors import CommandError, cause
from leveret.cli.pipes.session import Connection, Signalled
from leveret.cli.text import print_notice
from leveret.client.protocol import Blocked, Confirm, Returned
from leveret.protocols.amqp091 import methods

_STDIN = 0
_READ_BYTES = 1 << 16
_UNCONFIRMED_MAX = 20_000
_UNSENT_BYTES_MAX = 1 << 20
_BODY_BYTES_MAX = 512 << 20  # No broker takes more.
_FOREIGN_TEXT = re.compile(rb"\xef\xbb\xbf|[^\n]*\r")  # How a file from Windows begins.


@dataclass(frozen=True)
class Envelope:
    exchange: str
    routing_key: str
    is_mandatory: bool
    properties: bytes


class ConfirmTracker:
    """Confirms may come in any order."""

    def __init__(self) -> None:
        self.sent = self.returned = self.refused = 0
        self._settled_through = 0
        self._settled_ahead: set[int] = set()

    def unconfirmed(self) -> int:
        return self.sent - self._settled_through - len(self._settled_ahead)

    def on_confirm(self, confirm: Confirm) -> None:
        before = self.unconfirmed()
        if confirm.is_multiple:
            self._settled_through = max(self._settled_through, confirm.tag or self.sent)
            self._settled_ahead = {t for t in self._settled_ahead if t > self._settled_through}
        elif confirm.tag > self._settled_through:
            self._settled_ahead.add(confirm.tag)
        while self._settled_through + 1 in self._settled_ahead:
            self._settled_through += 1
            self._settled_ahead.remove(self._settled_through)
        if not confirm.is_ack:
            self.refused += before - self.unconfirmed()

    def failures(self) -> str:
        counts = {
            "reached no queue": self.returned,
            "refused by the broker": self.refused,
            "not confirmed": self.unconfirmed(),
        }
        failed = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        return failed and f"{self.sent} sent, {failed}"


class BodyReader:
    """Cuts standard input into messages."""

    def __init__(self, is_whole: bool, is_text: bool) -> None:
        self.has_ended = False
        utf8 = codecs.getincrementaldecoder("utf-8-sig")()
        self._text = io.IncrementalNewlineDecoder(utf8, translate=True) if is_text else None
        self._may_warn = not (is_whole or is_text)
        self._is_whole = is_whole
        self._buffer = bytearray()

    def read(self) -> list[bytes]:
        try:
            data = os.read(_STDIN, _READ_BYTES)
        except OSError as error:
            raise CommandError(f"cannot read standard input: {cause(error)}") from None
        if self._may_warn and _FOREIGN_TEXT.match(data):
            print_notice(
                "Warning: carriage returns and byte order marks are sent too; --text drops them."
            )
        self._may_warn, self.has_ended = False, not data
        data = self._normalised(data)
        self._buffer += data
        if len(self._buffer) > _BODY_BYTES_MAX:
            raise CommandError(f"a message has more than {_BODY_BYTES_MAX} bytes")
        if self._is_whole:
            return [bytes(self._buffer)] if self.has_ended else []
        if b"\n" not in data and not self.has_ended:
            return []
        *lines, rest = bytes(self._buffer).split(b"\n")
        self._buffer[:] = rest
        if rest and self.has_ended:
            lines.append(rest)
        return lines if self._text is None else [line for line in lines if line.strip()]

    def _normalised(self, data: bytes) -> bytes:
        try:
            return data if self._text is None else self._text.decode(data, not data).encode()
        except UnicodeDecodeError:
            raise CommandError("the input is not UTF-8, which --text needs") from None


def publish(connection: Connection, envelope: Envelope, bodies: BodyReader) -> None:
    """Reads no further after a failure, since the input may never end."""
    connection.call(methods.CONFIRM_SELECT, False)
    outcomes = ConfirmTracker()
    try:
        _publish_input(connection, envelope, bodies, outcomes)
    except (CommandError, Signalled) as error:
        _handle_events(connection, outcomes)
        if failures := outcomes.failures():
            reason = "interrupted" if isinstance(error, Signalled) else error
            raise CommandError(f"{reason} ({failures})") from None
        if outcomes.sent and isinstance(error, CommandError):
            raise CommandError(f"{error} ({outcomes.sent} sent and confirmed)") from None
        raise
    if failures := outcomes.failures():
        raise CommandError(failures)


def _publish_input(
    connection: Connection, envelope: Envelope, bodies: BodyReader, outcomes: ConfirmTracker
) -> None:
    client = connection.client
    while True:
        is_over = bodies.has_ended or outcomes.returned or outcomes.refused
        if is_over and not outcomes.unconfirmed():
            return
        is_full = (
            outcomes.unconfirmed() > _UNCONFIRMED_MAX or len(client.output) > _UNSENT_BYTES_MAX
        )
        if connection.wait(descriptor=None if is_over or is_full else _STDIN):
            batch = bodies.read()
            client.publish(
                envelope.exchange,
                envelope.routing_key,
                envelope.is_mandatory,
                envelope.properties,
                batch,
            )
            outcomes.sent += len(batch)
        _handle_events(connection, outcomes)


def _handle_events(connection: Connection, outcomes: ConfirmTracker) -> None:
    for event in connection.take_events():
        match event:
            case Confirm():
                outcomes.on_confirm(event)
            case Returned():
                outcomes.returned += 1
            case Blocked(reason):
                print_notice(f"Waiting, because the broker blocks publishers: {reason}")
