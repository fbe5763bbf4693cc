"""A stand-in for an exchange type whose plugin is not loaded."""

from typing import final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.broker.errors import precondition_failed
from leveret.message.message import Message


@final
class UnavailableMatcher(Matcher):
    """Lets a stored exchange keep its bindings, and refuses every message."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def add(self, binding: Binding) -> None:
        pass

    def remove(self, binding: Binding) -> None:
        pass

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        raise precondition_failed(self._problem)
