"""The client's errors, and readable text for those of the operating system."""


class ClientError(Exception):
    """A connection or its channel has failed. The text and code are the broker's, if any."""

    def __init__(self, text: str, code: int = 0) -> None:
        super().__init__(text)
        self.code = code


class ReplyTimeoutError(ClientError):
    """The broker did not reply in time."""


def describe_os_error(error: Exception) -> str:
    """Describe a system or TLS error for an operator, without its number."""
    if problem := getattr(error, "verify_message", None):
        return f"its certificate is not trusted: {problem}"
    if hasattr(error, "library"):  # An ssl.SSLError, whose own text is meant for a C programmer.
        reason = getattr(error, "reason", None) or "the connection ended"
        return "TLS: " + reason.replace("_", " ").lower()
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
