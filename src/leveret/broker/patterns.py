"""Regular expressions that users write. None can take long to compile or to match."""

import re
import time

import regex

from leveret.broker.errors import RefusalError, precondition_failed

PATTERN_LENGTH_MAX = 8192
_UNROLLED_LENGTH_MAX = 32_768
_MATCH_SECONDS_MAX = 0.02

_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
# An escape, a character class, a repeat count, or any other character.
_TOKEN = re.compile(
    rf"\\.|\[\^?+\]?+(?:\\.|{_POSIX_CLASS}|[^\]\\])*+\]?|\{{(\d+)(,\d*)?\}}|.", re.DOTALL
)
# Comments, verbose mode and the engine's richer classes could hide a bracket from those tokens.
_UNSUPPORTED = re.compile(rf"\(\?(?:#|[a-zA-Z0-9]*(?:x|V1))|(?!{_POSIX_CLASS})\[:[^\]\[]*:\]")
# PCRE's quotation, which Java's Pattern.quote writes. Other escapes are matched to be skipped.
_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)|\\.", re.DOTALL)
_PLAIN = r"(?:[\w:/@-]|\\[^\w\s])"
# A plain character, or a choice of plain texts, that no repeat follows.
_LITERAL = re.compile(rf"(?:({_PLAIN})|\((?:\?:)?({_PLAIN}+(?:\|{_PLAIN}+)*)\))(?![*+?{{])")
# Flags, verbs, and escapes with an argument, in which a plain character may not stand for itself.
_NOT_LITERAL = re.compile(r"\(\?[^:!=]|\(\*|\\(?![dwsbDWSBAZz])\w|\{(?!\d+(?:,\d*)?\})")
_CHOICES_MAX = 64

RequiredText = tuple[str, bool]  # Text that a name contains, and whether the name starts with it.


class PatternTooSlowError(Exception):
    """A match took too long, so its result is unknown."""


class Pattern:
    """A compiled pattern, unanchored as in RabbitMQ. The constructor refuses a costly one."""

    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > PATTERN_LENGTH_MAX:
            refusal = precondition_failed(f"a pattern may have {PATTERN_LENGTH_MAX} characters")
            raise refusal.because("too_long", bytes_max=PATTERN_LENGTH_MAX)
        self._source = source = _QUOTED.sub(_unquote, text)
        if _UNSUPPORTED.search(source):
            raise _invalid(text, "has a comment, the flag x or V1, or an unknown class")
        if _unrolled_length(source) > _UNROLLED_LENGTH_MAX:
            raise _invalid(text, "has repeats that multiply too far")
        try:
            self._compiled = regex.compile(source, cache_pattern=False)
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise _invalid(text, f"is not valid: {error}") from None

    def search(self, name: str) -> bool:
        """Return whether the pattern occurs in a name, or raise `PatternTooSlowError`."""
        began = time.thread_time()
        while True:
            try:
                found = self._compiled.search(name, concurrent=False, timeout=_MATCH_SECONDS_MAX)
                return bool(found)
            except TimeoutError:
                # The engine's clock counts other threads too, so this one may not be to blame.
                if time.thread_time() - began > _MATCH_SECONDS_MAX / 2:
                    raise PatternTooSlowError(self.text) from None
            except MemoryError:
                raise PatternTooSlowError(self.text) from None

    def required_texts(self) -> set[RequiredText]:
        """Return texts of which every matching name has at least one. A text may be empty."""
        if _NOT_LITERAL.search(self._source):
            return {("", True)}
        found: set[RequiredText] = set()
        # `run` has the texts that the latest literals spell, and `best` the longest run so far in
        # this top-level alternative.
        best = run = [("", True)]
        source, at, depth, is_anchored = self._source + "|", 0, 0, False
        while token := _TOKEN.match(source, at):
            literal = None if depth else _LITERAL.match(source, at)
            choices = _choices(literal) if literal else []
            if literal and len(run) * len(choices) <= _CHOICES_MAX:
                run = [(text + choice, is_anchored) for text, _ in run for choice in choices]
                best, at = max(run, best, key=_shortest), literal.end()
                continue
            is_anchored = token[0] == "^" and not depth and (not at or source[at - 1] == "|")
            run, at = [("", True)], token.end()
            depth += (token[0] == "(") - (token[0] == ")")
            if token[0] == "|" and not depth:
                found.update(best)
                best = run
        return found


def _choices(literal: re.Match[str]) -> list[str]:
    texts = re.findall(f"{_PLAIN}+", literal[1] or literal[2])
    return [re.sub(r"\\(.)", r"\1", text) for text in texts]


def _shortest(texts: list[RequiredText]) -> int:
    return min(len(text) for text, _ in texts)


def compile_pattern(field: str, text: str) -> Pattern:
    """Compile a pattern, and name the field that holds it in a refusal."""
    try:
        return Pattern(text)
    except RefusalError as refusal:
        raise refusal.at(field) from None


def has_quotation(text: str) -> bool:
    return any(match[1] is not None for match in _QUOTED.finditer(text))


def _invalid(text: str, problem: str) -> RefusalError:
    refusal = precondition_failed(f"the pattern '{text}' {problem}")
    return refusal.because("invalid_pattern", problem=problem.removeprefix("is not valid: "))


def _unquote(match: re.Match[str]) -> str:
    return match[0] if match[1] is None else re.escape(match[1])


def _unrolled_length(text: str) -> int:
    """Estimate the length of a pattern with its repeats written out.

    The engine copies whatever is repeated, so nested repeats multiply its time and memory.
    """
    length = 0
    repeatable = 0  # The length of the last character or group.
    group_starts: list[int] = []
    for token in _TOKEN.finditer(text):
        if token[0] == "+" or token[1]:
            is_exact = token[1] and not token[2]
            copies = max(int((token[1] or "1")[:9]) + (not is_exact), 1)
            length += repeatable * (copies - 1)
            repeatable *= copies
        else:
            if token[0] == "(":
                group_starts.append(length)
            length += 1
            repeatable = length - group_starts.pop() if token[0] == ")" and group_starts else 1
        if length > _UNROLLED_LENGTH_MAX:
            break
    return length
