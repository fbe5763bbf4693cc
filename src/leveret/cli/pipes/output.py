"""Standard output, written so that its messages may then be acknowledged.

A write alone keeps nothing: a power cut empties the page cache, and what is in a pipe goes with
its reader.
"""

import fcntl
import mmap
import os
import select
import socket
import stat
import sys
import termios
import time
from contextlib import suppress

from leveret.cli.errors import CommandError, cause
from leveret.storage.disk import flush_to_media

STDOUT = 1
_PAUSE_S = 0.001


class Output:
    """A terminal, a network socket or a device, of which no more can be known."""

    batch_max = sys.maxsize  # How many messages one `deliver` should carry.

    def deliver(self, data: bytes) -> None:
        """Raises `BrokenPipeError` if nobody will read all of it."""
        try:
            _write(data)
            self._wait_until_safe()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CommandError(f"cannot write to standard output: {cause(error)}") from None

    def close(self) -> None:
        pass

    def _wait_until_safe(self) -> None:
        pass


class _File(Output):
    def _wait_until_safe(self) -> None:
        flush_to_media(STDOUT)


class _Pipe(Output):
    """Holds one message at a time, since a reader such as `head` takes more than it uses."""

    batch_max = 1

    def __init__(self) -> None:
        self._poll = select.poll()
        self._poll.register(STDOUT, select.POLLOUT)
        # Nothing signals an empty pipe, but one of a single page is writable only then.
        self._usual_bytes = _resize_pipe(mmap.PAGESIZE)

    def close(self) -> None:
        _resize_pipe(self._usual_bytes)

    def _wait_until_safe(self) -> None:
        while True:
            ((_, events),) = self._poll.poll()
            if not any(fcntl.ioctl(STDOUT, termios.FIONREAD, bytes(4))):
                return
            if events & (select.POLLERR | select.POLLHUP):
                raise BrokenPipeError
            time.sleep(_PAUSE_S)


class _UnixSocket(Output):
    """A Unix socket, which ksh and Node.js give a child process in place of a pipe."""

    batch_max = 1

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def close(self) -> None:
        self._end.close()

    def _wait_until_safe(self) -> None:
        pause_s = _PAUSE_S / 64
        while any(fcntl.ioctl(STDOUT, termios.TIOCOUTQ, bytes(4))):
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _PAUSE_S)
        # A reader that leaves empties the socket too, and sets this error if bytes were unread.
        if self._end.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise BrokenPipeError


def open_output(acks_early: bool) -> Output:
    if acks_early:
        return Output()
    mode = os.fstat(STDOUT).st_mode
    if stat.S_ISFIFO(mode):
        return _Pipe()
    if stat.S_ISSOCK(mode) and sys.platform == "linux":
        end = socket.socket(fileno=os.dup(STDOUT))
        if end.family == socket.AF_UNIX:
            return _UnixSocket(end)
        end.close()
    return _File() if stat.S_ISREG(mode) else Output()


def _write(data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(STDOUT, rest) :]
        except BlockingIOError:  # Another program has made the pipe non-blocking.
            select.select([], [STDOUT], [])


def _resize_pipe(size: int) -> int:
    """Returns the size that it had. It may keep that one."""
    former = size
    if sys.platform == "linux":
        with suppress(OSError):
            former = fcntl.fcntl(STDOUT, fcntl.F_GETPIPE_SZ)
            fcntl.fcntl(STDOUT, fcntl.F_SETPIPE_SZ, size)
    return former
