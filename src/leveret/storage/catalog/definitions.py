"""The changes to definitions that are in the journal, and not yet in the catalog."""

from leveret.storage.catalog.database import Changes
from leveret.storage.catalog.rows import DEFINITION_PREFIX


class DefinitionChanges:
    """Collects the rows that the next checkpoint writes or deletes."""

    def __init__(self) -> None:
        self._changes: Changes = {}
        self._new_keys: set[str] = set()

    def add(self, key: str, value: bytes | None, *, is_new: bool = False) -> None:
        """Record a change. A definition that `is_new` and is then removed leaves no trace."""
        if value is None and key in self._new_keys:
            self._new_keys.remove(key)
            del self._changes[DEFINITION_PREFIX + key]
            return
        if is_new:
            self._new_keys.add(key)
        self._changes[DEFINITION_PREFIX + key] = value

    def take(self) -> Changes:
        """Return the changes, and start to collect anew."""
        changes, self._changes, self._new_keys = self._changes, {}, set()
        return changes
