"""Turns msgspec's decoding errors into refusals with a code, and a field or a line and column."""

import re
from typing import Literal, get_args, get_origin

import msgspec

from leveret.broker.errors import RefusalError, precondition_failed

_COMPLAINT = re.compile(r"(?P<what>.*?)(?: - at `\$\.?(?P<path>.*)`)?", re.DOTALL)
_TYPE_NAMES = {"int": "integer", "float": "number", "bool": "boolean", "str": "string"}


def invalid_value(error: msgspec.ValidationError, shape: object) -> RefusalError:
    complaint = _COMPLAINT.fullmatch(str(error))
    assert complaint is not None
    what, path = complaint["what"], (complaint["path"] or "").removesuffix("[...]")
    refusal = precondition_failed(str(error))
    if found := re.fullmatch(r"Object missing required field `(.*)`", what):
        refusal.because("required").at(found[1])
    elif found := re.fullmatch(r"Object contains unknown field `(.*)`", what, re.DOTALL):
        refusal.because("unknown_key", key=found[1]).at(found[1])
    elif found := re.fullmatch(r"Expected `\w+` ([<>])= (-?\d+)(\.0)?", what):
        cause, bound = ("too_small", "min") if found[1] == ">" else ("too_large", "max")
        refusal.because(cause, **{bound: int(found[2])})
    elif re.fullmatch(r"Expected `\w+` of length >= 1", what):
        refusal.because("required")
    elif found := re.match(r"Expected `(\w+)[^`]*`, got", what):
        refusal.because("wrong_type", expected=_TYPE_NAMES.get(found[1], found[1]))
    elif what.startswith("Invalid enum value") and (choices := _choices(shape, path)):
        refusal.because("not_a_choice", choices=", ".join(choices))
    return refusal.at(path)


def syntax_error(error: msgspec.DecodeError, text: bytes) -> tuple[int, str]:
    """Return the offset and the description of a syntax error in that UTF-8 text."""
    found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
    return (len(text), "the text ends too early") if found is None else (int(found[2]), found[1])


def not_json(before: str, problem: str) -> RefusalError:
    """Return the refusal of a syntax error that follows the text `before`.

    None of the text is quoted, since it may hold secrets.
    """
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    refusal = precondition_failed(f"not_json: line {line}, column {column}: {problem}")
    return refusal.because("not_json", line=line, column=column, problem=problem)


def _choices(shape: object, name: str) -> list[str]:
    is_struct = isinstance(shape, type) and issubclass(shape, msgspec.Struct)
    fields = msgspec.structs.fields(shape) if is_struct else ()  # type: ignore[arg-type]
    kinds = [
        kind
        for field in fields
        if field.encode_name == name
        for kind in (field.type, *get_args(field.type))
    ]
    return [
        str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)
    ]
