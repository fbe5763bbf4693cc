"""The errors of storage."""


class StorageError(Exception):
    """The broker cannot start, or cannot go on, without risk to stored messages."""


class DamageError(StorageError):
    """Bytes that were once synced are missing or fail their checksum."""

    def __init__(self, file: str, offset: int, problem: str) -> None:
        super().__init__(f"{file} is damaged at offset {offset}: {problem}")
        self.file = file
        self.offset = offset
