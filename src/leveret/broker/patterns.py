"""Regular expressions that users write. None can take long to compile or to match."""

import re

import regex

from leveret.broker.errors import precondition_failed

PATTERN_LENGTH_MAX = 8192
_UNROLLED_LENGTH_MAX = 32_768
_MATCH_SECONDS_MAX = 0.02

_TOKEN = re.compile(r"\\[pPNxgk]\{[^}]*\}|\\.|\{(\d+)(?:,\d*)?\}|.", re.DOTALL)
# In verbose mode or a comment, a repeat count could be hidden from the check below.
_HIDES_COUNTS = re.compile(r"\(\?(?:#|[a-zA-Z0-9]*x)")


class PatternTooSlowError(Exception):
    pass


class Pattern:
    """Unanchored, as in RabbitMQ."""

    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > PATTERN_LENGTH_MAX:
            raise precondition_failed(f"a pattern may have {PATTERN_LENGTH_MAX} characters")
        if _HIDES_COUNTS.search(text):
            raise precondition_failed(f"the pattern '{text}' has a comment or the flag x")
        if _unrolled_length(text) > _UNROLLED_LENGTH_MAX:
            raise precondition_failed(f"the pattern '{text}' has repeats that multiply too far")
        try:
            self._compiled = regex.compile(text, cache_pattern=False)
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise precondition_failed(f"the pattern '{text}' is not valid: {error}") from None

    def search(self, name: str) -> bool:
        try:
            return bool(self._compiled.search(name, concurrent=False, timeout=_MATCH_SECONDS_MAX))
        except (TimeoutError, MemoryError):
            raise PatternTooSlowError(self.text) from None


def _unrolled_length(text: str) -> int:
    """The engine copies whatever is repeated, so nested repeats multiply its time and memory.

    A count or `+` after a bracket is taken to repeat everything before it. That errs on the safe
    side without a parser, and real patterns have few of them.
    """
    length, previous = 0, ""
    for token in _TOKEN.finditer(text):
        is_repeat = token[1] is not None or token[0] == "+"
        if is_repeat:
            copies = int((token[1] or "1")[:9]) + (not token[0][1:-1].isdigit())
            length = length * max(copies, 1) if previous == ")" else length + copies
        else:
            length += 1
        if length > _UNROLLED_LENGTH_MAX:
            break
        previous = ")" if is_repeat else token[0]  # A repeat can itself be repeated.
    return length
