"""The headers exchange type: a trie in which a message follows only the conditions that it meets.

A binding that needs all of its conditions is filed at the end of one path through them, and one
that needs any is filed under each. So the cost follows the matches, not the number of bindings.
"""

from __future__ import annotations

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.broker.errors import RefusalError, precondition_failed
from leveret.message.lookup import headers_end, headers_start
from leveret.message.message import Message
from leveret.message.table import (
    comparable,
    decode_value,
    skip_value,
    split_table,
    to_bytes,
    type_name,
)

_MODES: Final = ("all", "any", "all-with-x", "any-with-x")
_PRESENT: Final = b"V"  # A void value in a binding asks only that the header be there.


@final
class _Node:
    """A node of the trie. Its bindings match if all the conditions on its path are met."""

    def __init__(self) -> None:
        self.children: dict[bytes, dict[object, _Node]] = {}  # By a header's name, and its value.
        self.bindings: dict[Binding, None] = {}


@final
class HeadersMatcher(Matcher):
    """Matches bindings by their arguments against a message's headers."""

    def __init__(self) -> None:
        self._root = _Node()
        self._names: dict[bytes, int] = {}  # How many conditions name each header.

    def reads_headers(self) -> bool:
        return True

    def reads_keys(self) -> bool:
        return False

    def add(self, binding: Binding) -> None:
        for path in _paths_of(binding):
            node = self._root
            for name, value in path:
                self._names[name] = self._names.get(name, 0) + 1
                node = node.children.setdefault(name, {}).setdefault(value, _Node())
            node.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        for path in _paths_of(binding):
            nodes = [self._root]
            for name, value in path:
                nodes.append(nodes[-1].children[name][value])
                self._names[name] -= 1
                if not self._names[name]:
                    del self._names[name]
            node = nodes.pop()
            del node.bindings[binding]
            while nodes and not node.bindings and not node.children:
                node, (name, value) = nodes.pop(), path.pop()
                del node.children[name][value]
                if not node.children[name]:
                    del node.children[name]

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        headers = self._relevant_headers(message.properties)
        steps = i64(len(message.properties)) >> 3
        reached = [self._root]
        while reached:
            node = reached.pop()
            if node.bindings:
                for binding in node.bindings:
                    found.append(binding)
            if not node.children:
                continue
            steps += 2 * min(len(node.children), len(headers))
            if len(node.children) < len(headers):
                for name, by_value in node.children.items():
                    _follow(by_value, headers.get(name), reached)
            else:
                for name, value in headers.items():
                    _follow(node.children.get(name), value, reached)
        return steps

    def _relevant_headers(self, properties: bytes) -> dict[bytes, object]:
        headers: dict[bytes, object] = {}
        at, end = headers_start(properties), headers_end(properties)
        while at < end:
            value_at = at + 1 + properties[at]
            name = properties[at + 1 : value_at]
            at = skip_value(properties, value_at, end, 1)
            if name in self._names and name not in headers:
                headers[name] = comparable(properties[value_at:at])
        return headers


def _follow(by_value: dict[object, _Node] | None, value: object, reached: list[_Node]) -> None:
    if by_value is not None and value is not None:
        equal, present = by_value.get(value), by_value.get(_PRESENT)
        if equal is not None:
            reached.append(equal)
        if present is not None and present is not equal:
            reached.append(present)


def _paths_of(binding: Binding) -> list[list[tuple[bytes, object]]]:
    fields = split_table(binding.arguments)
    mode = _mode(fields.pop("x-match", None))
    conditions = [
        (to_bytes(name), comparable(fields[name]))
        for name in sorted(fields)
        if mode.endswith("-with-x") or not name.startswith("x-")
    ]
    return [conditions] if mode.startswith("all") else [[condition] for condition in conditions]


def _mode(value: bytes | None) -> str:
    if value is None:
        return "all"
    mode = decode_value(value)
    if not isinstance(mode, str):
        raise _invalid_mode(
            f"Invalid x-match field type {type_name(value)} (value {mode}); expected longstr"
        )
    if mode not in _MODES:
        raise _invalid_mode(
            f'Invalid x-match field value <<"{mode}">>;'
            " expected all, any, all-with-x, or any-with-x"
        )
    return mode


def _invalid_mode(detail: str) -> RefusalError:
    refusal = precondition_failed(detail).at("arguments.x-match")
    return refusal.because("not_a_choice", choices=", ".join(_MODES))
