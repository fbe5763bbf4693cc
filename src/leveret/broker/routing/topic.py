"""The topic exchange type: a trie of binding keys, walked as an automaton.

All the nodes that the words so far can reach advance together, and each is visited once per word.
So the cost is at most words times nodes, however many `#` a binding has.
"""

from __future__ import annotations

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.message.message import Message

_PASSED_NODES_MAX: Final = 64


@final
class _Node:
    """A node of the trie, reached by one word of a binding key."""

    def __init__(self, loops: bool) -> None:
        self.loops = loops  # It stands for `#`, and takes any further word too.
        self.children: dict[str, _Node] = {}
        self.star: _Node | None = None
        self.hash: _Node | None = None
        self.has_words = False  # Whether it has children other than those two.
        self.bindings: dict[Binding, None] = {}
        self.step: i64 = 0  # The step in which it was last reached.

    def relink(self) -> None:
        """Update the shortcuts after `children` has changed."""
        self.star, self.hash = self.children.get("*"), self.children.get("#")
        self.has_words = len(self.children) > (self.star is not None) + (self.hash is not None)


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


@final
class TopicMatcher(Matcher):
    """Matches binding keys in which `*` stands for one word, and `#` for any number."""

    def __init__(self) -> None:
        self._root = _Node(False)
        self._step: i64 = 0

    def add(self, binding: Binding) -> None:
        node = self._root
        for word in _words(binding.key):
            if word not in node.children:
                node.children[word] = _Node(word == "#")
                node.relink()
            node = node.children[word]
        node.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        words = _words(binding.key)
        path = [self._root]
        for word in words:
            path.append(path[-1].children[word])
        node = path.pop()
        del node.bindings[binding]
        while path and not node.bindings and not node.children:
            node = path.pop()
            del node.children[words.pop()]
            node.relink()

    def match(self, key: str, message: Message, found: list[Binding]) -> i64:
        reached: list[_Node] = []
        self._step += 1
        self._enter(self._root, reached)
        steps: i64 = 0
        start: i64 = 0  # `reached[start:]` are the nodes that all the words so far lead to.
        for word in _words(key):
            if start > _PASSED_NODES_MAX:
                del reached[:start]
                start = 0
            end: i64 = len(reached)
            steps += 1 + end - start
            self._step += 1
            for index in range(start, end):
                node = reached[index]
                if node.loops:
                    self._enter(node, reached)
                if node.has_words:
                    self._enter(node.children.get(word), reached)
                self._enter(node.star, reached)
            start = end
        for index in range(start, i64(len(reached))):
            bindings = reached[index].bindings
            if bindings:
                for binding in bindings:
                    found.append(binding)
        return steps

    def _enter(self, node: _Node | None, reached: list[_Node]) -> None:
        while node is not None and node.step != self._step:
            node.step = self._step
            reached.append(node)
            node = node.hash  # `#` also matches zero words.
