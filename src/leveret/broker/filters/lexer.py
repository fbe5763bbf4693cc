"""Splits the text of a SQL filter or a JMS selector into tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from math import isinf
from typing import Final

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.filters.expression import INTEGER_BITS_MAX
from leveret.message.table import to_bytes

LENGTH_MAX: Final = 4096  # In characters.
TOKENS_MAX: Final = 1000

# The kinds of token. A keyword in upper case, or an operator, is its own kind.
NAME: Final = "name"
QUOTED_NAME: Final = "quoted name"
TEXT: Final = "text"
LITERAL: Final = "literal"  # Any other than text.
END: Final = "end"

_KEYWORDS: Final = ("AND", "OR", "NOT", "LIKE", "ESCAPE", "IN", "IS", "NULL", "BETWEEN")
_BOOLEANS: Final = {"TRUE": True, "FALSE": False}
_QUOTED_LENGTH_MAX: Final = 40
_TOKEN: Final = r"""(?x)
    (?P<space>\s+)
  | (?P<name>(?:[^\W\d]|\$)[\w$.]*)
  | (?P<hexadecimal>0[xX][0-9a-fA-F]*)[lL]?(?![\w.])
  | (?P<integer>[0-9]+)[lL]?(?![\w.])
  | (?P<float>(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]+)?)[fFdD]?(?![\w.])
  | '(?P<text>(?:[^']|'')*+)'
  | "(?P<double_quoted>(?:[^"]|"")*+)"
  | \[(?P<bracketed>(?:[^\[\]]|\[\[|\]\])*+)\]
  | (?P<operator><>|!=|<=|>=|[-=<>+*/%(),])
"""


class Dialect(Enum):
    """The two languages, which differ in names, in double quotes and in a few literals."""

    SQL = auto()  # OASIS AMQP Filter Expressions 1.0, section 6.
    JMS = auto()  # Jakarta Messaging 3.1, section 3.8.1.


@dataclass(frozen=True)
class Token:
    """One word, literal or operator."""

    kind: str
    at: int  # The index of its first character.
    source: str
    value: object = None

    def description(self) -> str:
        return "the end" if self.kind == END else quoted(self.source)


def quoted(text: str) -> str:
    """Return the start of a user's text, in a form that is safe in an error or a log line."""
    return repr(text[:_QUOTED_LENGTH_MAX])


def invalid_filter(problem: str, at: int) -> RefusalError:
    """Return the refusal of a filter, which names the place by counting characters from 1."""
    refusal = precondition_failed(f"invalid filter at character {at + 1}: {problem}")
    return refusal.because("invalid_filter", position=at + 1, problem=problem)


def tokenize(text: str, dialect: Dialect) -> Iterator[Token]:
    """Yield the tokens, and then one of the kind END."""
    if len(text) > LENGTH_MAX:
        raise invalid_filter(f"a filter may have {LENGTH_MAX} characters", LENGTH_MAX)
    pattern, at, count = re.compile(_TOKEN), 0, 0
    while at < len(text):
        match = pattern.match(text, at)
        if match is None:
            problem = "is not closed" if text[at] in "'\"[" else "cannot be read"
            raise invalid_filter(f"{quoted(text[at:].split()[0])} {problem}", at)
        group = str(match.lastgroup)
        if group != "space":
            count += 1
            if count > TOKENS_MAX:
                raise invalid_filter(f"a filter may have {TOKENS_MAX} tokens", at)
            kind, value = _read(group, match[group], dialect, at)
            yield Token(kind, at, match[0], value)
        at = match.end()
    yield Token(END, at, "")


def _read(group: str, content: str, dialect: Dialect, at: int) -> tuple[str, object]:
    """Return the kind and the value of a token."""
    if group == "operator":
        return content, None
    if group == "name":
        word = content.upper() if content.isascii() else ""
        if word in _BOOLEANS:
            return LITERAL, _BOOLEANS[word]
        return (word, None) if word in _KEYWORDS else (NAME, content)
    if group == "text":
        return TEXT, content.replace("''", "'")
    if group == "double_quoted":
        return TEXT if dialect is Dialect.SQL else QUOTED_NAME, content.replace('""', '"')
    if group == "bracketed":
        return QUOTED_NAME, content.replace("[[", "[").replace("]]", "]")
    try:
        return LITERAL, _number_or_binary(group, content, dialect)
    except ValueError:
        raise invalid_filter(f"{quoted(content)} is not a valid literal", at) from None


def _number_or_binary(group: str, content: str, dialect: Dialect) -> object:
    if group == "float":
        if isinf(float(content)):
            raise ValueError
        return float(content)
    if group == "hexadecimal" and dialect is Dialect.SQL:
        return bytes.fromhex(content[2:])
    is_octal = dialect is Dialect.JMS and content.startswith("0")
    number = int(content, 16 if group == "hexadecimal" else 8 if is_octal else 10)
    if number.bit_length() > INTEGER_BITS_MAX:
        raise ValueError
    return number


def bytes_of(token: Token) -> bytes:
    """Return the value of a text or a name, as messages hold it."""
    try:
        return to_bytes(str(token.value))
    except UnicodeEncodeError:
        raise invalid_filter(f"{token.description()} is not valid Unicode", token.at) from None
