"""`leveret publish`: sends standard input to an exchange, with many confirms outstanding."""

import codecs
import io
import os
import re
from dataclasses import dataclass

from leveret.cli.errors import CommandError
from leveret.cli.pipes.session import Session, Signalled
from leveret.cli.text import print_notice
from leveret.client.errors import ClientError, describe_os_error
from leveret.client.events import Blocked, Confirm, Returned
from leveret.protocols.amqp091 import methods

_STDIN = 0
_READ_BYTES = 1 << 16
_UNCONFIRMED_MAX = 20_000
_BODY_BYTES_MAX = 512 << 20  # No broker accepts a larger body.
_WINDOWS_TEXT = re.compile(rb"\xef\xbb\xbf|[^\n]*\r")  # A byte order mark, or a CR in line 1.


@dataclass(frozen=True)
class Envelope:
    """The address and properties that every message of one command shares.

    Without `properties`, the input is JSON, and its lines give all that is None here.
    """

    exchange: str | None
    routing_key: str | None
    is_mandatory: bool
    properties: bytes | None


class ConfirmTracker:
    """Counts what became of the published messages. Confirms may arrive in any order."""

    def __init__(self) -> None:
        self.sent = self.returned = self.refused = 0
        self.bad_input: CommandError | None = None
        self._confirmed_through = 0
        self._confirmed_ahead: set[int] = set()

    def unconfirmed(self) -> int:
        return self.sent - self._confirmed_through - len(self._confirmed_ahead)

    def on_confirm(self, confirm: Confirm) -> None:
        before = self.unconfirmed()
        if confirm.is_multiple:
            self._confirmed_through = max(self._confirmed_through, confirm.tag or self.sent)
            self._confirmed_ahead = {
                tag for tag in self._confirmed_ahead if tag > self._confirmed_through
            }
        elif confirm.tag > self._confirmed_through:
            self._confirmed_ahead.add(confirm.tag)
        while self._confirmed_through + 1 in self._confirmed_ahead:
            self._confirmed_through += 1
            self._confirmed_ahead.remove(self._confirmed_through)
        if not confirm.is_ack:
            self.refused += before - self.unconfirmed()

    def failures(self) -> str:
        """Describe the messages that failed, or return an empty string if none did."""
        counts = {
            "reached no queue": self.returned,
            "refused by the broker": self.refused,
            "not confirmed": self.unconfirmed(),
        }
        failed = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        return failed and f"{self.sent} sent, {failed}"


class BodyReader:
    """Splits standard input into message bodies."""

    def __init__(self, *, is_whole: bool, is_text: bool) -> None:
        self.has_ended = False
        utf8 = codecs.getincrementaldecoder("utf-8-sig")()
        self._text = io.IncrementalNewlineDecoder(utf8, translate=True) if is_text else None
        self._may_warn = not (is_whole or is_text)
        self._is_whole = is_whole
        self._buffer = bytearray()

    def read(self) -> list[bytes]:
        """Read standard input once, and return the bodies that are now complete."""
        try:
            data = os.read(_STDIN, _READ_BYTES)
        except OSError as error:
            raise CommandError(f"cannot read standard input: {describe_os_error(error)}") from None
        if self._may_warn and _WINDOWS_TEXT.match(data):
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


def publish(session: Session, envelope: Envelope, reader: BodyReader) -> None:
    """Publish all of the input, and raise unless every message is routed and confirmed.

    Reading stops at the first failure, since the input may never end.
    """
    session.call(methods.CONFIRM_SELECT, False)
    confirms = ConfirmTracker()
    try:
        _publish_input(session, envelope, reader, confirms)
    except (ClientError, CommandError, Signalled) as error:
        _handle_events(session, confirms)
        if failures := confirms.failures():
            reason = "interrupted" if isinstance(error, Signalled) else error
            raise CommandError(f"{reason} ({failures})") from None
        if confirms.sent and not isinstance(error, Signalled):
            raise CommandError(f"{error} ({confirms.sent} sent and confirmed)") from None
        raise
    if failures := confirms.failures():
        raise CommandError(failures)


def _publish_input(
    session: Session, envelope: Envelope, reader: BodyReader, confirms: ConfirmTracker
) -> None:
    while True:
        is_over = reader.has_ended or confirms.returned or confirms.refused or confirms.bad_input
        if is_over and not confirms.unconfirmed():
            if confirms.bad_input is not None:
                raise confirms.bad_input
            return
        is_full = confirms.unconfirmed() > _UNCONFIRMED_MAX or not session.connection.is_writable
        if session.poll(descriptor=None if is_over or is_full else _STDIN):
            batch = reader.read()
            if envelope.properties is None:
                _publish_json(session, envelope, batch, confirms)
            else:
                address = envelope.exchange or "", envelope.routing_key or ""
                session.protocol.publish(
                    *address, envelope.is_mandatory, envelope.properties, batch
                )
                confirms.sent += len(batch)
            session.connection.flush()
        _handle_events(session, confirms)


def _publish_json(
    session: Session, envelope: Envelope, lines: list[bytes], confirms: ConfirmTracker
) -> None:
    from leveret.cli.pipes.json_lines import parse_line

    for line in lines:
        try:
            exchange, key, properties, body = parse_line(
                line, confirms.sent + 1, envelope.exchange, envelope.routing_key
            )
        except CommandError as error:
            confirms.bad_input = error  # It is raised once those before it are confirmed.
            return
        session.protocol.publish(exchange, key, envelope.is_mandatory, properties, [body])
        confirms.sent += 1


def _handle_events(session: Session, confirms: ConfirmTracker) -> None:
    for event in session.take_events():
        match event:
            case Confirm():
                confirms.on_confirm(event)
            case Returned():
                confirms.returned += 1
            case Blocked(reason):
                print_notice(f"Waiting, because the broker blocks publishers: {reason}")
