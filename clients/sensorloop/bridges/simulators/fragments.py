"""Messages from esmini's datagrams: `int32 counter, uint32 size, data`.

The counter starts at 1 in each message, and the last fragment's is negated. Nothing says which
message a fragment is of, so only fragments in order and close in time are joined.
"""

import struct
from collections import deque
from itertools import pairwise
from statistics import median

MAX_MESSAGE_BYTES = 64 << 20
# A message leaves in one burst. After a longer pause the fragments may be another's, whose start
# was lost. The first message has more time: it alone has the static content.
MAX_PAUSE_NS, FIRST_PAUSE_NS = 25_000_000, 1_000_000_000
# From a fragment to the next one's place in the next message, a whole period passes. A pause of
# this share of one may be that, however fast the sender is.
PERIOD_SHARE = 0.75

_HEADER = struct.Struct("<iI")


class Reassembly:
    """For one sender. A datagram without the header is a whole message."""

    def __init__(self, lossy: bool = False) -> None:
        self.lossy = lossy
        """Whether the way here can lose datagrams unannounced. On loopback the kernel tells."""
        self.lost = 0
        """Messages of which only a part came, and about as many as the kernel dropped whole."""
        self._parts: list[bytes] = []
        self._before: list[bytes] = []
        self._size = self._heard_ns = 0
        self._starts_ns: deque[int] = deque(maxlen=8)
        self._pause_ns: float = MAX_PAUSE_NS
        self._skipped = 0
        """The counter of the last fragment, while the rest of a broken message goes by."""
        self.in_doubt = False
        """Whether a message is complete, with an end that may be a repeat of the last one's."""

    def add(self, datagram: bytes, now_ns: int) -> list[bytes]:
        counter, size = _HEADER.unpack_from(datagram) if len(datagram) >= _HEADER.size else (0, 0)
        if not counter or size != len(datagram) - _HEADER.size:
            return [*self.settle(), datagram]
        data, number, parts = datagram[_HEADER.size :], abs(counter), self._parts
        if parts[number - 1 : number] == [data]:
            return []
        stale = self._before[number - 1 : number] == [data]
        if stale and (number == 1 or number != len(parts) + 1):
            return []
        late = now_ns - self._heard_ns > (self._pause_ns if self._before else FIRST_PAUSE_NS)
        self._heard_ns = now_ns
        if (
            1 < number == len(parts)
            and self._before[number - 1 : number] == parts[-1:]
            and not late
        ):
            # What was taken for this fragment was a repeat from the message before.
            self._size -= len(parts.pop())
            self.in_doubt = False
        done = self.settle()
        if number == 1:
            self.discard()
            self._skipped = 0
            self._note_start(now_ns)
        elif late or number != len(self._parts) + 1 or self._size + size > MAX_MESSAGE_BYTES:
            self._skip(counter)
            return done
        self._parts.append(data)
        self._size += size
        self.in_doubt = counter < 0
        return done if stale else done + self.settle()

    def settle(self) -> list[bytes]:
        """The message that is in doubt. Call it when nothing more has come for a moment."""
        if not self.in_doubt:
            return []
        self._before, self._parts, self._size, self.in_doubt = self._parts, [], 0, False
        return [b"".join(self._before)]

    def discard(self, dropped: int = 0) -> None:
        """Gives up the message that has begun, as when the kernel has `dropped` datagrams."""
        self.lost += dropped // len(self._before) if self._before else 0
        if self._parts and not self.in_doubt:
            self.lost += 1
            self._skipped, self._parts, self._size = len(self._parts), [], 0

    def _note_start(self, now_ns: int) -> None:
        self._starts_ns.append(now_ns)
        if self.lossy and len(self._starts_ns) > 1:
            period = median(after - before for before, after in pairwise(self._starts_ns))
            self._pause_ns = min(PERIOD_SHARE * period, MAX_PAUSE_NS)

    def _skip(self, counter: int) -> None:
        self.discard()
        if counter != self._skipped and not 0 < self._skipped < abs(counter):
            self.lost += 1
        self._skipped = counter
