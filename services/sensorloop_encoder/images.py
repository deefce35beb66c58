"""GetImages: the frames of one instant, encoded concurrently."""

import asyncio
import time
from dataclasses import dataclass, field

from sensorloop import aio
from sensorloop.channel import checked_name
from sensorloop.errors import InvalidError, LimitError
from sensorloop.sample import Sample
from sensorloop.v1 import encoder_pb2 as pb
from sensorloop_encoder.encoder import Encoder
from sensorloop_encoder.feed import Feed
from sensorloop_encoder.instants import Watch
from sensorloop_encoder.plan import Plan
from sensorloop_encoder.responses import encoded

MAX_IMAGES = 64
MAX_WATCHES = 16
MAX_CALLERS = 256
DEFAULT_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS = 5.0, 600.0


@dataclass
class _Caller:
    """The video that one caller has been sent, up to the instant `last_ns`."""

    streams: dict[str, Feed] = field(default_factory=dict)
    last_ns: int | None = None
    used_at: float = 0.0

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()


class Images:
    """Lives on the event loop."""

    def __init__(self, encoder: Encoder, loop: aio.Connection, idle_seconds: float) -> None:
        self._encoder, self._loop, self._idle_seconds = encoder, loop, idle_seconds
        self._watches: dict[frozenset[str], Watch] = {}
        self._callers: dict[str, _Caller] = {}
        self._reaper = asyncio.create_task(self._reap())

    async def get(self, request: pb.GetImagesRequest) -> pb.GetImagesResponse:
        names = [checked_name(image.channel) for image in request.images]
        if not 1 <= len(names) <= MAX_IMAGES or len(set(names)) < len(names):
            raise InvalidError(f"a request names 1 to {MAX_IMAGES} channels, each once")
        if not 0 <= request.timeout_s <= MAX_TIMEOUT_SECONDS:
            raise InvalidError(f"timeout_s is from 0 to {MAX_TIMEOUT_SECONDS:g}")
        plans = [self._encoder.plan(image.settings) for image in request.images]
        last_ns = request.last_ns if request.HasField("last_ns") else None
        watch = self._watch(frozenset(names))
        frames = await watch.newest(names, last_ns, request.timeout_s or DEFAULT_TIMEOUT_SECONDS)

        # Taken out while in use, so that two calls with one name cannot share a stream.
        caller = self._callers.pop(request.stream, None) or _Caller()
        same = caller.streams.keys() == set(names)
        continues = same and last_ns is not None and caller.last_ns == last_ns
        for name in caller.streams.keys() - names:
            caller.streams.pop(name).close()
        work = asyncio.gather(
            *(
                asyncio.to_thread(self._encode, caller, frame, plan, not continues)
                for frame, plan in zip(frames, plans, strict=True)
            ),
            return_exceptions=True,
        )
        work.add_done_callback(lambda _: self._put_back(request.stream, caller))
        caller.last_ns = None
        response = pb.GetImagesResponse(time_ns=frames[0].time_ns)
        for result in await asyncio.shield(work):
            if isinstance(result, BaseException):
                raise result
            response.images.append(result)
        caller.last_ns = response.time_ns
        return response

    async def close(self) -> None:
        self._reaper.cancel()
        await asyncio.gather(*(watch.close() for watch in self._watches.values()))

    def _encode(
        self, caller: _Caller, frame: Sample, plan: Plan, keyframe: bool
    ) -> pb.EncodeResponse:
        stream = caller.streams.get(frame.channel)
        if stream is None or (stream.channel, stream.plan) != (frame.info, plan):
            if stream:
                stream.close()
            stream = caller.streams[frame.channel] = Feed(self._encoder, frame.info, plan)
        # Instants that the caller did not ask for are no loss.
        return encoded(stream, frame._replace(missed=0), keyframe)

    def _put_back(self, name: str, caller: _Caller) -> None:
        caller.used_at = time.monotonic()
        if name and name not in self._callers and len(self._callers) < MAX_CALLERS:
            self._callers[name] = caller
        else:
            caller.close()

    def _watch(self, names: frozenset[str]) -> Watch:
        if (watch := self._watches.get(names)) is None or watch.failed:
            if watch is None and len(self._watches) >= MAX_WATCHES:
                raise LimitError(f"{MAX_WATCHES} sets of channels are being watched, the limit")
            watch = self._watches[names] = Watch(self._loop, names)
        return watch

    async def _reap(self) -> None:
        while True:
            await asyncio.sleep(self._idle_seconds / 4)
            stale = time.monotonic() - self._idle_seconds
            for name in [n for n, caller in self._callers.items() if caller.used_at < stale]:
                self._callers.pop(name).close()
            idle = [n for n, w in self._watches.items() if w.used_at < stale and not w.waiting]
            await asyncio.gather(*(self._watches.pop(names).close() for names in idle))
