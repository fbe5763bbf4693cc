"""The Unix socket in the data directory, through which local commands reach the HTTP API."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

_ADDRESS_BYTES_MAX = 100


@contextlib.contextmanager
def short_path(socket_path: Path) -> Iterator[str]:
    """Yield a path to the socket that fits in a socket address, however deep its directory is."""
    if len(bytes(socket_path)) <= _ADDRESS_BYTES_MAX:
        yield str(socket_path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        link = Path(folder, "data")
        link.symlink_to(socket_path.parent.absolute())
        yield str(link / socket_path.name)
