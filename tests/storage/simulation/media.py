"""Files and folders as the page cache has them, and as a power cut leaves them."""


def _put(content, offset, data):
    """Write `data` at an offset, or truncate there if it is None."""
    content.extend(bytes(max(offset - len(content), 0)))
    if data is None:
        del content[offset:]
    else:
        content[offset : offset + len(data)] = data


class Inode:
    def __init__(self, content=b""):
        self.cached = bytearray(content)
        self._changes = [(0, bytes(content))]
        self._synced = self._synced_before = 1  # How many of the changes are durable.

    def change(self, offset, data):
        _put(self.cached, offset, data)
        self._changes.append((offset, data))

    def sync(self):
        self._synced_before, self._synced = self._synced, len(self._changes)

    def undo_sync(self):
        self._synced = self._synced_before

    def copy(self):
        return Inode(self.cached)

    def after_power_cut(self, random):
        content = bytearray()
        for offset, data in self._changes[: self._synced]:
            _put(content, offset, data)
        pieces = list(_by_sector(self._changes[self._synced :], random.choice([64, 512])))
        if random.random() < 0.3:
            pieces = pieces[: random.randint(0, len(pieces))]
        else:
            chance = random.choice([0, 0, 0.5, 0.9, 1])
            pieces = [piece for piece in pieces if random.random() < chance]
        for offset, data in pieces:
            _put(content, offset, data)
        if random.random() < 0.2:  # The new length landed without its data.
            content.extend(bytes(max(len(self.cached) - len(content), 0)))
        return Inode(content)


def _by_sector(changes, sector_bytes):
    for offset, data in changes:
        if data is None:
            yield offset, None
        while data:
            length = sector_bytes - offset % sector_bytes
            yield offset, data[:length]
            offset, data = offset + length, data[length:]


class Folder:
    """A folder, whose names are durable only once the folder itself is synced."""

    def __init__(self, files=()):
        self.files = dict(files)
        self._durable = dict(self.files)
        self._changes = []

    def link(self, name, inode):
        self.files[name] = inode
        self._changes.append((name, inode))

    def unlink(self, name):
        del self.files[name]
        self._changes.append((name, None))

    def sync(self):
        self._durable, self._changes = dict(self.files), []

    def copy(self):
        return Folder({name: inode.copy() for name, inode in self.files.items()})

    def after_power_cut(self, random):
        chance = random.choice([0, 0.5, 0.5, 1])
        kept = self._durable | dict(change for change in self._changes if random.random() < chance)
        return Folder({name: node.after_power_cut(random) for name, node in kept.items() if node})
