"""The shared memory that large payloads lie in, and who holds which part of it."""

import bisect
import fcntl
import mmap
import os
from collections import deque


class Slot:
    """A run of pages. It returns to the pool when nothing in the bus refers to it any more."""

    __slots__ = ("offset", "pool", "size")

    def __init__(self, pool: "Pool", offset: int, size: int) -> None:
        self.pool, self.offset, self.size = pool, offset, size

    def read(self, start: int, size: int) -> bytes:
        return self.pool.memory[self.offset + start : self.offset + start + size]

    def view(self, start: int, size: int) -> memoryview:
        """Good for as long as the slot is held."""
        return memoryview(self.pool.memory)[self.offset + start : self.offset + start + size]

    def __del__(self) -> None:
        self.pool.returned.append((self.offset, self.size))


class Pool:
    """A sealed memfd: it has no name, nobody can resize it, and it goes with its last user.

    Pages cost memory only once written, and their first use is slow. So the lowest free offset is
    always taken, which keeps the pages in use few and warm.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.fd = os.memfd_create("sensorloop-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self.fd, size)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, seals)
        self.memory = mmap.mmap(self.fd, size)
        # Finalisers may run anywhere, so they only leave a note here.
        self.returned: deque[tuple[int, int]] = deque()
        self._free = [(0, size)]
        self._used = 0

    @property
    def used(self) -> int:
        self._collect()
        return self._used

    def allocate(self, size: int) -> Slot | None:
        self._collect()
        size += -size % mmap.PAGESIZE
        for index, (start, end) in enumerate(self._free):
            if 0 < size <= end - start:
                self._free[index : index + 1] = [(start + size, end)] if start + size < end else []
                self._used += size
                return Slot(self, start, size)
        return None

    def store(self, payload: memoryview) -> Slot | None:
        """For what has come inline. It leaves half of the pool to those who publish into it."""
        slot = self.allocate(len(payload)) if self.used + len(payload) <= self.size // 2 else None
        if slot:
            slot.view(0, len(payload))[:] = payload
        return slot

    def _collect(self) -> None:
        free = self._free
        while self.returned:
            start, size = self.returned.popleft()
            end = start + size
            self._used -= size
            index = bisect.bisect(free, (start, end))
            if index < len(free) and free[index][0] == end:
                end = free.pop(index)[1]
            if index and free[index - 1][1] == start:
                index -= 1
                start = free.pop(index)[0]
            free.insert(index, (start, end))


class Holdings:
    """The slots that one client can still see, by the ids that it knows them by."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.slots: dict[int, Slot] = {}
        self._bytes = 0
        self._last_id = 0
        self._ended = False

    def grant(self, slot: Slot, quota: int) -> int | None:
        """The id for `slot`, or None if the client would then hold more than `quota` bytes."""
        if self._ended or self._bytes + slot.size > quota:
            return None
        self._last_id += 1
        self.slots[self._last_id] = slot
        self._bytes += slot.size
        return self._last_id

    def release(self, word: int) -> None:
        """Lets go of slot `word`; if negative, of all from `-word` on, and grants no more."""
        self._ended |= word < 0
        for key in [word] if word > 0 else [key for key in self.slots if key >= -word]:
            if slot := self.slots.pop(key, None):
                self._bytes -= slot.size
