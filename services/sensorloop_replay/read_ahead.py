"""Reading on a thread of its own, so that the disk, checksums and decryption delay no sample."""

import threading
from collections import deque
from collections.abc import Iterator

from sensorloop.batch import SIZE
from sensorloop.sender import ROW_BYTES
from sensorloop_replay.cues import ELAPSED
from sensorloop_replay.score import Page

# It reads until it is so far ahead in bytes or in recorded time, and goes on at half of that.
MAX_BYTES = 256 << 20
MAX_AHEAD_NS = 5 * 10**9
# Neither bounds a loop whose laps last microseconds.
MAX_PAGES = 1024


class ReadAhead:
    def __init__(self, pages: Iterator[Page]) -> None:
        self._changed = threading.Condition()
        self._pages: deque[tuple[Page, int]] = deque()
        self._bytes = 0
        self._ended = False
        self._error: Exception | None = None
        threading.Thread(target=self._read, args=(pages,), name="read-ahead", daemon=True).start()

    def next(self) -> Page | None:
        """None at the end. What the reading has met is raised after the pages before it."""
        with self._changed:
            self._changed.wait_for(lambda: self._pages or self._ended)
            if not self._pages:
                if self._error:
                    raise self._error
                return None
            page, size = self._pages.popleft()
            self._bytes -= size
            if self._filled() <= 0.5:
                self._changed.notify_all()
            return page

    def close(self) -> None:
        with self._changed:
            self._ended = True
            self._pages.clear()
            self._changed.notify_all()

    def _filled(self) -> float:
        if len(self._pages) < 2:
            return 0
        first, last = (self._pages[end][0].cues.rows.item(-1, ELAPSED) for end in (0, -1))
        return max(
            self._bytes / MAX_BYTES, (last - first) / MAX_AHEAD_NS, len(self._pages) / MAX_PAGES
        )

    def _read(self, pages: Iterator[Page]) -> None:
        try:
            for page in pages:
                size = int(page.cues.rows[:, SIZE].sum()) + ROW_BYTES * len(page.cues)
                with self._changed:
                    if self._ended:
                        return
                    self._pages.append((page, size))
                    self._bytes += size
                    self._changed.notify_all()
                    if self._filled() >= 1:
                        self._changed.wait_for(lambda: self._filled() <= 0.5)
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()
