"""What other requests can see of a running search."""

import asyncio
from dataclasses import dataclass, field

from msgspec import Struct


class SearchProgress(Struct):
    """How far a search has come: it has `scanned` so many of about `total` messages."""

    scanned: int = 0
    total: int = 0
    matched: int = 0


@dataclass
class RunningSearch:
    """A cancelled search answers with what it has found."""

    progress: SearchProgress = field(default_factory=SearchProgress)
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)
