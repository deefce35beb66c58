"""A little state that is exact even after kill -9, and cheap enough to save for each sample."""

import json
import mmap
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_LENGTH = struct.Struct("<I")


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Checkpoint:
    """A mapped file with two slots of JSON, and a first byte that says which of them is whole.

    It is never synced: the page cache outlives a process. After the host has started again the
    file can be any mixture of old pages, and so counts as empty. For one thread at a time.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._map: mmap.mmap | None = None

    def load(self) -> Any:
        """What was saved last, or None."""
        with suppress(OSError, ValueError, TypeError, IndexError, struct.error):
            content = self._path.read_bytes()
            start = _slot(content[0], len(content))
            (length,) = _LENGTH.unpack_from(content, start)
            boot, state = json.loads(content[start + _LENGTH.size :][:length])
            return state if boot == boot_id() else None
        return None

    def save(self, state: Any) -> None:
        """On a disk that has no room for it there is no checkpoint, and the job goes on."""
        text = json.dumps([boot_id(), state]).encode()
        record = _LENGTH.pack(len(text)) + text
        if self._map and len(record) < len(self._map) // 2:
            spare = 1 - self._map[0]
            start = _slot(spare, len(self._map))
            self._map[start : start + len(record)] = record
            self._map[0] = spare
            return
        try:
            self._create(record)
        except OSError:
            self.remove()

    def remove(self) -> None:
        self._map = None
        with suppress(OSError):
            self._path.unlink()

    def _create(self, record: bytes) -> None:
        self._path.parent.mkdir(exist_ok=True)
        draft = self._path.with_name(f"{self._path.name}.new")
        size = mmap.PAGESIZE * (1 + 4 * len(record) // mmap.PAGESIZE)
        with draft.open("w+b") as file:
            # All of it, since a write to a mapped hole on a full disk would end the process.
            file.write((b"\0" + record).ljust(size, b"\0"))
            file.flush()
            draft.replace(self._path)
            self._map = mmap.mmap(file.fileno(), size)


def _slot(number: int, size: int) -> int:
    return 1 + number * (size // 2)
