"""Translates the property filters of OASIS AMQP Filter Expressions 1.0, section 4, into SQL."""

import re
from collections.abc import Mapping
from math import isfinite
from typing import Final
from uuid import UUID

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.filters.lexer import quoted
from leveret.broker.filters.names import PROPERTIES

FIELDS_MAX: Final = 16


def properties_sql(references: Mapping[object, object]) -> list[str]:
    """Return the conditions of a properties filter, all of which must hold."""
    conditions = []
    for key, reference in _checked(references).items():
        name = key.replace("-", "_")
        if name not in PROPERTIES:
            raise _invalid(key, "the properties section has no such field")
        if reference is not None:  # A null reference matches any value.
            conditions.append(_condition(key, f"p.{name}", reference))
    return conditions


def application_properties_sql(references: Mapping[object, object]) -> list[str]:
    """Return the conditions of an application-properties filter, all of which must hold."""
    conditions = []
    for key, reference in _checked(references).items():
        name = "[" + key.replace("[", "[[").replace("]", "]]") + "]"
        is_any = reference is None
        conditions.append(f"EXISTS({name})" if is_any else _condition(key, name, reference))
    return conditions


def _checked(references: Mapping[object, object]) -> dict[str, object]:
    if len(references) > FIELDS_MAX:
        raise precondition_failed(f"a property filter may have {FIELDS_MAX} fields")
    for key in references:
        if not isinstance(key, str):
            raise _invalid(str(key), "a name must be a string or a symbol")
    return {str(key): reference for key, reference in references.items()}


def _condition(key: str, name: str, reference: object) -> str:
    # A symbol is a subclass of `str`, and has no modifiers.
    if type(reference) is not str or not reference.startswith("&"):
        return f"{name} = {_literal(key, reference)}"
    if reference.startswith("&&"):
        return f"{name} = {_literal(key, reference[1:])}"
    modifier, affix = reference[:3], re.sub("[%_!]", r"!\g<0>", reference[3:])
    if modifier not in ("&p:", "&s:"):
        raise _invalid(key, "a text that starts with & must start with &p:, &s: or &&")
    pattern = f"{affix}%" if modifier == "&p:" else f"%{affix}"
    return f"{name} LIKE {_literal(key, pattern)} ESCAPE '!'"


def _literal(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float) and isfinite(value):
        return repr(float(value))
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, bytes | UUID):
        return "0x" + (value.hex if isinstance(value, UUID) else value.hex())
    raise _invalid(key, "it must be null, a boolean, a finite number, a text, a UUID or binary")


def _invalid(key: str, problem: str) -> RefusalError:
    return precondition_failed(f"invalid property filter on {quoted(key)}: {problem}")
