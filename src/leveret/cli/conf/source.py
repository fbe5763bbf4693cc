"""Reading rabbitmq.conf, and keeping account of which keys were used."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from leveret.cli.errors import CommandError, cause

_T = TypeVar("_T")

_SETTING = re.compile(r"([\w.\\$-]+)\s*=\s*(.*)")
# Only single quotes protect a #.
_VALUE = re.compile(r"(?:'(?P<quoted>[^']*)'|(?P<bare>[^#]*?))\s*(?:#.*)?")
_VARIABLE = re.compile(r"\$\((\w+)\)")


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
