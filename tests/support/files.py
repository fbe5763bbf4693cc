"""Looking into a data directory, and damaging it."""

import os
import sqlite3
from contextlib import closing, suppress
from hashlib import sha256

CATALOG = "catalog.sqlite"


def file_with(folder, text):
    (found,) = [path for path in folder.iterdir() if text in path.read_bytes()]
    return found


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


# Each of these damages the one file in the folder that holds the text, and returns its path.


def flip(folder, text):
    path = file_with(folder, text)
    flip_bit(path, path.read_bytes().index(text))
    return path


def cut(folder, text):
    path = file_with(folder, text)
    os.truncate(path, path.read_bytes().index(text))
    return path


def remove(folder, text):
    path = file_with(folder, text)
    path.unlink()
    return path


def spoil_row(data_dir, prefix, holding=b""):
    """Flip a bit in the value of one catalog row. The file may also hold stale copies of it."""
    with closing(sqlite3.connect(data_dir / CATALOG)) as database, database:
        rows = database.execute("SELECT key, value FROM catalog").fetchall()
        key, value = next(row for row in rows if row[0].startswith(prefix) and holding in row[1])
        spoiled = value[:-1] + bytes([value[-1] ^ 1])
        database.execute("UPDATE catalog SET value = ? WHERE key = ?", [spoiled, key])


def fingerprint(folder):
    """Everything under the folder, with a digest of each file."""
    return {
        str(path.relative_to(folder)): path.is_file() and sha256(path.read_bytes()).digest()
        for path in folder.rglob("*")
    }


def stored_bytes(data_dir):
    total = 0
    for path in data_dir.glob("*/*"):
        with suppress(FileNotFoundError):  # A running broker has just removed it.
            total += path.stat().st_size
    return total
