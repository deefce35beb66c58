"""Recording what one call sends."""

import time
from contextlib import suppress

from sensorloop.batch import Batch
from sensorloop.bus import wire
from sensorloop.channel import Channel
from sensorloop.errors import Error, InvalidError, LimitError, UnavailableError
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop.v1.sample_pb2 import SampleBatch
from sensorloop_recorder.recorder import Recorder
from sensorloop_recorder.session import Session

MAX_CHANNELS = 4096


class Upload:
    """For one thread at a time."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._session: Session | None = None
        self._channels: dict[int, Channel] = {}
        self._counts: dict[int, int] = {}
        self._handled = self._durable = 0
        self.finished = False

    def take(self, request: pb.RecordRequest) -> pb.RecordResponse:
        """A request that is refused has stored none of its samples."""
        self._check_service()
        channels = {n: Channel.from_proto(c) for n, c in sorted(request.channels.items())}
        self._channels |= channels
        if len(self._channels) > MAX_CHANNELS:
            raise LimitError(f"a call has at most {MAX_CHANNELS} channels")
        batches = list(map(self._batch, request.batches))
        session = self._session = self._session or self._recorder.open(
            request.name, request.settings
        )
        if channels:
            session.writer.declare(channels.values())
        if not self._handled:
            session.store_tags()
        session.write(batches)
        if request.HasField("annotations"):
            session.annotate(request.annotations)
        if request.last:
            self.finished = True
            self._recorder.finish(session)
        elif request.flush:
            session.writer.flush()
        self._handled += 1
        self._durable = session.writer.durable
        return pb.RecordResponse(handled=self._handled, durable_samples=self._durable)

    def idle(self) -> pb.RecordResponse | None:
        """For when no request has come for a moment. Tells if more is on the disk."""
        self._check_service()
        if not (session := self._session):
            return None
        session.write([])
        before, self._durable = self._durable, session.writer.durable
        news = pb.RecordResponse(handled=self._handled, durable_samples=self._durable)
        return news if self._durable > before else None

    def close(self) -> None:
        """Finishes a recording whose caller did not."""
        if self._session and not self.finished:
            self.finished = True
            with suppress(Error):
                self._session.writer.interruption()
            with suppress(Error):
                self._recorder.finish(self._session)

    def _check_service(self) -> None:
        if self._recorder.stopping:
            raise UnavailableError("the recorder service is stopping")

    def _batch(self, message: SampleBatch) -> Batch:
        if not (channel := self._channels.get(message.stream)):
            raise InvalidError(f"a batch is of stream {message.stream}, which has no channel")
        if message.HasField("slot"):
            raise InvalidError(f"{channel.name}: this call takes inline payloads only")
        data, count = memoryview(message.payload), self._counts.get(message.stream, 0)
        wire.complete(message, channel, len(data), count, time.time_ns())
        self._counts[message.stream] = count + len(message.time_ns)
        return wire.to_batch(message, channel, data)
