"""Reads rabbitmq.conf as RabbitMQ does, and records which of its keys have been used."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from leveret.cli.errors import CommandError
from leveret.client.errors import describe_os_error

_T = TypeVar("_T")

_DEPTH_MAX = 8  # For nested includes, and for values that refer to other values.
_VALUE_LENGTH_MAX = 1 << 16

# A line, or several if a value in triple quotes spans them.
_LINE = re.compile(r"[^\n#=]*=[ \t]*'''(?s:.*?)'''.*|.+")
_SETTING = re.compile(r"([\w.\\$-]+)\s*=\s*(.*)", re.DOTALL)
_INCLUDE = re.compile(r"include[ \t]+([^\s#]+)\s*(?:#.*)?")
# A # starts a comment, unless it is within single quotes.
_VALUE = re.compile(
    r"(?:'''\n?(?P<long>(?s:.*?))\n?'''|'(?P<quoted>[^']*)'|(?P<bare>[^#]*?))\s*(?:#(?s:.*))?"
)
_REFERENCE = re.compile(r"\$\(([^)]*)\)")
_FILE_REFERENCE = re.compile(r"\$\(<\s*(.+?)\s*\)")


@dataclass(frozen=True)
class ConfEntry:
    """The value of one key, and where it was set."""

    value: str
    path: Path
    line: int
    was_quoted: bool = False

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {describe_os_error(error)}") from None
    except UnicodeDecodeError:
        raise CommandError(f"{path} is not UTF-8 text") from None


class RabbitConf:
    """The keys of one or more files, of which later files and lines win.

    No error quotes a value, which may be a secret.
    """

    def __init__(self, paths: list[Path]) -> None:
        self.entries: dict[str, ConfEntry] = {}
        self.used: set[str] = set()
        self.files = _with_conf_d(paths)
        self.unmatched_includes: list[str] = []  # Each is also a key of `entries`.
        for path in self.files:
            self._read(path, 0)

    def _read(self, path: Path, depth: int) -> None:
        text, number, counted = read_text(path), 1, 0
        for match in _LINE.finditer(text):
            number, counted = number + text.count("\n", counted, match.start()), match.start()
            line, entry = match[0].strip(), ConfEntry("", path, number)
            if not line or line.startswith("#"):
                continue
            if setting := _SETTING.fullmatch(line):
                value = _VALUE.fullmatch(setting[2])
                assert value is not None
                quoted = value["long"] or value["quoted"]
                self.entries[setting[1]] = ConfEntry(
                    quoted or value["bare"] or "", path, number, was_quoted=bool(quoted)
                )
            elif include := _INCLUDE.fullmatch(line):
                self._include(include[1], entry, depth)
            elif line.startswith(("[", "{", "%")):
                raise CommandError(
                    f"{entry.place}: expected key = value; Erlang terms cannot be imported"
                )
            else:
                raise CommandError(f"{entry.place}: expected key = value")

    def _include(self, pattern: str, entry: ConfEntry, depth: int) -> None:
        if depth >= _DEPTH_MAX:
            raise CommandError(f"{entry.place}: includes may be nested {_DEPTH_MAX} deep")
        wanted = entry.path.parent / pattern
        found = sorted(path for path in wanted.parent.glob("*") if path.match(wanted.name))
        for path in found:
            self._read(path, depth + 1)
        is_named = any(path.match(wanted.name) for path in self.files if path != entry.path)
        if not found and not is_named:
            self.entries[f"include {pattern}"] = entry
            self.unmatched_includes.append(f"include {pattern}")

    def matching(self, *patterns: str) -> list[str]:
        return [key for pattern in patterns for key in self.entries if fnmatchcase(key, pattern)]

    def first(self, *patterns: str) -> str:
        """Return the first key that matches, or else the empty key, which has no value."""
        return next(iter(self.matching(*patterns)), "")

    def peek(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        """Return a key's converted value, or None if it is unset, without marking the key as used.

        `convert` raises a `ValueError` that says what the value must be.
        """
        if (entry := self.entries.get(key)) is None:
            return None
        try:
            text = self._expanded(entry.value, entry.path, 0)
            if not text:
                raise ValueError("needs a value")
            if text.startswith("encrypted:"):
                raise ValueError("is encrypted, and only RabbitMQ has the key; write it plainly")
            return convert(text)
        except ValueError as error:
            raise CommandError(f"{entry.place}: {key} {error}") from None

    def take(self, key: str, convert: Callable[[str], _T]) -> _T | None:
        """Return a key's converted value as `peek` does, and mark the key as used."""
        self.used.add(key)
        return self.peek(key, convert)

    def refusal(self, key: str, reason: str) -> CommandError:
        """Make the error for a key whose omission might admit someone whom RabbitMQ refuses."""
        return CommandError(
            f"{self.entries[key].place}: {key} cannot be carried over: {reason}. "
            "Remove it from a copy of the file if you accept that"
        )

    def _expanded(self, text: str, path: Path, depth: int) -> str:
        """Replace `$(<file)` by that file's text, and `$(name)` by that key or else variable."""

        def referred(match: re.Match[str]) -> str:
            if entry := self.entries.get(match[1]):
                return self._expanded(entry.value, entry.path, depth + 1)
            if match[1] not in os.environ:
                name = f"the variable {match[1]}" if match[1].isupper() else "a key or a variable"
                raise ValueError(f"needs {name}, which is not set here")
            return self._expanded(os.environ[match[1]], path, depth + 1)

        if depth >= _DEPTH_MAX:
            raise ValueError("refers to itself")
        if file := _FILE_REFERENCE.fullmatch(text):
            text = read_text(path.parent / file[1]).removesuffix("\n")
        text = _REFERENCE.sub(referred, text)
        if len(text) > _VALUE_LENGTH_MAX:
            raise ValueError(f"may have {_VALUE_LENGTH_MAX} characters")
        return text


def _with_conf_d(paths: list[Path]) -> list[Path]:
    """List the files to read: a directory's .conf files, and conf.d after rabbitmq.conf."""
    files: list[Path] = []
    named = {path.resolve() for path in paths}
    for path in paths:
        if path.is_dir():
            if not (inside := _conf_files(path)):
                raise CommandError(f"{path} has no .conf file")
            files += _with_conf_d(inside)
            continue
        files.append(path)
        if path.name == "rabbitmq.conf" and (folder := path.with_name("conf.d")).is_dir():
            files += [file for file in _conf_files(folder) if file.resolve() not in named]
    return files


def _conf_files(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix == ".conf")
    except OSError as error:
        raise CommandError(f"cannot read {folder}: {describe_os_error(error)}") from None
