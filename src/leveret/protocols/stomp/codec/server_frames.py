"""Writes the frames that the server sends. Each is followed by a line feed."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from leveret.broker.errors import RefusalError
from leveret.message.table import to_bytes
from leveret.protocols.stomp.codec.client_frame import read_decimal
from leveret.protocols.stomp.codec.errors import StompError
from leveret.protocols.stomp.codec.escaping import REPLACEMENT, escape_value, header_line

HEARTBEAT: Final = b"\n"
FRAME_END: Final = b"\0\n"
CONTENT_LENGTH: Final = b"content-length:"


def write_decimal(out: BytesWriter, number: i64) -> None:
    if number >= 10:
        write_decimal(out, number // 10)
    out.append(u8(ord("0") + number % 10))


def write_receipt(out: BytesWriter, receipt: bytes, version: i64) -> None:
    out.write(b"RECEIPT\nreceipt-id:")
    out.write(receipt if receipt.isalnum() else escape_value(receipt, version))
    out.write(b"\n\n\0\n")


def receipt_header(receipt: bytes | None) -> dict[bytes, bytes]:
    return {} if receipt is None else {b"receipt-id": receipt}


def error_frame(refusal: RefusalError, extra_headers: dict[bytes, bytes], version: i64) -> bytes:
    if isinstance(refusal, StompError):
        title, detail = refusal.title, refusal.detail
    else:
        title, detail = refusal.code.name.lower(), str(refusal)
    body = to_bytes(detail).replace(b"\0", REPLACEMENT)
    headers = {
        b"message": title.encode(),
        b"content-type": b"text/plain",
        b"version": b"1.0,1.1,1.2",
        **extra_headers,
        b"content-length": b"%d" % len(body),
    }
    lines = [header_line(name, value, version) for name, value in headers.items()]
    return b"".join([b"ERROR\n", *lines, b"\n", body, FRAME_END])


def frame_end(data: bytes, start: int) -> int:
    """Return the offset after the server frame or heart-beat that begins at `start`.

    This relies on the server writing content-length, if at all, as the last header.
    """
    if data[start] == ord("\n"):
        return start + 1
    blank = data.index(b"\n\n", start)
    last_line = data.rindex(b"\n", start, blank) + 1
    size: i64 = 0
    if data.startswith(CONTENT_LENGTH, last_line):
        size = read_decimal(data, last_line + len(CONTENT_LENGTH), blank)
    return blank + 2 + int(size) + len(FRAME_END)
