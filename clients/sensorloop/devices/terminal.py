"""A pseudo-terminal in the place of a GNSS receiver's serial port."""

import os
import termios
import tty
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from sensorloop.devices.nmea import sentences_of
from sensorloop.errors import file_errors
from sensorloop.sample import Sample


class Terminal:
    """Like a receiver it waits for nobody: what is not read in time is lost."""

    def __init__(self, link: Path | None = None) -> None:
        """`link` becomes a symbolic link to the port, for as long as that is open."""
        with ExitStack() as resources:
            # Our own hold on the port keeps its settings between readers.
            self._ours, self._port = os.openpty()
            for fd in self._ours, self._port:
                resources.callback(os.close, fd)
            tty.setraw(self._port)
            os.set_blocking(self._ours, False)
            self.path = Path(os.ttyname(self._port))
            if link:
                with file_errors(link):
                    link.symlink_to(self.path)
                resources.callback(link.unlink, missing_ok=True)
            self._resources = resources.pop_all()

    def forward(self, samples: Iterable[Sample]) -> None:
        """Fixes become NMEA; any other payload, such as NMEA or UBX, goes as it is."""
        for sample in samples:
            data = sample.payload if sample.info.dtype is None else sentences_of(sample)
            # What a driver writes to set the receiver up is thrown away.
            termios.tcflush(self._ours, termios.TCIFLUSH)
            if self._write(data) < len(data):
                # Nobody reads. Whoever comes next is to start with fresh, whole messages.
                termios.tcflush(self._port, termios.TCIFLUSH)
                self._write(data)

    def _write(self, data: bytes | memoryview) -> int:
        with suppress(BlockingIOError):
            return os.write(self._ours, data)
        return 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
