"""Recording channels from the bus."""

import queue
import threading
from contextlib import suppress

from sensorloop.batch import SIZE
from sensorloop.errors import Error
from sensorloop.v1 import recorder_pb2 as pb
from sensorloop_recorder.bookmarks import Bookmarks
from sensorloop_recorder.recorder import Recorder
from sensorloop_recorder.session import recorded_patterns
from sensorloop_recorder.triggers import check_triggers
from sensorloop_runtime.job_context import STOP_CHECK_SECONDS, JobContext

# Room for a stall of the disk before a live sensor's samples are lost.
QUEUE_BYTES = 512 << 20


class RecordJob:
    """A job that is resumed goes on in a new segment, since a file is never written twice."""

    def __init__(self, recorder: Recorder, context: JobContext) -> None:
        self._recorder, self._context = recorder, context
        name, settings = context.job.name, context.job.record
        patterns = recorded_patterns(settings)
        marks = Bookmarks(context.own_folder / "inputs", recorder.library.root / name)
        self._bookmarks = marks
        self._receiver = context.loop.batches(
            patterns, queue_bytes=QUEUE_BYTES, resume=marks.resume
        )
        if not context.resumed:
            check_triggers(settings.mark_when, self._receiver.channels())
        self._session = session = recorder.open(name, settings, resume=context.resumed)
        self._waiters: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._polling: list[threading.Event] = []
        self._received_all = False
        self._notes = ["it was interrupted, and goes on in a new segment"] * context.resumed
        try:
            session.writer.declare(self._receiver.channels())
            session.store_tags()
            marks.begin(self._receiver)
            if context.resumed:
                # Beside the gaps that are counted: a publisher may have come and gone meanwhile.
                session.writer.interruption()
            if session.ring and context.resumed and name in recorder.crashed:
                # A loss of power may be the very event that the ring is there for.
                session.annotate(pb.Annotations(marks=[pb.Mark(name="crash")]))
        except BaseException:
            with suppress(Error):
                recorder.finish(session)
            raise
        session.catch_up = self._catch_up
        self._report()

    def run(self) -> None:
        try:
            self._record()
        finally:
            self._received_all = True
            # Publishers must not wait for the seal.
            self._receiver.close()
            self._recorder.finish(self._session)
        self._bookmarks.end(self._receiver)

    def _record(self) -> None:
        context, receiver, session = self._context, self._receiver, self._session
        concerns = ""
        for received in context.receive(receiver):
            batches = self._bookmarks.new_samples(received, receiver, session.writer)
            session.write(batches)
            self._bookmarks.written(received, receiver, session)
            for channel, rows, _ in batches:
                output = context.outputs[channel.name]
                output.samples += len(rows)
                output.payload_bytes += sum(rows[:, SIZE].tolist())
            for name, missed in receiver.missed.items():
                context.outputs[name].missed = missed
            if concerns != session.concerns:
                concerns = session.concerns
                self._report()
            self._serve_waiters()
        for channel, count in receiver.trailing_gaps():
            session.writer.gap(channel, count)
        if receiver.interrupted:
            session.writer.interruption()

    def _catch_up(self) -> None:
        """Returns when all that the bus has now is with the writer. For any other thread."""
        self._waiters.put(caught_up := threading.Event())
        while not (caught_up.wait(STOP_CHECK_SECONDS) or self._received_all):
            pass

    def _serve_waiters(self) -> None:
        if self._receiver.polls:
            return
        while self._polling:
            self._polling.pop().set()
        while not self._waiters.empty():
            self._polling.append(self._waiters.get())
        if self._polling:
            self._receiver.poll()

    def _report(self) -> None:
        self._context.note("; ".join(filter(None, [*self._notes, self._session.concerns])))
