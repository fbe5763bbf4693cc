"""The tree of a parsed filter, and its evaluation in SQL's three-valued logic.

A value is a bool, an int, a float, or bytes for text and binary data alike. None stands for NULL
and for the truth value "unknown". No evaluation raises: what has no result is unknown.
"""

from typing import Any, Final, final

from mypy_extensions import i64

from leveret.broker.filters.fields import MessageFields, PropertyName
from leveret.broker.filters.like import LikePattern

EQUAL: Final = 0
NOT_EQUAL: Final = 1  # Values of different types are not equal.
NOT_EQUAL_IN_ONE_TYPE: Final = 2  # In JMS, every comparison of different types is false.
LESS: Final = 3
LESS_OR_EQUAL: Final = 4
GREATER: Final = 5
GREATER_OR_EQUAL: Final = 6

ADD: Final = 0
SUBTRACT: Final = 1
MULTIPLY: Final = 2
DIVIDE: Final = 3
REMAINDER: Final = 4

INTEGER_BITS_MAX: Final = 128  # A larger result is unknown, so that each step has a fixed cost.


class Expression:
    """A node of the tree."""

    def __init__(self, operands: list["Expression"]) -> None:
        self.depth: int = 1 + max([0, *[operand.depth for operand in operands]])

    def evaluate(self, fields: MessageFields) -> object:
        raise NotImplementedError


@final
class Constant(Expression):
    """A literal."""

    def __init__(self, value: object) -> None:
        super().__init__([])
        self.value = value

    def evaluate(self, fields: MessageFields) -> object:
        return self.value


@final
class StandardField(Expression):
    """A field of the header or the properties section, with its value if a message has none."""

    def __init__(self, number: i64, default: object = None) -> None:
        super().__init__([])
        self._number = number
        self._default = default

    def evaluate(self, fields: MessageFields) -> object:
        value = fields.standard_field(self._number)
        return self._default if value is None else value


@final
class ApplicationProperty(Expression):
    """An application property, which the other protocols call a header."""

    def __init__(self, name: bytes) -> None:
        super().__init__([])
        self.name = PropertyName(name)

    def evaluate(self, fields: MessageFields) -> object:
        return fields.application_property(self.name)


@final
class Exists(Expression):
    """Whether a message has an application property, even one whose value is null."""

    def __init__(self, name: PropertyName) -> None:
        super().__init__([])
        self._name = name

    def evaluate(self, fields: MessageFields) -> object:
        return fields.has_application_property(self._name)


@final
class CurrentTime(Expression):
    """`UTC()`: the milliseconds since the epoch."""

    def __init__(self) -> None:
        super().__init__([])

    def evaluate(self, fields: MessageFields) -> object:
        return fields.wall_ms


@final
class DeliveryMode(Expression):
    """`JMSDeliveryMode`: the name for whether a message is durable."""

    def __init__(self, is_durable: Expression) -> None:
        super().__init__([])
        self._is_durable = is_durable

    def evaluate(self, fields: MessageFields) -> object:
        return b"PERSISTENT" if self._is_durable.evaluate(fields) is True else b"NON_PERSISTENT"


@final
class Junction(Expression):
    """AND, which one false operand decides, or OR, which one true operand decides."""

    def __init__(self, operands: list[Expression], *, decided_by: bool) -> None:
        super().__init__(operands)
        self._operands = operands
        self._decided_by = decided_by

    def evaluate(self, fields: MessageFields) -> object:
        is_known = True
        for operand in self._operands:
            value = operand.evaluate(fields)
            if not isinstance(value, bool):
                is_known = False
            elif value == self._decided_by:
                return value
        return not self._decided_by if is_known else None


@final
class Not(Expression):
    """NOT, which leaves unknown unknown."""

    def __init__(self, operand: Expression) -> None:
        super().__init__([operand])
        self._operand = operand

    def evaluate(self, fields: MessageFields) -> object:
        value = self._operand.evaluate(fields)
        return not value if isinstance(value, bool) else None


@final
class IsNull(Expression):
    """IS NULL, which is never unknown."""

    def __init__(self, operand: Expression) -> None:
        super().__init__([operand])
        self._operand = operand

    def evaluate(self, fields: MessageFields) -> object:
        return self._operand.evaluate(fields) is None


@final
class Comparison(Expression):
    """A comparison of two operands: `=`, `<>`, `<`, `<=`, `>` or `>=`."""

    def __init__(self, operator: i64, left: Expression, right: Expression) -> None:
        super().__init__([left, right])
        self._operator = operator
        self._left = left
        self._right = right

    def evaluate(self, fields: MessageFields) -> object:
        return _compare(self._operator, self._left.evaluate(fields), self._right.evaluate(fields))


@final
class Between(Expression):
    """BETWEEN or NOT BETWEEN, which evaluates its operand once."""

    def __init__(
        self, operand: Expression, low: Expression, high: Expression, *, is_negated: bool
    ) -> None:
        super().__init__([operand, low, high])
        self._operand = operand
        self._low = low
        self._high = high
        self._is_negated = is_negated

    def evaluate(self, fields: MessageFields) -> object:
        value, is_negated = self._operand.evaluate(fields), self._is_negated
        low = _compare(LESS if is_negated else GREATER_OR_EQUAL, value, self._low.evaluate(fields))
        high = _compare(
            GREATER if is_negated else LESS_OR_EQUAL, value, self._high.evaluate(fields)
        )
        if is_negated in (low, high):
            return is_negated
        return None if low is None or high is None else not is_negated


@final
class In(Expression):
    """IN, which looks text literals up in a set, so that a long list of them costs little."""

    def __init__(self, operand: Expression, choices: list[Expression]) -> None:
        super().__init__([operand, *choices])
        self._operand = operand
        self._texts: set[bytes] = set()
        self._others: list[Expression] = []
        for choice in choices:
            if isinstance(choice, Constant) and isinstance(choice.value, bytes):
                self._texts.add(choice.value)
            else:
                self._others.append(choice)

    def evaluate(self, fields: MessageFields) -> object:
        value = self._operand.evaluate(fields)
        if value is None:
            return None
        if isinstance(value, bytes) and value in self._texts:
            return True
        return any(_compare(EQUAL, value, other.evaluate(fields)) is True for other in self._others)


@final
class Like(Expression):
    """LIKE, which is unknown for a value that is not text."""

    def __init__(self, operand: Expression, pattern: LikePattern) -> None:
        super().__init__([operand])
        self._operand = operand
        self._pattern = pattern

    def evaluate(self, fields: MessageFields) -> object:
        value = self._operand.evaluate(fields)
        return self._pattern.matches(value) if isinstance(value, bytes) else None


@final
class Arithmetic(Expression):
    """An operation on two numbers: `+`, `-`, `*`, `/` or `%`."""

    def __init__(self, operator: i64, left: Expression, right: Expression) -> None:
        super().__init__([left, right])
        self._operator = operator
        self._left = left
        self._right = right

    def evaluate(self, fields: MessageFields) -> object:
        left, right = self._left.evaluate(fields), self._right.evaluate(fields)
        if not _is_number(left) or not _is_number(right):
            return None
        if isinstance(left, int) and isinstance(right, int) and self._operator != DIVIDE:
            return _integer_result(self._operator, left, right)
        return _float_result(self._operator, _as_float(left), _as_float(right))


def _compare(operator: i64, left: object, right: object) -> bool | None:
    if left is None or right is None:
        return None
    is_ordered = (isinstance(left, bytes) and isinstance(right, bytes)) or (
        _is_number(left) and _is_number(right)
    )
    if not is_ordered and not (isinstance(left, bool) and isinstance(right, bool)):
        return operator == NOT_EQUAL
    if operator <= NOT_EQUAL_IN_ONE_TYPE:
        return bool(left == right) == (operator == EQUAL)
    return is_ordered and _is_in_order(operator, left, right)


def _is_in_order(operator: i64, left: Any, right: Any) -> bool:
    if operator == LESS:
        return bool(left < right)
    if operator == LESS_OR_EQUAL:
        return bool(left <= right)
    return bool(left > right if operator == GREATER else left >= right)


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and not isinstance(value, bool))


def _as_float(number: Any) -> float:
    return float(number)


def _integer_result(operator: i64, left: int, right: int) -> int | None:
    if operator == ADD:
        result = left + right
    elif operator == SUBTRACT:
        result = left - right
    elif operator == MULTIPLY:
        result = left * right
    elif not right:
        return None
    else:  # The remainder has the sign of the dividend, unlike Python's.
        result = left % abs(right) if left >= 0 else -(-left % abs(right))
    return result if result.bit_length() <= INTEGER_BITS_MAX else None


def _float_result(operator: i64, left: float, right: float) -> float | None:
    if operator == ADD:
        return left + right
    if operator == SUBTRACT:
        return left - right
    if operator == MULTIPLY:
        return left * right
    return left / right if operator == DIVIDE and right != 0 else None
