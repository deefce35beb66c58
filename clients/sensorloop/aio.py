"""The bus for asyncio. It drives the blocking implementation, whose waits run on worker threads.

async with sensorloop.aio.connect() as loop:
    imu = await loop.publisher("imu", encoding="raw")
    await imu.send(b"...", time_ns=t)
    async for sample in await loop.subscribe("front/*"):
        ...
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, Generic, ParamSpec, Self, TypeVar

from numpy.typing import ArrayLike, NDArray

from sensorloop.bus import connection, publisher
from sensorloop.bus.subscription import Source
from sensorloop.channel import Channel
from sensorloop.errors import UnavailableError, WaitError
from sensorloop.join import Joined
from sensorloop.payload import Payload, as_bytes
from sensorloop.sample import Sample
from sensorloop.sender import LARGE_BYTES

P = ParamSpec("P")
T = TypeVar("T")

# How long a cancelled wait can keep its worker busy.
WAIT_STEP_SECONDS = 0.2


class _Worker:
    """Runs one object's blocking calls, in order. A call that has begun ends even if cancelled."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "sensorloop-aio")
        self._last: Future[Any] | None = None

    @property
    def idle(self) -> bool:
        return self._last is None or self._last.done()

    async def run(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        future = self._thread.submit(call, *args, **kwargs)
        # A marker that cannot be cancelled, and holds no result.
        self._last = self._thread.submit(bool)
        return await asyncio.wrap_future(future)


class Publisher:
    """`sensorloop.Publisher`, with calls to await. A send that is cancelled may still go out."""

    def __init__(self, blocking: publisher.Publisher) -> None:
        self.channel = blocking.channel
        self._blocking = blocking
        self._worker = _Worker()

    async def send(self, payload: Payload, time_ns: int, **fields: Any) -> None:
        data = as_bytes(self.channel, payload)
        if len(data) < LARGE_BYTES and self._blocking.credit > 0 and self._worker.idle:
            self._blocking.send(data, time_ns, **fields)
        else:
            await self._worker.run(self._blocking.send, data, time_ns, **fields)

    async def send_many(
        self, payloads: NDArray[Any] | Sequence[Payload], times_ns: ArrayLike, **fields: Any
    ) -> None:
        await self._worker.run(self._blocking.send_many, payloads, times_ns, **fields)

    @asynccontextmanager
    async def lend(self, time_ns: int, **fields: Any) -> AsyncIterator[NDArray[Any]]:
        loan = self._blocking.lend(time_ns, **fields)
        yield await self._worker.run(loan.__enter__)
        await self._worker.run(loan.__exit__, None, None, None)

    async def flush(self) -> None:
        await self._worker.run(self._blocking.flush)

    async def close(self, unlatch: bool = False) -> None:
        await self._worker.run(self._blocking.close, unlatch)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Subscription(Generic[T]):
    """An asynchronous iterator for one task. Cancelling a wait loses nothing."""

    def __init__(self, blocking: Source[T]) -> None:
        self._blocking = blocking
        self._worker = _Worker()

    @property
    def missed(self) -> Counter[str]:
        return self._blocking.missed

    @property
    def interrupted(self) -> set[str]:
        return self._blocking.interrupted

    def channels(self) -> list[Channel]:
        """The channels that match, as their latest publishers have described them."""
        return self._blocking.receiver.channels()

    async def receive(self, timeout: float | None = None) -> T:
        """The next item; `WaitError` if none comes within `timeout` seconds."""
        source, clock = self._blocking, asyncio.get_running_loop().time
        deadline = clock() + (float("inf") if timeout is None else timeout)
        while not (self._worker.idle and source.ready):
            if source.receiver.closed.is_set():
                raise UnavailableError("the subscription is closed")
            if await self._worker.run(source.wait, min(deadline - clock(), WAIT_STEP_SECONDS)):
                break
            if clock() >= deadline:
                raise WaitError(f"no sample came within {timeout:g} s")
        return source.receive(0)

    async def close(self) -> None:
        self._blocking.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.receive()
        except UnavailableError:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Connection:
    """`sensorloop.Connection`, with calls to await. `blocking` has the rest, such as jobs."""

    def __init__(self, blocking: connection.Connection) -> None:
        self.blocking = blocking

    async def publisher(self, channel: str | Channel, **fields: Any) -> Publisher:
        return Publisher(await asyncio.to_thread(self.blocking.publisher, channel, **fields))

    async def subscribe(
        self, *patterns: str | Iterable[str], **options: Any
    ) -> Subscription[Sample]:
        return Subscription(await asyncio.to_thread(self.blocking.subscribe, *patterns, **options))

    async def join(
        self, lead: str, others: str | Sequence[str], **options: Any
    ) -> Subscription[Joined]:
        return Subscription(await asyncio.to_thread(self.blocking.join, lead, others, **options))


@asynccontextmanager
async def connect(address: str | None = None, **options: Any) -> AsyncIterator[Connection]:
    """Takes the arguments of `sensorloop.connect`."""
    blocking = await asyncio.to_thread(connection.Connection, address, **options)
    try:
        yield Connection(blocking)
    finally:
        await asyncio.to_thread(blocking.close)
