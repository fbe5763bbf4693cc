"""Masks the passwords in URIs, such as a shovel's."""

import re
from typing import Any

MASK = "********"
# The first alternative stops at the next URI, so that the search takes linear time.
_PASSWORD = re.compile(r'(://[^/:]*:)(?:(?!://).)*(?=@)|([?&]password=)[^"&]*')


def without_passwords(value: Any) -> Any:
    """Mask the passwords in a string, or in every string of a JSON value."""
    if isinstance(value, dict):
        return {name: without_passwords(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_passwords(inner) for inner in value]
    return _PASSWORD.sub(rf"\1\2{MASK}", value) if isinstance(value, str) else value
