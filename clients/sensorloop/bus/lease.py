"""A client's side of the bus's shared memory."""

import mmap
import socket
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from sensorloop.bus.wire import RELEASE
from sensorloop.errors import UnavailableError
from sensorloop.v1.sample_pb2 import Slot


class _Hold(weakref.ref[Any]):
    __slots__ = ("owner", "slot")
    owner: int
    slot: int


_HOLDS: dict[int, _Hold] = {}


class Lease:
    """The slots that one stream holds, and the socket whose closing frees them all.

    A slot is released when the last view of it dies. The bus hears of it with the call's next
    request, or else on this socket. Views keep the lease alive, so the socket closes after the last
    of them, or with the process.
    """

    def __init__(self, connection: socket.socket, pool_fd: int, writable: bool) -> None:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._pool = mmap.mmap(pool_fd, 0, access=access)
        self.pool_bytes = len(self._pool)
        self._socket = connection
        # By the id of the array that all views of a slot share.
        self._held: dict[int, _Hold] = {}
        self._released: deque[int] = deque()
        self._lock = threading.Lock()
        self._last_id = 0
        self._ended = False
        self._bus_listens = True
        weakref.finalize(self, connection.close).atexit = False

    def view(self, slot: Slot) -> memoryview:
        """Takes hold of a slot that the bus has granted. Call it once for each, in their order."""
        with self._lock:
            if self._ended:
                raise UnavailableError("the stream is closed")
            self._last_id = slot.id
        owner = np.frombuffer(self._pool, np.uint8, slot.size, slot.offset)
        # The registry keeps the hold, and so the lease, alive for as long as the array is.
        hold = self._held[id(owner)] = _Hold(owner, self._release)
        hold.owner, hold.slot = id(owner), slot.id
        _HOLDS[id(hold)] = hold
        return owner.data

    def identify(self, data: memoryview) -> int | None:
        """The id of the slot that `data` is a view of, if it is one of this lease's."""
        hold = self._held.get(id(data.obj))
        return hold.slot if hold else None

    def take_released(self) -> list[int]:
        """The slots that have become free, for the call's next request to carry."""
        slots = []
        with suppress(IndexError):
            while self._released:
                slots.append(self._released.popleft())
        return slots

    def flush(self) -> None:
        """Gives back the free slots that no request has carried."""
        for slot in self.take_released():
            self._tell(slot)

    def end(self) -> None:
        """The call is over. Also gives back the slots that were granted and never seen."""
        with self._lock:
            self._ended = True
        self._tell(-self._last_id - 1)
        self.flush()

    def _release(self, hold: "_Hold") -> None:
        # Runs in whichever thread drops the last view, perhaps inside any lock: it takes none.
        del self._held[hold.owner], _HOLDS[id(hold)]
        self._released.append(hold.slot)
        if self._ended:
            self.flush()

    def _tell(self, word: int) -> None:
        if self._bus_listens:
            try:
                self._socket.send(RELEASE.pack(word), socket.MSG_NOSIGNAL)
            except OSError:
                self._bus_listens = False
