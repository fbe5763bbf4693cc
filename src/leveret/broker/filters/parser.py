"""Parses a SQL filter or a JMS selector, by precedence climbing."""

from typing import Final

from leveret.broker.errors import RefusalError
from leveret.broker.filters import expression as tree
from leveret.broker.filters.evaluator import ExpressionFilter
from leveret.broker.filters.expression import Expression
from leveret.broker.filters.filter import Filter
from leveret.broker.filters.lexer import (
    END,
    LITERAL,
    NAME,
    QUOTED_NAME,
    TEXT,
    Dialect,
    Token,
    bytes_of,
    invalid_filter,
    tokenize,
)
from leveret.broker.filters.like import ANY_CHARACTER, ANY_TEXT, LikePattern
from leveret.broker.filters.names import comparable_with, resolve
from leveret.message.table import to_bytes

DEPTH_MAX: Final = 100
SCANNING_PATTERNS_MAX: Final = 16
AUTOMATON_BYTES_MAX: Final = 256  # Of a pattern with a `_`, each of whose bytes is a state.

_OR, _AND, _NOT, _PREDICATE, _SUM, _PRODUCT, _SIGN = range(7)  # From the loosest binding.
_COMPARISONS: Final = {
    "=": tree.EQUAL,
    "<>": tree.NOT_EQUAL,
    "!=": tree.NOT_EQUAL,
    "<": tree.LESS,
    "<=": tree.LESS_OR_EQUAL,
    ">": tree.GREATER,
    ">=": tree.GREATER_OR_EQUAL,
}
_ARITHMETIC: Final = {
    "+": tree.ADD,
    "-": tree.SUBTRACT,
    "*": tree.MULTIPLY,
    "/": tree.DIVIDE,
    "%": tree.REMAINDER,
}
_PRECEDENCE: Final = (
    {"OR": _OR, "AND": _AND, "+": _SUM, "-": _SUM}
    | dict.fromkeys("*/%", _PRODUCT)
    | dict.fromkeys([*_COMPARISONS, "NOT", "LIKE", "IN", "IS", "BETWEEN"], _PREDICATE)
)


def parse_filter(text: str, dialect: Dialect = Dialect.SQL) -> Filter:
    """Return the filter that a text describes, or refuse it with the place of the fault."""
    parser = _Parser(text, dialect)
    condition = parser.parse()
    return ExpressionFilter(
        f"{dialect.name} {text}",
        condition,
        steps=parser.tokens_read,
        passes=parser.names + parser.scanning_patterns,
        reads_clock=parser.reads_clock,
    )


class _Parser:
    """Reads one text, and counts what its evaluation will cost."""

    def __init__(self, text: str, dialect: Dialect) -> None:
        self._dialect = dialect
        self._tokens = tokenize(text, dialect)
        self._next = next(self._tokens)
        self._nesting = 0
        self.tokens_read = self.names = self.scanning_patterns = 0
        self.reads_clock = False

    def parse(self) -> Expression:
        condition = self._expression(_OR)
        if self._next.kind != END:
            raise self._expected("an operator")
        is_value = isinstance(condition, tree.Constant) and not isinstance(condition.value, bool)
        if is_value or isinstance(condition, tree.Arithmetic | tree.CurrentTime):
            raise self._expected("a comparison")
        return condition

    def _expression(self, precedence_min: int) -> Expression:
        """Read an operand, and all operators after it that bind at least that tightly."""
        self._nesting += 1
        self._require_depth(self._nesting)
        left = self._operand()
        while (precedence := _PRECEDENCE.get(self._next.kind, -1)) >= precedence_min:
            if precedence <= _AND:
                left = self._junction(left, precedence)
            elif precedence == _PREDICATE:
                left = self._predicate(left)
                if _PRECEDENCE.get(self._next.kind, -1) >= _PREDICATE:
                    raise self._expected("AND or OR")
            else:
                operator = _ARITHMETIC[self._take().kind]
                left = tree.Arithmetic(operator, left, self._expression(precedence + 1))
            self._require_depth(left.depth)
        self._nesting -= 1
        return left

    def _operand(self) -> Expression:
        if self._accept("NOT"):
            return tree.Not(self._expression(_NOT))
        if self._next.kind in ("+", "-"):
            operator = _ARITHMETIC[self._take().kind]
            return tree.Arithmetic(operator, tree.Constant(0), self._expression(_SIGN))
        if self._accept("("):
            inner = self._expression(_OR)
            self._expect(")")
            return inner
        if self._next.kind == LITERAL:
            return tree.Constant(self._take().value)
        if self._next.kind == TEXT:
            return tree.Constant(bytes_of(self._take()))
        if self._next.kind == "NULL":
            raise invalid_filter("test for NULL with IS NULL or IS NOT NULL", self._next.at)
        if self._next.kind not in (NAME, QUOTED_NAME):
            raise self._expected("a value")
        name = self._take()
        return self._function(name) if self._accept("(") else self._field(name)

    def _field(self, name: Token) -> Expression:
        self.names += 1
        return resolve(name, self._dialect)

    def _function(self, name: Token) -> Expression:
        call: Expression
        if name.source.upper() == "UTC":
            self.reads_clock, call = True, tree.CurrentTime()
        elif name.source.upper() != "EXISTS":
            raise invalid_filter(f"there is no function {name.description()}", name.at)
        elif self._next.kind not in (NAME, QUOTED_NAME):
            raise self._expected("a name")
        elif isinstance(field := self._field(self._take()), tree.ApplicationProperty):
            call = tree.Exists(field.name)
        else:
            call = tree.Not(tree.IsNull(field))
        self._expect(")")
        return call

    def _junction(self, first: Expression, precedence: int) -> Expression:
        keyword, operands = self._next.kind, [first]
        while self._accept(keyword):
            operands.append(self._expression(precedence + 1))
        return tree.Junction(operands, decided_by=keyword == "OR")

    def _predicate(self, left: Expression) -> Expression:
        if self._next.kind in _COMPARISONS:
            return self._comparison(left)
        predicate: Expression
        if self._accept("IS"):
            is_negated, predicate = self._accept("NOT"), tree.IsNull(left)
            self._expect("NULL")
            return tree.Not(predicate) if is_negated else predicate
        is_negated = self._accept("NOT")
        if self._accept("BETWEEN"):
            low = self._expression(_SUM)
            self._expect("AND")
            return tree.Between(left, low, self._expression(_SUM), is_negated=is_negated)
        if self._accept("LIKE"):
            predicate = tree.Like(left, self._pattern())
        elif self._accept("IN"):
            predicate = tree.In(left, [comparable_with(left, choice) for choice in self._list()])
        else:
            raise self._expected("LIKE, IN or BETWEEN")
        return tree.Not(predicate) if is_negated else predicate

    def _comparison(self, left: Expression) -> Expression:
        operator = _COMPARISONS[self._take().kind]
        if operator == tree.NOT_EQUAL and self._dialect is Dialect.JMS:
            operator = tree.NOT_EQUAL_IN_ONE_TYPE
        right = self._expression(_SUM)
        return tree.Comparison(operator, comparable_with(right, left), comparable_with(left, right))

    def _list(self) -> list[Expression]:
        self._expect("(")
        items = [self._expression(_SUM)]
        while self._accept(","):
            items.append(self._expression(_SUM))
        self._expect(")")
        return items

    def _pattern(self) -> LikePattern:
        text, escape = self._expect(TEXT), None
        if self._accept("ESCAPE"):
            token = self._expect(TEXT)
            escape = str(token.value)
            if len(escape) != 1:
                raise invalid_filter("ESCAPE takes one character", token.at)
        items = _pattern_items(text, escape)
        if ANY_CHARACTER in items and len(items) > AUTOMATON_BYTES_MAX:
            problem = f"a pattern with the wildcard _ may have {AUTOMATON_BYTES_MAX} bytes"
            raise invalid_filter(problem, text.at)
        pattern = LikePattern(items)
        self.scanning_patterns += pattern.scans_text()
        if self.scanning_patterns > SCANNING_PATTERNS_MAX:
            problem = f"a filter may have {SCANNING_PATTERNS_MAX} patterns with a _ or several %"
            raise invalid_filter(problem, text.at)
        return pattern

    def _take(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        self.tokens_read += 1
        return token

    def _accept(self, kind: str) -> bool:
        is_next = self._next.kind == kind
        if is_next:
            self._take()
        return is_next

    def _expect(self, kind: str) -> Token:
        if self._next.kind != kind:
            raise self._expected("a text in quotes" if kind == TEXT else f"'{kind}'")
        return self._take()

    def _expected(self, wanted: str) -> RefusalError:
        return invalid_filter(f"expected {wanted}, found {self._next.description()}", self._next.at)

    def _require_depth(self, depth: int) -> None:
        if depth > DEPTH_MAX:
            raise invalid_filter(f"a filter may be nested {DEPTH_MAX} deep", self._next.at)


def _pattern_items(text: Token, escape: str | None) -> list[int]:
    """Return the bytes and the wildcards of a LIKE pattern."""
    bytes_of(text)  # This refuses what cannot be encoded.
    items: list[int] = []
    characters = iter(str(text.value))
    for character in characters:
        if character == escape:
            escaped = next(characters, None)
            if escaped is None:
                raise invalid_filter("the pattern ends with its escape character", text.at)
            items += to_bytes(escaped)
        elif character in "%_":
            items.append(ANY_TEXT if character == "%" else ANY_CHARACTER)
        else:
            items += to_bytes(character)
    return items
