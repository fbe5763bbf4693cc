"""What the figures were measured on."""

import os
import platform
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress

import psutil

from leveret.server.build import version_line


def describe():
    return {
        "Processor": f"{os.cpu_count()} cores of {_processor()} ({platform.machine()})",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Disk": f"{_file_system()}, which syncs a small write in {_sync_us():,.0f} µs",
        "System": f"{platform.system()} {platform.release().partition('-')[0]}",
        "Leveret": f"{version_line().removeprefix('leveret ')}, Python {platform.python_version()}",
    }


def _processor():
    with suppress(OSError):
        run = subprocess.run(["lscpu"], capture_output=True, text=True, check=False)
        if found := re.search(r"^\s*Model name:\s*(.+)", run.stdout, re.MULTILINE):
            return found[1]
    return platform.processor() or "an unknown kind"


def _file_system():
    folder = os.path.realpath(tempfile.gettempdir())
    above = [
        each for each in psutil.disk_partitions(all=True) if folder.startswith(each.mountpoint)
    ]
    return max(reversed(above), key=lambda each: len(each.mountpoint)).fstype


def _sync_us():
    times = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(200):
            began = time.perf_counter()
            file.write(bytes(512))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6
