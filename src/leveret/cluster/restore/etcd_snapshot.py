"""A file with the keys of etcd that a data directory lacks: replica groups and drop orders.

The definitions and the list of nodes are in the directory's own records. A backup has this file,
and so has the node that moves a cluster to the built-in etcd. A rebuild works without it, but then
places replicas by policy, and may bring back a queue that was deleted while its node was down.
"""

from collections.abc import Iterable

import msgspec

from leveret.cluster.definitions import keys
from leveret.cluster.errors import ClusterError
from leveret.cluster.metadata.operations import MetadataEntry
from leveret.storage.disk import Disk, opened
from leveret.storage.layout import ETCD_SNAPSHOT

_PREFIXES = (keys.REPLICA_GROUPS, keys.DROP_ORDERS)
_READ_BYTES = 1 << 20


def encode_snapshot(entries: Iterable[MetadataEntry]) -> bytes:
    kept = [entry for entry in entries if entry.key.startswith(_PREFIXES)]
    return msgspec.json.encode({entry.key: entry.value.decode() for entry in kept})


def write_snapshot(disk: Disk, entries: Iterable[MetadataEntry]) -> None:
    """Write the file whole or not at all. This blocks."""
    unfinished = f"{ETCD_SNAPSHOT}.new"
    with opened(disk, unfinished, create=True) as file:
        file.truncate(0)
        file.write(0, encode_snapshot(entries))
        file.sync()
    disk.rename(unfinished, ETCD_SNAPSHOT)
    disk.sync_folder(".")


def read_snapshot(disk: Disk) -> dict[str, bytes]:
    """Return the file's values by key, or none if there is no such file."""
    try:
        with opened(disk, ETCD_SNAPSHOT) as file:
            text = bytearray()
            while chunk := file.read(len(text), _READ_BYTES):
                text += chunk
        values = msgspec.json.decode(text, type=dict[str, str])
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ClusterError(f"cannot read {ETCD_SNAPSHOT}: {error}; it can be deleted") from None
    return {key: value.encode() for key, value in values.items()}
