"""Topic matching: a trie of binding keys, walked as an automaton.

All the nodes that the words so far can reach advance together, and each is visited once per word.
So the cost is at most words times nodes, however many `#` a binding has.
"""

from __future__ import annotations

from typing import final

from mypy_extensions import i64

from leveret.broker.binding import Binding, Matcher
from leveret.message.message import Message


@final
class _Node:
    def __init__(self, loops: bool) -> None:
        self.loops = loops  # It stands for `#`, and takes any further word too.
        self.children: dict[str, _Node] = {}
        self.star: _Node | None = None
        self.hash: _Node | None = None
        self.bindings: dict[Binding, None] = {}
        self.step: i64 = 0

    def relink(self) -> None:
        self.star, self.hash = self.children.get("*"), self.children.get("#")


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


@final
class TopicMatcher(Matcher):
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
        for word in _words(key):
            steps += 1 + len(reached)
            before, reached = reached, []
            self._step += 1
            for node in before:
                if node.loops:
                    self._enter(node, reached)
                if node.children:
                    self._enter(node.children.get(word), reached)
                    self._enter(node.star, reached)
        for node in reached:
            if node.bindings:
                for binding in node.bindings:
                    found.append(binding)
        return steps

    def _enter(self, node: _Node | None, reached: list[_Node]) -> None:
        while node is not None and node.step != self._step:
            node.step = self._step
            reached.append(node)
            node = node.hash  # `#` matches no word at all, too.
