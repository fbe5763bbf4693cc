"""Merges the metrics of all nodes into one scrape, in which each series has the label `node`.

Prometheus requires the series of a family to be adjacent. All nodes write the families in the same
order, so their output can be merged as it arrives.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator

from leveret.management.prometheus.text import family, labels

_HEAD = re.compile(rb"^(# HELP .*\n# TYPE .*\n)", re.MULTILINE)
_NAME_END = re.compile(rb"[{ ]")
_HISTOGRAM_PART = re.compile(rb"(.*)_(?:bucket|count|sum)")


class _NodeScrape:
    """One node's metrics, read in pieces: a family's header, or a run of whole series lines."""

    def __init__(self, node: str, chunks: AsyncGenerator[bytes, None]) -> None:
        self._label = labels(node=node).encode()
        self._chunks = chunks
        self._rest = b""
        self._pieces: list[bytes] = []  # In reverse order, so that the next one is last.

    async def peek(self) -> bytes:
        """Return the next piece without consuming it, or empty bytes at the end."""
        while not self._pieces and (chunk := await anext(self._chunks, None)) is not None:
            text = self._rest + chunk
            end = text.rfind(b"\n") + 1
            last = text.rfind(b"\n", 0, max(end - 1, 0)) + 1
            end = last if text.startswith(b"# HELP ", last) else end  # Keep a header whole.
            self._pieces = list(filter(None, reversed(_HEAD.split(text[:end]))))
            self._rest = text[end:]
        return self._pieces[-1] if self._pieces else b""

    async def family(self) -> AsyncGenerator[bytes, None]:
        """Consume the next header, and yield its series with the label `node`."""
        self._pieces.pop()
        while (run := await self.peek()) and not run.startswith(b"#"):
            yield self._with_node_label(self._pieces.pop())

    def _with_node_label(self, run: bytes) -> bytes:
        names = [_NAME_END.split(run, 1)[0]]
        if histogram := _HISTOGRAM_PART.fullmatch(names[0]):
            names = [histogram[1] + part for part in (b"_bucket", b"_count", b"_sum")]
        run, label = b"\n" + run, self._label
        for start in [b"\n" + name for name in names]:
            run = run.replace(start + b"{", start + label[:-1] + b",")
            run = run.replace(start + b" ", start + label + b" ")
        return run[1:]


def _family_name(head: bytes) -> bytes:
    """Return the name in a header, whose help text may differ between releases."""
    return head.removeprefix(b"# HELP ").partition(b" ")[0]


async def merged(sources: dict[str, AsyncGenerator[bytes, None]]) -> AsyncGenerator[bytes, None]:
    async with contextlib.AsyncExitStack() as stack:
        for source in sources.values():
            stack.push_async_callback(source.aclose)
        texts = {node: _NodeScrape(node, source) for node, source in sources.items()}
        firsts = await asyncio.gather(*[text.peek() for text in texts.values()])
        if any(firsts):
            pairs = zip(texts, firsts, strict=True)
            up = {labels(node=node): int(bool(first)) for node, first in pairs}
            yield family("leveret_node_up", "1 if the node answered this scrape", up)
        written: set[bytes] = set()  # Another release may write other families.
        while head := next(filter(None, [await text.peek() for text in texts.values()]), b""):
            name = _family_name(head)
            if name not in written:
                written.add(name)
                yield head
            for text in texts.values():
                if _family_name(await text.peek()) == name:
                    async for run in text.family():
                        yield run
