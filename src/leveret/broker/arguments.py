"""Reads the arguments of a declare or a consume, and compares those of a redeclare."""

import math
from collections.abc import Iterable
from decimal import Decimal
from difflib import get_close_matches
from typing import Final, final

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.message.message import TTL_MS_MAX
from leveret.message.table import (
    Fields,
    comparable,
    decode_value,
    is_integer,
    split_table,
    type_name,
)
from leveret.runtime.rate_limited_log import RateLimitedLog

SPELLINGS_CHECKED: Final = 16
_SIMILARITY_MIN: Final = 0.88


@final
class Arguments:
    """A field table of arguments. A getter refuses a wrong type or range, in RabbitMQ's words."""

    def __init__(self, table: bytes, subject: str) -> None:
        self.fields = split_table(table)
        self._subject = subject  # Such as "queue 'q' in vhost '/'", for refusals.

    def invalid(self, name: str, problem: str) -> RefusalError:
        detail = f"invalid arg '{name}' for {self._subject}: {problem}"
        return precondition_failed(detail).at(f"arguments.{name}")

    def integer(self, name: str) -> int | None:
        value = self.fields.get(name)
        if value is None:
            return None
        number = decode_value(value)
        if not is_integer(value) or not isinstance(number, int):
            refusal = self.invalid(name, f'"expected integer, got {type_name(value)}"')
            raise refusal.because("wrong_type", expected="integer")
        return number

    def number(self, name: str) -> float | None:
        value = self.fields.get(name)
        if value is None:
            return None
        number = decode_value(value)
        if isinstance(number, bool) or not isinstance(number, int | float | Decimal):
            refusal = self.invalid(name, f'"expected number, got {type_name(value)}"')
            raise refusal.because("wrong_type", expected="number")
        if not math.isfinite(number):
            raise self.invalid(name, "it must be finite")
        return float(number)

    def non_negative_integer(self, name: str, zero_allowed: bool = True) -> int | None:
        number = self.integer(name)
        least = 0 if zero_allowed else 1
        if number is not None and number < least:
            problem = f"{{value_negative,{number}}}" if number else "{value_zero,0}"
            raise self.invalid(name, problem).because("too_small", min=least)
        return number

    def duration_ms(self, name: str, zero_allowed: bool = True) -> int | None:
        number = self.non_negative_integer(name, zero_allowed)
        if number is not None and number > TTL_MS_MAX:
            refusal = self.invalid(name, f"{{value_too_large,{number}}}")
            raise refusal.because("too_large", max=TTL_MS_MAX)
        return number

    def flag(self, name: str, default: bool) -> bool:
        value = self._typed(name, "bool")
        return default if value is None else value is True

    def text(self, name: str) -> str | None:
        value = self._typed(name, "longstr")
        return value if isinstance(value, str) else None

    def choice(self, name: str, choices: tuple[str, ...], problem: str) -> str:
        """Return one of `choices`, by default the first. `{}` in `problem` stands for the value."""
        value = self.text(name)
        if value is not None and value not in choices:
            refusal = self.invalid(name, problem.format(value))
            raise refusal.because("not_a_choice", choices=", ".join(choices))
        return choices[0] if value is None else value

    def short_text(self, name: str) -> str | None:
        value = self.text(name)
        if value is not None and len(self.fields[name]) > 5 + 255:  # A type letter and a length.
            raise self.invalid(name, "it is longer than 255 bytes").because(
                "too_long", bytes_max=255
            )
        return value

    def exchange_name(self, name: str) -> str | None:
        value = self.fields.get(name)
        if value is not None and type_name(value) != "longstr":
            refusal = precondition_failed(
                f"invalid type '{type_name(value)}' for arg '{name}' in {self._subject}"
            )
            raise refusal.because("wrong_type", expected="string").at(f"arguments.{name}")
        return self.short_text(name)

    def warn_of_misspellings(self, known: tuple[str, ...], log: RateLimitedLog) -> None:
        unknown = [name for name in self.fields if name not in known]
        for name in unknown[:SPELLINGS_CHECKED]:
            likely = likely_spelling(name, known) if log.would_log() else None
            if likely is not None:
                log.warning(
                    "The argument %r of %r does nothing. Did you mean %r?",
                    name,
                    self._subject,
                    likely,
                )

    def _typed(self, name: str, expected: str) -> object:
        value = self.fields.get(name)
        if value is None:
            return None
        if type_name(value) != expected:
            refusal = self.invalid(name, f"{{unacceptable_type,{type_name(value)}}}")
            raise refusal.because(
                "wrong_type", expected="boolean" if expected == "bool" else "string"
            )
        return decode_value(value)


def likely_spelling(name: str, known: tuple[str, ...]) -> str | None:
    """Return the known argument of which `name` seems to be a misspelling. This is slow."""
    matches = get_close_matches(name, known, 1, _SIMILARITY_MIN)
    return matches[0] if matches else None


def require_same(subject: str, name: str, received: object, current: object) -> None:
    if received != current:
        raise _inequivalent(
            subject, name, f"'{_format_value(received)}'", f"'{_format_value(current)}'"
        )


def require_same_arguments(
    subject: str, names: Iterable[str], received: Fields, current: Fields
) -> None:
    for name in names:
        new, old = received.get(name), current.get(name)
        if new is not None and old is not None:
            if comparable(new) != comparable(old):
                shown = [f"'{_format_value(decode_value(value))}'" for value in (new, old)]
                raise _inequivalent(subject, name, shown[0], shown[1])
        elif new is not None or old is not None:
            raise _inequivalent(subject, name, _format_typed_value(new), _format_typed_value(old))


def _inequivalent(subject: str, name: str, received: str, current: str) -> RefusalError:
    return precondition_failed(
        f"inequivalent arg '{name}' for {subject}: received {received} but current is {current}"
    ).because("exists_differently", property=name)


def _format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _format_typed_value(value: bytes | None) -> str:
    if value is None:
        return "none"
    return f"the value '{_format_value(decode_value(value))}' of type '{type_name(value)}'"
