"""The answers that verbs return, and rabbitmqctl's four formats for printing them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from leveret.cli.text import compact_json, printable


@dataclass(frozen=True)
class Value:
    """A cell, or a whole answer, that reads differently as text and as JSON."""

    text: str
    data: object


@dataclass(frozen=True)
class Table:
    """An answer with rows and named columns."""

    columns: list[str]
    rows: list[list[object]]
    has_headers: bool = True


Answer = Table | Value | None


def message(text: str) -> Value:
    return Value(printable(text), {"message": text})


def paragraphs(blocks: list[list[str]], data: object) -> Value:
    """Lay out blocks of lines as text, with `data` as the JSON form."""
    return Value("\n\n".join("\n".join(map(printable, block)) for block in blocks), data)


def word_list(words: list[str]) -> Value:
    return Value(f"[{', '.join(words)}]", words)


def json_text(value: object) -> str:
    """Encode JSON with sorted keys, as rabbitmqctl shows definitions and limits in any format."""
    return compact_json(value, sort_keys=True)


def field_table(fields: dict[str, Any] | None) -> Value:
    """Render an AMQP table as rabbitmqctl does: as pairs in text, and as typed triples in JSON."""
    return Value(_erlang_term(fields or {}), _with_amqp_type(fields or {})[1])


def _erlang_term(value: object) -> str:
    if isinstance(value, dict):
        return (
            "["
            + ",".join(
                f"{{{_erlang_term(name)},{_erlang_term(item)}}}" for name, item in value.items()
            )
            + "]"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_erlang_term, value)) + "]"
    return "undefined" if value is None else compact_json(value)


def _with_amqp_type(value: object) -> tuple[str, object]:
    match value:
        case dict():
            return "table", [[name, *_with_amqp_type(item)] for name, item in value.items()]
        case bool():
            return "bool", value
        case int():
            return "signedint" if -(1 << 31) <= value < 1 << 31 else "long", value
    kinds: dict[type, str] = {list: "array", float: "double", str: "longstr"}
    return kinds.get(type(value), "void"), value


def lines(answer: Answer, formatter: str, *, with_headers: bool) -> Iterator[str]:
    """Yield the lines that print an answer in the given format."""
    if isinstance(answer, Table):
        yield from FORMATTERS[formatter](answer, with_headers and answer.has_headers)
    elif formatter == "json":
        yield compact_json({"result": "ok"} if answer is None else answer.data)
    elif answer is not None:
        yield from map(printable, answer.text.split("\n"))


def _text(cell: object) -> str:
    if isinstance(cell, Value):
        return printable(cell.text)
    if isinstance(cell, str):
        return printable(cell)
    return "" if cell is None else compact_json(cell)


def _cells(table: Table, with_headers: bool) -> Iterator[list[str]]:
    if with_headers and table.rows:
        yield table.columns
    for row in table.rows:
        yield [_text(cell) for cell in row]


def _tabbed(table: Table, with_headers: bool) -> Iterator[str]:
    return map("\t".join, _cells(table, with_headers))


def _csv(table: Table, with_headers: bool) -> Iterator[str]:
    for row in _cells(table, with_headers):
        yield ",".join('"' + cell.replace('"', '""') + '"' for cell in row)


def _json_cell(cell: object) -> object:
    if isinstance(cell, Value):
        return cell.data
    return "" if cell is None else cell


def _json(table: Table, with_headers: bool) -> Iterator[str]:
    if not table.rows:
        yield "[]"
        return
    yield "["
    for index, row in enumerate(table.rows):
        cells = map(_json_cell, row)
        yield ("," if index else "") + compact_json(dict(zip(table.columns, cells, strict=True)))
    yield "]"


def _boxed(table: Table, with_headers: bool) -> Iterator[str]:
    from rich.cells import cell_len, set_cell_size

    rows = list(_cells(table, with_headers))
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def rule(left: str, middle: str, right: str) -> str:
        return left + middle.join("─" * (width + 2) for width in widths) + right

    for index, row in enumerate(rows):
        yield rule(*("├┼┤" if index else "┌┬┐"))
        yield "│ " + " │ ".join(map(set_cell_size, row, widths)) + " │"
    if rows:
        yield rule(*"└┴┘")


FORMATTERS: dict[str, Callable[[Table, bool], Iterator[str]]] = {
    "table": _tabbed,
    "json": _json,
    "csv": _csv,
    "pretty_table": _boxed,
}
