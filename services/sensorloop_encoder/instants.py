"""Watching several channels on the bus for the moments at which all have a frame."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from sensorloop import aio
from sensorloop.channel import Channel
from sensorloop.errors import InvalidError, WaitError
from sensorloop.sample import Sample

# How many frames one camera may be ahead of another.
DEPTH = 8


class Watch:
    """Takes the latest samples only, so it holds no simulator back. Lives on the event loop."""

    def __init__(self, loop: aio.Connection, names: frozenset[str]) -> None:
        self.used_at = time.monotonic()
        self.waiting = 0
        self._recent = {name: deque[Sample](maxlen=DEPTH) for name in names}
        self._instant: dict[str, Sample] = {}
        self._announced: Callable[[], list[Channel]] = list
        self._changed = asyncio.Condition()
        self._task = asyncio.create_task(self._follow(loop))

    async def newest(
        self, names: Sequence[str], last_ns: int | None, timeout: float
    ) -> list[Sample]:
        """The frames of the newest complete instant, once that is another than `last_ns`."""

        def there() -> bool:
            if self._task.done():
                self._task.result()
            self._check_clocks()
            return self._is_current() and self._instant[names[0]].time_ns != last_ns

        self.waiting += 1
        try:
            async with self._changed, asyncio.timeout(None) as limit:
                if not there():
                    limit.reschedule(asyncio.get_running_loop().time() + timeout)
                    await self._changed.wait_for(there)
                return [self._instant[name] for name in names]
        except TimeoutError:
            raise WaitError(f"no new instant within {timeout:g} s: {self._state()}") from None
        finally:
            self.waiting -= 1
            self.used_at = time.monotonic()

    @property
    def failed(self) -> bool:
        return self._task.done()

    async def close(self) -> None:
        self._task.cancel()
        with suppress(asyncio.CancelledError, Exception):
            await self._task

    async def _follow(self, loop: aio.Connection) -> None:
        async with await loop.subscribe(list(self._recent), latest=True) as samples:
            self._announced = samples.channels
            async for sample in samples:
                self._add(sample)
                async with self._changed:
                    self._changed.notify_all()

    def _add(self, sample: Sample) -> None:
        own = self._recent[sample.channel]
        if own and (own[-1].info is not sample.info or own[-1].time_ns >= sample.time_ns):
            # A new run of the simulator: the same time no longer means the same instant.
            for name, recent in self._recent.items():
                while recent and (name == sample.channel or recent[0] is self._instant.get(name)):
                    recent.popleft()
        own.append(sample)
        found = {
            name: frame
            for name, recent in self._recent.items()
            for frame in recent
            if frame.time_ns == sample.time_ns
        }
        if len(found) == len(self._recent):
            self._instant = found
            for name, recent in self._recent.items():
                while recent[0] is not found[name]:
                    recent.popleft()

    def _is_current(self) -> bool:
        """Whether there is an instant, and no other publisher has taken one of its channels."""
        instant = self._instant
        return bool(instant) and all(instant[c.name].info is c for c in self._announced())

    def _check_clocks(self) -> None:
        clocks = {recent[-1].info.clock: name for name, recent in self._recent.items() if recent}
        if len(clocks) > 1:
            found = " and ".join(
                f"{name} is on the {clock} clock" for clock, name in clocks.items()
            )
            raise InvalidError(f"an instant needs one clock, but {found}")

    def _state(self) -> str:
        return ", ".join(
            f"{name} is at {recent[-1].time_ns} ns" if recent else f"{name} has sent nothing"
            for name, recent in sorted(self._recent.items())
        )
