"""Indexes policies by the literal text in their patterns, so that few are tried on a name."""

import heapq
from bisect import insort
from collections.abc import Iterator

from leveret.broker.definitions.policy import Policy
from leveret.broker.patterns import PatternTooSlowError


class PolicyIndex:
    """A set of policies that finds those whose required text occurs in a name."""

    def __init__(self) -> None:
        # By the text's length and whether it starts the name, and then by the text.
        self._tables: dict[tuple[int, bool], dict[str, list[Policy]]] = {}

    def add(self, policy: Policy) -> None:
        for text, is_prefix in policy.pattern.required_texts():
            table = self._tables.setdefault((len(text), is_prefix), {})
            insort(table.setdefault(text, []), policy, key=_rank)

    def remove(self, policy: Policy) -> None:
        for text, is_prefix in policy.pattern.required_texts():
            table = self._tables[len(text), is_prefix]
            table[text].remove(policy)
            if not table[text]:
                del table[text]
            if not table:
                del self._tables[len(text), is_prefix]

    def candidates(self, kind: str | None, name: str) -> Iterator[Policy]:
        """Yield the policies that may match that name, the highest priority first.

        With no `kind`, it does not matter what they apply to.
        """
        found: dict[tuple[str, bool], list[Policy]] = {}
        for (length, is_prefix), table in self._tables.items():
            for start in range(1 if is_prefix else len(name) - length + 1):
                if (text := name[start : start + length]) in table:
                    found[text, is_prefix] = table[text]
        for policy in heapq.merge(*found.values(), key=_rank) if found else ():
            if kind is None or kind in policy.kinds:
                yield policy

    def may_match(self, kind: str, name: str) -> bool:
        """Return whether any of the policies matches the name, or is too slow to tell."""
        try:
            return any(policy.pattern.search(name) for policy in self.candidates(kind, name))
        except PatternTooSlowError:
            return True


def _rank(policy: Policy) -> tuple[int, str]:
    return policy.rank
