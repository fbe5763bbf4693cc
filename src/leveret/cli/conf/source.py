"""Reading rabbitmq.conf, and keeping account of which keys were used."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from leveret.cli.errors import CommandError, cause

_T = TypeVar("_T")

_SETTING = re.compile(r"([\w.\\$-]+)\s*=\s*(.*)")
# Only single quotes protect a #.
_VALUE = re.compile(r"(?:'(?P<quoted>[^']*)'|(?P<bare>[^#]*?))\s*(?:#.*)?")
_VARIABLE = re.compile(r"\$\((\w+)\)")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgtp])(i?)(b?)|b)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Entry:
    value: str
    place: str
    was_quoted: bool = False


class Source:
    """Later files and lines win. No message quotes a value, which may be a secret."""

    def __init__(self, paths: list[Path]) -> None:
        self.entries: dict[str, Entry] = {}
        self.used: set[str] = set()
        for path in paths:
            try:
                text = path.read_text(encoding="utf-8-sig")
            except OSError as error:
                raise CommandError(f"cannot read {path}: {cause(error)}") from None
            except UnicodeDecodeError:
                raise CommandError(f"{path} is not UTF-8 text") from None
            for number, line in enumerate(text.split("\n"), 1):
                self._add(line.strip(), f"{path}, line {number}")

    def _add(self, line: str, place: str) -> None:
        if not line or line.startswith("#"):
            return
        if setting := _SETTING.fullmatch(line):
            value = _VALUE.fullmatch(setting[2])
            assert value is not None
            text = value["quoted"] or value["bare"] or ""
            self.entries[setting[1]] = Entry(text, place, was_quoted=bool(value["quoted"]))
        elif line.startswith(("include ", "include\t")):
            self.entries[line] = Entry("", place)
        elif line.startswith(("[", "{", "%")):
            raise CommandError(f"{place}: expected key = value; Erlang terms cannot be imported")
        else:
            raise CommandError(f"{place}: expected key = value")

    def matching(self, pattern: str) -> list[str]:
        return [key for key in self.entries if fnmatchcase(key, pattern)]

    def peek(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        """`convert` raises a `ValueError` that says what it wants."""
        if (entry := self.entries.get(key)) is None:
            return None
        try:
            if not entry.value:
                raise ValueError("needs a value")
            return convert(_VARIABLE.sub(_variable, entry.value))
        except ValueError as error:
            raise CommandError(f"{entry.place}: {key} {error}") from None

    def take(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        self.used.add(key)
        return self.peek(key, convert)


def _variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise ValueError(f"needs the variable {match[1]}, which is not set here")
    return os.environ[match[1]]


def word(text: str) -> str:
    """RabbitMQ would keep double quotes, but no path, address or number is meant to have them."""
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] == '"' else text


def boolean(text: str) -> bool:
    truth = {"true": True, "on": True, "false": False, "off": False}.get(word(text).lower())
    if truth is None:
        raise ValueError("must be true or false")
    return truth


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if word(text).lower() not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return word(text).lower()

    return choose


def size(text: str) -> int:
    """As in RabbitMQ, 1MB is 1000², while 1MiB, 1Mi and 1M are 1024²."""
    match = _SIZE.fullmatch(word(text))
    if match is None or ("." in match[1] and not match[2]):
        raise ValueError("must be a size such as 50000000, 50MB or 2GiB")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(Decimal(number) * base ** ("kmgtp".index(prefix.lower()) + 1 if prefix else 0))


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", word(text)) or int(word(text)) > 65535:
        raise ValueError("must have a port from 0 to 65535")
    return int(word(text))


def endpoint(text: str) -> tuple[str | None, int]:
    """5672, 10.0.0.5:5672, ::1:5672 or [::1]:5672."""
    host, _, number = word(text).rpartition(":")
    return host.strip("[]") or None, port(number)
