"""Reserving disk space ahead of a writer, down to a floor that is left to the host."""

import ctypes
import errno
import os
from pathlib import Path

from sensorloop.errors import StorageError, file_errors

# A reservation is as large as the file so far, within these bounds.
LEAST_STEP_BYTES, MOST_STEP_BYTES = 4 << 20, 256 << 20
# Always in hand, for the blocks that close a file.
CLOSING_BYTES = 2 << 20
DEFAULT_FLOOR_BYTES, DEFAULT_FLOOR_SHARE = 10**9, 0.05

# Python has only posix_fallocate, which would make the file longer than what was written.
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
_KEEP_SIZE = 1


def spare_bytes(where: int | Path, floor: int | None) -> tuple[int, int]:
    """What a file system has free beyond the floor, and the floor."""
    disk = os.statvfs(where)
    if floor is None:
        floor = min(DEFAULT_FLOOR_BYTES, int(disk.f_blocks * disk.f_frsize * DEFAULT_FLOOR_SHARE))
    # Some network and FUSE file systems give no figures at all.
    return disk.f_bavail * disk.f_frsize - floor if disk.f_blocks else 1 << 62, floor


class Reservation:
    """Large steps keep a file in few pieces, and show a full disk before a write meets it."""

    def __init__(self, path: Path, fd: int, floor: int | None) -> None:
        self._path, self._fd, self._floor = path, fd, floor
        self._end = 0

    def extend_to(self, size: int) -> None:
        """Raises unless the file may grow to `size`. It can be closed in either case."""
        if (needed := size + CLOSING_BYTES - self._end) <= 0:
            return
        with file_errors(self._path):
            spare, floor = spare_bytes(self._fd, self._floor)
        step = max(needed, min(max(size, LEAST_STEP_BYTES), MOST_STEP_BYTES, spare // 2))
        if spare < step:
            raise StorageError(
                f"{self._path}: the disk is full, down to the {floor / 1e9:.3g} GB that stay free"
            )
        # Any other failure means that this file system cannot reserve.
        failed = _fallocate(self._fd, _KEEP_SIZE, self._end, step)
        if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"{self._path}: the disk is full: {os.strerror(code)}")
        self._end += step

    def release(self) -> None:
        """Gives back what lies beyond the end of the file, whose length stays as it is."""
        os.ftruncate(self._fd, os.fstat(self._fd).st_size)
