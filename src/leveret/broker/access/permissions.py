"""What a user may do in a virtual host, and with the routing keys of its topic exchanges."""

import re
from typing import Final

from leveret.broker.patterns import Pattern, PatternTooSlowError
from leveret.broker.records import PermissionRecord, TopicPermissionRecord

CONFIGURE: Final = "configure"
WRITE: Final = "write"
READ: Final = "read"

_DECISIONS_KEPT = 256
_VARIABLE = re.compile(r"\{(username|vhost)\}")


class _Rule:
    def __init__(self, text: str) -> None:
        # An empty pattern would match everything. RabbitMQ takes it to mean nothing.
        self._pattern = None if text == ".*" else Pattern(text or "^$")
        self._decisions: dict[str, bool] = {}

    def allows(self, name: str) -> bool:
        if self._pattern is None:
            return True
        allowed = self._decisions.get(name)
        if allowed is None:
            try:
                allowed = self._pattern.search(name)
            except PatternTooSlowError:
                return False
            if len(self._decisions) >= _DECISIONS_KEPT:
                self._decisions.clear()
            self._decisions[name] = allowed
        return allowed


class Permission:
    """Making one refuses an invalid pattern."""

    def __init__(self, record: PermissionRecord) -> None:
        self.record = record
        self._rules = {right: _Rule(getattr(record, right)) for right in (CONFIGURE, WRITE, READ)}

    def allows(self, right: str, name: str) -> bool:
        return self._rules[right].allows(name)


class TopicPermission:
    """Making one refuses an invalid pattern. `{username}` and `{vhost}` stand for those names."""

    def __init__(self, record: TopicPermissionRecord) -> None:
        self.record = record
        names = {"username": re.escape(record.user), "vhost": re.escape(record.vhost)}
        self._rules = {
            right: _Rule(_VARIABLE.sub(lambda found: names[found[1]], getattr(record, right)))
            for right in (WRITE, READ)
        }

    def allows(self, right: str, key: str) -> bool:
        return self._rules[right].allows(key)
