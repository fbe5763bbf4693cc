"""Rewrites sparse segments, so that a few old messages pin little of the disk."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mypy_extensions import i64

from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import Procedure
from leveret.storage.segment import Segment
from leveret.storage.shelf import Shelf

if TYPE_CHECKING:
    from leveret.storage.store import Store


def _sparseness(candidate: tuple[Shelf, Segment]) -> float:
    return float(candidate[1].dead_bytes()) / float(candidate[1].length)


def compact(store: Store) -> Procedure:
    """Act only when dead bytes come near the live ones: a drained segment needs no rewrite."""
    candidates: list[tuple[Shelf, Segment]] = []
    total: i64 = 0
    dead: i64 = 0
    for shelf in store.shelves:
        for segment in shelf.segments:
            total += segment.length
            dead += segment.dead_bytes()
            if 3 * segment.dead_bytes() > segment.length:
                candidates.append((shelf, segment))
    excess = dead - (total - dead) * 2 // 3 - store.limits.dead_bytes_allowed
    if excess <= 0:
        return
    excess += store.limits.dead_bytes_allowed // 2
    candidates.sort(key=_sparseness, reverse=True)
    for shelf, segment in candidates:
        if excess <= 0 or store.space.stopping:
            return
        excess -= segment.dead_bytes()
        if segment.live and not shelf.is_damaged():
            ended = Pending()
            shelf.rewrite(segment, ended.resolve)
            yield ended
