"""The SASL mechanism PLAIN, which several protocols share."""

from leveret.message.table import to_text


def plain_credentials(response: bytes) -> tuple[str, bytes] | None:
    """Return the user name and the password in a PLAIN response, or None if it is malformed."""
    parts = response.split(b"\0")
    if len(parts) == 3 and parts[0] in (b"", parts[1]):  # RFC 4616: no acting as another.
        return to_text(parts[1]), parts[2]
    return None
