"""The route that streams a consistent copy of the data directory, as a tar archive."""

import tarfile
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path

from leveret.management.errors import unavailable
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream
from leveret.storage.backup import BackupSnapshot
from leveret.storage.disk import Disk, opened
from leveret.storage.layout import AUDIT, BACKUP_END_MARK, CATALOG, ETCD_SNAPSHOT, RESTORED_MARK

_READ_BYTES = 1 << 20

routes = Routes()


@routes.add(
    "GET /api/backup", Right.ADMINISTRATOR, query=("audit", "etcd"), media_type="application/x-tar"
)
async def back_up(call: Call) -> Stream[bytes]:
    """Download a snapshot of the data directory. It ends with an empty file named `complete`."""
    call.record("backup.requested", call.node)
    return Stream(_archive(call), {"Content-Disposition": 'attachment; filename="leveret.tar"'})


async def _archive(call: Call) -> AsyncGenerator[bytes, None]:
    snapshot, disk = BackupSnapshot(call.broker.store), call.broker.store.disk
    try:
        await call.wait(snapshot.taken)
        if snapshot.error is not None:
            raise unavailable(f"could not read the data directory: {snapshot.error}")
        yield _header(call, CATALOG, len(snapshot.catalog))
        async for offset in call.slicer.iterate(range(0, len(snapshot.catalog), _READ_BYTES)):
            yield snapshot.catalog[offset : offset + _READ_BYTES]
        yield _padding(len(snapshot.catalog))
        if (cluster := call.context.cluster) is not None:
            yield _header(call, RESTORED_MARK, 0)
            if call.flag("etcd"):
                keys = await call.context.run_in_thread(cluster.snapshot_encoder())
                yield _header(call, ETCD_SNAPSHOT, len(keys)) + keys + _padding(len(keys))
        async for name, size in call.slicer.iterate(snapshot.lengths.items()):
            yield _header(call, name, size)
            for offset in range(0, size, _READ_BYTES):
                length = min(_READ_BYTES, size - offset)
                yield await call.context.run_in_thread(partial(_read, disk, name, offset, length))
            yield _padding(size)
    finally:
        snapshot.release()
    if call.flag("audit"):  # The command of release 0.1 refuses an archive with these files.
        for path, size in call.context.audit.sizes().items():
            if data := await call.context.run_in_thread(partial(_read_audit_file, path, size)):
                yield _header(call, f"{AUDIT}/{path.name}", len(data)) + data + _padding(len(data))
    yield _header(call, BACKUP_END_MARK, 0) + bytes(2 * tarfile.BLOCKSIZE)


def _header(call: Call, name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = size, 0o600, call.broker.scheduler.wall_ms() // 1000
    return member.tobuf()


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _read_audit_file(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except FileNotFoundError:  # It has just been removed as too old.
        return b""


def _read(disk: Disk, name: str, offset: int, length: int) -> bytes:
    with opened(disk, name) as file:
        data = file.read(offset, length)
    if len(data) != length:
        raise EOFError(name)
    return data
