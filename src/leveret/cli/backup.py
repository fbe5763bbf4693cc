"""`leveret backup`: downloads a broker's data directory. The copy appears whole or not at all."""

import os
import re
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from leveret.cli.api import Api
from leveret.cli.errors import CommandError
from leveret.client.errors import describe_os_error
from leveret.storage.disk import flush_to_media, sync_directory
from leveret.storage.layout import (
    AUDIT,
    BACKUP_END_MARK,
    CATALOG,
    ETCD_SNAPSHOT,
    FOLDERS,
    RESTORED_MARK,
)

_DATA_FILE = re.compile(
    rf"{re.escape(CATALOG)}|{RESTORED_MARK}|({'|'.join(FOLDERS)})/[0-9a-f]{{16}}"
    rf"|{AUDIT}/[a-z]+-[0-9]+\.jsonl|{re.escape(ETCD_SNAPSHOT)}"
)
_CHUNK_BYTES = 1 << 20
_TRUNCATED_MESSAGE = "the broker's answer ended early, so no copy was kept"


def back_up(api: Api, destination: Path) -> int:
    """Copy the broker's data to `destination`, and return the number of bytes copied."""
    try:
        target = Path(os.path.realpath(destination))
        _require_empty(target)
        staging = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))  # Mode 0700.
        try:
            size = _download(api, staging)
            staging.rename(target)  # This can replace an empty directory, and nothing else.
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        sync_directory(target.parent)
    except OSError as error:
        raise CommandError(f"cannot back up to {destination}: {describe_os_error(error)}") from None
    return size


def other_nodes(api: Api) -> list[str]:
    """List the other nodes of the broker's cluster, or none if the broker no longer answers."""
    try:
        own = api.get("overview?scope=node&columns=node")["node"]
        return [node["name"] for node in api.get("nodes?columns=name") if node["name"] != own]
    except CommandError:
        return []


def _require_empty(target: Path) -> None:
    if target.exists() and any(target.iterdir()):
        raise CommandError(f"{target} is not empty")
    if target.is_mount():
        raise CommandError(f"{target} is a mount point; name a new directory inside it")


def _download(api: Api, staging: Path) -> int:
    for folder in (*FOLDERS, AUDIT):
        (staging / folder).mkdir(0o700)
    with api.stream("GET", "backup?audit=true&etcd=true") as response:
        try:
            with tarfile.open(fileobj=response, mode="r|", bufsize=1 << 16) as archive:
                size = _unpack(archive, staging)
        except tarfile.TarError:
            raise CommandError(_TRUNCATED_MESSAGE) from None
        response.read(_CHUNK_BYTES)  # Read the padding, so that the broker sees a whole download.
    for folder in (*FOLDERS, AUDIT, "."):
        sync_directory(staging / folder)
    return size


def _unpack(archive: tarfile.TarFile, staging: Path) -> int:
    size = 0
    for member in archive:
        if member.name == BACKUP_END_MARK and (staging / CATALOG).exists():
            return size
        if not member.isreg() or not _DATA_FILE.fullmatch(member.name):
            raise CommandError(f"the broker sent the unexpected '{member.name}'; no copy was kept")
        source = archive.extractfile(member)
        assert source is not None
        _save(source, staging / member.name)
        size += member.size
    raise CommandError(_TRUNCATED_MESSAGE)


def _save(source: IO[bytes], path: Path) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            shutil.copyfileobj(source, file, _CHUNK_BYTES)
            file.flush()
            flush_to_media(file.fileno())
    except (ConnectionError, TimeoutError):
        raise  # These come from the download, not from the disk.
    except OSError as error:
        raise CommandError(f"cannot copy {path}: {describe_os_error(error)}") from None
