"""Converters for the values in rabbitmq.conf.

Each raises a `ValueError` that says what it needs.
"""

import re
from collections.abc import Callable
from decimal import Decimal

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgtp])(i?)b?|b)?", re.IGNORECASE | re.ASCII)


def unquoted(text: str) -> str:
    """Strip double quotes. RabbitMQ keeps them, but no path, address or number should have them."""
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] == '"' else text


def boolean(text: str) -> bool:
    truth = {"true": True, "on": True, "false": False, "off": False}.get(unquoted(text).lower())
    if truth is None:
        raise ValueError("must be true or false")
    return truth


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if unquoted(text).lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return unquoted(text).lower()

    return choose


def size(text: str) -> int:
    """Parse a size. As in RabbitMQ, 1MB and 1M are 1000², while 1MiB and 1Mi are 1024²."""
    match = _SIZE.fullmatch(unquoted(text))
    if match is None or ("." in match[1] and not match[2]):
        raise ValueError("must be a size such as 50000000, 50MB or 2GiB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    return int(Decimal(number) * base ** ("kmgtp".index(prefix.lower()) + 1 if prefix else 0))


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", unquoted(text)) or int(unquoted(text)) > 65535:
        raise ValueError("must have a port from 0 to 65535")
    return int(unquoted(text))


def endpoint(text: str) -> tuple[str | None, int]:
    """Parse a port with an optional host: 5672, 10.0.0.5:5672, ::1:5672 or [::1]:5672."""
    host, _, number = unquoted(text).rpartition(":")
    return host.strip("[]") or None, port(number)


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", unquoted(text)):
        raise ValueError("must be a whole number, or infinity")
    return int(unquoted(text))


def limit(text: str) -> int | None:
    """Parse a number, or return None for "infinity"."""
    return None if unquoted(text) == "infinity" else whole_number(text)


def count(most: int, convert: Callable[[str], int] = whole_number) -> Callable[[str], int]:
    """Make a converter for a number or "infinity", which caps its result at `most`."""
    return lambda text: (
        most if unquoted(text) in ("infinity", "undefined") else min(convert(text), most)
    )


def fraction(text: str) -> float:
    if not re.fullmatch(r"0?\.[0-9]+|[01](\.0+)?", unquoted(text)):
        raise ValueError("must be a number from 0 to 1")
    return float(unquoted(text))
