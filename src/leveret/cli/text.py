"""Escapes text that clients chose, so that it cannot control a terminal or break a line."""

import json
import re
import sys

# Controls, line separators, changes of writing direction, and bytes that were not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def compact_json(value: object, sort_keys: bool = False) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_notice(line: str) -> None:
    """Print a line on standard error, which keeps it out of a pipeline."""
    print(printable(line), file=sys.stderr, flush=True)
