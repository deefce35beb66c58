"""Jobs that read channels from the bus and publish what they make of each sample."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, Protocol

from prometheus_client import Histogram

from sensorloop.bus.publisher import Publisher
from sensorloop.bus.wire import Position
from sensorloop.channel import Channel
from sensorloop.digest import Digest
from sensorloop.errors import CodecError, DecodeError, Error, UnavailableError, WaitError
from sensorloop.sample import Flag, Sample, Unpacker
from sensorloop_runtime.bookmarks import Bookmark, Bookmarks, fingerprint
from sensorloop_runtime.job_context import STOP_CHECK_SECONDS, JobContext

# How many samples of one channel are taken off the bus ahead of their turn.
LANE_DEPTH = 4
# How long the outputs of an input that has gone stay on the bus, for a publisher that restarts.
LINGER_SECONDS = 2.0
# For how many samples a result can be held back, and still be placed exactly after a crash.
RECENT_SAMPLES = 1024
_INHERITED = int(Flag.INVALID | Flag.INJECTED)

LATENCY = Histogram(
    "sensorloop_job_latency_seconds",
    "From the publication of a job's input to that of its output.",
    ["name", "channel"],
    buckets=[0.0005 * 2 ** (n / 2) for n in range(24)],
)


class Result(NamedTuple):
    channel: Channel
    payload: bytes | memoryview
    flags: int = 0
    source: Sample | None = None
    """The sample that it was made of, if that is an earlier one."""


class Session(Protocol):
    """Works on one publisher's samples, and keeps what it needs from one to the next."""

    def process(self, sample: Sample, after_gap: bool) -> Sequence[Result]:
        """Here `sample.missed` counts all that this input has lost so far."""

    def close(self) -> Sequence[Result]:
        """Gives the results that it still holds, each with its source."""


def derived_flags(source: Sample, own: int) -> int:
    """What is made of an invalid or injected sample is so too."""
    return int(own) | source.flags & _INHERITED


class Transform:
    """Each input channel has a thread, so channels are worked on concurrently and each in order."""

    def __init__(
        self,
        context: JobContext,
        inputs: Sequence[str],
        outputs: Sequence[str],
        open_session: Callable[[Channel], Session],
        wanted: Callable[[Channel], bool] = lambda _: True,
        sparse: bool = False,
    ) -> None:
        """`sparse` says that an input which has no result when its session is closed is no loss."""
        self._context, self._wanted = context, wanted
        self._bookmarks = marks = Bookmarks(context.own_folder)
        self._new_lane = partial(_Lane, context, open_session, marks, sparse)
        self._receiver = context.loop.batches(*inputs, outputs=outputs, resume=marks.resume)
        marks.note_inputs(self._receiver)

    def run(self) -> None:
        unpacker = Unpacker()
        lanes: dict[str, _Lane] = {}
        tended_at = 0.0
        try:
            for batches in self._context.receive(self._receiver):
                for batch, (epoch, first) in zip(batches, self._receiver.origins, strict=True):
                    if not self._wanted(batch.channel):
                        continue
                    if not (lane := lanes.get(batch.channel.name)):
                        lane = lanes[batch.channel.name] = self._new_lane()
                    lane.in_lockstep |= self._receiver.lockstep
                    lane.live = self._receiver.live[batch.channel.name] and not lane.in_lockstep
                    for counter, sample in enumerate(unpacker.samples(batch), first):
                        lane.put(sample, Position(epoch, counter))
                if self._receiver.lockstep:
                    # Asking for more says that the bus has the outputs of these.
                    for lane in lanes.values():
                        lane.collect(leave=0)
                if time.monotonic() - tended_at > STOP_CHECK_SECONDS:
                    self._tend(lanes)
                    tended_at = time.monotonic()
        finally:
            with ExitStack() as closing:
                for lane in lanes.values():
                    closing.callback(lane.close)

    def _tend(self, lanes: dict[str, "_Lane"]) -> None:
        """Gives up the thread, the session and the output channels of an input that has gone."""
        present = self._receiver.published()
        self._bookmarks.note_inputs(self._receiver)
        for name, lane in list(lanes.items()):
            lane.collect()
            # A run in lockstep never goes on, and the next one is to find nothing left of it.
            over = lane.in_lockstep and not self._receiver.lockstep
            if name in present:
                lane.seen_at = time.monotonic()
            elif over or time.monotonic() - lane.seen_at > LINGER_SECONDS:
                # Its outputs' bookmarks go, and its publisher may yet come back as the same one.
                self._bookmarks.note_inputs(self._receiver, anew=True)
                lanes.pop(name).close(unpublish=True)


class _Lane:
    """A sample that its session refuses becomes a gap and a note; the other lanes go on."""

    def __init__(
        self,
        context: JobContext,
        open_session: Callable[[Channel], Session],
        bookmarks: Bookmarks,
        sparse: bool,
    ) -> None:
        self._context, self._open_session, self._bookmarks = context, open_session, bookmarks
        self._sparse = sparse
        self._recent: deque[tuple[int, int, Position]] = deque(maxlen=RECENT_SAMPLES)
        self._marks: dict[str, Bookmark] = {}
        self._thread = ThreadPoolExecutor(1, context.job.name)
        self._pending: deque[Future[None]] = deque()
        self._source: Channel | None = None
        self._session: Session | None = None
        self._publishers: dict[str, Publisher] = {}
        # Lost upstream or refused here, and how many of those each output has been told of.
        self._missed = 0
        self._told: Counter[str] = Counter()
        self._after_gap = False
        self.seen_at = 0.0
        self.in_lockstep = False
        self.live = False
        """Then so are its outputs, or one stalled subscriber would cost all others samples."""

    def put(self, sample: Sample, position: Position) -> None:
        self.seen_at = time.monotonic()
        self._pending.append(self._thread.submit(self._handle, sample, position))
        self.collect(leave=LANE_DEPTH)

    def collect(self, leave: int = LANE_DEPTH) -> None:
        """Raises what the thread has met, and waits until at most `leave` samples are left."""
        while self._pending and (self._pending[0].done() or len(self._pending) > leave):
            self._pending.popleft().result()

    def close(self, unpublish: bool = False) -> None:
        try:
            self.collect(leave=0)
            self._end_session()
            for name, publisher in self._publishers.items() if unpublish or self._sparse else ():
                missed = self._missed - self._told[name]
                if unpublish:
                    self._bookmarks.forget(name)
                else:
                    self._mark(name, self._recent[0][2], missed)
                with suppress(Error):
                    if missed:
                        publisher.skip(missed)
                    if unpublish:
                        publisher.close()
        finally:
            self._thread.shutdown(cancel_futures=True)
            if self._session:
                self._session.close()
            for name in self._publishers:
                with suppress(KeyError):
                    LATENCY.remove(self._context.job.name, name)

    def _end_session(self) -> None:
        if session := self._session:
            self._session = None
            for result in session.close():
                assert result.source
                self._publish(result.source, result)

    def _goes_on_with(self, sample: Sample, position: Position) -> bool:
        """Takes over from the job's last run. False for video that has come again to be decoded."""
        resume = (self._bookmarks.resume or {}).get(sample.channel)
        if not resume or resume.epoch != position.epoch:
            return True
        if position.counter < resume.counter and not sample.info.latched:
            return False
        for mark in list(self._bookmarks.left.values()):
            if (mark.source, mark.source_epoch) == (sample.channel, resume.epoch):
                self._told[mark.name] = min(mark.source_counter - resume.counter, sample.missed)
        return True

    def _handle(self, sample: Sample, position: Position) -> None:
        if not (self._source or self._goes_on_with(sample, position)):
            return
        if sample.info is not self._source:
            # Another publisher: nothing that the last one sent applies any more.
            self._end_session()
            self._source = sample.info
        self._recent.appendleft((sample.sequence, sample.time_ns, position))
        self._missed += sample.missed
        after_gap, self._after_gap = self._after_gap or sample.missed > 0, False
        sample = sample._replace(missed=self._missed) if self._missed else sample
        try:
            self._session = self._session or self._open_session(sample.info)
            for result in self._session.process(sample, after_gap):
                self._publish(result.source or sample, result)
        except Error as error:
            # What cannot be decoded, such as video after a gap, is the input's fault.
            ours = isinstance(error, WaitError | UnavailableError | CodecError)
            if ours and not isinstance(error, DecodeError):
                raise
            self._missed, self._after_gap = self._missed + 1, True
            self._context.note(f"samples of {sample.channel} were skipped: {error}")

    def _publisher(self, channel: Channel, source: str, again: bool) -> Publisher:
        """With `again`, its first sample gets the counter of the last run's last one."""
        publisher, live = self._publishers.get(channel.name), self.live
        if (
            publisher is None
            or publisher.error
            or publisher.live != live
            or (publisher.channel is not channel and publisher.channel != channel)
        ):
            left, description = self._bookmarks.left.pop(channel.name, None), fingerprint(channel)
            same = left and left.description == description
            start = Position(left.epoch, left.counter - again) if left and same else None
            opening = partial(
                self._context.loop.publisher, channel, live=live, start=start, replacing=publisher
            )
            publisher = self._publishers[channel.name] = self._context.insist(opening)
            place = publisher.epoch, publisher.counter
            self._marks[channel.name] = Bookmark(channel.name, description, *place, source, 0, 0)
        return publisher

    def _mark(self, output: str, source: Position, counters: int) -> None:
        mark = self._marks[output]
        mark = self._marks[output] = mark._replace(
            counter=mark.counter + counters,
            source_epoch=source.epoch,
            source_counter=source.counter + 1,
        )
        self._bookmarks.save(mark)

    def _publish(self, sample: Sample, result: Result) -> None:
        context, name = self._context, result.channel.name
        missed, self._told[name] = sample.missed - self._told[name], sample.missed
        found = (p for *key, p in self._recent if key == [sample.sequence, sample.time_ns])
        position = next(found, self._recent[0][2])
        if done := self._bookmarks.done_since(name, position):
            # Only a new subscriber takes this one, so what follows must not depend on it.
            missed, self._after_gap = 0, True
            if done > 1:
                return
        publisher = self._publisher(result.channel, sample.channel, again=done == 1)
        send = partial(
            publisher.send,
            result.payload,
            sample.time_ns,
            sequence=sample.sequence,
            exposure_ns=sample.exposure_ns,
            flags=derived_flags(sample, result.flags),
        )
        self._mark(name, position, missed + 1)
        if missed:
            # As a step of the counter, which shows even to a subscriber that loses this sample too.
            context.insist(partial(publisher.skip, missed))
        context.insist(send)
        output = context.outputs[name]
        if context.job.digest:
            output.digest = output.digest or Digest()
            output.digest.add(sample.sequence, sample.time_ns, result.payload)
        output.samples += 1
        output.payload_bytes += len(result.payload)
        output.missed += missed
        LATENCY.labels(context.job.name, name).observe((time.time_ns() - sample.publish_ns) / 1e9)
