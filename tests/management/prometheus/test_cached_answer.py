"""However often the totals are asked for, they are computed once in their time."""

import asyncio
from itertools import count

import pytest

from leveret.management.handling.cached_answer import CachedAnswer

pytestmark = pytest.mark.leveret_only


def test_requests_share_an_answer_until_it_is_too_old():
    numbers = count(1)

    async def compute():
        await asyncio.sleep(0)
        return [b"%d" % next(numbers)]

    async def ask():
        cached = CachedAnswer()
        together = await asyncio.gather(*[cached.get(compute, 3600) for _ in range(3)])
        return [*together, await cached.get(compute, 0)]

    assert asyncio.run(ask()) == [[b"1"], [b"1"], [b"1"], [b"2"]]
