"""Parses the times that users give as the bounds of a search."""

import re
from datetime import UTC, datetime

from leveret.broker.errors import precondition_failed

_UNIT_MS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}


def parse_time_ms(name: str, text: str, wall_ms: int) -> int:
    """Parse milliseconds since 1970, a duration before now, or ISO 8601."""
    if match := re.fullmatch(r"(\d{1,15})([smhd]?)", text, re.ASCII):
        number, unit = int(match[1]), match[2]
        return wall_ms - number * _UNIT_MS[unit] if unit else number
    try:
        time = datetime.fromisoformat(text)
        return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise precondition_failed(
            f"{name} must be a time such as 2027-01-31T09:00:00Z, a duration before now such as"
            " 15m, 2h or 7d, or milliseconds since 1970"
        ) from None
