"""A client's side of the bus's shared memory."""

import mmap
import os
import socket
import threading
import weakref

import numpy as np

from sensorloop.bus.wire import RELEASE
from sensorloop.errors import UnavailableError
from sensorloop.v1.sample_pb2 import Slot


class Lease:
    """The slots that one stream holds, and the socket that tells the bus when each is free.

    A slot is released when the last view of it dies. Views keep the lease alive, so its socket
    closes after the last of them, or with the process; the bus then frees whatever is left.
    """

    def __init__(self, connection: socket.socket, pool_fd: int, writable: bool) -> None:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._pool = mmap.mmap(pool_fd, 0, access=access)
        self._socket = connection
        self._pid = os.getpid()
        self._ids: dict[int, int] = {}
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
        self._ids[id(owner)] = slot.id
        weakref.finalize(owner, self._release, id(owner)).atexit = False
        return owner.data

    def identify(self, data: memoryview) -> int | None:
        """The id of the slot that `data` is a view of, if it is one of this lease's."""
        return self._ids.get(id(data.obj))

    def end(self) -> None:
        """Gives back the slots that were granted and never seen."""
        with self._lock:
            self._ended = True
        self._tell(-self._last_id - 1)

    def _release(self, owner: int) -> None:
        # Runs in whichever thread drops the last view, perhaps inside any lock: it takes none.
        self._tell(self._ids.pop(owner))

    def _tell(self, word: int) -> None:
        # A forked child has copies of the views, and must not release the parent's slots.
        if self._bus_listens and os.getpid() == self._pid:
            try:
                self._socket.send(RELEASE.pack(word), socket.MSG_NOSIGNAL)
            except OSError:
                self._bus_listens = False
