"""Passwords in URIs, such as a shovel's, for those who need not see them."""

import re
from typing import Any

MASK = "********"
# The first stops at the next URI, so that the search takes linear time.
_PASSWORD = re.compile(r'(://[^/:]*:)(?:(?!://).)*(?=@)|([?&]password=)[^"&]*')


def without_passwords(value: Any) -> Any:
    """Of a text, or of every text in a JSON value."""
    if isinstance(value, dict):
        return {name: without_passwords(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_passwords(inner) for inner in value]
    return _PASSWORD.sub(rf"\1\2{MASK}", value) if isinstance(value, str) else value
