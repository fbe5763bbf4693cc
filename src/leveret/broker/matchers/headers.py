"""Headers matching. Bindings are indexed by their conditions, so few are looked at."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.broker.errors import precondition_failed
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import comparable, decode_value, split_table, type_name

_MODES: Final = ("all", "any", "all-with-x", "any-with-x")
_PRESENT: Final = b"V"  # A void value in a binding asks only that the header be there.

_Condition = tuple[str, object]


@final
class _Rule:
    def __init__(self, binding: Binding) -> None:
        fields = split_table(binding.arguments)
        mode = _mode(fields.pop("x-match", None))
        self.binding = binding
        self.needs_all = mode.startswith("all")
        self.conditions: list[_Condition] = [
            (name, comparable(value))
            for name, value in fields.items()
            if mode.endswith("-with-x") or not name.startswith("x-")
        ]
        self.filed_under = self.conditions


def _mode(value: bytes | None) -> str:
    if value is None:
        return "all"
    mode = decode_value(value)
    if not isinstance(mode, str):
        raise precondition_failed(
            f"Invalid x-match field type {type_name(value)} (value {mode}); expected longstr"
        )
    if mode not in _MODES:
        raise precondition_failed(
            f'Invalid x-match field value <<"{mode}">>;'
            " expected all, any, all-with-x, or any-with-x"
        )
    return mode


@final
class HeadersMatcher(Matcher):
    def __init__(self) -> None:
        self._rules: dict[Binding, _Rule] = {}
        self._index: dict[_Condition, dict[_Rule, None]] = {}
        self._unconditional: dict[_Rule, None] = {}

    def reads_headers(self) -> bool:
        return True

    def reads_keys(self) -> bool:
        return False

    def add(self, binding: Binding) -> None:
        rule = self._rules[binding] = _Rule(binding)
        if rule.needs_all and rule.conditions:
            # Any one of its conditions will find it, so take the rarest.
            rule.filed_under = [min(rule.conditions, key=self._rules_filed_under)]
        elif rule.needs_all:
            self._unconditional[rule] = None
        for condition in rule.filed_under:
            self._index.setdefault(condition, {})[rule] = None

    def remove(self, binding: Binding) -> None:
        rule = self._rules.pop(binding)
        self._unconditional.pop(rule, None)
        for condition in rule.filed_under:
            del self._index[condition][rule]
            if not self._index[condition]:
                del self._index[condition]

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        for rule in self._unconditional:
            found.append(rule.binding)
        met: dict[_Condition, None] = {}
        for name, value in Properties(message.properties).headers().items():
            met[(name, comparable(value))] = met[(name, _PRESENT)] = None
        steps: i64 = 8 * len(met)
        for condition in met:
            rules = self._index.get(condition)
            if rules is not None:
                steps += 4 * len(rules)
                for rule in rules:
                    if not rule.needs_all or all(wanted in met for wanted in rule.conditions):
                        found.append(rule.binding)
        return steps

    def _rules_filed_under(self, condition: _Condition) -> int:
        return len(self._index.get(condition, ()))
