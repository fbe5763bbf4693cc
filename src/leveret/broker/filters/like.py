"""The patterns of SQL's LIKE, matched in time linear in the length of the text."""

from typing import Final, final

from mypy_extensions import i64

# A pattern is a list of bytes and these wildcards.
ANY_CHARACTER: Final = -1
ANY_TEXT: Final = -2


@final
class LikePattern:
    """Matches UTF-8 text against a pattern, without backtracking."""

    def __init__(self, pattern: list[int]) -> None:
        self._literals: list[bytes] = []  # What stands between the `%`s, if there is no `_`.
        # With a `_`, the pattern is an automaton whose states are the bits of an integer, as in
        # the shift-and algorithm. Bit n says that the text so far matches the first n items.
        self._advances: list[int] = []  # For each byte, the states after a literal of it.
        self._after_text = 0  # The states after a `%`, which no byte leaves.
        self._after_character = 0  # Those after a `_`, which the next character leaves.
        self._last_state = 1
        if ANY_CHARACTER in pattern:
            self._build_automaton(pattern)
        else:
            self._split(pattern)

    def scans_text(self) -> bool:
        """Return whether a match may read all of the text, rather than only its ends."""
        return len(self._advances) > 0 or len(self._literals) > 2

    def matches(self, text: bytes) -> bool:
        if self._advances:
            return self._run_automaton(text)
        literals = self._literals
        first, last = literals[0], literals[-1]
        if len(literals) == 1:
            return text == first
        at: i64 = len(first)
        end: i64 = len(text) - len(last)
        if at > end or not text.startswith(first) or not text.endswith(last):
            return False
        for index in range(1, len(literals) - 1):
            at = text.find(literals[index], at, end)
            if at < 0:
                return False
            at += len(literals[index])
        return True

    def _split(self, pattern: list[int]) -> None:
        literals: list[list[int]] = [[]]
        for item in pattern:
            if item != ANY_TEXT:
                literals[-1].append(item)
            elif literals[-1] or len(literals) == 1:
                literals.append([])
        self._literals = [bytes(literal) for literal in literals]

    def _build_automaton(self, pattern: list[int]) -> None:
        advances = [0] * 256
        state = 1
        for item in pattern:
            if item == ANY_TEXT:
                self._after_text |= state
                continue
            state <<= 1
            if item == ANY_CHARACTER:
                self._after_character |= state
            else:
                advances[item] |= state
        self._last_state = state
        self._advances = advances

    def _run_automaton(self, text: bytes) -> bool:
        states = 1
        for index in range(i64(len(text))):
            byte = text[index]
            advances, stays = self._advances[byte], self._after_text
            if byte & 0xC0 == 0x80:  # It continues a character.
                stays |= self._after_character
            else:
                advances |= self._after_character
            states = ((states << 1) & advances) | (states & stays)
            if not states:
                return False
        return states & self._last_state != 0
