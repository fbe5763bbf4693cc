"""A temporary file, for a large body whose size is known only at its end."""

import os
import tempfile
import weakref


class Spool:
    """Bytes in a file without a name, which is gone when this object is."""

    def __init__(self) -> None:
        self._descriptor, path = tempfile.mkstemp(prefix="leveret-")
        weakref.finalize(self, os.close, self._descriptor)
        os.unlink(path)

    def append(self, data: bytes | memoryview) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]

    def read(self, at: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, at)
