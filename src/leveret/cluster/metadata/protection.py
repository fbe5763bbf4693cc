"""Encrypts values on their way to the metadata store, and rejects those that no node wrote.

The rest of a node sees only plain values. In place of a rejected value it sees the last good value
of that key, or no key.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeGuard

from leveret.cluster.metadata.encryption import (
    ENCRYPTED_PREFIXES,
    ValueCipher,
    is_encrypted,
    writers_revision,
)
from leveret.cluster.metadata.operations import Compare, MetadataEntry, Operation, Put, Writes

_DELETIONS_MAX = 100_000
_KEYS_LOGGED_MAX = 10

_log = logging.getLogger("leveret.cluster")


class ValueProtection:
    """Decides which values are encrypted, and which stored values can be trusted."""

    def __init__(self) -> None:
        self.cipher: ValueCipher | None = None  # Set once the node's secret has been checked.
        self.is_required = False  # Whether plain values are rejected.
        # While this compare holds, values are written plain: release 0.1 cannot decrypt them.
        self.plain_while: Compare | None = None
        self.before_decrypting: Callable[[Writes], None] = lambda writes: None
        self.last_good: Mapping[str, MetadataEntry] = {}  # The mirror's entries.
        # Returns the values in this node's data directory, which stand in until the mirror loads.
        self.local_values: Callable[[], Mapping[str, bytes]] = dict
        self.plain_keys: set[str] = set()  # Keys whose plain value was accepted.
        self.rejected: dict[str, int] = {}  # By key: the revision of the rejected value.
        self._deleted: OrderedDict[str, int] = OrderedDict()  # By key: its last value's revision.

    def encrypt(self, operation: Operation, newest_revision: int) -> Operation:
        """Return the operation, with its value encrypted if it puts a protected key."""
        if self.cipher is None or self.plain_while is not None or not _is_protected(operation):
            return operation
        value = self.cipher.encrypt(operation.key, operation.value, newest_revision)
        return replace(operation, value=value)

    def compares_for(self, operations: list[Operation]) -> list[Compare]:
        """Return the compares that fail a plain write if it lands after encryption began."""
        if self.plain_while is None or not any(map(_is_protected, operations)):
            return []
        return [self.plain_while]

    def read(self, raw: MetadataEntry) -> MetadataEntry | None:
        """Return the entry with its plain value, or else with the last good one, if any."""
        if (entry := self._decrypt(raw)) is not None:
            return entry
        last_good = self.last_good.get(raw.key)
        return None if last_good is None else raw._replace(value=last_good.value)

    def read_all(self, raw: Mapping[str, MetadataEntry]) -> dict[str, MetadataEntry]:
        """Return the entries that `read` gives a value for."""
        return {entry.key: entry for entry in map(self.read, raw.values()) if entry is not None}

    def is_authentic(self, raw: MetadataEntry) -> bool:
        """Return whether the value needs no protection, or is encrypted with this node's secret."""
        if not raw.key.startswith(ENCRYPTED_PREFIXES):
            return True
        return is_encrypted(raw.value) and self._decrypt(raw) is not None

    def decrypt_writes(self, writes: Writes) -> Writes:
        """Decrypt writes for the mirror, and replace rejected values with the last good ones."""
        self.before_decrypting(writes)
        decrypted, untrusted = dict(writes), []
        for key, raw in writes.items():
            if self.cipher is None or not key.startswith(ENCRYPTED_PREFIXES):
                continue
            self.plain_keys.discard(key)
            if raw is None:
                self._record_deletion(key)
            elif (entry := self._decrypt_unless_replayed(raw)) is None:
                untrusted.append(raw)
            else:
                decrypted[key] = entry
                self.rejected.pop(key, None)
                self._deleted.pop(key, None)
                if not is_encrypted(raw.value):
                    self.plain_keys.add(key)
        if untrusted:
            decrypted |= self._reject(untrusted)
        return decrypted

    def _decrypt(self, raw: MetadataEntry) -> MetadataEntry | None:
        """Return the entry with its plain value, or None if the value is not authentic."""
        if self.cipher is None or not raw.key.startswith(ENCRYPTED_PREFIXES):
            return raw
        if not is_encrypted(raw.value):
            return None if self.is_required else raw
        value = self.cipher.decrypt(raw.key, raw.value)
        return None if value is None else raw._replace(value=value)

    def _decrypt_unless_replayed(self, raw: MetadataEntry) -> MetadataEntry | None:
        if self.rejected.get(raw.key) == raw.mod_revision:
            return None
        # A node knows of the value that it replaces. So if the writer knew only of an earlier
        # revision, someone has put an old value back.
        old = self.last_good.get(raw.key)
        replaced_revision = self._deleted.get(raw.key, 0) if old is None else old.mod_revision
        is_replay = writers_revision(raw.value) < replaced_revision < raw.mod_revision
        return None if is_encrypted(raw.value) and is_replay else self._decrypt(raw)

    def _reject(self, untrusted: list[MetadataEntry]) -> Writes:
        """Log and remember untrusted entries, and return what stands in for them."""
        last_good = self.last_good
        local = {} if last_good else self.local_values()
        substitutes: Writes = {}
        for entry in untrusted:
            value = last_good[entry.key].value if entry.key in last_good else local.get(entry.key)
            substitutes[entry.key] = None if value is None else entry._replace(value=value)
            self.rejected[entry.key] = entry.mod_revision
        _log.warning(
            "Rejected %d values in etcd that are unencrypted, altered or outdated: %s.",
            len(untrusted),
            ", ".join(repr(entry.key[:200]) for entry in untrusted[:_KEYS_LOGGED_MAX]),
        )
        return substitutes

    def _record_deletion(self, key: str) -> None:
        """Remember a deleted key's last revision, so that a replay of its value is noticed."""
        self.rejected.pop(key, None)
        old = self.last_good.get(key)
        if old is not None and not key.startswith("bind/"):  # Bindings would crowd out the users.
            self._deleted[key] = old.mod_revision
            if len(self._deleted) > _DELETIONS_MAX:
                self._deleted.popitem(last=False)


def _is_protected(operation: Operation) -> TypeGuard[Put]:
    return isinstance(operation, Put) and operation.key.startswith(ENCRYPTED_PREFIXES)
