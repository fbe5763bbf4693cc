"""Encrypts values on their way to etcd, and rejects those from etcd that no node wrote.

The rest of a node sees only plain values. In place of a rejected one it sees the last good value
of that key, or no key.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace

from leveret.cluster.metadata.encryption import (
    ENCRYPTED_PREFIXES,
    ValueCipher,
    is_encrypted,
    writers_revision,
)
from leveret.cluster.metadata.operations import Compare, Entry, Operation, Put, Writes

_DELETIONS_MAX = 100_000
_KEYS_LOGGED_MAX = 10

_log = logging.getLogger("leveret.cluster")


class ValueProtection:
    def __init__(self) -> None:
        self.cipher: ValueCipher | None = None  # Until the secret has been checked.
        self.is_required = False  # Plain values are rejected.
        # Values are written plain, for nodes of an earlier release, as long as this holds.
        self.plain_while: Compare | None = None
        self.before_decrypting: Callable[[Writes], None] = lambda writes: None
        self.last_good: Mapping[str, Entry] = {}  # The mirror's entries: the last good values.
        # The values in this node's data directory: the last good ones until the mirror loads.
        self.local_values: Callable[[], Mapping[str, bytes]] = dict
        self.plain_keys: set[str] = set()  # Keys whose plain value was accepted.
        self.rejected: dict[str, int] = {}  # With the revision of the value.
        self._deleted: OrderedDict[str, int] = OrderedDict()  # With the last value's revision.

    def encrypt(self, operation: Operation, revision: int) -> Operation:
        """Encrypt the value, if it is one to protect. `revision` is the newest that is known."""
        if self.cipher is None or self.plain_while is not None or not _is_protected(operation):
            return operation
        assert isinstance(operation, Put)
        value = self.cipher.encrypt(operation.key, operation.value, revision)
        return replace(operation, value=value)

    def compares_for(self, operations: list[Operation]) -> list[Compare]:
        """Return the compares that fail a plain write if it lands after encryption began."""
        if self.plain_while is None or not any(map(_is_protected, operations)):
            return []
        return [self.plain_while]

    def read(self, stored: Entry) -> Entry | None:
        """Return the entry with its plain value, or else with the last good one, if any."""
        if (entry := self._decrypt(stored)) is not None:
            return entry
        known = self.last_good.get(stored.key)
        return None if known is None else stored._replace(value=known.value)

    def is_authentic(self, entry: Entry) -> bool:
        """Whether the value needs no protection, or is encrypted with this node's secret."""
        if not entry.key.startswith(ENCRYPTED_PREFIXES):
            return True
        return is_encrypted(entry.value) and self._decrypt(entry) is not None

    def decrypt_writes(self, writes: Writes) -> Writes:
        """Decrypt writes for the mirror, and replace rejected values with the last good ones."""
        self.before_decrypting(writes)
        admitted, refused = dict(writes), []
        for key, stored in writes.items():
            if self.cipher is None or not key.startswith(ENCRYPTED_PREFIXES):
                continue
            self.plain_keys.discard(key)
            if stored is None:
                self._note_deletion(key, self.last_good.get(key))
            elif (entry := self._accept(stored, self.last_good.get(key))) is None:
                refused.append(stored)
            else:
                admitted[key] = entry
                self.rejected.pop(key, None)
                self._deleted.pop(key, None)
                if not is_encrypted(stored.value):
                    self.plain_keys.add(key)
        if refused:
            admitted |= self._reject(refused)
        return admitted

    def _decrypt(self, entry: Entry) -> Entry | None:
        """Return the entry with its plain value, or None if that is not authentic."""
        if self.cipher is None or not entry.key.startswith(ENCRYPTED_PREFIXES):
            return entry
        if not is_encrypted(entry.value):
            return None if self.is_required else entry
        value = self.cipher.decrypt(entry.key, entry.value)
        return None if value is None else entry._replace(value=value)

    def _accept(self, stored: Entry, old: Entry | None) -> Entry | None:
        if self.rejected.get(stored.key) == stored.mod_revision:
            return None
        # A node knows of the value that it replaces. So one that predates it has been put back.
        replaced = self._deleted.get(stored.key, 0) if old is None else old.mod_revision
        is_replay = writers_revision(stored.value) < replaced < stored.mod_revision
        return None if is_encrypted(stored.value) and is_replay else self._decrypt(stored)

    def _reject(self, refused: list[Entry]) -> Writes:
        known = self.last_good
        own = {} if known else self.local_values()
        kept: Writes = {}
        for entry in refused:
            value = known[entry.key].value if entry.key in known else own.get(entry.key)
            kept[entry.key] = None if value is None else entry._replace(value=value)
            self.rejected[entry.key] = entry.mod_revision
        _log.warning(
            "Rejected %d values in etcd that are plain, altered or outdated: %s.",
            len(refused),
            ", ".join(repr(entry.key[:200]) for entry in refused[:_KEYS_LOGGED_MAX]),
        )
        return kept

    def _note_deletion(self, key: str, old: Entry | None) -> None:
        self.rejected.pop(key, None)
        if old is not None and not key.startswith("bind/"):  # Those would crowd out the users.
            self._deleted[key] = old.mod_revision
            if len(self._deleted) > _DELETIONS_MAX:
                self._deleted.popitem(last=False)


def _is_protected(operation: Operation) -> bool:
    return isinstance(operation, Put) and operation.key.startswith(ENCRYPTED_PREFIXES)
